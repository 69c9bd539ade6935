// What the files of the C entry share.

#pragma once

#include "../support/support.h"
#include "program.h"

#define PROGRAM tensorkiln_program

// tensors.c

// SIZE_MAX if that overflows.
size_t bytes_of(const DLTensor* tensor);
static inline char* start_of(const DLTensor* tensor) {
  return (char*)((uintptr_t)tensor->data + tensor->byte_offset);
}
static inline bool is_aligned(const char* data) { return (uintptr_t)data % ALIGNMENT == 0; }
static inline size_t bytes_of_sizes(int rank) { return (size_t)rank * sizeof(int64_t); }
bool is_row_major(const DLTensor* tensor);
// Writes the elements in row-major order.
void gather(char* to, const DLTensor* from);

// The size that a symbol has in one call, and the parameter that gave it.
typedef struct { int64_t size; const char* owner; } Binding;

int check_value(const Parameter* parameter, const DLTensor* value, Binding* bindings, int status);
// Whether the caller's tensor can be written at all, and then whether it suits a result.
int check_writable(const char* name, const DLTensor* given);
int check_fits(const char* name, const DLTensor* given, const DLTensor* result);

// interpreter.c

// Where a result goes. Kernels write there if they can, so that it need not be copied.
typedef struct {
  Buffer* buffer;  // For state, of any size.
  bool given;      // Whether `data` is the caller's, of `size` bytes.
  char* data;
  size_t size;
  int64_t* shape;
} Destination;

typedef struct {
  Team team;
  Destination* destinations;
  uint64_t key;  // 0: the system gives one.
  void (*on_kernel)(void* context, const char* name, double seconds);
  void* context;
  Held* unused[32];  // By size class.
} Machine;

int call_function(Machine* machine, int number, const struct Any* arguments, int count,
                  struct Any* result);
void release(Machine* machine, struct Any* value);
void free_unused(Machine* machine);

// cpu.c

int check_cpu(void);

// sha256.c

typedef struct {
  void (*compress)(uint32_t state[8], const unsigned char* block);
  uint32_t state[8];
  uint64_t length;
  unsigned char block[64];
} Sha256;

Sha256 sha256_start(void);
void sha256_add(Sha256* digest, const void* data, size_t size);
void sha256_finish(Sha256* digest, char hexadecimal[65]);

// weights.c

// The separate weights of one file, which the models that name it share.
typedef struct Weights Weights;

// `path` may be NULL, for the file beside the library.
int weights_open(const char* path, Weights** weights);
char* weights_data(const Weights* weights, int parameter);
void weights_close(Weights* weights);

// model.c and run.c

// A parameter of `main`, as one model has it.
typedef struct {
  Held held;     // What the program gets. With no data, state or a weight has not been given.
  Buffer own;    // State, a weight from tk_set, or the copy of an input.
  Buffer spare;  // The next state, until the call has succeeded.
} Slot;

struct TkModel {
  atomic_flag in_use;
  Machine machine;
  Slot* slots;
  struct Any* arguments;
  Binding* bindings;
  int input_count, output_count;
  struct Any result;  // Of the last call, whose outputs may point into it.
  Weights* weights;
  uint64_t seed, calls;
};

// Between these, any other caller is refused. `unclaim` returns its `status`.
int claim(TkModel* model);
int unclaim(TkModel* model, int status);
// Gives the slot the shape of `like`, and these elements.
void point_slot(Slot* slot, const int64_t* like, char* data);
// Makes the spare buffer the slot's value.
void keep_spare(Slot* slot, const int64_t* shape);
