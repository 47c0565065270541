/* Moves bytes between the host and the device, through a little memory that both can reach. */
#include "gpu.h"

enum { STAGING_BYTES = 8 << 20 };

void pm_copy(const gpu *g, VkCommandBuffer commands, const buffer *from, const buffer *to, uint64_t size)
{
    g->CmdCopyBuffer(commands, from->handle, to->handle, 1, &(VkBufferCopy){0, 0, padded(size)});
}

bool pm_write_buffer(gpu *g, const buffer *target, uint64_t offset, const void *data, size_t size, buffer *staging,
                     pumice_error *error)
{
    if (target->mapped && size)
        memcpy(target->mapped + offset, data, size);
    for (size_t done = 0; !target->mapped && done < size; done += STAGING_BYTES) {
        VkBufferCopy region = {0, offset + done, MIN(STAGING_BYTES, size - done)};
        TRY(pm_reserve(g, staging, region.size, HOST_MEMORY, error) && pm_begin_transfers(g, error));
        memcpy(staging->mapped, (const uint8_t *)data + done, (size_t)region.size);
        g->CmdCopyBuffer(g->transfers, staging->handle, target->handle, 1, &region);
        TRY(pm_run_transfers(g, error));
    }
    return true;
}

/* Even what is mapped is staged, since the device's own memory is seldom cached for the host. */
bool pm_read_buffer(gpu *g, const buffer *source, uint64_t offset, void *data, size_t size, buffer *staging,
                    pumice_error *error)
{
    for (size_t done = 0; done < size; done += STAGING_BYTES) {
        VkBufferCopy region = {offset + done, 0, MIN(STAGING_BYTES, size - done)};
        TRY(pm_reserve(g, staging, region.size, READBACK_MEMORY, error) && pm_begin_transfers(g, error));
        g->CmdCopyBuffer(g->transfers, source->handle, staging->handle, 1, &region);
        pm_barrier(g, g->transfers, TRANSFER, HOST);
        TRY(pm_run_transfers(g, error) && pm_invalidate(g, staging, error));
        memcpy((uint8_t *)data + done, staging->mapped, (size_t)region.size);
    }
    return true;
}

/* Writes `size` of a block's bytes, from `start` on. */
static void assemble(const block *source, uint64_t start, uint64_t size, uint8_t *out)
{
    memset(out, 0, (size_t)size);
    FOR (const placement, each, source->contents) {
        uint64_t low = MAX(start, each->offset), high = MIN(start + size, each->offset + each->blob->size);
        if (low < high)
            memcpy(out + (low - start), each->blob->data + (low - each->offset), (size_t)(high - low));
    }
}

static bool stage(gpu *g, const block *source, uint64_t start, uint64_t size, buffer *staging, pumice_error *error)
{
    TRY(pm_reserve(g, staging, size, HOST_MEMORY, error));
    assemble(source, start, size, staging->mapped);
    return pm_begin_transfers(g, error);
}

bool pm_write_block(gpu *g, const block *source, const buffer *target, buffer *staging, pumice_error *error)
{
    if (target->mapped) {
        assemble(source, 0, target->size, target->mapped);
        return true;
    }
    for (uint64_t start = 0; start < target->size; start += STAGING_BYTES) {
        VkBufferCopy region = {0, start, MIN(STAGING_BYTES, target->size - start)};
        TRY(stage(g, source, start, region.size, staging, error));
        g->CmdCopyBuffer(g->transfers, staging->handle, target->handle, 1, &region);
        TRY(pm_run_transfers(g, error));
    }
    return true;
}

bool pm_write_image(gpu *g, const blob *source, const image *target, buffer *staging, pumice_error *error)
{
    const block whole = {.size = source->size, .contents = {&(placement){source, 0}, 1}};
    const uint32_t row = target->width * target->texel, step = STAGING_BYTES / row;
    for (uint32_t first = 0; first < target->height; first += step) {
        VkBufferImageCopy region = {
            .imageSubresource = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1},
            .imageOffset = {0, (int32_t)first, 0},
            .imageExtent = {target->width, MIN(step, target->height - first), 1},
        };
        TRY(stage(g, &whole, (uint64_t)first * row, (uint64_t)region.imageExtent.height * row, staging, error));
        g->CmdCopyBufferToImage(g->transfers, staging->handle, target->handle, VK_IMAGE_LAYOUT_GENERAL, 1, &region);
        TRY(pm_run_transfers(g, error));
    }
    return true;
}
