// Reads a table of findings from an NVIDIA GPU, waiting only for the kernel that wrote it.
//
// That kernel usually checks the inputs, and so runs first. An ordinary copy would wait for the
// whole call, and leave the card idle until the caller had queued the next.

#include "ffi.h"

void* dlopen(const char*, int);
void* dlsym(void*, const char*);
void* TVMFFIEnvGetStream(int device_type, int device);

enum { LAZY = 1, EVENT_WITHOUT_TIMING = 2, STREAM_NON_BLOCKING = 1 };
enum { MOST_DEVICES = 256, MOST_ENTRIES = 512 };

static int driver_failed(const char* name, int status) {
  char message[128];
  snprintf(message, sizeof message, "%s failed with CUDA error %d.", name, status);
  return fail(message);
}

// Gives the status of a function of the driver, which TVM has loaded by now.
#define DRIVER(name, parameters, ...)                                    \
  __extension__({                                                        \
    static void* _Atomic found;                                          \
    if (!found) found = dlsym(dlopen("libcuda.so.1", LAZY), #name);      \
    const int status = ((int (*)parameters)found)(__VA_ARGS__);          \
    status ? driver_failed(#name, status) : 0;                           \
  })

// (table) -> an event that follows the work queued so far
PACKED(tensorkiln_mark) {
  const struct Tensor* table = arguments[0].tensor;
  void *event, *stream = TVMFFIEnvGetStream(table->device_type, table->device);
  if (DRIVER(cuEventCreate, (void**, unsigned), &event, EVENT_WITHOUT_TIMING)) return -1;
  *result = (struct Any){.type = FFI_INT, .integer = (int64_t)event};
  return DRIVER(cuEventRecord, (void*, void*), event, stream);
}

static int side_stream(int device, void** stream) {
  static void* _Atomic streams[MOST_DEVICES];
  if ((*stream = streams[device])) return 0;
  // Threads that race here each make one, and all but one go unused afterwards.
  if (DRIVER(cuStreamCreate, (void**, unsigned), stream, STREAM_NON_BLOCKING)) return -1;
  streams[device] = *stream;
  return 0;
}

// (table, event, width, messages...)
PACKED(tensorkiln_check_marked) {
  const struct Tensor* table = arguments[0].tensor;
  const size_t size = (size_t)table->shape[0];
  void *event = (void*)arguments[1].integer, *stream;
  int64_t rows[MOST_ENTRIES];
  const int waited = DRIVER(cuEventSynchronize, (void*), event);
  if (DRIVER(cuEventDestroy_v2, (void*), event) || waited) return -1;
  if (size > MOST_ENTRIES || table->device >= MOST_DEVICES) return fail("The checks cannot be read.");
  if (side_stream(table->device, &stream) ||
      DRIVER(cuMemcpyDtoHAsync_v2, (void*, void*, size_t, void*), rows,
             table->data + table->byte_offset, size * sizeof *rows, stream) ||
      DRIVER(cuStreamSynchronize, (void*), stream))
    return -1;
  return tensorkiln_raise_first(rows, size, (size_t)arguments[2].integer, arguments + 3);
}
