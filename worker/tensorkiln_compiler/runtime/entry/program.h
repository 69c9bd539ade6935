// The tables that describe one model. packaging/entry/tables.py writes them as C.
//
// The code is a list of instructions, each of the words: operation, the register for its result,
// the number of operands, and the operands. An operand is a register's number, or ~N for constant N.
//
// No system header is included, so a model's tables compile quickly.

#pragma once

#include "../ffi.h"
#include "tensorkiln.h"

// Values are tvm-ffi's, so that they go to a kernel as they are. These types never reach one.
// They and FFI_DLTENSOR point at a `Held`.
enum { HELD_SHAPE = -1, HELD_STORAGE = -2, HELD_TUPLE = -3 };

// A shape is `ndim` and `shape`. A tuple is `ndim` values at `data`. A storage is `data`.
typedef struct Held {
  DLTensor view;
  int32_t users;  // 0 if it is never freed, like a constant or an input.
  int32_t origin;
  uint8_t size_class;
  void* arena;           // The one that `data` goes back to, if any.
  struct Held* storage;  // Of a tensor. Links the free ones.
} Held;

enum { NO_REGISTER = -1 };

enum Operation {
  DO_RETURN,       // value
  DO_JUMP,         // place in the code
  DO_JUMP_UNLESS,  // place in the code, condition
  DO_KERNEL,       // kernel's number, arguments...
  DO_FUNCTION,     // function's number, arguments...
  DO_COPY,         // value
  DO_HEAP,         // length: a table of sizes, which kernels fill in
  DO_STORAGE,      // shape of bytes, number of the output that it will hold or -1
  DO_TENSOR,       // storage, offset, shape, type
  DO_RESHAPE,      // tensor, shape
  DO_MATCH,        // tensor or shape, heap, rank, (rule, number) for each axis, message
  DO_SIZE,         // heap, rule, number
  DO_SHAPE,        // heap, rank, (rule, number) for each axis
  DO_SHAPE_OF,     // tensor
  DO_READ_SHAPE,   // tensor of sizes
  DO_CONDITION,    // tensor or number
  DO_TUPLE,        // values...
  DO_ITEM,         // tuple, index
  DO_DROP_ITEM,    // tuple, index
  DO_CHECK,        // shape of rows, width, messages...
  DO_CHECK_TABLE,  // tensor of rows, pointer to the messages
  DO_KEY,          // the call's random key
  DO_PACK_SIZES,   // numbers...
};

typedef struct { int32_t start, registers, most_operands; } Function;
typedef struct { Packed* run; const char* name; } Kernel;
typedef struct { const char* name; int64_t least, most; } Symbol;

enum Role { ROLE_CALLER, ROLE_STATE, ROLE_WEIGHT };

// A parameter of `main`.
typedef struct {
  const char* name;
  const char* spelled;  // Its type and shape, for messages.
  enum Role role;
  DLDataType dtype;
  int32_t rank;
  const int64_t* sizes;  // ~N stands for symbol N.
  const int64_t* first_shape;  // That of state as it was exported, or NULL if it has no start.
  const void* first_data;      // NULL for zeros.
} Parameter;

typedef struct {
  const char* name;
  int32_t state;  // The parameter that it replaces, or -1 if it goes to the caller.
} Result;

// Present if any bit of `mask` is set. On x86-64 that is in register `word` of a leaf of CPUID, and
// the system must save the registers in `saved`. On AArch64, `leaf` is AT_HWCAP or AT_HWCAP2.
typedef struct {
  const char* name;
  uint32_t leaf, subleaf, word, saved;
  uint64_t mask;
  int32_t level;  // The oldest that needs it.
} Feature;

typedef struct {
  const int32_t* code;
  const struct Any* constants;
  const Function* functions;  // `main` is the first.
  const Kernel* kernels;  // `kernel_count` for each level of CPU, from the oldest.
  const Parameter* parameters;
  const Result* results;
  const Symbol* symbols;
  const Feature* features;
  int32_t constant_count, parameter_count, result_count, symbol_count, feature_count;
  int32_t kernel_count, level_count;
  const char *cpu, *library_id, *manifest;
} Program;

extern const Program tensorkiln_program;

// For TVM's `main`, which gets each weight by its number, and so needs no copy of its own.
static inline int look_up(const Held* weights, const struct Any* number, struct Any* result) {
  *result = (struct Any){.type = FFI_DLTENSOR, .pointer = (void*)&weights[number->integer].view};
  return 0;
}
