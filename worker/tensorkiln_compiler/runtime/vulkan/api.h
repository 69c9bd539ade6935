// The part of Vulkan 1.1 that the runtime uses. Handles are pointers, as on every 64-bit system.

#pragma once

#include "../device/driver.h"

enum {
  VK_VERSION = 1 << 22 | 1 << 12, VK_NO_HOST_MEMORY = -1, VK_NO_DEVICE_MEMORY = -2,
  VK_INTEGRATED_GPU = 1, VK_DISCRETE_GPU = 2, VK_COMPUTE_QUEUE = 2, VK_COMPUTE_STAGE = 0x20, VK_COMPUTE = 1,
  VK_STORAGE_BUFFER = 7, VK_COPIED_AND_STORED = 0x23, VK_ONE_SUBMISSION = 1,
  VK_DEVICE_LOCAL = 1, VK_HOST_COHERENT = 2 | 4, VK_HOST_CACHED = 8,
  VK_SHADERS = 0x800, VK_COPIES = 0x1000, VK_HOST_STAGE = 0x4000,
  VK_SHADER_READS = 0x20, VK_SHADER_WRITES = 0x40, VK_COPY_READS = 0x800, VK_COPY_WRITES = 0x1000, VK_HOST_READS = 0x2000,
  VK_FLOAT64_FEATURE = 39, VK_FEATURE_COUNT = 55, VK_PUSHED_BYTES = 128,
};

// Kernels assume no more bytes in a tensor, and no more threads along a side of a grid.
enum { MOST_ELEMENTS = 1 << 30 };

// Starts most structures.
#define VK_HEAD int type; const void* next
enum {
  VK_APPLICATION = 0, VK_INSTANCE = 1, VK_QUEUES = 2, VK_DEVICE = 3, VK_SUBMISSION = 4, VK_ALLOCATION = 5,
  VK_FENCE = 8, VK_BUFFER = 12, VK_SHADER = 16, VK_STAGE = 18, VK_PIPELINE = 29, VK_LAYOUT = 30,
  VK_SET_LAYOUT = 32, VK_SET_POOL = 33, VK_SETS = 34, VK_SET_WRITE = 35, VK_COMMAND_POOL = 39,
  VK_COMMANDS = 40, VK_BEGINNING = 42, VK_BARRIER = 46,
};

typedef struct { VK_HEAD; const char* name; uint32_t version; const char* engine; uint32_t engine_version, api; } VkApplication;
typedef struct { uint32_t count; const char* const* names; } VkNames;
typedef struct { VK_HEAD; uint32_t flags; const VkApplication* application; VkNames layers, extensions; } VkInstanceInfo;
typedef struct { VK_HEAD; uint32_t flags, family, count; const float* priorities; } VkQueues;
typedef struct { VK_HEAD; uint32_t flags, queue_count; const VkQueues* queues; VkNames layers, extensions; const uint32_t* features; } VkDeviceInfo;
typedef struct { uint32_t flags, count, unused[4]; } VkFamily;
typedef struct { VK_HEAD; uint32_t flags; } VkFlags;
typedef struct { VK_HEAD; uint32_t flags; size_t size; const void* code; } VkShader;
typedef struct { uint32_t number, kind, count, stages; const void* samplers; } VkBinding;
typedef struct { VK_HEAD; uint32_t flags, count; const VkBinding* bindings; } VkSetLayout;
typedef struct { uint32_t stages, offset, size; } VkPushed;
typedef struct { VK_HEAD; uint32_t flags, set_count; void** sets; uint32_t pushed_count; const VkPushed* pushed; } VkLayout;
typedef struct { VK_HEAD; uint32_t flags, stage; void* shader; const char* name; const void* constants; } VkStage;
typedef struct { VK_HEAD; uint32_t flags; VkStage stage; void *layout, *base; int32_t base_index; } VkPipelineInfo;
typedef struct { VK_HEAD; uint32_t flags; uint64_t size; uint32_t usage, sharing, family_count; const void* families; } VkBufferInfo;
typedef struct { uint64_t size, alignment; uint32_t kinds; } VkNeeds;
typedef struct { VK_HEAD; uint64_t size; uint32_t kind; } VkAllocation;
typedef struct { VK_HEAD; uint32_t flags, family; } VkCommandPoolInfo;
typedef struct { VK_HEAD; void* pool; uint32_t level, count; } VkCommands;
typedef struct { VK_HEAD; uint32_t flags; const void* inherited; } VkBeginning;
typedef struct { VK_HEAD; uint32_t before, after; } VkBarrier;
typedef struct { VK_HEAD; uint32_t flags, most_sets, size_count; const uint32_t* sizes; } VkSetPool;
typedef struct { VK_HEAD; void* pool; uint32_t count; void** layouts; } VkSets;
typedef struct { void* buffer; uint64_t offset, size; } VkRange;
typedef struct { VK_HEAD; void* set; uint32_t binding, element, count, kind; const void* images; const VkRange* ranges; const void* texels; } VkSetWrite;
typedef struct { uint64_t from, to, size; } VkCopy;
typedef struct { VK_HEAD; uint32_t wait_count; const void *waits, *stages; uint32_t count; void** commands; uint32_t signal_count; const void* signals; } VkSubmission;

