// The tables that describe a library's GPU code. packaging/entry/device_tables.py writes them as C.

#pragma once

#include "../ffi.h"

// How a kernel takes an argument.
enum Passing { PASS_POINTER, PASS_INT64, PASS_INT32, PASS_FLOAT64, PASS_FLOAT32, PASS_TENSOR_MAP };
// The sizes of a launch. The first three have an x, a y and a z.
enum Extent { GRID = 0, BLOCK = 3, CLUSTER = 6, SHARED_BYTES = 9, EXTENT_COUNT };

// What a driver loads at once. It may lie at any address.
typedef struct { const char* code; size_t size; } DeviceModule;

// The host's side of a kernel passes it its arguments, and then its extents.
typedef struct {
  const char* name;
  int32_t module, argument_count, extent_count;
  int32_t overlaps;  // Whether it may start before the kernel in front of it has ended.
  const unsigned char *passing, *extents;
  void* _Atomic in_tvm;
} DeviceKernel;

typedef struct {
  const DeviceModule* modules;
  DeviceKernel* kernels;  // By name.
  int32_t module_count, kernel_count;
  int32_t latch;  // The kernel that keeps a finding for the host, or -1.
  int32_t pick;   // The one that picks a language model's tokens, or -1.
  const char* built_for;
  // Cards that the code is known not to suit, by their architecture's number. 0 ends the list.
  const int32_t* refused;
  int64_t shared_bytes, threads;  // The most that a block uses.
  size_t largest_weight;          // In bytes.
} DeviceCode;

extern const DeviceCode tensorkiln_device_code;
#define DEVICE_CODE tensorkiln_device_code
