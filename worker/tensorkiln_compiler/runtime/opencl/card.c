// Opens the system's OpenCL loader, and chooses a device.

#include <dlfcn.h>

#include "api.h"

enum { MOST_PLATFORMS = 16, MOST_DEVICES = 64 };

const Driver DRIVER = {.type = kDLOpenCL};
struct ClFunctions cl;

int cl_status(const char* function, int error) {
  if (!error) return TK_OK;
  if (error == CL_NO_DEVICE_MEMORY || error == CL_NO_HOST_MEMORY)
    return refuse(TK_NO_MEMORY, "The OpenCL device refused memory, in %s.", function);
  return refuse(TK_DEVICE_ERROR, "OpenCL's driver answered %s with the error %d.", function, error);
}

// Under the lock on the list of cards.
static int open_loader(void) {
  static bool is_open;
  if (is_open) return TK_OK;
  void* loader = dlopen("libOpenCL.so.1", RTLD_NOW);
  if (!loader)
    return refuse(TK_WRONG_HARDWARE, "OpenCL's loader, libOpenCL.so.1, is not installed. On Debian or Ubuntu, "
                  "`apt install ocl-icd-libopencl1`.");
#define CL_FIND(result, name, ...)               \
  if (!(*(void**)&cl.name = dlsym(loader, #name))) \
    return refuse(TK_WRONG_HARDWARE, "OpenCL's loader lacks %s.", #name);
  CL_FUNCTIONS(CL_FIND)
  is_open = true;
  return TK_OK;
}

// Cards come before CPUs, as in tensorkiln/targets/probe/other_drivers.py.
static int find_device(int number, void** device) {
  void *platforms[MOST_PLATFORMS], *devices[MOST_DEVICES];
  unsigned platform_count = 0, count = 0;
  cl.clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count);
  for (int on_cpu = 0; on_cpu < 2; ++on_cpu)
    for (unsigned i = 0, found; i < platform_count && i < MOST_PLATFORMS && count < MOST_DEVICES; ++i)
      if (!cl.clGetDeviceIDs(platforms[i], on_cpu ? CL_CPU : CL_GPU | CL_ACCELERATOR, MOST_DEVICES - count,
                             devices + count, &found))
        count += found < MOST_DEVICES - count ? found : MOST_DEVICES - count;
  if (number < 0 || (unsigned)number >= count)
    return refuse(TK_WRONG_HARDWARE, "The library runs on OpenCL device number %d, but %u are visible. A driver "
                  "names itself in a file in /etc/OpenCL/vendors.", number, count);
  *device = devices[number];
  return TK_OK;
}

static bool code_mentions(const char* word) {
  for (const DeviceModule* each = DEVICE_CODE.modules; each < DEVICE_CODE.modules + DEVICE_CODE.module_count; ++each)
    if (memmem(each->code, each->size, word, strlen(word))) return true;
  return false;
}

static int check_limits(const Card* card) {
  size_t size = 0;
  cl.clGetDeviceInfo(card->device, CL_EXTENSIONS, 0, NULL, &size);
  char* extensions = calloc(size + 1, 1);
  if (!extensions) return no_memory(size);
  cl.clGetDeviceInfo(card->device, CL_EXTENSIONS, size, extensions, NULL);
  const char* lacking = NULL;
  if (code_mentions("cl_khr_fp16") && !strstr(extensions, "cl_khr_fp16")) lacking = "float16 (cl_khr_fp16)";
  if (code_mentions("cl_khr_fp64") && !strstr(extensions, "cl_khr_fp64")) lacking = "float64 (cl_khr_fp64)";
  free(extensions);
  if (lacking)
    return refuse(TK_WRONG_HARDWARE, "The library computes in %s, which the OpenCL device %s lacks. Build the "
                  "model in float32.", lacking, card->name);
  uint64_t shared = 0;
  cl.clGetDeviceInfo(card->device, CL_MOST_SHARED_BYTES, sizeof shared, &shared, NULL);
  if ((uint64_t)DEVICE_CODE.shared_bytes > shared)
    return refuse(TK_WRONG_HARDWARE, "The OpenCL device %s has too little local memory. Build with "
                  "\"max_shared_memory_per_block\": %llu in the target.", card->name, (unsigned long long)shared);
  return TK_OK;
}

int card_open(int number, Card** result) {
  Card* card = calloc(1, sizeof *card);
  if (!card) return no_memory(sizeof *card);
  int error = 0, status;
  if (!(status = open_loader()) && !(status = find_device(number, &card->device))) {
    cl.clGetDeviceInfo(card->device, CL_NAME, sizeof card->name - 1, card->name, NULL);
    cl.clGetDeviceInfo(card->device, CL_MOST_BYTES, sizeof card->most_bytes, &card->most_bytes, NULL);
    if (!(status = check_limits(card))) card->context = cl.clCreateContext(NULL, 1, &card->device, NULL, NULL, &error);
  }
  if (status || (status = cl_status("clCreateContext", error)) ||
      (DEVICE_CODE.module_count && (status = build_program(card))))
    return card_close(card), status;
  *result = card;
  return TK_OK;
}

void card_close(Card* card) {
  if (card->program) cl.clReleaseProgram(card->program);
  if (card->context) cl.clReleaseContext(card->context);
  free(card);
}

size_t card_largest_tensor(const Card* card) { return card->most_bytes; }
