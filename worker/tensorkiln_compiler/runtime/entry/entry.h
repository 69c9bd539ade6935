// What the files of the C entry share.

#pragma once

#include "../device/device.h"
#include "program.h"

#define PROGRAM tensorkiln_program

typedef struct Machine Machine;

// tensors.c

// SIZE_MAX if that overflows.
size_t bytes_of(const DLTensor* tensor);
static inline char* start_of(const DLTensor* tensor) {
  return (char*)((uintptr_t)tensor->data + tensor->byte_offset);
}
static inline bool is_aligned(const char* data) { return (uintptr_t)data % ALIGNMENT == 0; }
static inline size_t bytes_of_sizes(int rank) { return (size_t)rank * sizeof(int64_t); }
bool is_row_major(const DLTensor* tensor);
static inline bool is_on_host(const DLTensor* tensor) {
  return tensor->device.device_type == kDLCPU || tensor->device.device_type == kDLCUDAHost;
}
// Whether what a GPU gives for this tensor of the caller's is copied to the host.
bool goes_to_host(const Machine* machine, const DLTensor* given);
// Writes the elements in row-major order, to the host or else to the GPU.
int transfer(Machine* machine, char* to, bool to_host, const DLTensor* from);

// The size that a symbol has in one call, and the parameter that gave it.
typedef struct { int64_t size; const char* owner; } Binding;

// Whether the caller's tensor can be read at all, and then whether it suits a parameter.
int check_sound(const Machine* machine, const char* name, const DLTensor* tensor, int status);
int check_value(const Parameter* parameter, const DLTensor* value, Binding* bindings, int status);
// Whether the caller's tensor can be written at all, and then whether it suits a result.
int check_writable(const Machine* machine, const char* name, const DLTensor* given);
int check_fits(const char* name, const DLTensor* given, const DLTensor* result);

// interpreter.c

// Where a result goes. Kernels write there if they can, so that it need not be copied.
typedef struct {
  Buffer* buffer;        // For state, of any size.
  bool given;            // Whether `data` is the caller's, of `size` bytes.
  bool is_brought_back;  // From a GPU to the host.
  bool may_allocate;     // Whether `allocate_output` is yet to be asked, for the output `number`.
  int number;
  char* data;
  size_t size, taken;  // `taken` is how much of `buffer` the program asked for.
  int64_t* shape;
} Destination;

static inline bool takes_kernels(const Destination* place) {
  return place->given && !place->is_brought_back && is_aligned(place->data);
}

// A `Held`'s origin: whose memory it is, if that is elsewhere in each call.
enum { FROM_KEY = -1, FIXED = 0 };
static inline int from_parameter(int number) { return 1 + number; }
static inline int from_result(int number) { return from_parameter(PROGRAM.parameter_count + number); }

typedef struct Constants Constants;
typedef struct Replays Replays;

struct Machine {
  Team team;
  DLDevice place;  // Of the kernels' tensors.
  const Kernel* kernels;
  const struct Any* constants;
  Destination* destinations;
  uint64_t key;   // 0: the system gives one.
  int64_t drawn;  // This call's key, if it has needed one.
  void (*on_kernel)(void* context, const char* name, double seconds);
  void* (*allocate_output)(void* context, int32_t output, size_t size);
  void* context;
  Held* unused[32];  // By size class.
  bool takes_host_tensors;
  Buffer staging;  // On the host, for one copy or one pick at a time.

  // For a GPU.
  bool has_read;  // The program has needed one of the GPU's values, so its calls do not repeat.
  Buffer picking;
  Constants* uploaded;
  Replays* replays;
  const char** timed;  // The kernels that this call has run.
  int timed_count;
};

int call_function(Machine* machine, int number, const struct Any* arguments, int count,
                  struct Any* result);
// Sets the place's `data`, if the caller has an allocator that gives it any.
int allocate_output(Machine* machine, Destination* place, size_t size);
int draw_key(Machine* machine);
void release(Machine* machine, struct Any* value);
void free_unused(Machine* machine);

// pick.c

// What tk_pick and tk_step are asked for.
typedef struct { const TkSampling* sampling; const double* uniforms; int64_t* tokens; int count; } Picks;

int check_picks(const Machine* machine, const Picks* picks);
// It waits for the work that makes a GPU's logits, and gives any fault of that work.
int pick_tokens(Machine* machine, const DLTensor* logits, const Picks* picks);

// cpu.c

// Those of the newest level that this CPU runs, up to `newest` if that is not 0.
int choose_kernels(int newest, const Kernel** kernels);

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
int weights_open(Device* device, const char* path, Weights** weights);
char* weights_data(const Weights* weights, int parameter);
void weights_close(Device* device, Weights* weights);

// model.c, kept.c and run.c

// A parameter of `main`, as one model has it.
typedef struct {
  Held held;     // What the program gets. With no data, state or a weight has not been given.
  Buffer own;    // State, a weight from tk_set, or the copy of an input.
  Buffer spare;  // The next state, until the call has succeeded.
  Buffer shown;  // A GPU's value on the host, for tk_get.
} Slot;

struct TkModel {
  atomic_flag in_use;
  Machine machine;
  Slot* slots;
  struct Any* arguments;
  Binding* bindings;
  int input_count, output_count;
  struct Any returned;  // By the last call, whose outputs may point into it.
  struct Any* results;
  Weights* weights;
  uint64_t seed, calls;
};

// Between these, any other caller is refused. `unclaim` returns its `status`.
int claim(TkModel* model);
int unclaim(TkModel* model, int status);
// Once it is claimed, for all that may reach a GPU: see `device_enter`. The other two also unclaim.
int begin_work(TkModel* model, void* stream, bool on_own_stream);
int end_work(TkModel* model, int status);
int end_waited_work(TkModel* model, int status);

// Gives the slot the shape of `like`, and these elements.
void point_slot(Slot* slot, const int64_t* like, char* data);
// Makes the spare buffer the slot's value.
int keep_spare(TkModel* model, int parameter, const int64_t* shape);
// For state that a call has left where it was, as a cache that kernels write in place.
void keep_in_place(TkModel* model, int parameter, const int64_t* shape);
int reset_state(TkModel* model);

// gpu/

int constants_open(Machine* machine);
void constants_close(Machine* machine);

// Gives false if the program must be run. Each kernel that launches anything is then noted.
bool replays_run(TkModel* model, int* status);
void replays_note(Machine* machine, const Kernel* kernel, const struct Any* given, int count);
void replays_finish(TkModel* model, bool succeeded);
void replays_forget(Machine* machine);

int stopwatch_start(Machine* machine);
int stopwatch_note(Machine* machine, const Kernel* kernel);
int stopwatch_report(Machine* machine);
