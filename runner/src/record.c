/* Records a segment at given sizes, refusing whatever would leave a buffer or pass a limit. */
#include <inttypes.h>

#include "program.h"

enum { COMPUTE = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, TRANSFER = VK_PIPELINE_STAGE_TRANSFER_BIT };

typedef struct {
    pumice_program *p;
    const segment *stage;
    const int64_t *symbols;
    const pumice_tensor *tensors;
    recording *out;
    VkPipelineStageFlags kernels; /* The stages that dispatches use. */
    pumice_error *error;
} recorder;

static void forget(gpu *g, recording *old)
{
    g->DestroyCommandPool(g->device, old->commands, NULL);
    g->DestroyDescriptorPool(g->device, old->descriptors, NULL);
    pm_release(&old->memory);
    *old = (recording){0};
}

void pm_forget_recordings(pumice_program *p)
{
    for (size_t i = 0; i < RECORDINGS; i++)
        forget(&p->gpu, &p->recordings[i]);
}

static bool too_large(const recorder *r, const char *what)
{
    return FAIL(r->error, PUMICE_INPUT_ERROR,
                "The inputs are too large: they need more %s than %s allows. Pass them in "
                "smaller parts, or compile with upper bounds on the dynamic sizes.",
                what, r->p->gpu.properties.deviceName);
}

static bool bytes_of(const recorder *r, const expression *size, uint64_t *out)
{
    int64_t bytes = pm_evaluate(size, r->symbols);
    *out = (uint64_t)bytes;
    if (bytes == UNKNOWN || bytes > MAX_BYTES)
        return too_large(r, "memory");
    return bytes >= 0 || DAMAGED(r->error, "a size or an offset is negative.");
}

static uint64_t edge_bytes(const recorder *r, size_t index)
{
    return padded((uint64_t)pm_tensor_bytes(&r->tensors[index]));
}

static bool is_active(const recorder *r, const dispatch *step)
{
    bool has_groups = true;
    FOR (const expression, count, step->groups) {
        int64_t groups = pm_evaluate(count, r->symbols);
        has_groups &= groups > 0 || groups == UNKNOWN;
    }
    return pm_evaluate(&step->guard, r->symbols) && (step->indirect || has_groups);
}

/* Comes before any allocation, so that a size that is too large is an input error and not a lack of memory. */
static bool check_limits(const recorder *r, const dispatch *step)
{
    const VkPhysicalDeviceLimits *limits = &r->p->gpu.properties.limits;
    FOR (const window, each, step->windows) {
        uint64_t size;
        TRY(bytes_of(r, &each->size, &size));
        if (!is_image(each->space) && size > limits->maxStorageBufferRange)
            return too_large(r, "bytes in one binding");
    }
    FOR (const expression, each, step->constants) {
        int64_t constant = pm_evaluate(each, r->symbols);
        if (constant < INT32_MIN || constant > INT32_MAX)
            return too_large(r, "bits in an index");
    }
    for (size_t axis = 0; axis < 3 && !step->indirect; axis++)
        if ((uint64_t)pm_evaluate(&step->groups.at[axis], r->symbols) > limits->maxComputeWorkGroupCount[axis])
            return too_large(r, "workgroups");
    return true;
}

static bool grow(const recorder *r, buffer *slot, uint64_t size, memory_kind kind)
{
    if (slot->size && slot->size >= size)
        return true;
    /* Room to spare, so that a size that creeps up does not reallocate on every call. */
    uint64_t welcome = slot->size + slot->size / 2;
    pumice_error ignored = {0};
    if (slot->size)
        pm_forget_recordings(r->p);
    pm_destroy_buffer(&r->p->gpu, slot);
    return (welcome > size && pm_create_buffer(&r->p->gpu, welcome, kind, slot, &ignored)) ||
           pm_create_buffer(&r->p->gpu, size, kind, slot, r->error);
}

static bool grow_edge(const recorder *r, edge *slot, size_t index)
{
    TRY(grow(r, &slot->host, edge_bytes(r, index), HOST_MEMORY));
    return r->p->gpu.unified || grow(r, &slot->device, edge_bytes(r, index), DEVICE_MEMORY);
}

static image *image_slot(const recorder *r, size_t number)
{
    return &r->p->images[r->stage->images.at[number].texel / 8].at[number];
}

static bool reserve(const recorder *r)
{
    pumice_program *p = r->p;
    const segment *stage = r->stage;
    uint64_t size;
    for (size_t i = 0; i < stage->arenas.count; i++)
        TRY(bytes_of(r, &stage->arenas.at[i], &size) && grow(r, &p->arenas.at[i], size, DEVICE_MEMORY));
    for (size_t i = 0; i < stage->inputs.count; i++)
        TRY(grow_edge(r, &p->inputs.at[i], stage->inputs.at[i]));
    for (size_t i = 0; i < stage->outputs.count; i++)
        TRY(grow_edge(r, &p->outputs.at[i], stage->outputs.at[i]));
    for (size_t i = 0; i < stage->images.count; i++) {
        image *slot = image_slot(r, i);
        TRY(bytes_of(r, &stage->images.at[i].size, &size));
        if (slot->size && slot->size >= size)
            continue;
        if (slot->size)
            pm_forget_recordings(p);
        pm_destroy_image(&p->gpu, slot);
        *slot = (image){.size = size, .texel = stage->images.at[i].texel};
        if (!pm_create_images(&p->gpu, slot, 1, true, r->error)) {
            pm_destroy_image(&p->gpu, slot);
            return false;
        }
    }
    return true;
}

