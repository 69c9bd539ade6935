// One model's work on a Vulkan device. It is submitted in parts, so that one runs while the next is recorded.

#include "../portable/addresses.h"
#include "api.h"

enum {
  STAGING_BYTES = 8 << 20,
  // With more than these under way, the host waits.
  MOST_LAUNCHES = 512, MOST_BINDINGS = 4096, MOST_FREED_BYTES = 256 << 20,
  LAUNCHES_IN_PART = 32, MOST_PARTS = MOST_LAUNCHES / LAUNCHES_IN_PART + 1,
};

struct Queue {
  Card* card;
  void *command_pool, *parts[MOST_PARTS], *set_pool, *fence;
  Memory *staging, *freed;
  // The part that is being recorded, if any, and whether the last command was a copy.
  void* commands;
  bool has_copied;
  // Since the last wait.
  int parts_begun;
  size_t staged, freed_bytes;
  uint32_t launches, bindings;
  double* marks;
  int mark_count;
};

#include "../portable/simple_queue.h"

static int fill_queue(Queue* queue) {
  const Card* card = queue->card;
  const VkCommandPoolInfo commands = {.type = VK_COMMAND_POOL, .family = card->family};
  const VkSetPool sets = {.type = VK_SET_POOL, .most_sets = MOST_LAUNCHES, .size_count = 1,
                          .sizes = (uint32_t[]){VK_STORAGE_BUFFER, MOST_BINDINGS}};
  if (VK(vkCreateCommandPool, card->device, &commands, NULL, &queue->command_pool) ||
      VK(vkAllocateCommandBuffers, card->device,
         &(VkCommands){.type = VK_COMMANDS, .pool = queue->command_pool, .count = MOST_PARTS}, queue->parts) ||
      VK(vkCreateDescriptorPool, card->device, &sets, NULL, &queue->set_pool) ||
      VK(vkCreateFence, card->device, &(VkFlags){.type = VK_FENCE}, NULL, &queue->fence) ||
      !(queue->staging = memory_make(card, STAGING_BYTES, true)))
    return last_error.status;
  return TK_OK;
}

int queue_open(Card* card, Queue** result) {
  Queue* queue = calloc(1, sizeof *queue);
  if (!queue) return no_memory(sizeof *queue);
  queue->card = card;
  const int status = fill_queue(queue);
  if (status) return queue_close(queue), status;
  *result = queue;
  return TK_OK;
}

void queue_close(Queue* queue) {
  void* device = queue->card->device;
  if (queue->staging) memory_free(queue->card, queue->staging);
  vk.vkDestroyFence(device, queue->fence, NULL);
  vk.vkDestroyDescriptorPool(device, queue->set_pool, NULL);
  vk.vkDestroyCommandPool(device, queue->command_pool, NULL);
  free(queue->marks);
  free(queue);
}

int queue_enter(Queue* queue, void* stream, bool on_own_stream, bool* captured) {
  return (void)queue, (void)stream, (void)on_own_stream, *captured = false, TK_OK;
}

int queue_leave(Queue* queue) { return queue_wait(queue); }
int queue_wait_for_calls(Queue* queue) { return queue_wait(queue); }
void* queue_stream(const Queue* queue) { return queue->command_pool; }

// What comes next then follows the last command, which in turn follows all earlier ones.
static int add_barrier(Queue* queue, uint32_t stage, uint32_t uses) {
  if (!queue->commands) {
    void* part = queue->parts[queue->parts_begun];
    if (VK(vkBeginCommandBuffer, part, &(VkBeginning){.type = VK_BEGINNING, .flags = VK_ONE_SUBMISSION}))
      return last_error.status;
    queue->commands = part, ++queue->parts_begun;
  }
  const VkBarrier barrier = {.type = VK_BARRIER, .before = queue->has_copied ? VK_COPY_WRITES : VK_SHADER_WRITES, .after = uses};
  vk.vkCmdPipelineBarrier(queue->commands, queue->has_copied ? VK_COPIES : VK_SHADERS, stage, 0, 1, &barrier, 0, NULL, 0, NULL);
  if (stage != VK_HOST_STAGE) queue->has_copied = stage == VK_COPIES;
  return TK_OK;
}

