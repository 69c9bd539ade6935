// AMD's GPUs, through HIP's module API.

#include <dlfcn.h>

#include "../device/driver.h"

enum { HIP_OUT_OF_MEMORY = 2, HIP_STREAM_NON_BLOCKING = 1, HIP_EVENT_WITHOUT_TIMING = 2 };

#define HIP_FUNCTIONS(X)                                                                     \
  X(hipGetDeviceCount, int*)                                                                 \
  X(hipGetDevice, int*)                                                                      \
  X(hipSetDevice, int)                                                                       \
  X(hipModuleLoadData, void**, const void*)                                                  \
  X(hipModuleGetFunction, void**, void*, const char*)                                        \
  X(hipModuleUnload, void*)                                                                  \
  X(hipModuleLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, void*, void**, void**)                                                         \
  X(hipStreamCreateWithFlags, void**, unsigned)                                              \
  X(hipStreamDestroy, void*)                                                                 \
  X(hipStreamSynchronize, void*)                                                             \
  X(hipStreamWaitEvent, void*, void*, unsigned)                                              \
  X(hipStreamIsCapturing, void*, int*)                                                       \
  X(hipEventCreateWithFlags, void**, unsigned)                                               \
  X(hipEventDestroy, void*)                                                                  \
  X(hipEventRecord, void*, void*)                                                            \
  X(hipEventSynchronize, void*)                                                              \
  X(hipMalloc, char**, size_t)                                                               \
  X(hipFree, char*)                                                                          \
  X(hipMemcpyHtoDAsync, char*, const void*, size_t, void*)                                   \
  X(hipMemcpyDtoHAsync, void*, const char*, size_t, void*)                                   \
  X(hipMemcpyDtoDAsync, char*, const char*, size_t, void*)

#define HIP_DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct { HIP_FUNCTIONS(HIP_DECLARE) } hip;

static int hip_status(const char* function, int error) {
  if (!error) return TK_OK;
  if (error == HIP_OUT_OF_MEMORY) return refuse(TK_NO_MEMORY, "The GPU refused memory, in %s.", function);
  return refuse(TK_DEVICE_ERROR, "HIP answered %s with the error %d.", function, error);
}
#define HIP(name, ...) hip_status(#name, hip.name(__VA_ARGS__))

const Driver DRIVER = {.type = kDLROCM, .takes_device_tensors = true};

struct Card {
  int number;
  void **modules, **functions;
};

struct Queue {
  Card* card;
  void *own_stream, *stream;
  void* ended;  // An event after all earlier work, on whichever stream.
  int callers_device;
  double* marks;
  int mark_count;
};

#include "../portable/simple_queue.h"

