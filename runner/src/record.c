/* Records a segment at given sizes, refusing whatever would leave a buffer or pass a limit. */
#include <inttypes.h>

#include "program.h"

enum { PIECE_DISPATCHES = 2048 };

typedef struct {
    pumice_program *p;
    const method *owner;
    const segment *stage;
    int64_t *symbols; /* With room for those of loops. */
    const pumice_tensor *tensors;
    recording *out;
    VkPipelineStageFlags kernels; /* The stages that dispatches use. */
    pumice_error *error;
    size_t sets;
    VkDescriptorPoolSize descriptors[COUNT(pm_descriptor_types)];
    VkCommandBuffer commands;
    size_t room;     /* For pieces. */
    double spent;    /* The work in the last piece, */
    size_t in_piece; /* and its dispatches. */
    bool barrier;    /* The next dispatch must wait. */
} recorder;

typedef bool visitor(recorder *r, const dispatch *step);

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
                "The inputs are too large: they need more %s than %s allows. Pass them in smaller parts.", what,
                r->p->gpu.properties.deviceName);
}

static const symbol *unbounded_in(const recorder *r, const expression *size)
{
    const symbol *found = NULL;
    if (size->op == SYMBOL && (size_t)size->value < r->owner->symbols.count)
        found = &r->owner->symbols.at[size->value];
    FOR (const expression, operand, size->operands)
        found = found ? found : unbounded_in(r, operand);
    return found && found->high == INT64_MAX ? found : NULL;
}

