/* Buffers and images. */
#include <inttypes.h>

#include "gpu.h"

enum {
    LOCAL = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT,
    VISIBLE = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
    MAPPED = VISIBLE | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
    CACHED = VK_MEMORY_PROPERTY_HOST_CACHED_BIT,
    IMAGE_BLOCK_BYTES = 256 << 20,
};

static bool allocate(gpu *g, VkMemoryRequirements needs, memory_kind kind, VkDeviceMemory *memory, uint32_t *flags,
                     pumice_error *error)
{
    const uint32_t host[] = {MAPPED | CACHED, MAPPED, 0}, unified[] = {LOCAL | MAPPED, LOCAL, MAPPED, 0};
    const uint32_t discrete[] = {LOCAL, 0};
    /* Reading is many times as fast through the host's cache, even if that is not coherent. */
    const uint32_t readback[] = {MAPPED | CACHED, VISIBLE | CACHED, MAPPED, 0};
    const uint32_t *const choices[] = {g->unified ? unified : discrete, host, readback};
    VkMemoryAllocateFlagsInfo addressable = {.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                             .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    /* Drivers list the plainer of two types first. */
    for (const uint32_t *wanted = choices[kind]; *wanted; wanted++) {
        for (uint32_t i = 0; i < g->memory.memoryTypeCount; i++) {
            VkMemoryType type = g->memory.memoryTypes[i];
            if (!(needs.memoryTypeBits & BIT(i)) || (type.propertyFlags & *wanted) != *wanted ||
                type.propertyFlags & ~(uint32_t)(LOCAL | MAPPED | CACHED) ||
                needs.size > g->memory.memoryHeaps[type.heapIndex].size)
                continue;
            VkMemoryAllocateInfo info = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, g->addresses ? &addressable : NULL,
                                         needs.size, i};
            *flags = *wanted;
            if (g->AllocateMemory(g->device, &info, NULL, memory) == VK_SUCCESS)
                return true;
        }
    }
    *memory = VK_NULL_HANDLE;
    return pm_check(g, VK_ERROR_OUT_OF_DEVICE_MEMORY, "allocate memory", error);
}

static bool create_buffer(gpu *g, uint64_t size, memory_kind kind, buffer *out, pumice_error *error)
{
    if (size > g->largest_buffer)
        return FAIL(error, PUMICE_DEVICE_ERROR,
                    "A buffer of %" PRIu64 " bytes is needed, and %s allows %" PRIu64 ". Use smaller inputs.", size,
                    g->properties.deviceName, g->largest_buffer);
    VkBufferCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
        .size = size,
        .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                 (g->addresses ? VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT : 0),
    };
    CREATE(g, out->handle, g->CreateBuffer(g->device, &info, NULL, &out->handle), "create a buffer", error);
    VkMemoryRequirements needs;
    g->GetBufferMemoryRequirements(g->device, out->handle, &needs);
    uint32_t flags;
    void *address = NULL;
    TRY(allocate(g, needs, kind, &out->memory, &flags, error));
    TRY(pm_check(g, g->BindBufferMemory(g->device, out->handle, out->memory, 0), "bind memory", error));
    if (flags & VISIBLE)
        TRY(pm_check(g, g->MapMemory(g->device, out->memory, 0, VK_WHOLE_SIZE, 0, &address), "map memory", error));
    out->mapped = address;
    out->size = size;
    out->coherent = (flags & MAPPED) == MAPPED;
    return true;
}

bool pm_create_buffer(gpu *g, uint64_t size, memory_kind kind, buffer *out, pumice_error *error)
{
    if (create_buffer(g, padded(size), kind, out, error))
        return true;
    pm_destroy_buffer(g, out);
    return false;
}

bool pm_reserve(gpu *g, buffer *slot, uint64_t size, memory_kind kind, pumice_error *error)
{
    if (slot->size && slot->size >= size)
        return true;
    /* Room to spare, so that a size that creeps up does not reallocate on every call. */
    uint64_t welcome = slot->size + slot->size / 2;
    pumice_error ignored = {0};
    pm_destroy_buffer(g, slot);
    return (welcome > size && pm_create_buffer(g, welcome, kind, slot, &ignored)) ||
           pm_create_buffer(g, size, kind, slot, error);
}

void pm_destroy_buffer(gpu *g, buffer *old)
{
    g->DestroyBuffer(g->device, old->handle, NULL);
    g->FreeMemory(g->device, old->memory, NULL);
    *old = (buffer){0};
}

bool pm_invalidate(gpu *g, const buffer *written, pumice_error *error)
{
    VkMappedMemoryRange whole = {VK_STRUCTURE_TYPE_MAPPED_MEMORY_RANGE, NULL, written->memory, 0, VK_WHOLE_SIZE};
    return written->coherent ||
           pm_check(g, g->InvalidateMappedMemoryRanges(g->device, 1, &whole), "read results", error);
}