static int submit(Queue* queue, void* fence) {
  Card* card = queue->card;
  void* part = queue->commands;
  queue->commands = NULL;
  if (VK(vkEndCommandBuffer, part)) return last_error.status;
  lock(&card->submitting);
  const int status = VK(vkQueueSubmit, card->queue, 1, &(VkSubmission){.type = VK_SUBMISSION, .count = 1, .commands = &part}, fence);
  unlock(&card->submitting);
  return status;
}

// A fence also waits for all that was submitted before it.
static int finish(Queue* queue) {
  void* device = queue->card->device;
  if (add_barrier(queue, VK_HOST_STAGE, VK_HOST_READS) || submit(queue, queue->fence) ||
      VK(vkWaitForFences, device, 1, &queue->fence, true, UINT64_MAX))
    return last_error.status;
  return VK(vkResetFences, device, 1, &queue->fence);
}

int queue_wait(Queue* queue) {
  int status = TK_OK;
  if (queue->parts_begun) {
    status = finish(queue);
    vk.vkResetCommandPool(queue->card->device, queue->command_pool, 0);
    vk.vkResetDescriptorPool(queue->card->device, queue->set_pool, 0);
  }
  for (Memory* memory; (memory = queue->freed); memory_free(queue->card, memory)) queue->freed = memory->next;
  queue->parts_begun = 0;
  queue->staged = queue->freed_bytes = queue->launches = queue->bindings = 0;
  return status;
}

char* queue_allocate(Queue* queue, size_t size) {
  if (queue->freed_bytes > MOST_FREED_BYTES && queue_wait(queue)) return NULL;
  Memory* memory = memory_make(queue->card, size, false);
  char* address = memory ? address_for(memory) : NULL;
  if (memory && !address) memory_free(queue->card, memory);
  return address;
}

void queue_free(Queue* queue, char* data) {
  Memory* memory = atomic_exchange(allocation_at(data), NULL);
  memory->next = queue->freed;
  queue->freed = memory;
  queue->freed_bytes += memory->size;
}

static const Memory* memory_at(const char* address) { return *allocation_at(address); }

static int add_copy(Queue* queue, const Memory* to, const Memory* from, VkCopy copy) {
  if (add_barrier(queue, VK_COPIES, VK_COPY_READS | VK_COPY_WRITES)) return last_error.status;
  vk.vkCmdCopyBuffer(queue->commands, from->buffer, to->buffer, 1, &copy);
  return TK_OK;
}

int queue_copy(Queue* queue, char* to, const char* from, size_t size, enum Way way) {
  if (way == WITHIN_DEVICE)
    return add_copy(queue, memory_at(to), memory_at(from), (VkCopy){offset_at(from), offset_at(to), size});
  for (size_t part; size; size -= part, to += part, from += part) {
    part = size < STAGING_BYTES ? size : STAGING_BYTES;
    if (queue->staged + part > STAGING_BYTES && queue_wait(queue)) return last_error.status;
    const size_t start = queue->staged;
    queue->staged += part;
    if (way == TO_DEVICE) {
      memcpy(queue->staging->mapped + start, from, part);
      if (add_copy(queue, memory_at(to), queue->staging, (VkCopy){start, offset_at(to), part})) return last_error.status;
    } else {
      if (add_copy(queue, queue->staging, memory_at(from), (VkCopy){offset_at(from), start, part}) || queue_wait(queue))
        return last_error.status;
      memcpy(to, queue->staging->mapped + start, part);
    }
  }
  return TK_OK;
}

