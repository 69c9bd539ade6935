// A libcuda.so.1 for machines with no GPU, written against NVIDIA's own header.
//
// Its device memory is the host's, and it runs no kernel. It aborts on what the real driver would
// refuse, and counts what is alive. It has only functions that the driver of CUDA 12.0 has.
#include <cuda.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) if (!(condition)) fprintf(stderr, "libcuda: %s\n", #condition), abort()
#define IN_CONTEXT REQUIRE(depth > 0 && mode == CU_STREAM_CAPTURE_MODE_RELAXED)

struct CUgraph_st { int launches; };
struct CUstream_st { CUgraph recording; };

// A test reads and sets these.
_Atomic long alive, bytes, allocations, graphs, graph_launches, kernel_launches, kernels_run, waits, bytes_to_host;
long most_bytes = 1L << 30;
int architecture = 90, cards = 1, has_pools = 1;
// If it is set, it gets each launch that is not recorded.
void (*on_launch)(const char* name, unsigned blocks, unsigned threads, unsigned shared, void** arguments);

static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode mode;

static void add(_Atomic long* count, long more) { *count += more; }
static CUresult make(void* place, size_t size) { return add(&alive, 1), *(void**)place = calloc(1, size), CUDA_SUCCESS; }
static CUresult drop(void* object) { return add(&alive, -1), free(object), CUDA_SUCCESS; }
static CUgraph recording(CUstream stream) { return stream ? stream->recording : NULL; }

CUresult cuInit(unsigned) { return cards ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return *version = 12000, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "refused", CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = cards, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int, CUdevice) { return strcpy(name, "a stand-in"), CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { return *size = most_bytes, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = (CUcontext)&cards, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext) { return ++depth, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { REQUIRE(depth-- > 0); return CUDA_SUCCESS; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* other) {
  const CUstreamCaptureMode old = mode;
  return mode = *other, *other = old, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = architecture / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = architecture % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = 227 << 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return *value = has_pools, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 132, CUDA_SUCCESS;
    default: abort();
  }
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  REQUIRE((size_t)image % 8 == 0 && (!memcmp(image, "\177ELF", 4) || *(const unsigned*)image == 0xBA55ED50));
  return make(module, 1);
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) { return *function = (CUfunction)name, CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return drop(module); }

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute attribute, int) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned across, unsigned down,
                        unsigned deep, unsigned shared, CUstream stream, void** arguments, void**) {
  IN_CONTEXT;
  REQUIRE(x && y && z && across && down && deep && across * down * deep <= 1024);
  if (recording(stream)) ++recording(stream)->launches;
  else add(&kernel_launches, 1), add(&kernels_run, 1);
  if (on_launch && !recording(stream)) on_launch((const char*)function, x, across, shared, arguments);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void** extra) {
  for (const CUlaunchAttribute* each = c->attrs; each < c->attrs + c->numAttrs; ++each)
    REQUIRE(each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
                ? c->gridDimX % each->value.clusterDim.x == 0
                : each->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  REQUIRE(type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank >= 2 && rank <= 5 && (size_t)data % 16 == 0);
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    REQUIRE(sizes[axis] && box[axis] && box[axis] <= 256 && steps[axis] == 1);
    REQUIRE(!axis || strides[axis - 1] % 16 == 0);
  }
  REQUIRE(strides[0] == 2 * sizes[0] && swizzle != CU_TENSOR_MAP_SWIZZLE_NONE && 2 * box[0] == 16u << swizzle);
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream, CUhostFn, void*) { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream* stream, unsigned flags) { REQUIRE(flags == CU_STREAM_NON_BLOCKING); return make(stream, sizeof **stream); }
CUresult cuStreamDestroy(CUstream stream) { return drop(stream); }
CUresult cuStreamSynchronize(CUstream stream) { REQUIRE(!recording(stream)); return add(&waits, 1), CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream stream, CUevent, unsigned) { REQUIRE(!recording(stream)); return CUDA_SUCCESS; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) { return *status = !!recording(stream), CUDA_SUCCESS; }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) { return make(&stream->recording, sizeof(struct CUgraph_st)); }
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) { return *graph = stream->recording, stream->recording = NULL, CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent* event, unsigned) { return make(event, 1); }
CUresult cuEventDestroy(CUevent event) { return drop(event); }
CUresult cuEventRecord(CUevent, CUstream stream) { REQUIRE(!recording(stream)); return CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent) { return add(&waits, 1), CUDA_SUCCESS; }
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) { return *milliseconds = 0.002f, CUDA_SUCCESS; }

CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) {
  add(&graphs, 1), make(ready, sizeof *graph);
  return *(CUgraph)*ready = *graph, CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) { return drop(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return add(&graphs, -1), drop(graph); }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  REQUIRE(!recording(stream));
  return add(&graph_launches, 1), add(&kernels_run, ((CUgraph)graph)->launches), CUDA_SUCCESS;
}

enum { HEAD = 512 };

CUresult cuMemAlloc(CUdeviceptr* data, size_t size) {
  IN_CONTEXT;
  if (bytes + (long)size > most_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  char* memory = aligned_alloc(HEAD, (size / HEAD + 2) * HEAD);
  *(size_t*)memset(memory, 0, HEAD + size) = size;
  return add(&alive, 1), add(&allocations, 1), add(&bytes, size), *data = (CUdeviceptr)(memory + HEAD), CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr data) { return add(&bytes, -*(long*)(data - HEAD)), drop((void*)(data - HEAD)); }

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* options) {
  REQUIRE(options->allocType == CU_MEM_ALLOCATION_TYPE_PINNED && options->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  REQUIRE(!options->handleTypes && !options->reserved[sizeof options->reserved - 1]);
  return make(pool, 1);
}
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void*) {
  REQUIRE(attribute == CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES);
  return CUDA_SUCCESS;
}
CUresult cuMemPoolDestroy(CUmemoryPool pool) { return drop(pool); }
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* data, size_t size, CUmemoryPool, CUstream stream) { REQUIRE(!recording(stream)); return cuMemAlloc(data, size); }
CUresult cuMemFreeAsync(CUdeviceptr data, CUstream stream) { REQUIRE(!recording(stream)); return cuMemFree(data); }
CUresult cuMemHostAlloc(void** data, size_t size, unsigned flags) { REQUIRE(flags == CU_MEMHOSTALLOC_DEVICEMAP); return make(data, size); }
CUresult cuMemFreeHost(void* data) { return drop(data); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream) { return memcpy((void*)to, from, size), CUDA_SUCCESS; }
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream) { return add(&bytes_to_host, size), memcpy(to, (void*)from, size), CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) { return memcpy(to, (void*)from, size), CUDA_SUCCESS; }
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream) { return memcpy((void*)to, (void*)from, size), CUDA_SUCCESS; }
