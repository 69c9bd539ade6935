// The part of OpenCL 1.2 that the runtime uses.

#pragma once

#include "../device/driver.h"

enum {
  CL_CPU = 2, CL_GPU = 4, CL_ACCELERATOR = 8, CL_READ_WRITE = 1, CL_EXACT_DIVISION = 1 << 7,
  CL_MOST_THREADS = 0x1004, CL_MOST_BYTES = 0x1010, CL_FLOAT_FEATURES = 0x101B, CL_MOST_SHARED_BYTES = 0x1023,
  CL_NAME = 0x102B, CL_DRIVER = 0x102D, CL_EXTENSIONS = 0x1030,
  CL_BINARY_SIZES = 0x1165, CL_BINARIES = 0x1166, CL_BUILD_LOG = 0x1183,
  CL_NO_DEVICE_MEMORY = -4, CL_NO_HOST_MEMORY = -6, CL_BAD_GROUP_SIZE = -54, CL_BAD_ITEM_SIZE = -55,
};

#define CL_FUNCTIONS(X)                                                                                   \
  X(int, clGetPlatformIDs, unsigned, void**, unsigned*)                                                   \
  X(int, clGetDeviceIDs, void*, uint64_t, unsigned, void**, unsigned*)                                    \
  X(int, clGetDeviceInfo, void*, unsigned, size_t, void*, size_t*)                                        \
  X(void*, clCreateContext, void*, unsigned, void**, void*, void*, int*)                                  \
  X(int, clReleaseContext, void*)                                                                         \
  X(void*, clCreateProgramWithSource, void*, unsigned, const char**, const size_t*, int*)                 \
  X(void*, clCreateProgramWithBinary, void*, unsigned, void**, const size_t*, const char**, int*, int*)   \
  X(int, clBuildProgram, void*, unsigned, void**, const char*, void*, void*)                              \
  X(int, clGetProgramInfo, void*, unsigned, size_t, void*, size_t*)                                       \
  X(int, clGetProgramBuildInfo, void*, void*, unsigned, size_t, void*, size_t*)                           \
  X(int, clReleaseProgram, void*)                                                                         \
  X(void*, clCreateKernel, void*, const char*, int*)                                                      \
  X(int, clSetKernelArg, void*, unsigned, size_t, const void*)                                            \
  X(int, clReleaseKernel, void*)                                                                          \
  X(void*, clCreateCommandQueue, void*, void*, uint64_t, int*)                                            \
  X(int, clFinish, void*)                                                                                 \
  X(int, clReleaseCommandQueue, void*)                                                                    \
  X(void*, clCreateBuffer, void*, uint64_t, size_t, void*, int*)                                          \
  X(int, clReleaseMemObject, void*)                                                                       \
  X(int, clEnqueueWriteBuffer, void*, void*, unsigned, size_t, size_t, const void*, unsigned, void*, void*) \
  X(int, clEnqueueReadBuffer, void*, void*, unsigned, size_t, size_t, void*, unsigned, void*, void*)      \
  X(int, clEnqueueCopyBuffer, void*, void*, void*, size_t, size_t, size_t, unsigned, void*, void*)        \
  X(int, clEnqueueNDRangeKernel, void*, void*, unsigned, void*, const size_t*, const size_t*, unsigned, void*, void*)

#define CL_DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
extern struct ClFunctions { CL_FUNCTIONS(CL_DECLARE) } cl;

// Gives the TkStatus of a function's result, with any error noted.
int cl_status(const char* function, int error);
#define CL(name, ...) cl_status(#name, cl.name(__VA_ARGS__))

struct Card {
  void *device, *context, *program;
  char name[256];
  uint64_t most_bytes;
};

// program.c: sets the card's `program`.
int build_program(Card* card);
