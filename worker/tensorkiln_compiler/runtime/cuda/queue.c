// One model's work on an NVIDIA GPU: streams, memory, launches and graphs.

#include <time.h>

#include "api.h"

enum { USUAL_SHARED_BYTES = 48 << 10, MOST_TENSOR_MAP_AXES = 5, HEAD_START_NANOSECONDS = 2000000 };

struct Queue {
  Card* card;
  void* own_stream;
  void* stream;        // Where work goes now.
  void* outer_stream;  // Where it went before `graph_begin`.
  void* ended;         // An event after all earlier work, on whichever stream.
  bool is_captured;
  int capture_mode;
  void* latch;
  void** marks;
  int mark_count;
};

int queue_open(Card* card, Queue** result) {
  Queue* queue = calloc(1, sizeof *queue);
  if (!queue) return no_memory(sizeof *queue);
  const int mode = card_enter(queue->card = card);
  const size_t latch_bytes = LATCH_WORDS * sizeof(int64_t);
  int status = CU(cuStreamCreate, &queue->own_stream, CU_STREAM_NON_BLOCKING);
  if (!status) status = CU(cuEventCreate, &queue->ended, CU_EVENT_WITHOUT_TIMING);
  if (!status && (DEVICE_CODE.latch >= 0 || DEVICE_CODE.pick >= 0) &&
      !(status = CU(cuMemHostAlloc, &queue->latch, latch_bytes, CU_HOST_MEMORY_MAPPED)))
    memset(queue->latch, 0, latch_bytes);
  card_leave(mode);
  if (status) return queue_close(queue), status;
  *result = queue;
  return TK_OK;
}

void queue_close(Queue* queue) {
  const int mode = card_enter(queue->card);
  for (int i = 0; i < queue->mark_count; ++i) cu.cuEventDestroy_v2(queue->marks[i]);
  if (queue->latch) cu.cuMemFreeHost(queue->latch);
  if (queue->ended) cu.cuEventDestroy_v2(queue->ended);
  if (queue->own_stream) cu.cuStreamDestroy_v2(queue->own_stream);
  card_leave(mode);
  free(queue->marks);
  free(queue);
}

int queue_enter(Queue* queue, void* stream, bool on_own_stream, bool* captured) {
  queue->capture_mode = card_enter(queue->card);
  queue->stream = on_own_stream ? queue->own_stream : stream;
  int state = 0;
  const int status = on_own_stream ? TK_OK : CU(cuStreamIsCapturing, stream, &state);
  *captured = queue->is_captured = state;
  if (status) return queue->stream = queue->own_stream, status;
  // A graph cannot wait for an event from outside it.
  return state ? CU(cuEventSynchronize, queue->ended) : CU(cuStreamWaitEvent, queue->stream, queue->ended, 0);
}

int queue_leave(Queue* queue) {
  const int status = queue->is_captured ? TK_OK : CU(cuEventRecord, queue->ended, queue->stream);
  card_leave(queue->capture_mode);
  return status;
}

int queue_wait(Queue* queue) { return CU(cuStreamSynchronize, queue->stream); }

int queue_wait_for_calls(Queue* queue) {
  const int mode = card_enter(queue->card), status = CU(cuEventSynchronize, queue->ended);
  card_leave(mode);
  return status;
}

void* queue_stream(const Queue* queue) { return queue->stream; }
volatile int64_t* queue_latch(const Queue* queue) { return queue->latch; }

char* queue_allocate(Queue* queue, size_t size) {
  char* data = NULL;
  void* pool = queue->card->pool;
  // On a stream that is captured, the memory would belong to the graph.
  void* stream = queue->is_captured ? queue->own_stream : queue->stream;
  const int error = pool ? cu.cuMemAllocFromPoolAsync(&data, size, pool, stream) : cu.cuMemAlloc_v2(&data, size);
  if (error == CU_OUT_OF_MEMORY) return refuse(TK_NO_MEMORY, "The GPU refused %zu bytes of memory.", size), NULL;
  if (error) return cu_failed("cuMemAlloc", error), NULL;
  if (queue->is_captured) cu.cuStreamSynchronize(queue->own_stream);
  return data;
}

void queue_free(Queue* queue, char* data) {
  if (queue->card->pool) {
    cu.cuMemFreeAsync(data, queue->stream);
  } else {
    cu.cuStreamSynchronize(queue->stream);
    cu.cuMemFree_v2(data);
  }
}

int queue_copy(Queue* queue, char* to, const char* from, size_t size, enum Way way) {
  if (way == TO_DEVICE) return CU(cuMemcpyHtoDAsync_v2, to, from, size, queue->stream);
  if (way == TO_HOST) return CU(cuMemcpyDtoHAsync_v2, to, from, size, queue->stream);
  return CU(cuMemcpyDtoDAsync_v2, to, from, size, queue->stream);
}

