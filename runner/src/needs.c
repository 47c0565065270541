/* Which of a file's plans suits a device best. */
#include <inttypes.h>

#include "gpu.h"

typedef struct {
    char text[400];
} lack;

#define LACKS(out, ...)                                                    \
    (pm_append((out)->text, sizeof(out)->text, *(out)->text ? ", " : " "), \
     pm_append((out)->text, sizeof(out)->text, __VA_ARGS__))

static void compare(lack *out, uint64_t most, uint64_t limit, const char *what)
{
    if (most > limit)
        LACKS(out, "%" PRIu64 " %s (it has %" PRIu64 ")", most, what, limit);
}

static bool has_shape(const gpu *g, const matrix_shape *wanted)
{
    FOR (const matrix_shape, each, g->matrix_shapes)
        if (!memcmp(each, wanted, sizeof *each))
            return true;
    return false;
}

static void compare_kernels(const gpu *g, const plan *candidate, lack *out)
{
    const VkPhysicalDeviceLimits *limits = &g->properties.limits;
    kernel most = {0};
    uint32_t subgroups = 0;
    const matrix_shape *absent = NULL;
    FOR (const kernel, each, candidate->kernels) {
        most.buffers = MAX(most.buffers, each->buffers);
        most.invocations = MAX(most.invocations, each->invocations);
        most.shared_bytes = MAX(most.shared_bytes, each->shared_bytes);
        most.constants = MAX(most.constants, each->constants);
        most.minor_version = MAX(most.minor_version, each->minor_version);
        if (each->subgroup_size)
            subgroups = MAX(subgroups, (each->invocations + each->subgroup_size - 1) / each->subgroup_size);
        FOR (const matrix_shape, shape, each->matrix_shapes)
            absent = has_shape(g, shape) ? absent : shape;
        if (each->subgroup_size &&
            (each->subgroup_size & (each->subgroup_size - 1) || !(each->subgroup_size & g->subgroup_sizes)))
            most.subgroup_size = each->subgroup_size;
    }
    if (most.minor_version > g->minor_version)
        LACKS(out, "Vulkan 1.%" PRIu32 " (it has 1.%" PRIu32 ")", most.minor_version, g->minor_version);
    if (absent && g->features & BIT(FEATURE_MATRIX))
        LACKS(out, "%" PRIu32 "x%" PRIu32 "x%" PRIu32 " matrices", absent->m, absent->n, absent->k);
    if (most.subgroup_size)
        LACKS(out, "subgroups of %" PRIu32 " threads", most.subgroup_size);
    uint32_t threads = MIN(limits->maxComputeWorkGroupInvocations, limits->maxComputeWorkGroupSize[0]);
    compare(out, most.buffers, limits->maxPerStageDescriptorStorageBuffers, "buffers in a kernel");
    compare(out, most.invocations, threads, "threads in a workgroup");
    compare(out, subgroups, g->most_subgroups, "subgroups in a workgroup");
    compare(out, most.shared_bytes, limits->maxComputeSharedMemorySize, "bytes of shared memory");
    compare(out, 4 * most.constants, limits->maxPushConstantsSize, "bytes of push constants");
}

static uint64_t rows_of(const image_form *form)
{
    int64_t size = pm_evaluate(&form->size, NULL);
    return size > 0 ? ((uint64_t)size - 1) / form->texel / IMAGE_WIDTH + 1 : 0;
}

static void compare_memory(const gpu *g, const plan *candidate, lack *out)
{
    const VkPhysicalDeviceLimits *limits = &g->properties.limits;
    uint64_t block_size = 0, rows = 0;
    int64_t window_size = 0;
    FOR (const block, each, candidate->weights)
        block_size = MAX(block_size, each->size);
    FOR (const block, each, candidate->state)
        block_size = MAX(block_size, each->size);
    FOR (const image_form, each, candidate->images)
        rows = MAX(rows, rows_of(each));
    FOR (const segment *, stage, candidate->segments) {
        FOR (const image_form, each, (*stage)->images)
            rows = MAX(rows, rows_of(each));
        FOR (const dispatch, step, (*stage)->dispatches)
            FOR (const window, each, step->windows)
                if (each->size.op == CONSTANT && !is_image(each->space) && step->guard.op == CONSTANT)
                    window_size = MAX(window_size, each->size.value);
    }
    compare(out, block_size, g->largest_buffer, "bytes in a buffer");
    compare(out, (uint64_t)window_size, limits->maxStorageBufferRange, "bytes in a binding");
    compare(out, rows, limits->maxImageDimension2D, "rows in an image");
    uint64_t alignment = MAX(limits->minStorageBufferOffsetAlignment, 16);
    if (candidate->offset_alignment % alignment)
        LACKS(out, "bindings at multiples of %" PRIu64 " bytes (it has %" PRIu64 ")", candidate->offset_alignment,
              alignment);
}

static lack unmet_needs(const gpu *g, const plan *candidate)
{
    lack out = {""};
    for (int each = 0; each < FEATURE_COUNT; each++)
        if (candidate->needed_features & ~g->features & BIT(each))
            LACKS(&out, "%s", pm_feature_names[each]);
    compare_kernels(g, candidate, &out);
    compare_memory(g, candidate, &out);
    return out;
}

/* As src/pumice/plan/needs.py ranks them. */
static int merit(const gpu *g, const plan *candidate)
{
    bool is_meant = false;
    FOR (const uint32_t, vendor, candidate->vendors)
        is_meant |= *vendor == g->properties.vendorID;
    const bool tests[] = {
        !strcmp(candidate->name, g->properties.deviceName),
        candidate->software == (g->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU),
        is_meant,
        candidate->needed_features & BIT(FEATURE_MATRIX),
        !candidate->vendors.count,
        candidate->minor_version <= g->minor_version,
    };
    int rank = 0;
    for (size_t i = 0; i < COUNT(tests); i++)
        rank = 2 * rank + tests[i];
    return rank * (FEATURE_COUNT + 1) + __builtin_popcount(candidate->target_features);
}

const plan *pm_best_plan(const gpu *g, const bundle *files, pumice_error *error)
{
    const plan *best = NULL;
    char reasons[640] = "";
    const char *advice = ", or for the target \"android\", which runs on nearly any";
    FOR (const plan, candidate, files->plans) {
        advice = strcmp(candidate->name, "android") ? advice : "";
        lack missing = unmet_needs(g, candidate);
        if (*missing.text)
            pm_append(reasons, sizeof reasons, " For '%.80s' it lacks%s.", candidate->name, missing.text);
        else if (!best || merit(g, candidate) > merit(g, best))
            best = candidate;
    }
    if (!best)
        pm_report(error, PUMICE_DEVICE_ERROR,
                  "%s cannot run this program.%s Compile it for this device's description%s.", g->properties.deviceName,
                  reasons, advice);
    return best;
}
