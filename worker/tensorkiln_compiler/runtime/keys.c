// Gives each call the key of its random numbers. The system's entropy keeps processes that were
// forked from one parent apart.

#include "ffi.h"

int getentropy(void*, size_t);

static _Thread_local int64_t chosen;

// (key): for this thread's next call only
PACKED(tensorkiln_set_key) {
  chosen = arguments[0].integer;
  return 0;
}

// () -> an odd key of 63 bits
PACKED(tensorkiln_next_key) {
  uint64_t fresh = 0;
  if (!chosen && getentropy(&fresh, sizeof fresh)) return fail("The system gave no random seed.");
  *result = (struct Any){.type = FFI_INT, .integer = chosen ? chosen : (int64_t)(fresh >> 1 | 1)};
  chosen = 0;
  return 0;
}