/* `least` is how many bytes must be there, whatever the window says. */
static bool resolve(const recorder *r, const window *view, uint64_t alignment, uint64_t least,
                    VkDescriptorBufferInfo *out)
{
    const pumice_program *p = r->p;
    const buffer *whole = &p->status;
    uint64_t offset, size, extent = 0;
    TRY(bytes_of(r, &view->offset, &offset) && bytes_of(r, &view->size, &size));
    if (view->space == INPUT || view->space == OUTPUT) {
        const edge *slot = &(view->space == INPUT ? p->inputs.at : p->outputs.at)[view->buffer];
        whole = p->gpu.unified ? &slot->host : &slot->device;
        extent = edge_bytes(r, (view->space == INPUT ? r->stage->inputs.at : r->stage->outputs.at)[view->buffer]);
    } else if (view->space == ARENA) {
        whole = &p->arenas.at[view->buffer];
        TRY(bytes_of(r, &r->stage->arenas.at[view->buffer], &extent));
    } else {
        if (view->space != STATUS)
            whole = &(view->space == WEIGHTS ? p->weights.at : p->state.at)[view->buffer];
        extent = whole->size;
    }
    size = MAX(size, least);
    /* Nothing reads an empty tensor, but Vulkan has no empty binding. */
    *out =
        size ? (VkDescriptorBufferInfo){whole->handle, offset, size} : (VkDescriptorBufferInfo){whole->handle, 0, 16};
    if (out->offset % alignment || out->offset + out->range > padded(extent))
        return DAMAGED(r->error,
                       "a kernel binds %" PRIu64 " bytes at %" PRIu64 " of a buffer of %" PRIu64
                       ", which leaves it or is not aligned.",
                       size, offset, extent);
    return true;
}

static bool describe(const recorder *r, const dispatch *step, VkDescriptorSet *set)
{
    pumice_program *p = r->p;
    gpu *g = &p->gpu;
    VkDescriptorSetAllocateInfo info = {VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, NULL, r->out->descriptors, 1,
                                        &p->pipelines.at[step->kernel].set_layout};
    TRY(pm_check(g, g->AllocateDescriptorSets(g->device, &info, set), "allocate descriptors", r->error));
    for (uint32_t i = 0; i < step->windows.count; i++) {
        const window *view = &step->windows.at[i];
        VkDescriptorBufferInfo range = {0};
        VkDescriptorImageInfo texels = {.imageLayout = VK_IMAGE_LAYOUT_GENERAL};
        if (is_image(view->space))
            texels.imageView =
                (view->space == IMAGE ? image_slot(r, view->buffer) : &p->weight_images.at[view->buffer])->view;
        else
            TRY(resolve(r, view, MAX(g->properties.limits.minStorageBufferOffsetAlignment, 1), 0, &range));
        VkWriteDescriptorSet write = {
            .sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
            .dstSet = *set,
            .dstBinding = i,
            .descriptorCount = 1,
            .descriptorType = pm_descriptor_types[p->plan->kernels.at[step->kernel].kinds[i]],
            .pImageInfo = &texels,
            .pBufferInfo = &range,
        };
        g->UpdateDescriptorSets(g->device, 1, &write, 0, NULL);
    }
    return true;
}

static bool record_dispatch(const recorder *r, VkCommandBuffer commands, const dispatch *step)
{
    gpu *g = &r->p->gpu;
    const pipeline *code = &r->p->pipelines.at[step->kernel];
    VkDescriptorSet set;
    TRY(describe(r, step, &set));
    g->CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, code->handle);
    g->CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, code->layout, 0, 1, &set, 0, NULL);
    if (step->constants.count) {
        int32_t constants[MAX_CONSTANTS];
        for (size_t i = 0; i < step->constants.count; i++)
            constants[i] = (int32_t)pm_evaluate(&step->constants.at[i], r->symbols);
        uint32_t size = 4 * (uint32_t)step->constants.count;
        g->CmdPushConstants(commands, code->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, size, constants);
    }
    if (step->indirect) {
        VkDescriptorBufferInfo counts;
        TRY(resolve(r, step->indirect, 4, 12, &counts));
        g->CmdDispatchIndirect(commands, counts.buffer, counts.offset);
    } else {
        uint32_t groups[3];
        for (size_t axis = 0; axis < 3; axis++)
            groups[axis] = (uint32_t)pm_evaluate(&step->groups.at[axis], r->symbols);
        g->CmdDispatch(commands, groups[0], groups[1], groups[2]);
    }
    return true;
}

