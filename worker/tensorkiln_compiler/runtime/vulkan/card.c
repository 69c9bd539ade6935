// Opens the system's Vulkan loader, chooses a device, and makes a pipeline of each kernel.

#include <dlfcn.h>

#include "api.h"

enum { MOST_DEVICES = 64, MOST_FAMILIES = 32 };
enum { SPIRV_HEAD_WORDS = 5, SPIRV_CAPABILITY = 2 << 16 | 17, SPIRV_FLOAT64 = 10 };

const Driver DRIVER = {.type = kDLVulkan};
struct VkFunctions vk;

int vk_status(const char* function, int error) {
  if (error >= 0) return TK_OK;
  if (error == VK_NO_HOST_MEMORY || error == VK_NO_DEVICE_MEMORY)
    return refuse(TK_NO_MEMORY, "The Vulkan device refused memory, in %s.", function);
  return refuse(TK_DEVICE_ERROR, "Vulkan's driver answered %s with the error %d.", function, error);
}

// Under the lock on the list of cards.
static int open_loader(void) {
  static bool is_open;
  if (is_open) return TK_OK;
  void* loader = dlopen("libvulkan.so.1", RTLD_NOW);
  if (!loader)
    return refuse(TK_WRONG_HARDWARE, "Vulkan's loader, libvulkan.so.1, is not installed. On Debian or Ubuntu, "
                  "`apt install libvulkan1`.");
#define VK_FIND(result, name, ...)                 \
  if (!(*(void**)&vk.name = dlsym(loader, #name))) \
    return refuse(TK_WRONG_HARDWARE, "Vulkan's loader is older than 1.1: it lacks %s.", #name);
  VK_FUNCTIONS(VK_FIND)
  is_open = true;
  return TK_OK;
}

// Cards come first, then integrated GPUs, as in tensorkiln/targets/probe/other_drivers.py.
static int find_device(Card* card, int number) {
  const VkApplication application = {.type = VK_APPLICATION, .engine = "TensorKiln", .api = VK_VERSION};
  void* devices[MOST_DEVICES];
  uint32_t count = MOST_DEVICES;
  if (vk.vkCreateInstance(&(VkInstanceInfo){.type = VK_INSTANCE, .application = &application}, NULL, &card->instance) ||
      vk.vkEnumeratePhysicalDevices(card->instance, &count, devices) < 0)
    count = 0;
  for (int rank = 0, place = 0; rank < 3; ++rank) {
    for (uint32_t i = 0; i < count; ++i) {
      vk.vkGetPhysicalDeviceProperties(card->physical = devices[i], &card->properties);
      const uint32_t kind = card->properties.kind;
      if ((kind == VK_DISCRETE_GPU ? 0 : kind == VK_INTEGRATED_GPU ? 1 : 2) != rank || place++ != number) continue;
      if (card->properties.api >= VK_VERSION) return TK_OK;
      return refuse(TK_WRONG_HARDWARE, "The library needs Vulkan 1.1, which %s lacks.", card->properties.name);
    }
  }
  return refuse(TK_WRONG_HARDWARE, "The library runs on Vulkan device number %d, but %u are visible. A driver names "
                "itself in a file in /usr/share/vulkan/icd.d.", number, count);
}

static bool uses_float64(void) {
  for (const DeviceModule* each = DEVICE_CODE.modules; each < DEVICE_CODE.modules + DEVICE_CODE.module_count; ++each) {
    uint32_t words[2];
    for (const char* at = each->code + 4 * SPIRV_HEAD_WORDS; memcpy(words, at, 8), words[0] == SPIRV_CAPABILITY; at += 8)
      if (words[1] == SPIRV_FLOAT64) return true;
  }
  return false;
}

static int make_device(Card* card) {
  const VkProperties* own = &card->properties;
  uint32_t features[VK_FEATURE_COUNT], wanted[VK_FEATURE_COUNT] = {[VK_FLOAT64_FEATURE] = uses_float64()};
  vk.vkGetPhysicalDeviceFeatures(card->physical, features);
  if (wanted[VK_FLOAT64_FEATURE] && !features[VK_FLOAT64_FEATURE])
    return refuse(TK_WRONG_HARDWARE, "The library computes in float64, which the Vulkan device %s lacks. Build the "
                  "model in float32.", own->name);
  if (DEVICE_CODE.shared_bytes > own->most_shared_bytes || DEVICE_CODE.threads > own->most_threads)
    return refuse(TK_WRONG_HARDWARE, "The Vulkan device %s has smaller work-groups than the library's. Build with "
                  "\"max_num_threads\": %u and \"max_shared_memory_per_block\": %u in the target.", own->name,
                  own->most_threads, own->most_shared_bytes);
  VkFamily families[MOST_FAMILIES];
  uint32_t count = MOST_FAMILIES;
  vk.vkGetPhysicalDeviceQueueFamilyProperties(card->physical, &count, families);
  while (card->family < count && !(families[card->family].flags & VK_COMPUTE_QUEUE)) ++card->family;
  if (card->family == count) return refuse(TK_WRONG_HARDWARE, "The Vulkan device %s cannot compute.", own->name);
  const VkQueues queues = {.type = VK_QUEUES, .family = card->family, .count = 1, .priorities = &(float){1}};
  const VkDeviceInfo info = {.type = VK_DEVICE, .queue_count = 1, .queues = &queues, .features = wanted};
  if (VK(vkCreateDevice, card->physical, &info, NULL, &card->device)) return last_error.status;
  vk.vkGetDeviceQueue(card->device, card->family, 0, &card->queue);
  vk.vkGetPhysicalDeviceMemoryProperties(card->physical, &card->memories);
  return TK_OK;
}

static int make_layout(const Card* card, const DeviceKernel* kernel, VkKernel* made) {
  VkBinding bindings[kernel->argument_count + 1];
  for (int i = 0; i < kernel->argument_count; ++i) {
    if (kernel->passing[i] != PASS_POINTER) continue;
    bindings[made->buffer_count] = (VkBinding){made->buffer_count, VK_STORAGE_BUFFER, 1, VK_COMPUTE_STAGE, NULL};
    ++made->buffer_count;
  }
  if (made->buffer_count > card->properties.most_buffers)
    return refuse(TK_WRONG_HARDWARE, "The kernel %s has %u buffers, and the Vulkan device %s allows %u. Build with "
                  "that as \"max_per_stage_descriptor_storage_buffer\" in the target.", kernel->name,
                  made->buffer_count, card->properties.name, card->properties.most_buffers);
  const VkSetLayout set = {.type = VK_SET_LAYOUT, .count = made->buffer_count, .bindings = bindings};
  const VkPushed pushed = {VK_COMPUTE_STAGE, 0, VK_PUSHED_BYTES};
  const VkLayout layout = {.type = VK_LAYOUT, .set_count = 1, .sets = &made->set_layout, .pushed_count = 1, .pushed = &pushed};
  if (VK(vkCreateDescriptorSetLayout, card->device, &set, NULL, &made->set_layout)) return last_error.status;
  return VK(vkCreatePipelineLayout, card->device, &layout, NULL, &made->layout);
}

static int make_pipeline(const Card* card, const DeviceKernel* kernel, VkKernel* made) {
  const DeviceModule* module = DEVICE_CODE.modules + kernel->module;
  char* aligned = malloc(module->size);
  if (!aligned) return no_memory(module->size);
  const VkShader shader = {.type = VK_SHADER, .size = module->size, .code = memcpy(aligned, module->code, module->size)};
  VkPipelineInfo info = {.type = VK_PIPELINE, .layout = made->layout,
                         .stage = {.type = VK_STAGE, .stage = VK_COMPUTE_STAGE, .name = kernel->name}};
  int status = VK(vkCreateShaderModule, card->device, &shader, NULL, &info.stage.shader);
  free(aligned);
  if (status) return status;
  status = VK(vkCreateComputePipelines, card->device, NULL, 1, &info, NULL, &made->pipeline);
  vk.vkDestroyShaderModule(card->device, info.stage.shader, NULL);
  return status;
}

int card_open(int number, Card** result) {
  const size_t bytes = sizeof(Card) + (size_t)DEVICE_CODE.kernel_count * sizeof(VkKernel);
  Card* card = calloc(1, bytes);
  if (!card) return no_memory(bytes);
  card->kernels = (VkKernel*)(card + 1);
  int status;
  if (!(status = open_loader()) && !(status = find_device(card, number))) status = make_device(card);
  for (int i = 0; !status && i < DEVICE_CODE.kernel_count; ++i)
    if (!(status = make_layout(card, DEVICE_CODE.kernels + i, card->kernels + i)))
      status = make_pipeline(card, DEVICE_CODE.kernels + i, card->kernels + i);
  if (status) return card_close(card), status;
  *result = card;
  return TK_OK;
}

void card_close(Card* card) {
  for (int i = 0; card->device && i < DEVICE_CODE.kernel_count; ++i) {
    vk.vkDestroyPipeline(card->device, card->kernels[i].pipeline, NULL);
    vk.vkDestroyPipelineLayout(card->device, card->kernels[i].layout, NULL);
    vk.vkDestroyDescriptorSetLayout(card->device, card->kernels[i].set_layout, NULL);
  }
  if (card->device) vk.vkDestroyDevice(card->device, NULL);
  if (card->instance) vk.vkDestroyInstance(card->instance, NULL);
  free(card);
}

size_t card_largest_tensor(const Card* card) {
  return card->properties.most_range < MOST_ELEMENTS ? card->properties.most_range / 4 * 4 : MOST_ELEMENTS;
}
