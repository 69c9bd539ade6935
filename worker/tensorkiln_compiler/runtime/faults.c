// Turns a table of findings into an error. host_calls.py describes the table.

#include "ffi.h"

enum { NUMBER_MARK = 1, LONGEST_NUMBER = 21 };

void spell_finding(const int64_t* row, size_t width, const struct Any* messages, char* text, size_t room) {
  const struct String* message = messages[row[0] - 1].string;
  size_t length = 0, column = 1;
  for (size_t i = 0; i < message->size && length + LONGEST_NUMBER < room; ++i) {
    if (message->data[i] == NUMBER_MARK && column < width)
      length += (size_t)snprintf(text + length, LONGEST_NUMBER, "%lld", (long long)row[column++]);
    else
      text[length++] = message->data[i];
  }
  text[length] = 0;
}

int tensorkiln_raise_first(const int64_t* rows, size_t size, size_t width, const struct Any* messages) {
  // A later check may have failed only because an earlier one did.
  const int64_t* first = 0;
  for (const int64_t* row = rows; row < rows + size; row += width)
    if (row[0] && (!first || row[0] < first[0])) first = row;
  if (!first) return 0;
  char text[1024];
  spell_finding(first, width, messages, text, sizeof text);
  return fail(text);
}

// (rows, width, messages...)
PACKED(tensorkiln_check) {
  const struct Shape* rows = arguments[0].shape;
  return tensorkiln_raise_first(rows->data, rows->size, (size_t)arguments[1].integer, arguments + 2);
}
