#include "driver.h"

#define VK_NO_PROTOTYPES
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

#include "os.h"

enum { LARGEST = 1 << 18, ALIGNMENT = 16 };

/* A buffer, an image, or their memory. */
typedef struct {
    uint64_t size;
    uint8_t *bytes;
} object;

static unsigned mood;
static int patience;

void restart_driver(unsigned chosen) { mood = chosen, patience = 400; }

static VkResult try_patience(void) { return --patience > 0 ? VK_SUCCESS : VK_ERROR_OUT_OF_HOST_MEMORY; }

static VkResult succeed(void) { return VK_SUCCESS; }

static VkResult create(void *device, const void *info, const void *allocator, void **out)
{
    *out = &mood;
    return VK_SUCCESS;
}

static VkResult create_instance(const void *info, const void *allocator, void **out)
{
    return create(NULL, info, allocator, out);
}

static VkResult allocate(void *device, const void *info, void **out)
{
    *out = &mood;
    return try_patience();
}

static VkResult list_adapters(void *instance, uint32_t *count, void **out)
{
    *count = 1;
    return create(NULL, NULL, NULL, out);
}

static VkResult list_extensions(void *adapter, const char *layer, uint32_t *count, void *out) { return *count = 0; }

static void list_queues(void *adapter, uint32_t *count, VkQueueFamilyProperties *out)
{
    *count = 1;
    out->queueFlags = VK_QUEUE_COMPUTE_BIT;
}

static void describe(void *adapter, VkPhysicalDeviceProperties *out)
{
    *out = (VkPhysicalDeviceProperties){
        .apiVersion = VK_API_VERSION_1_3,
        .deviceType = mood & 1 ? VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU : VK_PHYSICAL_DEVICE_TYPE_CPU,
        .deviceName = "nothing",
        .limits = {.maxImageDimension2D = 8,
                   .maxStorageBufferRange = LARGEST,
                   .maxPushConstantsSize = 128,
                   .maxPerStageDescriptorStorageBuffers = 12,
                   .maxComputeSharedMemorySize = 1 << 14,
                   .maxComputeWorkGroupCount = {65535, 65535, 65535},
                   .maxComputeWorkGroupInvocations = 256,
                   .maxComputeWorkGroupSize = {256, 256, 64},
                   .minStorageBufferOffsetAlignment = ALIGNMENT},
    };
}

static void describe_more(void *adapter, VkBaseOutStructure *part)
{
    for (; part; part = part->pNext)
        if (part->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES)
            ((VkPhysicalDeviceMaintenance3Properties *)part)->maxMemoryAllocationSize = LARGEST;
}

static void describe_memory(void *adapter, VkPhysicalDeviceMemoryProperties *out)
{
    const VkMemoryPropertyFlags mapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    *out =
        (VkPhysicalDeviceMemoryProperties){1, {{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | mapped, 0}}, 1, {{LARGEST, 0}}};
}

static VkResult make(uint64_t size, object **out)
{
    if (!size)
        abort();
    *out = calloc(1, sizeof **out);
    (*out)->size = size;
    return VK_SUCCESS;
}

static VkResult create_buffer(void *device, const VkBufferCreateInfo *info, const void *allocator, object **out)
{
    return make(info->size, out);
}

static VkResult create_image(void *device, const VkImageCreateInfo *info, const void *allocator, object **out)
{
    return make(16 * (uint64_t)info->extent.width * info->extent.height, out);
}

static void destroy(void *device, object *old, const void *allocator) { free(old); }

static void need(void *device, const object *user, VkMemoryRequirements *out)
{
    *out = (VkMemoryRequirements){user->size, ALIGNMENT, 1};
}

static VkResult allocate_memory(void *device, const VkMemoryAllocateInfo *info, const void *allocator, void **out)
{
    return try_patience() ? VK_ERROR_OUT_OF_DEVICE_MEMORY : (*out = calloc(info->allocationSize, 1), VK_SUCCESS);
}

static VkResult bind(void *device, object *user, uint8_t *memory, uint64_t offset)
{
    user->bytes = memory + offset;
    return VK_SUCCESS;
}

static VkResult map(void *device, void *memory, uint64_t offset, uint64_t size, uint32_t flags, void **out)
{
    *out = memory;
    return VK_SUCCESS;
}

static uint8_t *within(VkBuffer buffer, uint64_t offset, uint64_t size)
{
    const object *whole = (const object *)buffer;
    if (!size || offset > whole->size || size > whole->size - offset)
        abort();
    return whole->bytes + offset;
}

static void copy(void *commands, VkBuffer from, VkBuffer to, uint32_t count, const VkBufferCopy *part)
{
    memcpy(within(to, part->dstOffset, part->size), within(from, part->srcOffset, part->size), part->size);
}

static void fill(void *commands, VkBuffer to, uint64_t offset, uint64_t size, uint32_t word)
{
    within(to, offset, size);
}

static void dispatch_indirect(void *commands, VkBuffer counts, uint64_t offset) { within(counts, offset, 12); }

/* Leaves a small number in each window, for sizes and conditions that are read from the device. */
static void update(void *device, uint32_t count, const VkWriteDescriptorSet *write, uint32_t copies, const void *none)
{
    const VkDescriptorBufferInfo *window = write->pBufferInfo;
    if (write->descriptorType != VK_DESCRIPTOR_TYPE_STORAGE_BUFFER)
        return;
    if (window->offset % ALIGNMENT || window->range > LARGEST)
        abort();
    *within(window->buffer, window->offset, window->range) = mood >> 1 & 3;
}

/* The fuzzer watches strncmp, and would learn these names. */
static bool starts_with(const char *text, const char *start)
{
    while (*start && *start == *text)
        start++, text++;
    return !*start;
}

static PFN_vkVoidFunction address_of(VkInstance instance, const char *name)
{
#define IS(start, function)           \
    if (starts_with(name + 2, start)) \
    return (PFN_vkVoidFunction)function
    IS("CreateInstance", create_instance);
    IS("CreateBuffer", create_buffer);
    IS("CreateImageView", create);
    IS("CreateImage", create_image);
    IS("CreateComputePipelines", succeed);
    IS("Create", create);
    IS("DestroyImageView", succeed);
    IS("DestroyImage", destroy);
    IS("DestroyBuffer", destroy);
    IS("FreeMemory", destroy);
    IS("AllocateMemory", allocate_memory);
    IS("Allocate", allocate);
    IS("Bind", bind);
    IS("MapMemory", map);
    IS("EnumeratePhysicalDevices", list_adapters);
    IS("EnumerateDeviceExtensionProperties", list_extensions);
    IS("GetPhysicalDeviceQueueFamilyProperties", list_queues);
    IS("GetPhysicalDeviceProperties2", describe_more);
    IS("GetPhysicalDeviceProperties", describe);
    IS("GetPhysicalDeviceMemoryProperties", describe_memory);
    IS("GetBufferMemoryRequirements", need);
    IS("GetImageMemoryRequirements", need);
    IS("CmdCopyBufferToImage", succeed);
    IS("CmdCopyBuffer", copy);
    IS("CmdFillBuffer", fill);
    IS("CmdDispatchIndirect", dispatch_indirect);
    IS("UpdateDescriptorSets", update);
    IS("QueueSubmit", try_patience);
    return (PFN_vkVoidFunction)succeed;
}

/* The linker puts this in place of pm_open_loader. */
void (*__wrap_pm_open_loader(void))(void) { return (void (*)(void))address_of; }
