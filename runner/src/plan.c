/* Reads a plan's target, kernels and lasting memory. */
#include "plan.h"

const char *const pm_feature_names[FEATURE_COUNT] = {
    "shaderInt8",
    "shaderInt16",
    "shaderInt64",
    "shaderFloat16",
    "shaderFloat64",
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
    "subgroupArithmetic",
    "subgroupSizeControl",
    "shaderSignedZeroInfNanPreserveFloat32",
    "vulkanMemoryModel",
    "shaderIntegerDotProduct",
    "cooperativeMatrix",
    "cooperativeMatrix2NV",
    "shaderSignedZeroInfNanPreserveFloat64",
    "shaderBFloat16CooperativeMatrix",
};

static uint32_t read_features(reader *r, const json *owner)
{
    uint32_t features = 0;
    EACH (name, pm_optional(r, owner, "features", JSON_ARRAY))
        features |= BIT(pm_one_of(r, name, pm_feature_names, FEATURE_COUNT, "feature"));
    return features;
}

static uint32_t read_count(reader *r, const json *owner, const char *key, uint64_t end)
{
    return (uint32_t)pm_below(r, pm_member(owner, key), end, key);
}

static uint32_t read_count_or(reader *r, const json *owner, const char *key, uint32_t otherwise)
{
    return pm_member(owner, key) ? read_count(r, owner, key, INT32_MAX) : otherwise;
}

static void read_shape(reader *r, const json *source, matrix_shape *out, uint64_t end)
{
    out->m = read_count(r, source, "m", end);
    out->n = read_count(r, source, "n", end);
    out->k = read_count(r, source, "k", end);
    out->operand = pm_read_dtype(r, pm_member(source, "operand"));
    out->accumulator = pm_read_dtype(r, pm_member(source, "accumulator"));
}

static uint32_t read_minor_version(reader *r, const json *owner, uint32_t otherwise)
{
    const json *version = pm_optional(r, owner, "vulkan", JSON_ARRAY);
    uint32_t minor = version->first ? (uint32_t)pm_below(r, version->first->next, 1024, "vulkan") : otherwise;
    return MIN(minor, 3); /* That runs the newest SPIR-V. */
}

static void read_vendor(reader *r, const json *source, uint32_t *out, uint64_t end)
{
    *out = (uint32_t)pm_below(r, source, end, "a vendor");
}

static void read_target(reader *r, const json *source, plan *out)
{
    out->name = pm_required(r, source, "name", JSON_STRING)->text;
    out->minor_version = read_minor_version(r, source, 1);
    out->software = pm_optional(r, source, "software", JSON_BOOL)->integer;
    READ_LIST(r, out->vendors, pm_optional(r, source, "vendors", JSON_ARRAY), read_vendor, UINT32_MAX);
    out->target_features = read_features(r, source);
    out->offset_alignment = read_count_or(r, pm_optional(r, source, "limits", JSON_OBJECT), "offset_alignment", 256);
    READ_LIST(r, out->matrix_shapes, pm_optional(r, source, "matrix_shapes", JSON_ARRAY), read_shape, INT32_MAX);
}

static void mark_images(reader *r, const json *numbers, kernel *out, binding_kind kind, uint32_t most)
{
    EACH (number, numbers) {
        uint64_t binding = pm_below(r, number, out->bindings, "an image's binding");
        if (!is_sound(r) || out->kinds[binding] != STORAGE_BUFFER || numbers->count > most) {
            (void)DAMAGED(r->error, "the kernel '%.60s' has too many images.", out->name);
            return;
        }
        out->kinds[binding] = kind;
        out->buffers--;
    }
}