typedef struct {
  uint32_t api, driver, vendor, device, kind;
  char name[256], cache_id[16];
  _Alignas(8) uint32_t unused_1[7];
  uint32_t most_range, unused_2[11], most_buffers, unused_3[34];
  uint32_t most_shared_bytes, most_blocks[3], most_threads, most_threads_along[3], unused_4[70];
} VkProperties;

typedef struct {
  uint32_t count;
  struct { uint32_t flags, heap; } kinds[32];
  uint64_t unused[32];
} VkMemories;

#define VK_FUNCTIONS(X)                                                                       \
  X(int, vkCreateInstance, const VkInstanceInfo*, void*, void**)                              \
  X(void, vkDestroyInstance, void*, void*)                                                    \
  X(int, vkEnumeratePhysicalDevices, void*, uint32_t*, void**)                                \
  X(void, vkGetPhysicalDeviceProperties, void*, VkProperties*)                                \
  X(void, vkGetPhysicalDeviceFeatures, void*, uint32_t*)                                      \
  X(void, vkGetPhysicalDeviceMemoryProperties, void*, VkMemories*)                            \
  X(void, vkGetPhysicalDeviceQueueFamilyProperties, void*, uint32_t*, VkFamily*)              \
  X(int, vkCreateDevice, void*, const VkDeviceInfo*, void*, void**)                           \
  X(void, vkDestroyDevice, void*, void*)                                                      \
  X(void, vkGetDeviceQueue, void*, uint32_t, uint32_t, void**)                                \
  VK_OBJECT(X, ShaderModule, VkShader)                                                        \
  VK_OBJECT(X, DescriptorSetLayout, VkSetLayout)                                              \
  VK_OBJECT(X, PipelineLayout, VkLayout)                                                      \
  VK_OBJECT(X, Buffer, VkBufferInfo)                                                          \
  VK_OBJECT(X, CommandPool, VkCommandPoolInfo)                                                \
  VK_OBJECT(X, DescriptorPool, VkSetPool)                                                     \
  VK_OBJECT(X, Fence, VkFlags)                                                                \
  X(int, vkCreateComputePipelines, void*, void*, uint32_t, const VkPipelineInfo*, void*, void**) \
  X(void, vkDestroyPipeline, void*, void*, void*)                                             \
  X(void, vkGetBufferMemoryRequirements, void*, void*, VkNeeds*)                              \
  X(int, vkAllocateMemory, void*, const VkAllocation*, void*, void**)                         \
  X(int, vkBindBufferMemory, void*, void*, void*, uint64_t)                                   \
  X(int, vkMapMemory, void*, void*, uint64_t, uint64_t, uint32_t, char**)                     \
  X(void, vkFreeMemory, void*, void*, void*)                                                  \
  X(int, vkAllocateCommandBuffers, void*, const VkCommands*, void**)                          \
  X(int, vkResetCommandPool, void*, void*, uint32_t)                                          \
  X(int, vkBeginCommandBuffer, void*, const VkBeginning*)                                     \
  X(int, vkEndCommandBuffer, void*)                                                           \
  X(int, vkAllocateDescriptorSets, void*, const VkSets*, void**)                              \
  X(void, vkUpdateDescriptorSets, void*, uint32_t, const VkSetWrite*, uint32_t, void*)        \
  X(int, vkResetDescriptorPool, void*, void*, uint32_t)                                       \
  X(void, vkCmdBindPipeline, void*, uint32_t, void*)                                          \
  X(void, vkCmdBindDescriptorSets, void*, uint32_t, void*, uint32_t, uint32_t, void**, uint32_t, void*) \
  X(void, vkCmdPushConstants, void*, void*, uint32_t, uint32_t, uint32_t, const void*)        \
  X(void, vkCmdDispatch, void*, uint32_t, uint32_t, uint32_t)                                 \
  X(void, vkCmdCopyBuffer, void*, void*, void*, uint32_t, const VkCopy*)                      \
  X(void, vkCmdPipelineBarrier, void*, uint32_t, uint32_t, uint32_t, uint32_t, const VkBarrier*, uint32_t, void*, uint32_t, void*) \
  X(int, vkQueueSubmit, void*, uint32_t, const VkSubmission*, void*)                          \
  X(int, vkWaitForFences, void*, uint32_t, void**, uint32_t, uint64_t)                        \
  X(int, vkResetFences, void*, uint32_t, void**)

#define VK_OBJECT(X, name, Info)                               \
  X(int, vkCreate##name, void*, const Info*, void*, void**)    \
  X(void, vkDestroy##name, void*, void*, void*)

#define VK_DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
extern struct VkFunctions { VK_FUNCTIONS(VK_DECLARE) } vk;

// Gives the TkStatus of a function's result, with any error noted.
int vk_status(const char* function, int error);
#define VK(name, ...) vk_status(#name, vk.name(__VA_ARGS__))

typedef struct { void *set_layout, *layout, *pipeline; uint32_t buffer_count; } VkKernel;

struct Card {
  void *instance, *physical, *device, *queue;
  uint32_t family;
  Lock submitting;
  VkProperties properties;
  VkMemories memories;
  VkKernel* kernels;
};

// memory.c

typedef struct Memory {
  void *buffer, *memory;
  uint64_t size;
  char* mapped;         // If it is the host's.
  struct Memory* next;  // Among those that wait to be freed.
} Memory;

// NULL if that fails, with the error noted.
Memory* memory_make(const Card* card, size_t size, bool on_host);
void memory_free(const Card* card, Memory* memory);