static bool next_piece(const recorder *r, VkCommandBuffer *commands)
{
    gpu *g = &r->p->gpu;
    if (*commands)
        TRY(pm_check(g, g->EndCommandBuffer(*commands), "record commands", r->error));
    TRY(pm_new_commands(g, &r->out->commands, commands, r->error));
    r->out->pieces.at[r->out->pieces.count++] = *commands;
    return pm_begin(g, *commands, r->error);
}

static bool create_descriptor_pool(const recorder *r)
{
    gpu *g = &r->p->gpu;
    VkDescriptorPoolSize sizes[COUNT(pm_descriptor_types)];
    for (size_t kind = 0; kind < COUNT(sizes); kind++)
        sizes[kind] = (VkDescriptorPoolSize){pm_descriptor_types[kind], 1};
    FOR (const dispatch, step, r->stage->dispatches)
        for (size_t i = 0; i < step->windows.count; i++)
            sizes[r->p->plan->kernels.at[step->kernel].kinds[i]].descriptorCount++;
    VkDescriptorPoolCreateInfo info = {VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO, NULL,         0,
                                       (uint32_t)r->stage->dispatches.count + 1,      COUNT(sizes), sizes};
    VkDescriptorPool *made = &r->out->descriptors;
    CREATE(g, *made, g->CreateDescriptorPool(g->device, &info, NULL, made), "create a descriptor pool", r->error);
    return true;
}

static bool record(const recorder *r)
{
    pumice_program *p = r->p;
    gpu *g = &p->gpu;
    const segment *stage = r->stage;
    /* Some tens of milliseconds in each submission, far under any driver's watchdog. */
    const int64_t piece_flops = g->unified ? 10000000000 : 200000000000;
    VkCommandBuffer commands = VK_NULL_HANDLE;
    TRY(TAKE(r->out->pieces.at, &r->out->memory, stage->dispatches.count + 1, r->error));
    TRY(create_descriptor_pool(r) && next_piece(r, &commands));
    if (!g->unified) {
        for (size_t i = 0; i < stage->inputs.count; i++) {
            VkBufferCopy region = {0, 0, edge_bytes(r, stage->inputs.at[i])};
            g->CmdCopyBuffer(commands, p->inputs.at[i].host.handle, p->inputs.at[i].device.handle, 1, &region);
        }
        pm_barrier(g, commands, TRANSFER, r->kernels);
    }
    int64_t piece = 0;
    FOR (const dispatch, step, stage->dispatches) {
        bool active = is_active(r, step);
        int64_t flops = active ? pm_evaluate(&step->flops, r->symbols) : 0;
        flops = MIN(MAX(flops, 0), piece_flops);
        if (piece && piece + flops > piece_flops) {
            TRY(next_piece(r, &commands));
            piece = 0;
        }
        piece += flops;
        if (step->barrier && pm_evaluate(&step->guard, r->symbols))
            pm_barrier(g, commands, r->kernels, r->kernels);
        if (active)
            TRY(record_dispatch(r, commands, step));
    }
    if (!g->unified) {
        pm_barrier(g, commands, COMPUTE, TRANSFER);
        for (size_t i = 0; i < stage->outputs.count; i++) {
            VkBufferCopy region = {0, 0, edge_bytes(r, stage->outputs.at[i])};
            g->CmdCopyBuffer(commands, p->outputs.at[i].device.handle, p->outputs.at[i].host.handle, 1, &region);
        }
    }
    pm_barrier(g, commands, COMPUTE | TRANSFER, VK_PIPELINE_STAGE_HOST_BIT);
    return pm_check(g, g->EndCommandBuffer(commands), "record commands", r->error);
}

static bool prepare(recorder *r, size_t symbol_count)
{
    FOR (const dispatch, step, r->stage->dispatches) {
        TRY(!is_active(r, step) || check_limits(r, step));
        r->kernels |= step->indirect ? VK_PIPELINE_STAGE_DRAW_INDIRECT_BIT : 0;
    }
    TRY(reserve(r) && record(r) && TAKE(r->out->symbols, &r->out->memory, symbol_count, r->error));
    memcpy(r->out->symbols, r->symbols, symbol_count * sizeof *r->symbols);
    r->out->segment = r->stage;
    return true;
}

const recording *pm_recording(pumice_program *p, const method *owner, const segment *stage, const int64_t *symbols,
                              const pumice_tensor *tensors, pumice_error *error)
{
    recording *all = p->recordings, found = {0};
    size_t at = 0, size = owner->symbols.count * sizeof *symbols;
    while (at < RECORDINGS && (all[at].segment != stage || memcmp(all[at].symbols, symbols, size)))
        at++;
    if (at < RECORDINGS) {
        found = all[at];
    } else {
        recorder r = {p, stage, symbols, tensors, &found, COMPUTE, error};
        if (!prepare(&r, owner->symbols.count)) {
            forget(&p->gpu, &found);
            return NULL;
        }
        forget(&p->gpu, &all[at = RECORDINGS - 1]);
    }
    memmove(all + 1, all, at * sizeof *all);
    all[0] = found;
    return all;
}
