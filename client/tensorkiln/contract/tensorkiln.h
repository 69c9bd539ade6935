// The C entry of a library that TensorKiln built.
//
// Link with the library, or open it with dlopen and look these functions up. Each `int` result but
// the version is a TkStatus, and tk_error() then names the cause. No function aborts.

#ifndef TENSORKILN_H_
#define TENSORKILN_H_

#include <stddef.h>
#include <stdint.h>

#if defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

// The part of DLPack that the entry uses, for a program that lacks DLPack's header.
#ifndef DLPACK_DLPACK_H_
typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3, kDLOpenCL = 4, kDLVulkan = 7, kDLROCM = 10 } DLDeviceType;
typedef enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 } DLDataTypeCode;
typedef struct { DLDeviceType device_type; int32_t device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t* shape;
  int64_t* strides;  // In elements. NULL: row-major, with no gaps.
  uint64_t byte_offset;
} DLTensor;
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define TK_ABI_VERSION 1
#define TK_EXPORT __attribute__((visibility("default")))

typedef enum {
  TK_OK = 0,
  TK_BAD_ARGUMENT = 1,    // A null pointer, an option, an unknown name, or a model that is in use.
  TK_BAD_INPUT = 2,       // The number of inputs, or one's type, rank, size or device.
  TK_BAD_OUTPUT = 3,      // The same, of the outputs that the caller provides.
  TK_BAD_WEIGHTS = 4,     // The weights file, or a separate weight.
  TK_WRONG_HARDWARE = 5,  // The library needs instructions, a GPU or a driver that this machine lacks.
  TK_NO_MEMORY = 6,
  TK_FAULT = 7,           // The original model raises an error too, as for an index out of range.
  TK_DEVICE_ERROR = 8,    // The GPU's driver has failed.
  TK_BAD_LOGITS = 9       // They hold NaN, or the largest is infinite.
} TkStatus;

// One caller at a time: make one for each thread. Models of one library share its weights.
typedef struct TkModel TkModel;

// Zero is each member's default: TkOptions options = {.size = sizeof options, .threads = 2};
typedef struct TkOptions {
  size_t size;
  int32_t device;   // The GPU's number.
  int32_t threads;  // The most that a call uses, with the caller's. 0: one for each physical core.
  uint64_t seed;    // Repeats one sequence of random numbers. 0: new ones in each call.
  // For separate weights. NULL: the file beside the library. "": none, as tk_set gives them all.
  const char* weights_file;
  // Called for each kernel of a call, before tk_run returns and on its thread.
  void (*on_kernel)(void* context, const char* name, double seconds);
  void* context;
  uint64_t key;  // For verification: every call draws the random numbers of this one key.
  // Not 0: a GPU's model also takes tensors on the CPU, and copies them. A call with one waits for
  // its work. Outputs are then filled in on the CPU, but for those whose `device` names the GPU.
  int32_t host_tensors;
  // In a library for several levels of x86-64, the newest to use, from 1. 0: the newest that runs.
  int32_t level;
  // Gives the memory for an output that tk_run fills in on a GPU, so that you can keep it with no
  // copy: `size` bytes, aligned to 64, or NULL for the model's own. It is called on the caller's
  // thread, at most once for each output of a call. Set that output's `data` to NULL before the next.
  void* (*allocate_output)(void* context, int32_t output, size_t size);
} TkOptions;

// How a language model's next token is picked. Zero is each member's default, as in TkOptions.
// A token that is as likely as the last one that `top_k` or `top_p` keeps is kept too.
typedef struct TkSampling {
  size_t size;
  double temperature;  // Divides the logits. 0: the first of the likeliest tokens.
  int64_t top_k;       // Keeps this many of the likeliest. 0: all.
  double top_p;        // Then the fewest whose probabilities add up to this. 0: all.
} TkSampling;

TK_EXPORT int tk_abi_version(void);

// JSON, with the signature. It lasts as long as the library is loaded.
TK_EXPORT const char* tk_manifest(void);

// `options` may be NULL.
TK_EXPORT int tk_create(const TkOptions* options, TkModel** model);

// Inputs and outputs are in the signature's order, without state and separate weights.
//
// An input on the CPU may have any strides, and one on a GPU must be row-major. It is read in place
// if it is row-major and aligned to 64 bytes.
//
// An output whose `data` is NULL is filled in whole, and points into the model's memory until that
// model's next call. So is one that is left as the last call filled it in. Any other is the
// caller's: it must be row-major and have the result's type and shape, and is written in place.
//
// After an error the caller's outputs hold no result, state is as it was, and the next call works.
// Only the rows of a language model's cache at that call's own positions may have been written.
//
// On a GPU the work is queued on `stream`, a CUstream or cudaStream_t, after the model's earlier
// calls. tk_run then returns at once, unless a size or a branch depends on the data, or the model
// has both state and checks of its data. A fault that it has not waited for is returned by tk_wait,
// or by a later tk_run, which then does nothing else. A CPU library ignores `stream`.
TK_EXPORT int tk_run(TkModel* model, const DLTensor* inputs, int input_count, DLTensor* outputs,
                     int output_count, void* stream);

// Picks the next token of each of `count` texts, up to 256, and waits for them. `logits` is
// row-major float32, float16 or bfloat16, with the vocabulary as its last axis. The texts have
// equally many of its rows, in turn, and each uses its last.
//
// `sampling` may be NULL. With a temperature, `uniforms` has a random number from 0 to 1 for each
// text. Both, and `tokens`, are on the host. A CUDA library with a cache picks from logits that are
// on the card where they are, as the model's next work on `stream`. Any other picks on the host.
TK_EXPORT int tk_pick(TkModel* model, const DLTensor* logits, const TkSampling* sampling,
                      const double* uniforms, int64_t* tokens, int count, void* stream);

// tk_run, and then tk_pick from the output called "logits", or the only one. It waits only once.
TK_EXPORT int tk_step(TkModel* model, const DLTensor* inputs, int input_count,
                      const TkSampling* sampling, const double* uniforms, int64_t* tokens,
                      int count, void* stream);

// Returns once the model's calls have ended. On a CPU they end before tk_run returns. Replays of a
// graph that you have captured are yours to wait for; it then returns any fault that they found.
TK_EXPORT int tk_wait(TkModel* model);

// Copies in the value of an input that is state, or of a separate weight. This and the next two
// wait for the model's calls, and for their own work. `value` must be ready.
TK_EXPORT int tk_set(TkModel* model, const char* name, const DLTensor* value);

// Copies such a value out. If `data` is NULL, it is instead made to point at the model's own,
// which is read-only and lasts until the next tk_run, tk_set or tk_reset.
TK_EXPORT int tk_get(TkModel* model, const char* name, DLTensor* value);

// Puts the state back as it was exported, and starts a seed's sequence again.
TK_EXPORT int tk_reset(TkModel* model);

// Gives back the model's memory. After the library's last model, dlclose is safe. Takes NULL.
TK_EXPORT void tk_destroy(TkModel* model);

// The message of this thread's last error in this library.
TK_EXPORT const char* tk_error(void);

#ifdef __cplusplus
}
#endif
#endif