// Buffers are bound in order. Each number is pushed in eight bytes.
static int bind_arguments(Queue* queue, const KernelLaunch* launch) {
  const Card* card = queue->card;
  const DeviceKernel* kernel = DEVICE_CODE.kernels + launch->kernel;
  VkKernel* made = card->kernels + launch->kernel;
  VkRange ranges[made->buffer_count + 1], *range = ranges;
  uint64_t numbers[VK_PUSHED_BYTES / sizeof(uint64_t)] = {0}, *number = numbers;
  for (int i = 0; i < kernel->argument_count; ++i) {
    if (kernel->passing[i] != PASS_POINTER) {
      memcpy(number++, launch->arguments[i], kernel->passing[i] == PASS_FLOAT32 ? sizeof(float) : sizeof *number);
      continue;
    }
    const char* address = *(char**)launch->arguments[i];
    const uint64_t rest = memory_at(address)->size - offset_at(address), most = card_largest_tensor(card);
    *range++ = (VkRange){memory_at(address)->buffer, offset_at(address), rest < most ? rest : most};
  }
  VkSetWrite write = {.type = VK_SET_WRITE, .count = made->buffer_count, .kind = VK_STORAGE_BUFFER, .ranges = ranges};
  const VkSets sets = {.type = VK_SETS, .pool = queue->set_pool, .count = 1, .layouts = &made->set_layout};
  if (VK(vkAllocateDescriptorSets, card->device, &sets, &write.set)) return last_error.status;
  vk.vkUpdateDescriptorSets(card->device, !!write.count, &write, 0, NULL);
  vk.vkCmdBindPipeline(queue->commands, VK_COMPUTE, made->pipeline);
  vk.vkCmdBindDescriptorSets(queue->commands, VK_COMPUTE, made->layout, 0, 1, &write.set, 0, NULL);
  if (number > numbers) vk.vkCmdPushConstants(queue->commands, made->layout, VK_COMPUTE_STAGE, 0, sizeof numbers, numbers);
  return TK_OK;
}

static bool uses_z(const DeviceKernel* kernel) { return memchr(kernel->extents, GRID + 2, (size_t)kernel->extent_count); }

int queue_launch(Queue* queue, const KernelLaunch* launch) {
  const VkProperties* limits = &queue->card->properties;
  const uint32_t *grid = launch->extents + GRID, bindings = queue->card->kernels[launch->kernel].buffer_count;
  if ((queue->launches == MOST_LAUNCHES || queue->bindings + bindings > MOST_BINDINGS) && queue_wait(queue))
    return last_error.status;
  if (queue->commands && queue->launches && queue->launches % LAUNCHES_IN_PART == 0 && submit(queue, NULL))
    return last_error.status;
  if (add_barrier(queue, VK_SHADERS, VK_SHADER_READS | VK_SHADER_WRITES) || bind_arguments(queue, launch))
    return last_error.status;
  ++queue->launches, queue->bindings += bindings;
  // A grid that is too long along x goes on along z: see backends/portable/spirv/kernel.py.
  uint32_t across = grid[0], layers = grid[2];
  if (!uses_z(DEVICE_CODE.kernels + launch->kernel) && across > limits->most_blocks[0])
    across = limits->most_blocks[0], layers = (grid[0] - 1) / across + 1;
  const uint32_t* block = launch->extents + BLOCK;
  const uint32_t most = MOST_ELEMENTS / (block[0] * block[1] * block[2]);
  if (grid[0] > most || grid[1] > most || grid[2] > most || across > limits->most_blocks[0] ||
      grid[1] > limits->most_blocks[1] || layers > limits->most_blocks[2])
    return refuse(TK_WRONG_HARDWARE, "With these inputs, the kernel %s has more work-groups than the Vulkan device %s "
                  "allows.", DEVICE_CODE.kernels[launch->kernel].name, limits->name);
  vk.vkCmdDispatch(queue->commands, across, grid[1], layers);
  return TK_OK;
}
