// Each thread's last error, and the two functions of tvm-ffi by which kernels raise one.
//
// They are defined here so that the library loads without TVM. Under TVM's `main` they pass the
// error on to the real ones.

#include <dlfcn.h>
#include <stdarg.h>

#include "support.h"

_Thread_local Error last_error;

int refuse(int status, const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error.message, sizeof last_error.message, format, values);
  va_end(values);
  return last_error.status = status;
}

int no_memory(size_t bytes) {
  return refuse(TK_NO_MEMORY, "The system refused %zu bytes of memory.", bytes);
}

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  void (*real)(const char*, const char*) = NULL;
  if (!current_team) *(void**)&real = dlsym(RTLD_DEFAULT, "TVMFFIErrorSetRaisedFromCStr");
  if (real)
    real(kind, message);
  else
    refuse(TK_FAULT, "%s", message);
}

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  char message[sizeof last_error.message] = "";
  for (int i = 0; i < count; ++i)
    if (parts[i]) strncat(message, parts[i], sizeof message - 1 - strlen(message));
  TVMFFIErrorSetRaisedFromCStr(kind, message);
}
