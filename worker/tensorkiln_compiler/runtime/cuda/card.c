// Opens NVIDIA's driver, and loads the library's code on a card.

#include <dlfcn.h>

#include "api.h"

const Driver DRIVER = {.type = kDLCUDA, .takes_device_tensors = true, .has_graphs = true};
struct CuFunctions cu;

int cu_failed(const char* function, int error) {
  const char* text = NULL;
  cu.cuGetErrorString(error, &text);
  if (error == CU_NOT_INITIALIZED)
    return refuse(TK_DEVICE_ERROR, "CUDA does not work in the child of a process that has used it. "
                  "Load the model after the fork.");
  return refuse(error == CU_OUT_OF_MEMORY ? TK_NO_MEMORY : TK_DEVICE_ERROR,
                "NVIDIA's driver answered %s with: %s (%d).", function, text ? text : "unknown", error);
}

// Under the lock on the list of cards. The driver stays loaded, as it cannot be unloaded safely.
static int open_driver(void) {
  static bool is_open;
  if (is_open) return TK_OK;
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver)
    return refuse(TK_WRONG_HARDWARE, "The library is for an NVIDIA GPU (%s), but NVIDIA's driver does "
                  "not load: %s.", DEVICE_CODE.built_for, dlerror());
  const char* missing = NULL;
#define CU_FIND(name, ...) *(void**)&cu.name = dlsym(driver, #name);
#define CU_NEED(name, ...) if (!cu.name) missing = #name;
  CU_FUNCTIONS(CU_FIND) CU_HOPPER_FUNCTIONS(CU_FIND) CU_FUNCTIONS(CU_NEED)
  if (missing) return refuse(TK_WRONG_HARDWARE, "NVIDIA's driver is too old: it lacks %s.", missing);
  is_open = true;
  return TK_OK;
}

static int attribute_of(int device, int attribute) {
  int value = 0;
  cu.cuDeviceGetAttribute(&value, attribute, device);
  return value;
}

static int architecture_of(int device) {
  return 10 * attribute_of(device, CU_MAJOR) + attribute_of(device, CU_MINOR);
}

static int find_device(int number, int* device) {
  int count = 0;
  const int error = cu.cuInit(0);
  if (error == CU_NOT_INITIALIZED) return cu_failed("cuInit", error);
  if (error || cu.cuDeviceGetCount(&count) || number < 0 || number >= count)
    return refuse(TK_WRONG_HARDWARE, "The library runs on NVIDIA GPU number %d (%s), but %d are visible.",
                  number, DEVICE_CODE.built_for, count);
  if (CU(cuDeviceGet, device, number)) return last_error.status;
  for (const int32_t* refused = DEVICE_CODE.refused; *refused; ++refused)
    if (*refused == architecture_of(*device))
      return refuse(TK_WRONG_HARDWARE, "The library holds code for %s, but this GPU is sm_%d.",
                    DEVICE_CODE.built_for, *refused);
  const int most = attribute_of(*device, CU_MOST_SHARED_BYTES);
  if (DEVICE_CODE.shared_bytes > most)
    return refuse(TK_WRONG_HARDWARE, "The library, built for %s, uses %lld bytes of shared memory in a "
                  "block, but this GPU has %d.", DEVICE_CODE.built_for, (long long)DEVICE_CODE.shared_bytes, most);
  return TK_OK;
}

int card_enter(const Card* card) {
  int mode = CU_CAPTURE_RELAXED;
  cu.cuThreadExchangeStreamCaptureMode(&mode);
  cu.cuCtxPushCurrent_v2(card->context);
  return mode;
}

void card_leave(int capture_mode) {
  cu.cuCtxPopCurrent_v2(&(void*){NULL});
  cu.cuThreadExchangeStreamCaptureMode(&capture_mode);
}

static int load_module(const DeviceModule* module, int device, void** loaded) {
  char* aligned = malloc(module->size);
  if (!aligned) return no_memory(module->size);
  const int error = cu.cuModuleLoadData(loaded, memcpy(aligned, module->code, module->size));
  free(aligned);
  if (!error || error == CU_OUT_OF_MEMORY) return error ? cu_failed("cuModuleLoadData", error) : TK_OK;
  int version = 0;
  cu.cuDriverGetVersion(&version);
  return refuse(TK_WRONG_HARDWARE, "The library's code for %s does not load on this GPU, an sm_%d with a "
                "driver for CUDA %d.%d (error %d). `needs` in tk_manifest() says what it takes.",
                DEVICE_CODE.built_for, architecture_of(device), version / 1000, version % 1000 / 10, error);
}

// All of it now, since loading can wait for every stream.
static int load_code(Card* card, int device) {
  card->modules = calloc((size_t)DEVICE_CODE.module_count + 1, sizeof *card->modules);
  card->kernels = calloc((size_t)DEVICE_CODE.kernel_count + 1, sizeof *card->kernels);
  if (!card->modules || !card->kernels) return no_memory((size_t)DEVICE_CODE.kernel_count * sizeof(CuKernel));
  int status = TK_OK;
  for (int i = 0; !status && i < DEVICE_CODE.module_count; ++i)
    status = load_module(DEVICE_CODE.modules + i, device, card->modules + i);
  for (int i = 0; !status && i < DEVICE_CODE.kernel_count; ++i) {
    const DeviceKernel* kernel = DEVICE_CODE.kernels + i;
    status = CU(cuModuleGetFunction, &card->kernels[i].function, card->modules[kernel->module], kernel->name);
  }
  return status;
}

// A pool's memory is freed in a stream's order. Any other is freed by waiting for the whole card.
static int make_pool(Card* card, int device) {
  if (!attribute_of(device, CU_HAS_POOLS)) return TK_OK;
  const int status = CU(cuMemPoolCreate, &card->pool, &(CuPoolOptions){.kind = 1, .place_kind = 1, .place = device});
  return status ? status : CU(cuMemPoolSetAttribute, card->pool, CU_POOL_MAY_WAIT, &(int){0});
}

int card_open(int number, Card** result) {
  int device = 0, status;
  if ((status = open_driver()) || (status = find_device(number, &device))) return status;
  Card* card = calloc(1, sizeof *card);
  if (!card) return no_memory(sizeof *card);
  // The context that the whole process shares. As with CUDA's own runtime, it lasts to the end.
  if ((status = CU(cuDevicePrimaryCtxRetain, &card->context, device))) return free(card), status;
  const int mode = card_enter(card);
  if (!(status = load_code(card, device))) status = make_pool(card, device);
  card_leave(mode);
  if (status) return card_close(card), status;
  *result = card;
  return TK_OK;
}

void card_close(Card* card) {
  const int mode = card_enter(card);
  for (int i = 0; card->modules && card->modules[i]; ++i) cu.cuModuleUnload(card->modules[i]);
  if (card->pool) cu.cuMemPoolDestroy(card->pool);
  card_leave(mode);
  free(card->modules);
  free(card->kernels);
  free(card);
}

size_t card_largest_tensor(const Card* card) { return (void)card, SIZE_MAX; }
