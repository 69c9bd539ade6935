// One model's work on an OpenCL device.

#include "../portable/addresses.h"
#include "api.h"

struct Queue {
  Card* card;
  void* commands;
  double* marks;
  int mark_count;
  void* kernels[];  // Its own, since each holds the arguments of its next launch.
};

#include "../portable/simple_queue.h"

int queue_open(Card* card, Queue** result) {
  const size_t bytes = sizeof(Queue) + (size_t)DEVICE_CODE.kernel_count * sizeof(void*);
  Queue* queue = calloc(1, bytes);
  if (!queue) return no_memory(bytes);
  int error;
  queue->card = card;
  queue->commands = cl.clCreateCommandQueue(card->context, card->device, 0, &error);
  for (int i = 0; !error && i < DEVICE_CODE.kernel_count; ++i)
    queue->kernels[i] = cl.clCreateKernel(card->program, DEVICE_CODE.kernels[i].name, &error);
  const char* function = queue->commands ? "clCreateKernel" : "clCreateCommandQueue";
  if (error) return queue_close(queue), cl_status(function, error);
  *result = queue;
  return TK_OK;
}

void queue_close(Queue* queue) {
  for (int i = 0; i < DEVICE_CODE.kernel_count && queue->kernels[i]; ++i) cl.clReleaseKernel(queue->kernels[i]);
  if (queue->commands) cl.clReleaseCommandQueue(queue->commands);
  free(queue->marks);
  free(queue);
}

int queue_enter(Queue* queue, void* stream, bool on_own_stream, bool* captured) {
  return (void)queue, (void)stream, (void)on_own_stream, *captured = false, TK_OK;
}

int queue_leave(Queue* queue) { return (void)queue, TK_OK; }
int queue_wait(Queue* queue) { return CL(clFinish, queue->commands); }
int queue_wait_for_calls(Queue* queue) { return queue_wait(queue); }
void* queue_stream(const Queue* queue) { return queue->commands; }

char* queue_allocate(Queue* queue, size_t size) {
  const Card* card = queue->card;
  if (size > card->most_bytes)
    return refuse(TK_NO_MEMORY, "The OpenCL device %s allows %llu bytes in one buffer, and the model needs %zu.",
                  card->name, (unsigned long long)card->most_bytes, size), NULL;
  int error;
  void* buffer = cl.clCreateBuffer(card->context, CL_READ_WRITE, size, NULL, &error);
  char* address = cl_status("clCreateBuffer", error) ? NULL : address_for(buffer);
  if (buffer && !address) cl.clReleaseMemObject(buffer);
  return address;
}

// The driver keeps it until the work that uses it has ended.
void queue_free(Queue* queue, char* data) {
  (void)queue;
  cl.clReleaseMemObject(atomic_exchange(allocation_at(data), NULL));
}

int queue_copy(Queue* queue, char* to, const char* from, size_t size, enum Way way) {
  void* commands = queue->commands;
  if (way == TO_DEVICE)
    return CL(clEnqueueWriteBuffer, commands, *allocation_at(to), true, offset_at(to), size, from, 0, NULL, NULL);
  if (way == TO_HOST)
    return CL(clEnqueueReadBuffer, commands, *allocation_at(from), true, offset_at(from), size, to, 0, NULL, NULL);
  return CL(clEnqueueCopyBuffer, commands, *allocation_at(from), *allocation_at(to), offset_at(from), offset_at(to),
            size, 0, NULL, NULL);
}

// Each buffer is followed by its offset. Parts of one buffer that overlap would not be allowed.
static int set_arguments(void* function, const DeviceKernel* kernel, void** arguments) {
  int status = TK_OK;
  unsigned next = 0;
  for (int i = 0; !status && i < kernel->argument_count; ++i) {
    const int passing = kernel->passing[i];
    const void* value = arguments[i];
    uint64_t offset;
    if (passing == PASS_POINTER) {
      const char* address = *(char**)value;
      status = CL(clSetKernelArg, function, next++, sizeof(void*), &(void*){*allocation_at(address)});
      offset = offset_at(address), value = &offset;
    }
    if (!status) status = CL(clSetKernelArg, function, next++, passing == PASS_INT32 || passing == PASS_FLOAT32 ? 4 : 8, value);
  }
  return status;
}

int queue_launch(Queue* queue, const KernelLaunch* launch) {
  void* function = queue->kernels[launch->kernel];
  if (set_arguments(function, DEVICE_CODE.kernels + launch->kernel, launch->arguments)) return last_error.status;
  size_t all[3], group[3];
  for (int axis = 0; axis < 3; ++axis)
    all[axis] = (group[axis] = launch->extents[BLOCK + axis]) * launch->extents[GRID + axis];
  const int error = cl.clEnqueueNDRangeKernel(queue->commands, function, 3, NULL, all, group, 0, NULL, NULL);
  if (error != CL_BAD_GROUP_SIZE && error != CL_BAD_ITEM_SIZE) return cl_status("clEnqueueNDRangeKernel", error);
  return refuse(TK_WRONG_HARDWARE, "The OpenCL device %s cannot run the kernel %s in work-groups of %zu. Build "
                "with a lower \"max_num_threads\" in the target.", queue->card->name,
                DEVICE_CODE.kernels[launch->kernel].name, group[0] * group[1] * group[2]);
}