// Under the lock on the list of cards.
static int open_hip(void) {
  static bool is_open;
  static const char* const files[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5",
                                      "/opt/rocm/lib/libamdhip64.so"};
  void* library = NULL;
  // The one that the process has comes first, as its streams and memory are that one's.
  for (int loading = 0; !is_open && loading < 2; ++loading)
    for (size_t i = 0; !library && i < sizeof files / sizeof *files; ++i)
      library = dlopen(files[i], RTLD_NOW | (loading ? 0 : RTLD_NOLOAD));
  if (is_open) return TK_OK;
  if (!library) return refuse(TK_WRONG_HARDWARE, "ROCm's HIP runtime, libamdhip64.so, is not installed.");
#define HIP_FIND(name, ...) \
  if (!(*(void**)&hip.name = dlsym(library, #name))) return refuse(TK_WRONG_HARDWARE, "HIP lacks %s.", #name);
  HIP_FUNCTIONS(HIP_FIND)
  is_open = true;
  return TK_OK;
}

// Makes it this thread's device, and gives the one that was.
static int switch_device(int number) {
  int before = number;
  hip.hipGetDevice(&before);
  if (before != number) hip.hipSetDevice(number);
  return before;
}

static int load_code(Card* card) {
  card->modules = calloc((size_t)DEVICE_CODE.module_count + 1, sizeof(void*));
  card->functions = calloc((size_t)DEVICE_CODE.kernel_count + 1, sizeof(void*));
  if (!card->modules || !card->functions) return no_memory((size_t)DEVICE_CODE.kernel_count * sizeof(void*));
  for (int i = 0; i < DEVICE_CODE.module_count; ++i) {
    const DeviceModule* module = DEVICE_CODE.modules + i;
    char* aligned = malloc(module->size);
    if (!aligned) return no_memory(module->size);
    const int error = hip.hipModuleLoadData(card->modules + i, memcpy(aligned, module->code, module->size));
    free(aligned);
    if (error == HIP_OUT_OF_MEMORY) return hip_status("hipModuleLoadData", error);
    if (error)
      return refuse(TK_WRONG_HARDWARE, "The library's code for %s does not load on this GPU (error %d). `rocminfo` "
                    "prints the architecture to build for.", DEVICE_CODE.built_for, error);
  }
  for (int i = 0; i < DEVICE_CODE.kernel_count; ++i) {
    const DeviceKernel* kernel = DEVICE_CODE.kernels + i;
    if (HIP(hipModuleGetFunction, card->functions + i, card->modules[kernel->module], kernel->name))
      return last_error.status;
  }
  return TK_OK;
}

int card_open(int number, Card** result) {
  int count = 0, status = open_hip();
  if (status) return status;
  if (hip.hipGetDeviceCount(&count) || number < 0 || number >= count)
    return refuse(TK_WRONG_HARDWARE, "The library runs on AMD GPU number %d (%s), but %d are visible.", number,
                  DEVICE_CODE.built_for, count);
  Card* card = calloc(1, sizeof *card);
  if (!card) return no_memory(sizeof *card);
  const int before = switch_device(card->number = number);
  status = load_code(card);
  switch_device(before);
  if (status) return card_close(card), status;
  *result = card;
  return TK_OK;
}

void card_close(Card* card) {
  for (int i = 0; card->modules && card->modules[i]; ++i) hip.hipModuleUnload(card->modules[i]);
  free(card->modules);
  free(card->functions);
  free(card);
}

size_t card_largest_tensor(const Card* card) { return (void)card, SIZE_MAX; }

int queue_open(Card* card, Queue** result) {
  Queue* queue = calloc(1, sizeof *queue);
  if (!queue) return no_memory(sizeof *queue);
  const int before = switch_device((queue->card = card)->number);
  int status = HIP(hipStreamCreateWithFlags, &queue->own_stream, HIP_STREAM_NON_BLOCKING);
  if (!status) status = HIP(hipEventCreateWithFlags, &queue->ended, HIP_EVENT_WITHOUT_TIMING);
  switch_device(before);
  if (status) return queue_close(queue), status;
  *result = queue;
  return TK_OK;
}

void queue_close(Queue* queue) {
  if (queue->ended) hip.hipEventDestroy(queue->ended);
  if (queue->own_stream) hip.hipStreamDestroy(queue->own_stream);
  free(queue->marks);
  free(queue);
}

int queue_enter(Queue* queue, void* stream, bool on_own_stream, bool* captured) {
  queue->callers_device = switch_device(queue->card->number);
  queue->stream = queue->own_stream, *captured = false;
  int state = 0;
  if (!on_own_stream && HIP(hipStreamIsCapturing, stream, &state)) return last_error.status;
  if (state) return refuse(TK_BAD_ARGUMENT, "On an AMD GPU, a call cannot be captured into a graph.");
  if (!on_own_stream) queue->stream = stream;
  return HIP(hipStreamWaitEvent, queue->stream, queue->ended, 0);
}

int queue_leave(Queue* queue) {
  const int status = HIP(hipEventRecord, queue->ended, queue->stream);
  switch_device(queue->callers_device);
  return status;
}

int queue_wait(Queue* queue) { return HIP(hipStreamSynchronize, queue->stream); }
int queue_wait_for_calls(Queue* queue) { return HIP(hipEventSynchronize, queue->ended); }
void* queue_stream(const Queue* queue) { return queue->stream; }

char* queue_allocate(Queue* queue, size_t size) {
  char* data;
  return (void)queue, HIP(hipMalloc, &data, size) ? NULL : data;
}

void queue_free(Queue* queue, char* data) {
  hip.hipStreamSynchronize(queue->stream);
  hip.hipFree(data);
}

int queue_copy(Queue* queue, char* to, const char* from, size_t size, enum Way way) {
  if (way == TO_HOST) return HIP(hipMemcpyDtoHAsync, to, from, size, queue->stream);
  if (way == WITHIN_DEVICE) return HIP(hipMemcpyDtoDAsync, to, from, size, queue->stream);
  // HIP does not promise to have read the host's memory when it returns.
  return HIP(hipMemcpyHtoDAsync, to, from, size, queue->stream) ? last_error.status : queue_wait(queue);
}

int queue_launch(Queue* queue, const KernelLaunch* launch) {
  const uint32_t *grid = launch->extents + GRID, *block = launch->extents + BLOCK;
  return HIP(hipModuleLaunchKernel, queue->card->functions[launch->kernel], grid[0], grid[1], grid[2], block[0],
             block[1], block[2], launch->extents[SHARED_BYTES], queue->stream, launch->arguments, NULL);
}
