// Compiles only if the runtime's declarations lie in memory as those of Khronos's header do.
#include <vulkan/vulkan_core.h>

#define VkFlags OurFlags
#include "vulkan/api.h"

#define SAME(ours, field, theirs, member) \
  _Static_assert(sizeof(ours) == sizeof(theirs) && offsetof(ours, field) == offsetof(theirs, member), #field)
#define LIMIT(field, member) SAME(VkProperties, field, VkPhysicalDeviceProperties, member)

LIMIT(name, deviceName);
LIMIT(most_range, limits.maxStorageBufferRange);
LIMIT(most_buffers, limits.maxPerStageDescriptorStorageBuffers);
LIMIT(most_shared_bytes, limits.maxComputeSharedMemorySize);
LIMIT(most_blocks, limits.maxComputeWorkGroupCount);
LIMIT(most_threads, limits.maxComputeWorkGroupInvocations);
SAME(VkMemories, kinds, VkPhysicalDeviceMemoryProperties, memoryTypes);
SAME(VkFamily, count, VkQueueFamilyProperties, queueCount);
SAME(VkNeeds, kinds, VkMemoryRequirements, memoryTypeBits);
_Static_assert(sizeof(VkPhysicalDeviceFeatures) == 4 * VK_FEATURE_COUNT, "features");
_Static_assert(offsetof(VkPhysicalDeviceFeatures, shaderFloat64) == 4 * VK_FLOAT64_FEATURE, "float64");
