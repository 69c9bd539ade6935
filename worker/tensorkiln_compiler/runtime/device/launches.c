// How the host's side of a kernel starts it on the GPU.
//
// TVM generates that side. It looks each kernel up by name, and calls it, through three slots. They
// are defined here and hidden, so TVM does not fill them. Under TVM's `main`, calls are passed on.

#include <dlfcn.h>

#include "device.h"

typedef int Initialize(void** handle);
typedef int LookUp(void* library, const char* name, void** handle);
typedef int CallPacked(void* handle, const struct Any* arguments, int32_t count, struct Any* result);

TK_EXPORT __attribute__((weak)) void* __tvm_ffi__library_ctx;

static DeviceKernel helpers[] = {{.name = "__tvm_set_device", .module = -1},
                                 {.name = "runtime.cuTensorMapEncodeTiled", .module = -1}};
static _Thread_local int tvm_device;
static _Thread_local Kept* kept_for_tvm;

static void* of_tvm(const char* name) { return dlsym(RTLD_DEFAULT, name); }

static int initialize_once(void** handle, Initialize* initialize) {
  if (__atomic_load_n(handle, __ATOMIC_ACQUIRE)) return 0;
  void* found;
  if (initialize(&found)) return -1;
  __atomic_store_n(handle, found, __ATOMIC_RELEASE);
  return 0;
}

static int by_name(const void* name, const void* kernel) {
  return strcmp(name, ((const DeviceKernel*)kernel)->name);
}

static int look_up_kernel(void* library, const char* name, void** handle) {
  (void)library;
  *handle = bsearch(name, DEVICE_CODE.kernels, (size_t)DEVICE_CODE.kernel_count, sizeof *helpers, by_name);
  if (!*handle) *handle = bsearch(name, helpers, sizeof helpers / sizeof *helpers, sizeof *helpers, by_name);
  return *handle ? 0 : fail("The library calls a kernel that it does not hold.");
}

static int call_in_tvm(DeviceKernel* kernel, const struct Any* arguments, int32_t count, struct Any* result) {
  static CallPacked* _Atomic call;
  if (kernel == helpers) tvm_device = (int)arguments[1].integer;
  if (!kernel->in_tvm) {
    LookUp* look_up = (LookUp*)of_tvm("TVMFFIEnvModLookupFromImports");
    void* handle;
    if (look_up(__tvm_ffi__library_ctx, kernel->name, &handle)) return -1;
    call = (CallPacked*)of_tvm("TVMFFIFunctionCall");
    kernel->in_tvm = handle;
  }
  return call(kernel->in_tvm, arguments, count, result);
}

// TVM would start one block, which has nothing to read.
static bool is_empty(const DeviceKernel* kernel, const struct Any* arguments) {
  for (int i = 0; i < kernel->extent_count; ++i)
    if (kernel->extents[i] != SHARED_BYTES && arguments[kernel->argument_count + i].integer <= 0) return true;
  return false;
}

static int launch_kernel(Device* device, const DeviceKernel* kernel, const struct Any* given) {
  const int count = kernel->argument_count;
  void* arguments[count + 1];
  float narrowed[count + 1];
  for (int i = 0; i < count; ++i) {
    // An int32 is the first bytes of an int64.
    arguments[i] = kernel->passing[i] == PASS_TENSOR_MAP ? given[i].pointer : (void*)&given[i].integer;
    if (kernel->passing[i] == PASS_FLOAT32) narrowed[i] = (float)given[i].real, arguments[i] = narrowed + i;
  }
  KernelLaunch launch = {(int)(kernel - DEVICE_CODE.kernels), arguments, {1, 1, 1, 1, 1, 1, 1, 1, 1, 0}};
  for (int i = 0; i < kernel->extent_count; ++i) {
    if (given[count + i].integer > INT32_MAX)
      return refuse(TK_FAULT, "With these inputs, the kernel %s is too large to launch.", kernel->name);
    launch.extents[kernel->extents[i]] = (uint32_t)given[count + i].integer;
  }
  ++device->launches;
  return queue_launch(device->queue, &launch);
}

static int call_kernel(void* handle, const struct Any* arguments, int32_t count, struct Any* result) {
  DeviceKernel* kernel = handle;
  if (is_empty(kernel, arguments)) return 0;
  if (!current_team) return call_in_tvm(kernel, arguments, count, result);
  if (kernel->module >= 0) return launch_kernel(current_team->device, kernel, arguments) ? -1 : 0;
  Packed* helper = kernel == helpers ? NULL : driver_function(kernel->name);
  return helper && helper(NULL, arguments, count, result) ? -1 : 0;
}

#pragma GCC visibility push(hidden)
int (*__TVMFFIHandleInitOnce)(void**, Initialize*) = initialize_once;
LookUp* __TVMFFIEnvModLookupFromImports = look_up_kernel;
CallPacked* __TVMFFIFunctionCall = call_kernel;
#pragma GCC visibility pop

Surroundings tensorkiln_surroundings(void) {
  if (!current_team) {
    void* (*stream_of)(int, int) = (void* (*)(int, int))of_tvm("TVMFFIEnvGetStream");
    return (Surroundings){DRIVER.type, tvm_device, stream_of(DRIVER.type, tvm_device), &kept_for_tvm};
  }
  Device* device = current_team->device;
  ++device->launches;
  return (Surroundings){DRIVER.type, device->number, queue_stream(device->queue), &device->kept};
}

void drop_kept(Kept** list) {
  for (Kept* kept; (kept = *list); free(kept)) {
    *list = kept->next;
    kept->drop(kept);
  }
}
