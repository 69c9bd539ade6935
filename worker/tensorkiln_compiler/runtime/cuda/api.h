// The part of NVIDIA's driver API that the runtime uses. All of it is in CUDA 11.4, but for the two
// functions that only Hopper's kernels call.

#pragma once

#include "../device/driver.h"

enum {
  CU_OUT_OF_MEMORY = 2, CU_NOT_INITIALIZED = 3,
  CU_MAJOR = 75, CU_MINOR = 76, CU_MOST_SHARED_BYTES = 97, CU_HAS_POOLS = 115,
  CU_ALLOW_SHARED_BYTES = 8, CU_STREAM_NON_BLOCKING = 1, CU_EVENT_WITHOUT_TIMING = 2,
  CU_CAPTURE_RELAXED = 2, CU_HOST_MEMORY_MAPPED = 2, CU_POOL_MAY_WAIT = 3,
  CU_CLUSTER = 4, CU_OVERLAP = 6,
};

typedef struct { int kind, handles, place_kind, place; void* security; char reserved[64]; } CuPoolOptions;
typedef struct { int id, padding; unsigned value[16]; } CuLaunchAttribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  CuLaunchAttribute* attributes;
  unsigned attribute_count;
} CuLaunch;

#define CU_FUNCTIONS(X)                                                                      \
  X(cuInit, unsigned)                                                                        \
  X(cuDriverGetVersion, int*)                                                                \
  X(cuGetErrorString, int, const char**)                                                     \
  X(cuDeviceGetCount, int*)                                                                  \
  X(cuDeviceGet, int*, int)                                                                  \
  X(cuDeviceGetAttribute, int*, int, int)                                                    \
  X(cuDevicePrimaryCtxRetain, void**, int)                                                   \
  X(cuCtxPushCurrent_v2, void*)                                                              \
  X(cuCtxPopCurrent_v2, void**)                                                              \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                 \
  X(cuModuleLoadData, void**, const void*)                                                   \
  X(cuModuleGetFunction, void**, void*, const char*)                                         \
  X(cuModuleUnload, void*)                                                                   \
  X(cuFuncSetAttribute, void*, int, int)                                                     \
  X(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,       \
    unsigned, void*, void**, void**)                                                         \
  X(cuLaunchHostFunc, void*, void (*)(void*), void*)                                         \
  X(cuStreamCreate, void**, unsigned)                                                        \
  X(cuStreamDestroy_v2, void*)                                                               \
  X(cuStreamSynchronize, void*)                                                              \
  X(cuStreamWaitEvent, void*, void*, unsigned)                                               \
  X(cuStreamIsCapturing, void*, int*)                                                        \
  X(cuStreamBeginCapture_v2, void*, int)                                                     \
  X(cuStreamEndCapture, void*, void**)                                                       \
  X(cuEventCreate, void**, unsigned)                                                         \
  X(cuEventDestroy_v2, void*)                                                                \
  X(cuEventRecord, void*, void*)                                                             \
  X(cuEventSynchronize, void*)                                                               \
  X(cuEventElapsedTime, float*, void*, void*)                                                \
  X(cuGraphInstantiateWithFlags, Graph**, void*, unsigned long long)                         \
  X(cuGraphLaunch, Graph*, void*)                                                            \
  X(cuGraphDestroy, void*)                                                                   \
  X(cuGraphExecDestroy, Graph*)                                                              \
  X(cuMemAlloc_v2, char**, size_t)                                                           \
  X(cuMemFree_v2, char*)                                                                     \
  X(cuMemPoolCreate, void**, const CuPoolOptions*)                                           \
  X(cuMemPoolSetAttribute, void*, int, void*)                                                \
  X(cuMemPoolDestroy, void*)                                                                 \
  X(cuMemAllocFromPoolAsync, char**, size_t, void*, void*)                                   \
  X(cuMemFreeAsync, char*, void*)                                                            \
  X(cuMemHostAlloc, void**, size_t, unsigned)                                                \
  X(cuMemFreeHost, void*)                                                                    \
  X(cuMemcpyHtoDAsync_v2, char*, const void*, size_t, void*)                                 \
  X(cuMemcpyDtoHAsync_v2, void*, const char*, size_t, void*)                                 \
  X(cuMemcpyDtoDAsync_v2, char*, const char*, size_t, void*)

#define CU_HOPPER_FUNCTIONS(X)                                                               \
  X(cuLaunchKernelEx, const CuLaunch*, void*, void**, void**)                                \
  X(cuTensorMapEncodeTiled, void*, int, unsigned, void*, const uint64_t*, const uint64_t*,   \
    const unsigned*, const unsigned*, int, int, int, int)

#define CU_DECLARE(name, ...) int (*name)(__VA_ARGS__);
extern struct CuFunctions { CU_FUNCTIONS(CU_DECLARE) CU_HOPPER_FUNCTIONS(CU_DECLARE) } cu;

// Notes a function's error, and gives its TkStatus.
int cu_failed(const char* function, int error);
#define CU(name, ...)                            \
  __extension__({                                \
    const int error = cu.name(__VA_ARGS__);      \
    error ? cu_failed(#name, error) : TK_OK;     \
  })

typedef struct { void* function; _Atomic uint32_t allowed_shared_bytes; } CuKernel;

struct Card {
  void* context;
  void* pool;  // NULL where the card has none.
  void** modules;
  CuKernel* kernels;
};

// Between these two the card's context is this thread's, and what this thread does is no concern
// of a capture that another has begun. `card_leave` takes what `card_enter` gave.
int card_enter(const Card* card);
void card_leave(int capture_mode);
