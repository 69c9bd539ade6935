// A libamdhip64 for machines with no AMD card, written against HIP's own header.
//
// Its device memory is the host's, and it runs no kernel. It prints each launch, and aborts on what
// the real one would refuse.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) if (!(condition)) fprintf(stderr, "HIP: %s\n", #condition), abort()

static int alive, current;

__attribute__((destructor)) static void check_all_is_freed(void) { REQUIRE(!alive && !current); }
static hipError_t make(void* place, size_t size) { return ++alive, *(void**)place = calloc(1, size), hipSuccess; }
static hipError_t drop(void* object) { return --alive, free(object), hipSuccess; }

hipError_t hipGetDeviceCount(int* count) { return *count = 2, hipSuccess; }
hipError_t hipGetDevice(int* device) { return *device = current, hipSuccess; }
hipError_t hipSetDevice(int device) { return current = device, hipSuccess; }

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  enum { MACHINE_FLAGS = 48, GFX90A = 0x3F };
  REQUIRE(!memcmp(image, "\177ELF", 4));
  return ((const char*)image)[MACHINE_FLAGS] == GFX90A ? make(module, 1) : hipErrorNoBinaryForGpu;
}
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t, const char* name) { return *function = (hipFunction_t)name, hipSuccess; }
hipError_t hipModuleUnload(hipModule_t module) { return drop(module); }

// The tests' kernels take their result first. It gets the number of the device.
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned across,
                                 unsigned down, unsigned deep, unsigned, hipStream_t stream, void** arguments,
                                 void** extra) {
  REQUIRE(stream && !extra && across * down * deep <= 256);
  **(float**)arguments[0] = (float)current;
  printf("%s %u %u\n", (const char*)function, x * y * z, across * down * deep);
  return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) { REQUIRE(flags == hipStreamNonBlocking); return make(stream, 1); }
hipError_t hipStreamDestroy(hipStream_t stream) { return drop(stream); }
hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t, unsigned) { return hipSuccess; }
hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) { return *status = hipStreamCaptureStatusNone, hipSuccess; }
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) { REQUIRE(flags == hipEventDisableTiming); return make(event, 1); }
hipError_t hipEventDestroy(hipEvent_t event) { return drop(event); }
hipError_t hipEventRecord(hipEvent_t, hipStream_t) { return hipSuccess; }
hipError_t hipEventSynchronize(hipEvent_t) { return hipSuccess; }
hipError_t hipMalloc(void** data, size_t size) { return size > 1 << 24 ? hipErrorOutOfMemory : (++alive, *data = aligned_alloc(512, size + 512), hipSuccess); }
hipError_t hipFree(void* data) { return drop(data); }
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, void* from, size_t size, hipStream_t) { return memcpy(to, from, size), hipSuccess; }
hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t size, hipStream_t) { return memcpy(to, from, size), hipSuccess; }
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t size, hipStream_t) { return memcpy(to, from, size), hipSuccess; }