static const VkImageSubresourceRange EVERYTHING = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1};

static VkFormat format_of(const image *x)
{
    return x->texel == 16  ? VK_FORMAT_R32G32B32A32_UINT
           : x->texel == 8 ? VK_FORMAT_R16G16B16A16_UINT
                           : VK_FORMAT_R32_UINT;
}

static bool create_image(gpu *g, image *x, bool writable, pumice_error *error)
{
    uint64_t texels = padded(x->size) / x->texel, rows = (texels + IMAGE_WIDTH - 1) / IMAGE_WIDTH;
    if (rows > g->properties.limits.maxImageDimension2D)
        return FAIL(error, PUMICE_DEVICE_ERROR, "%" PRIu64 " bytes do not fit an image on %s. Compile with buffers.",
                    x->size, g->properties.deviceName);
    x->width = (uint32_t)MIN(texels, IMAGE_WIDTH);
    x->height = (uint32_t)rows;
    x->size = rows * x->width * x->texel;
    VkImageCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO,
        .imageType = VK_IMAGE_TYPE_2D,
        .format = format_of(x),
        .extent = {x->width, x->height, 1},
        .mipLevels = 1,
        .arrayLayers = 1,
        .samples = VK_SAMPLE_COUNT_1_BIT,
        .usage = VK_IMAGE_USAGE_SAMPLED_BIT | (writable ? VK_IMAGE_USAGE_STORAGE_BIT : VK_IMAGE_USAGE_TRANSFER_DST_BIT),
    };
    CREATE(g, x->handle, g->CreateImage(g->device, &info, NULL, &x->handle), "create an image", error);
    return true;
}

/* Adds an image to a block of memory, if it suits and there is room. */
static bool extend(const gpu *g, VkMemoryRequirements *all, const image *x, uint64_t *offset)
{
    VkMemoryRequirements needs;
    g->GetImageMemoryRequirements(g->device, x->handle, &needs);
    *offset = round_up(all->size, needs.alignment);
    if (all->size && (needs.memoryTypeBits != all->memoryTypeBits || *offset + needs.size > IMAGE_BLOCK_BYTES))
        return false;
    *all = (VkMemoryRequirements){*offset + needs.size, 1, needs.memoryTypeBits};
    return true;
}

/* Also records its move to the general layout, where it stays. */
static bool bind_image(gpu *g, image *x, VkDeviceMemory memory, uint64_t offset, pumice_error *error)
{
    TRY(pm_check(g, g->BindImageMemory(g->device, x->handle, memory, offset), "bind memory", error));
    VkImageViewCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_IMAGE_VIEW_CREATE_INFO,
        .image = x->handle,
        .viewType = VK_IMAGE_VIEW_TYPE_2D,
        .format = format_of(x),
        .subresourceRange = EVERYTHING,
    };
    CREATE(g, x->view, g->CreateImageView(g->device, &info, NULL, &x->view), "create an image view", error);
    VkImageMemoryBarrier barrier = {
        .sType = VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
        .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT,
        .newLayout = VK_IMAGE_LAYOUT_GENERAL,
        .srcQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
        .dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
        .image = x->handle,
        .subresourceRange = EVERYTHING,
    };
    g->CmdPipelineBarrier(g->transfers, VK_PIPELINE_STAGE_TOP_OF_PIPE_BIT, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, 0, 0,
                          NULL, 0, NULL, 1, &barrier);
    return true;
}

/* They share allocations, of which a phone may allow only 4096. */
bool pm_create_images(gpu *g, image *images, size_t count, bool writable, pumice_error *error)
{
    for (size_t i = 0; i < count; i++)
        TRY(create_image(g, &images[i], writable, error));
    TRY(pm_begin_transfers(g, error));
    for (size_t first = 0, end = 0; first < count; first = end) {
        VkMemoryRequirements all = {0}, again = {0};
        uint64_t offset;
        uint32_t flags;
        while (end < count && extend(g, &all, &images[end], &offset))
            end++;
        TRY(allocate(g, all, DEVICE_MEMORY, &images[first].memory, &flags, error));
        for (size_t i = first; i < end; i++) {
            extend(g, &again, &images[i], &offset);
            TRY(bind_image(g, &images[i], images[first].memory, offset, error));
        }
    }
    return pm_run_transfers(g, error);
}

void pm_destroy_image(gpu *g, image *old)
{
    g->DestroyImageView(g->device, old->view, NULL);
    g->DestroyImage(g->device, old->handle, NULL);
    g->FreeMemory(g->device, old->memory, NULL);
    *old = (image){0};
}