int queue_launch(Queue* queue, const KernelLaunch* launch) {
  CuKernel* kernel = queue->card->kernels + launch->kernel;
  const uint32_t *grid = launch->extents + GRID, *block = launch->extents + BLOCK;
  const uint32_t *cluster = launch->extents + CLUSTER, shared = launch->extents[SHARED_BYTES];
  if (shared >= USUAL_SHARED_BYTES && shared > kernel->allowed_shared_bytes) {
    if (CU(cuFuncSetAttribute, kernel->function, CU_ALLOW_SHARED_BYTES, (int)shared)) return last_error.status;
    kernel->allowed_shared_bytes = shared;
  }
  CuLaunchAttribute attributes[2];
  unsigned count = 0;
  if (cluster[0] * cluster[1] * cluster[2] > 1)
    attributes[count++] = (CuLaunchAttribute){.id = CU_CLUSTER, .value = {cluster[0], cluster[1], cluster[2]}};
  if (DEVICE_CODE.kernels[launch->kernel].overlaps)
    attributes[count++] = (CuLaunchAttribute){.id = CU_OVERLAP, .value = {1}};
  if (!count)
    return CU(cuLaunchKernel, kernel->function, grid[0], grid[1], grid[2], block[0], block[1], block[2],
              shared, queue->stream, launch->arguments, NULL);
  const CuLaunch whole = {{grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, shared,
                          queue->stream, attributes, count};
  return CU(cuLaunchKernelEx, &whole, kernel->function, launch->arguments, NULL);
}

// (map, type's name, rank, data, sizes..., strides..., box..., steps..., four options)
static int encode_tensor_map(void* self, const struct Any* given, int32_t count, struct Any* result) {
  (void)self, (void)count, (void)result;
  const unsigned rank = (unsigned)given[2].integer;
  uint64_t sizes[MOST_TENSOR_MAP_AXES], strides[MOST_TENSOR_MAP_AXES];
  unsigned box[MOST_TENSOR_MAP_AXES], steps[MOST_TENSOR_MAP_AXES];
  const struct Any* next = given + 4;
  for (unsigned i = 0; i < rank; ++i) sizes[i] = (uint64_t)next++->integer;
  for (unsigned i = 0; i + 1 < rank; ++i) strides[i] = (uint64_t)next++->integer;
  for (unsigned i = 0; i < rank; ++i) box[i] = (unsigned)next++->integer;
  for (unsigned i = 0; i < rank; ++i) steps[i] = (unsigned)next++->integer;
  // Elements are only moved, so the unsigned type of their width serves: 8, 16 and 32 bits are 0 to 2.
  const int type = atoi(strpbrk(given[1].pointer, "123456789")) / 16;
  return CU(cuTensorMapEncodeTiled, given[0].pointer, type, rank, given[3].pointer, sizes, strides, box, steps,
            (int)next[0].integer, (int)next[1].integer, (int)next[2].integer, (int)next[3].integer);
}

Packed* driver_function(const char* name) {
  return strcmp(name, "runtime.cuTensorMapEncodeTiled") ? NULL : encode_tensor_map;
}

// On the queue's own stream, in a mode that forbids nothing to any other thread.
int graph_begin(Queue* queue) {
  const int status = CU(cuStreamBeginCapture_v2, queue->own_stream, CU_CAPTURE_RELAXED);
  if (!status) queue->outer_stream = queue->stream, queue->stream = queue->own_stream;
  return status;
}

int graph_end(Queue* queue, Graph** graph) {
  void* recorded = NULL;
  *graph = NULL;
  queue->stream = queue->outer_stream;
  int status = CU(cuStreamEndCapture, queue->own_stream, &recorded);
  if (!status) status = CU(cuGraphInstantiateWithFlags, graph, recorded, 0);
  if (recorded) cu.cuGraphDestroy(recorded);
  return status;
}

int graph_launch(Queue* queue, Graph* graph) { return CU(cuGraphLaunch, graph, queue->stream); }
void graph_free(Graph* graph) { cu.cuGraphExecDestroy(graph); }

static void hold_back(void* unused) {
  (void)unused;
  nanosleep(&(struct timespec){.tv_nsec = HEAD_START_NANOSECONDS}, NULL);
}

int queue_mark(Queue* queue, int mark) {
  if (mark == queue->mark_count) {
    void** marks = realloc(queue->marks, (size_t)(mark + 1) * sizeof *marks);
    if (!marks) return no_memory((size_t)(mark + 1) * sizeof *marks);
    if (CU(cuEventCreate, (queue->marks = marks) + mark, 0)) return last_error.status;
    ++queue->mark_count;
  }
  // With a head start for the host, no time between two marks is a wait for the next launch.
  if (!mark && CU(cuLaunchHostFunc, queue->stream, hold_back, NULL)) return last_error.status;
  return CU(cuEventRecord, queue->marks[mark], queue->stream);
}

double queue_seconds(Queue* queue, int mark) {
  float milliseconds = 0;
  cu.cuEventElapsedTime(&milliseconds, queue->marks[mark - 1], queue->marks[mark]);
  return milliseconds / 1e3;
}
