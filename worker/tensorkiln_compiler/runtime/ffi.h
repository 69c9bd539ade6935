// The little of tvm-ffi's stable C ABI that functions called by a library's program need.
//
// No system header is included, so these files compile for any host without a sysroot.

#pragma once

typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __SIZE_TYPE__ size_t;

enum { FFI_NONE = 0, FFI_INT = 1, FFI_FLOAT = 3, FFI_POINTER = 4, FFI_DTYPE = 5, FFI_DLTENSOR = 7, FFI_STRING = 65 };

struct Object { uint64_t references; int32_t type, padding; void* deleter; };
struct String { struct Object header; const char* data; size_t size; };
struct Shape { struct Object header; const int64_t* data; size_t size; };

struct Any {
  int32_t type, padding;
  union {
    int64_t integer;
    double real;
    void* pointer;
    const struct String* string;
    const struct Shape* shape;
  };
};

typedef int Packed(void* self, const struct Any* arguments, int32_t count, struct Any* result);

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message);
int snprintf(char*, size_t, const char*, ...);

// Defines a function that the program calls by `name`. It returns 0, or what `fail` does.
#define PACKED(name)                                                                      \
  __attribute__((visibility("default"))) int __tvm_ffi_##name(                            \
      __attribute__((unused)) void* self, __attribute__((unused)) const struct Any* arguments, \
      __attribute__((unused)) int32_t count, __attribute__((unused)) struct Any* result)

static inline int fail(const char* message) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}

// faults.c

// The width of a table of findings that a kernel writes.
enum { KERNEL_ROW = 3 };
void spell_finding(const int64_t* row, size_t width, const struct Any* messages, char* text, size_t room);
// Returns 0 if no row has a finding.
int tensorkiln_raise_first(const int64_t* rows, size_t size, size_t width, const struct Any* messages);