static bool binding_too_large(const recorder *r, const window *view)
{
    const symbol *size = unbounded_in(r, &view->size);
    too_large(r, "bytes in one binding");
    if (size)
        pm_append(r->error->message, sizeof r->error->message,
                  " Or compile with an upper bound on %s, so that large tensors are split.", size->name);
    return false;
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

static bool has_groups(const recorder *r, const dispatch *step)
{
    bool has_all = true;
    FOR (const expression, count, step->groups) {
        int64_t groups = pm_evaluate(count, r->symbols);
        has_all &= groups > 0 || groups == UNKNOWN;
    }
    return step->indirect || has_all;
}

static bool each_round(recorder *r, const dispatch *step, visitor *visit)
{
    int64_t ends[MAX_LOOPS], strides[MAX_LOOPS], counts[MAX_LOOPS], rounds = 1;
    for (size_t i = 0; i < step->loops.count; i++) {
        ends[i] = pm_evaluate(&step->loops.at[i].end, r->symbols);
        strides[i] = pm_evaluate(&step->loops.at[i].step, r->symbols);
        if (ends[i] == UNKNOWN || strides[i] == UNKNOWN)
            return too_large(r, "bits in a size");
        if (ends[i] > 0 && strides[i] < 1)
            return DAMAGED(r->error, "a loop never ends.");
        counts[i] = ends[i] > 0 ? MIN((ends[i] - 1) / strides[i], MAX_ROUNDS) + 1 : 0;
        rounds = MIN(rounds * counts[i], MAX_ROUNDS + 1);
    }
    if (rounds > MAX_ROUNDS)
        return too_large(r, "runs of a kernel");
    bool ran = false;
    for (int64_t round = 0; round < rounds; round++) {
        int64_t rest = round;
        for (size_t i = step->loops.count; i--; rest /= counts[i]) {
            int64_t *counters = r->symbols + r->owner->symbols.count + 2 * i;
            counters[0] = rest % counts[i] * strides[i];
            counters[1] = MIN(strides[i], ends[i] - counters[0]);
        }
        if (has_groups(r, step)) {
            r->barrier |= ran;
            TRY(visit(r, step));
            r->barrier = false;
            ran = true;
        }
    }
    return true;
}

/* Visits each dispatch that runs, once for each round of its loops, in each turn. */
static bool each_step(recorder *r, visitor *visit)
{
    for (int64_t turn = 0; turn < r->out->turns; turn++) {
        r->barrier = turn > 0;
        FOR (const dispatch, step, r->stage->dispatches) {
            if (pm_evaluate(&step->guard, r->symbols)) {
                r->barrier |= step->barrier;
                TRY(each_round(r, step, visit));
            }
        }
    }
    return true;
}

/* Comes before any allocation, so that a size that is too large is an input error and not a lack of memory. */
static bool check_limits(const recorder *r, const dispatch *step)
{
    const VkPhysicalDeviceLimits *limits = &r->p->gpu.properties.limits;
    FOR (const window, each, step->windows) {
        uint64_t size;
        TRY(bytes_of(r, &each->size, &size));
        if (!is_image(each->space) && size > limits->maxStorageBufferRange)
            return binding_too_large(r, each);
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

static bool survey(recorder *r, const dispatch *step)
{
    r->kernels |= step->indirect ? INDIRECT : 0;
    r->sets++;
    for (size_t i = 0; i < step->windows.count; i++)
        r->descriptors[r->p->plan->kernels.at[step->kernel].kinds[i]].descriptorCount++;
    return check_limits(r, step);
}

static bool grow(const recorder *r, buffer *slot, uint64_t size, memory_kind kind)
{
    if (slot->size && slot->size < size)
        pm_forget_recordings(r->p);
    return pm_reserve(&r->p->gpu, slot, size, kind, r->error);
}

/* State that grows keeps what it holds, and gets zeros after that. */
static bool extend_state(const recorder *r, const window *view)
{
    gpu *g = &r->p->gpu;
    buffer *old = &r->p->state.at[view->buffer], larger = {0};
    uint64_t offset, size;
    TRY(bytes_of(r, &view->offset, &offset) && bytes_of(r, &view->size, &size));
    if (offset + size <= old->size)
        return true;
    pm_forget_recordings(r->p);
    /* So that state that creeps up does not move on every call. */
    TRY(pm_create_buffer(g, MAX(offset + size, old->size + MIN(old->size, 1 << 20)), DEVICE_MEMORY, &larger, r->error));
    bool moved = pm_begin_transfers(g, r->error);
    if (moved) {
        g->CmdCopyBuffer(g->transfers, old->handle, larger.handle, 1, &(VkBufferCopy){0, 0, old->size});
        g->CmdFillBuffer(g->transfers, larger.handle, old->size, larger.size - old->size, 0);
        moved = pm_run_transfers(g, r->error);
    }
    pm_destroy_buffer(g, moved ? old : &larger);
    if (moved)
        *old = larger;
    return moved;
}

static bool reserve_state(recorder *r, const dispatch *step)
{
    FOR (const window, each, step->windows)
        TRY(each->space != STATE || !r->p->plan->state.at[each->buffer].grows || extend_state(r, each));
    return true;
}

static bool grow_edge(const recorder *r, edge *slot, size_t index, memory_kind kind)
{
    return grow(r, &slot->bound, edge_bytes(r, index), r->p->gpu.unified ? kind : DEVICE_MEMORY);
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
        TRY(grow_edge(r, &p->inputs.at[i], stage->inputs.at[i], HOST_MEMORY));
    for (size_t i = 0; i < stage->outputs.count; i++)
        TRY(grow_edge(r, &p->outputs.at[i], stage->outputs.at[i], READBACK_MEMORY));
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
        whole = &(view->space == INPUT ? p->inputs.at : p->outputs.at)[view->buffer].bound;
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

static bool next_piece(recorder *r)
{
    gpu *g = &r->p->gpu;
    recording *out = r->out;
    if (r->commands)
        TRY(pm_check(g, g->EndCommandBuffer(r->commands), "record commands", r->error));
    if (out->pieces.count == r->room) {
        const VkCommandBuffer *old = out->pieces.at;
        TRY(TAKE(out->pieces.at, &out->memory, r->room = 2 * r->room + 4, r->error));
        for (size_t i = 0; i < out->pieces.count; i++)
            out->pieces.at[i] = old[i];
    }
    TRY(pm_new_commands(g, &out->commands, &r->commands, r->error));
    out->pieces.at[out->pieces.count++] = r->commands;
    r->spent = 0;
    r->in_piece = 0;
    return pm_begin(g, r->commands, r->error);
}

/* All that comes before a dispatch, or a part of one: a new piece if the last is full, a barrier, and its arguments. */
static bool start_part(recorder *r, const dispatch *step, VkDescriptorSet set, double work)
{
    gpu *g = &r->p->gpu;
    const pipeline *code = &r->p->pipelines.at[step->kernel];
    if (r->in_piece && (r->spent + work > g->piece_flops || r->in_piece >= PIECE_DISPATCHES))
        TRY(next_piece(r));
    r->spent += work;
    r->in_piece++;
    if (r->barrier)
        pm_barrier(g, r->commands, r->kernels, r->kernels);
    r->barrier = true; /* The parts touch different bytes, but the validation layer cannot tell. */
    g->CmdBindPipeline(r->commands, VK_PIPELINE_BIND_POINT_COMPUTE, code->handle);
    g->CmdBindDescriptorSets(r->commands, VK_PIPELINE_BIND_POINT_COMPUTE, code->layout, 0, 1, &set, 0, NULL);
    if (step->constants.count) {
        int32_t constants[MAX_CONSTANTS];
        for (size_t i = 0; i < step->constants.count; i++)
            constants[i] = (int32_t)pm_evaluate(&step->constants.at[i], r->symbols);
        uint32_t size = 4 * (uint32_t)step->constants.count;
        g->CmdPushConstants(r->commands, code->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, size, constants);
    }
    return true;
}

static double amount(const recorder *r, const expression *size)
{
    int64_t number = pm_evaluate(size, r->symbols);
    return (double)(number == UNKNOWN ? INT64_MAX : MAX(number, 0));
}

static double work_of(const recorder *r, const dispatch *step)
{
    if (step->work.op != CONSTANT || step->work.value >= 0)
        return amount(r, &step->work);
    /* Format 1's flops leave out memory. Outside its two templates, each flop comes with a load. */
    const char *name = r->p->plan->kernels.at[step->kernel].name;
    double work = amount(r, &step->flops) * (strcmp(name, "matmul") && strncmp(name, "attention", 9) ? 16 : 1);
    FOR (const window, each, step->windows)
        work += 4 * amount(r, &each->size);
    return work;
}

/* A grid that would take too long is cut into boxes of about equal size. A core left idle counts as a busy one. */
static bool record_grid(recorder *r, const dispatch *step, VkDescriptorSet set)
{
    gpu *g = &r->p->gpu;
    uint64_t grid[3], side[3];
    double count = 1;
    for (size_t axis = 0; axis < 3; axis++)
        count *= (double)(grid[axis] = (uint64_t)pm_evaluate(&step->groups.at[axis], r->symbols));
    const double each = work_of(r, step) / count, cores = g->cores;
    uint64_t most = (uint64_t)MIN(MAX(g->piece_flops / MAX(each, 1e-6), cores), 1e18);
    for (size_t axis = 0; axis < 3; most /= grid[axis++]) {
        uint64_t parts = (grid[axis] - 1) / MAX(most, 1) + 1;
        side[axis] = (grid[axis] - 1) / parts + 1;
    }
    for (uint64_t z = 0; z < grid[2]; z += side[2]) {
        for (uint64_t y = 0; y < grid[1]; y += side[1]) {
            for (uint64_t x = 0; x < grid[0]; x += side[0]) {
                const uint32_t box[] = {(uint32_t)MIN(side[0], grid[0] - x), (uint32_t)MIN(side[1], grid[1] - y),
                                        (uint32_t)MIN(side[2], grid[2] - z)};
                TRY(start_part(r, step, set, each * MAX((double)box[0] * box[1] * box[2], cores)));
                if (x || y || z)
                    g->CmdDispatchBase(r->commands, (uint32_t)x, (uint32_t)y, (uint32_t)z, box[0], box[1], box[2]);
                else
                    g->CmdDispatch(r->commands, box[0], box[1], box[2]);
            }
        }
    }
    return true;
}

static bool record_dispatch(recorder *r, const dispatch *step)
{
    VkDescriptorSet set;
    VkDescriptorBufferInfo counts;
    TRY(describe(r, step, &set));
    if (!step->indirect)
        return record_grid(r, step, set);
    TRY(resolve(r, step->indirect, 4, 12, &counts) && start_part(r, step, set, work_of(r, step)));
    r->p->gpu.CmdDispatchIndirect(r->commands, counts.buffer, counts.offset);
    return true;
}

static bool create_descriptor_pool(recorder *r)
{
    gpu *g = &r->p->gpu;
    for (size_t kind = 0; kind < COUNT(r->descriptors); kind++) {
        r->descriptors[kind].type = pm_descriptor_types[kind];
        r->descriptors[kind].descriptorCount++; /* None may be zero. */
    }
    VkDescriptorPoolCreateInfo info = {VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO,
                                       NULL,
                                       0,
                                       (uint32_t)r->sets + 1,
                                       COUNT(r->descriptors),
                                       r->descriptors};
    VkDescriptorPool *made = &r->out->descriptors;
    CREATE(g, *made, g->CreateDescriptorPool(g->device, &info, NULL, made), "create a descriptor pool", r->error);
    return true;
}

static bool record(recorder *r)
{
    gpu *g = &r->p->gpu;
    TRY(create_descriptor_pool(r) && next_piece(r) && each_step(r, record_dispatch));
    pm_barrier(g, r->commands, COMPUTE, HOST);
    return pm_check(g, g->EndCommandBuffer(r->commands), "record commands", r->error);
}

static bool prepare(recorder *r, const int64_t *symbols)
{
    size_t count = r->owner->symbols.count;
    TRY(TAKE(r->symbols, &r->out->memory, count + 2 * MAX_LOOPS, r->error));
    r->out->symbols = memcpy(r->symbols, symbols, count * sizeof *symbols);
    TRY(each_step(r, survey) && each_step(r, reserve_state) && reserve(r) && record(r));
    r->out->segment = r->stage;
    return true;
}

/* A size that changes from call to call must not have the segments that ignore it recorded again. */
static bool serves(const recording *old, const method *owner, const int64_t *symbols)
{
    for (size_t i = 0; i < owner->symbols.count; i++)
        if (old->segment->uses[i] && old->symbols[i] != symbols[i])
            return false;
    return true;
}

const recording *pm_recording(pumice_program *p, const method *owner, const segment *stage, int64_t turns,
                              const int64_t *symbols, const pumice_tensor *tensors, pumice_error *error)
{
    recording *all = p->recordings, found = {.turns = turns};
    size_t at = 0;
    while (at < RECORDINGS && (all[at].segment != stage || all[at].turns != turns || !serves(&all[at], owner, symbols)))
        at++;
    if (at < RECORDINGS) {
        found = all[at];
    } else {
        recorder r = {.p = p,
                      .owner = owner,
                      .stage = stage,
                      .tensors = tensors,
                      .out = &found,
                      .kernels = COMPUTE,
                      .error = error};
        if (!prepare(&r, symbols)) {
            forget(&p->gpu, &found);
            return NULL;
        }
        forget(&p->gpu, &all[at = RECORDINGS - 1]);
    }
    memmove(all + 1, all, at * sizeof *all);
    all[0] = found;
    return all;
}