static void read_kernel(reader *r, const json *source, kernel *out, scope in)
{
    pm_only(r, source,
            " name spirv source bindings constants invocations shared_bytes features subgroup_size "
            "sampled_images storage_images matrix_shapes vulkan ");
    out->name = pm_required(r, source, "name", JSON_STRING)->text;
    out->spirv = pm_read_blob(r, pm_member(source, "spirv"), in);
    out->buffers = out->bindings = read_count(r, source, "bindings", MAX_BINDINGS + 1);
    out->constants = read_count(r, source, "constants", MAX_CONSTANTS + 1);
    out->invocations = read_count(r, source, "invocations", INT32_MAX);
    out->shared_bytes = read_count_or(r, source, "shared_bytes", 0);
    out->subgroup_size = read_count_or(r, source, "subgroup_size", 0);
    out->features = read_features(r, source);
    out->minor_version = read_minor_version(r, source, in.plan->minor_version);
    if (pm_member(source, "matrix_shapes"))
        READ_LIST(r, out->matrix_shapes, pm_required(r, source, "matrix_shapes", JSON_ARRAY), read_shape, INT32_MAX);
    else if (out->features & BIT(FEATURE_MATRIX))
        out->matrix_shapes = in.plan->matrix_shapes;
    if (out->spirv->size < 20 || out->spirv->size % 4 || memcmp(out->spirv->data, "\x03\x02\x23\x07", 4))
        (void)DAMAGED(r->error, "the kernel '%.60s' is not SPIR-V.", out->name);
    if (TAKE(out->kinds, r->memory, out->bindings, r->error)) {
        mark_images(r, pm_optional(r, source, "sampled_images", JSON_ARRAY), out, SAMPLED_IMAGE, SAMPLED_IMAGES);
        mark_images(r, pm_optional(r, source, "storage_images", JSON_ARRAY), out, STORAGE_IMAGE, STORAGE_IMAGES);
    }
}

static void read_placement(reader *r, const json *source, placement *out, scope in)
{
    pm_only(r, source, " blob offset ");
    out->blob = pm_read_blob(r, pm_member(source, "blob"), in);
    out->offset = pm_below(r, pm_member(source, "offset"), MAX_BYTES, "a blob's offset");
}

static void read_block(reader *r, const json *source, block *out, scope in)
{
    pm_only(r, source, " size contents grows scratch ");
    out->grows = pm_optional(r, source, "grows", JSON_BOOL)->integer;
    out->scratch = pm_optional(r, source, "scratch", JSON_BOOL)->integer;
    out->size = pm_below(r, pm_member(source, "size"), MAX_BYTES, "a block's size");
    READ_LIST(r, out->contents, pm_required(r, source, "contents", JSON_ARRAY), read_placement, in);
    FOR (const placement, each, out->contents)
        if (each->offset + each->blob->size > out->size)
            (void)DAMAGED(r->error, "the blob '%.60s' leaves its buffer.", each->blob->name);
}

/* Counts them, and lists them too once there is room. */
static void gather_segments(plan *out, const method *owner)
{
    FOR (const segment, each, owner->segments) {
        if (out->segments.at)
            out->segments.at[out->segments.count] = each;
        out->segments.count++;
    }
    FOR (const method, variant, owner->variants)
        gather_segments(out, variant);
}

static bool list_segments(reader *r, plan *out)
{
    FOR (const method, each, out->methods)
        gather_segments(out, each);
    TRY(TAKE(out->segments.at, r->memory, out->segments.count, r->error));
    out->segments.count = 0;
    FOR (const method, each, out->methods)
        gather_segments(out, each);
    return true;
}

void pm_read_plan(reader *r, const json *source, plan *out, const bundle *files)
{
    scope in = {.bundle = files, .plan = out};
    pm_only(r, source, " target precision kernels weights state methods notes images variables ");
    read_target(r, pm_required(r, source, "target", JSON_OBJECT), out);
    READ_LIST(r, out->kernels, pm_required(r, source, "kernels", JSON_ARRAY), read_kernel, in);
    READ_LIST(r, out->weights, pm_required(r, source, "weights", JSON_ARRAY), read_block, in);
    READ_LIST(r, out->state, pm_required(r, source, "state", JSON_ARRAY), read_block, in);
    READ_LIST(r, out->variables, pm_optional(r, source, "variables", JSON_ARRAY), pm_read_variable, in);
    READ_LIST(r, out->images, pm_optional(r, source, "images", JSON_ARRAY), pm_read_image, in);
    READ_LIST(r, out->methods, pm_required(r, source, "methods", JSON_ARRAY), pm_read_method, in);
    FOR (const kernel, each, out->kernels)
        out->needed_features |= each->features;
    if (list_segments(r, out) && !out->methods.count)
        (void)DAMAGED(r->error, "a plan has no method.");
}
