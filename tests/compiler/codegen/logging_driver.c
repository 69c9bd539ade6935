// Stands in for libcuda.so.1 and libcudart.so.13 under TVM, where there is no GPU. It runs no kernel: it
// writes the calls that it gets to $DRIVER_LOG as JSON lines, and each module's image beside it.
// $DRIVER_ARCH and $DRIVER_VERSION describe the card.
#include <cuda.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void note(const char *format, ...) {
  FILE *log = fopen(getenv("DRIVER_LOG"), "a");
  va_list values;
  va_start(values, format);
  vfprintf(log, format, values);
  va_end(values);
  fclose(log);
}

static int setting(const char *name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

static int attribute(int *value, int which) {
  int arch = setting("DRIVER_ARCH", 90);
  *value = which == 75 ? arch / 10 : which == 76 ? arch % 10 : which == 16 ? 132 : 1024;
  return 0;
}

#define STARTS(call) note("{\"call\": \"" call "\"}\n")
#define SUCCEEDS(name) int name() { return 0; }

CUresult cuInit(unsigned flags) { STARTS("init"); return 0; }
CUresult cuDriverGetVersion(int *version) { *version = setting("DRIVER_VERSION", 13000); return 0; }
CUresult cuDeviceGetCount(int *count) { *count = 1; return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { strcpy(name, "NVIDIA H200"); return 0; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { *bytes = 1ul << 37; return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) { return attribute(value, which); }
CUresult cuGetErrorName(CUresult error, const char **name) { *name = "error"; return 0; }
CUresult cuGetErrorString(CUresult error, const char **name) { *name = "error"; return 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  note("{\"call\": \"load\", \"magic\": %u}\n", *(unsigned *)image);
  *module = (CUmodule)image;
  return 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)strdup(name);
  return 0;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  note("{\"call\": \"attribute\", \"which\": %d, \"value\": %d}\n", which, value);
  return 0;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  note("{\"call\": \"tensor_map\", \"type\": %d, \"shape\": [%lu, %lu], \"stride\": %lu, \"box\": [%u, %u], "
       "\"swizzle\": %d, \"misaligned\": %lu}\n",
       type, shape[0], shape[1], strides[0], box[0], box[1], swizzle, (size_t)map % 64);
  map->opaque[0] = ~(size_t)data;
  return 0;
}

// $DRIVER_ARGUMENTS is how many arguments to log, as the first eight bytes of each.
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments, void **extra) {
  note("{\"call\": \"launch\", \"name\": \"%s\", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], "
       "\"shared\": %u, \"attributes\": {",
       (char *)function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
       c->sharedMemBytes);
  for (unsigned i = 0; i < c->numAttrs; i++)
    note("%s\"%d\": %u", i ? ", " : "", c->attrs[i].id, c->attrs[i].value.clusterDim.x);
  note("}, \"arguments\": [");
  for (int i = 0; i < setting("DRIVER_ARGUMENTS", 0); i++) note("%s%ld", i ? ", " : "", *(long *)arguments[i]);
  note("]}\n");
  return 0;
}

int cudaGetDevice(int *device) { STARTS("init"); *device = 0; return 0; }
int cudaGetDeviceCount(int *count) { STARTS("init"); *count = 1; return 0; }
int cudaSetDevice(int device) { STARTS("init"); return 0; }
int cudaDeviceGetAttribute(int *value, int which, int device) { STARTS("init"); return attribute(value, which); }
int cudaMalloc(void **data, size_t size) { return posix_memalign(data, 256, size + 1); }
int cudaMallocHost(void **data, size_t size) { return cudaMalloc(data, size); }
int cudaMemcpyAsync(void *to, void *from, size_t size) { memcpy(to, from, size); return 0; }
SUCCEEDS(cudaStreamBeginCapture) SUCCEEDS(cudaStreamEndCapture) SUCCEEDS(cudaGraphLaunch)
const char *cudaGetErrorName() { return "error"; }
const char *cudaGetErrorString() { return "error"; }
SUCCEEDS(cudaEventCreate) SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaEventElapsedTime) SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventSynchronize) SUCCEEDS(cudaFree) SUCCEEDS(cudaFreeHost) SUCCEEDS(cudaGetDeviceProperties)
SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy) SUCCEEDS(cudaGraphInstantiate)
SUCCEEDS(cudaMemGetInfo) SUCCEEDS(cudaMemcpyPeerAsync) SUCCEEDS(cudaPeekAtLastError) SUCCEEDS(cudaStreamCreate)
SUCCEEDS(cudaStreamCreateWithFlags) SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent)
