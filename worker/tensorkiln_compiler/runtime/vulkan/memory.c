// A buffer with memory of its own, on a Vulkan device or within the host's reach.

#include "api.h"

// The first kind with all of `flags`, which Vulkan lists as the best. -1 if there is none.
static int kind_with(const Card* card, uint32_t allowed, uint32_t flags) {
  for (uint32_t i = 0; i < card->memories.count; ++i)
    if (allowed >> i & 1 && (card->memories.kinds[i].flags & flags) == flags) return (int)i;
  return -1;
}

static int fill_memory(const Card* card, Memory* made, bool on_host) {
  const VkBufferInfo info = {.type = VK_BUFFER, .size = made->size, .usage = VK_COPIED_AND_STORED};
  if (VK(vkCreateBuffer, card->device, &info, NULL, &made->buffer)) return last_error.status;
  VkNeeds needs;
  vk.vkGetBufferMemoryRequirements(card->device, made->buffer, &needs);
  // The host reads memory that it does not cache many times as slowly.
  int kind = kind_with(card, needs.kinds, on_host ? VK_HOST_COHERENT | VK_HOST_CACHED : VK_DEVICE_LOCAL);
  if (kind < 0) kind = kind_with(card, needs.kinds, on_host ? VK_HOST_COHERENT : 0);
  const VkAllocation allocation = {.type = VK_ALLOCATION, .size = needs.size, .kind = (uint32_t)kind};
  if (VK(vkAllocateMemory, card->device, &allocation, NULL, &made->memory) ||
      VK(vkBindBufferMemory, card->device, made->buffer, made->memory, 0))
    return last_error.status;
  return on_host ? VK(vkMapMemory, card->device, made->memory, 0, made->size, 0, &made->mapped) : TK_OK;
}

Memory* memory_make(const Card* card, size_t size, bool on_host) {
  Memory* made = calloc(1, sizeof *made);
  if (!made) return no_memory(sizeof *made), NULL;
  // Kernels read and write whole words.
  made->size = round_up(size, sizeof(uint32_t));
  return fill_memory(card, made, on_host) ? (memory_free(card, made), NULL) : made;
}

void memory_free(const Card* card, Memory* memory) {
  vk.vkDestroyBuffer(card->device, memory->buffer, NULL);
  vk.vkFreeMemory(card->device, memory->memory, NULL);
  free(memory);
}
