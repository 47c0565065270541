/* Stands in front of the Vulkan loader, and makes the device as strict as other GPUs are.
 *
 * Its cached memory is not coherent, and its watchdog ends a submission of more than MOST_GROUPS workgroups. */
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan_core.h>

#define WRAPPED(F)                                                                                      \
    F(GetDeviceProcAddr)                                                                                \
    F(GetPhysicalDeviceMemoryProperties) F(GetBufferMemoryRequirements) F(AllocateMemory) F(MapMemory)  \
        F(FlushMappedMemoryRanges) F(InvalidateMappedMemoryRanges) F(BeginCommandBuffer) F(CmdDispatch) \
            F(CmdDispatchBase) F(QueueSubmit)
#define DECLARE(name) static PFN_vk##name real_##name;
WRAPPED(DECLARE)

/* What is known of a command buffer or an allocation. */
typedef struct {
    const void *handle;
    size_t groups, size;
    char *memory, *cache, *clean; /* The device's bytes, the host's, and the host's as they were fetched. */
} record;

static record *about(const void *handle)
{
    static record records[4096];
    record *found = records;
    while (found->handle && found->handle != handle)
        if (++found == records + 4096)
            abort();
    found->handle = handle;
    return found;
}

static void GetPhysicalDeviceMemoryProperties(VkPhysicalDevice adapter, VkPhysicalDeviceMemoryProperties *out)
{
    real_GetPhysicalDeviceMemoryProperties(adapter, out);
    out->memoryTypeCount = 2;
    out->memoryTypes[1] = out->memoryTypes[0];
    out->memoryTypes[0].propertyFlags &= ~VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    out->memoryTypes[1].propertyFlags &= ~VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
}

static void GetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements *out)
{
    real_GetBufferMemoryRequirements(device, buffer, out);
    out->memoryTypeBits = 3;
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info, const VkAllocationCallbacks *host,
                               VkDeviceMemory *out)
{
    VkMemoryAllocateInfo plain = *info;
    plain.memoryTypeIndex = 0;
    VkResult result = real_AllocateMemory(device, &plain, host, out);
    about(*out)->size = info->memoryTypeIndex ? info->allocationSize : 0;
    return result;
}

static VkResult MapMemory(VkDevice device, VkDeviceMemory memory, VkDeviceSize offset, VkDeviceSize size,
                          VkMemoryMapFlags flags, void **out)
{
    VkResult result = real_MapMemory(device, memory, offset, size, flags, out);
    record *r = about(memory);
    if (r->size) {
        r->memory = *out;
        r->clean = calloc(r->size, 1);
        *out = r->cache = calloc(r->size, 1);
        puts("Cached memory is used.");
    }
    return result;
}

static VkResult FlushMappedMemoryRanges(VkDevice device, uint32_t count, const VkMappedMemoryRange *range)
{
    record *r = about(range->memory);
    for (size_t i = 0; i < r->size; i++)
        if (r->cache[i] != r->clean[i])
            r->memory[i] = r->clean[i] = r->cache[i];
    return real_FlushMappedMemoryRanges(device, count, range);
}

/* What the host wrote and did not flush is evicted at the worst moment. */
static VkResult InvalidateMappedMemoryRanges(VkDevice device, uint32_t count, const VkMappedMemoryRange *range)
{
    record *r = about(range->memory);
    for (size_t i = 0; i < r->size; i++)
        r->cache[i] = r->clean[i] = r->cache[i] != r->clean[i] ? r->cache[i] : r->memory[i];
    return real_InvalidateMappedMemoryRanges(device, count, range);
}

static VkResult BeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo *info)
{
    about(commands)->groups = 0;
    return real_BeginCommandBuffer(commands, info);
}

static void CmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z)
{
    about(commands)->groups += (size_t)x * y * z;
    real_CmdDispatch(commands, x, y, z);
}

static void CmdDispatchBase(VkCommandBuffer commands, uint32_t a, uint32_t b, uint32_t c, uint32_t x, uint32_t y,
                            uint32_t z)
{
    about(commands)->groups += (size_t)x * y * z;
    real_CmdDispatchBase(commands, a, b, c, x, y, z);
}

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *batches, VkFence fence)
{
    size_t groups = 0;
    for (const VkSubmitInfo *batch = batches; batch < batches + count; batch++)
        for (uint32_t i = 0; i < batch->commandBufferCount; i++)
            groups += about(batch->pCommandBuffers[i])->groups;
    const char *most = getenv("MOST_GROUPS");
    return most && groups > strtoul(most, NULL, 10) ? VK_ERROR_DEVICE_LOST
                                                    : real_QueueSubmit(queue, count, batches, fence);
}

static PFN_vkVoidFunction wrapped(const char *name, PFN_vkVoidFunction real);

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name)
{
    return wrapped(name, real_GetDeviceProcAddr(device, name));
}

static PFN_vkVoidFunction wrapped(const char *name, PFN_vkVoidFunction real)
{
#define WRAP(function)                            \
    if (real && !strcmp(name, "vk" #function)) {  \
        real_##function = (PFN_vk##function)real; \
        return (PFN_vkVoidFunction)function;      \
    }
    WRAPPED(WRAP)
    return real;
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *name)
{
    PFN_vkGetInstanceProcAddr real = (PFN_vkGetInstanceProcAddr)dlsym(dlopen("libvulkan.so.1", RTLD_NOW), __func__);
    return wrapped(name, real(instance, name));
}
