/* A call's values: where they are, and the sizes that they bind. */
#include <inttypes.h>

#include "call.h"

pumice_buffer *pm_buffer_of(const call *c, const pumice_tensor *tensor)
{
    for (size_t i = 0; i < c->owner->inputs.count; i++)
        if (c->inputs[i]->buffer == tensor->data)
            return tensor->data;
    return NULL;
}

bool pm_to_host(call *c, pumice_tensor *tensor)
{
    pumice_buffer *source = pm_buffer_of(c, tensor);
    if (!source)
        return true;
    TRY(tensor->data = pm_take(&c->memory, bytes_in(tensor), 1, c->error));
    return pm_read_buffer(&c->p->gpu, &source->now, 0, tensor->data, bytes_in(tensor), &source->downloads, c->error);
}

bool pm_number_in(call *c, pumice_tensor *tensor, int64_t *out)
{
    uint64_t bits = 0;
    size_t size = pumice_dtype_size(tensor->dtype);
    TRY(pm_to_host(c, tensor));
    memcpy(&bits, tensor->data, size);
    bool is_signed = tensor->dtype != PUMICE_BOOL && tensor->dtype != PUMICE_UINT8 && tensor->dtype != PUMICE_UINT32;
    uint64_t sign = is_signed ? (uint64_t)1 << (8 * size - 1) : 0;
    *out = (int64_t)((bits ^ sign) - sign);
    return true;
}

static bool solve(call *c, const symbol *size, int64_t *out)
{
    pumice_tensor *tensor = &c->tensors[size->value];
    int64_t extent = size->dim < 0 ? 0 : tensor->shape[size->dim], shifted;
    TRY(size->dim >= 0 || pm_number_in(c, tensor, &extent));
    if (!__builtin_sub_overflow(extent, size->shift, &shifted) && shifted != UNKNOWN && shifted % size->scale == 0) {
        *out = shifted / size->scale;
        if (*out >= size->low && *out <= size->high)
            return true;
    }
    char allowed[160] = "", place[32] = "";
    double scale = (double)size->scale, shift = (double)size->shift;
    pm_append(allowed, sizeof allowed, "%.0f", (double)size->low * scale + shift);
    if (size->high == INT64_MAX)
        pm_append(allowed, sizeof allowed, " or more");
    else
        pm_append(allowed, sizeof allowed, " to %.0f", (double)size->high * scale + shift);
    if (size->scale != 1)
        pm_append(allowed, sizeof allowed, ", in steps of %" PRId64, size->scale);
    if (size->dim >= 0)
        pm_append(place, sizeof place, " in dimension %d", size->dim);
    return BAD_INPUT(c, "'%s' has size %" PRId64 "%s, but the program was compiled for %s.",
                     c->owner->values.at[size->value].name, extent, place, allowed);
}

/* Tensors here are row-major, which is all that a model that depends on its input's strides can be given. */
static bool check_strides(call *c, const value *spec, const pumice_tensor *tensor)
{
    int64_t stride = 1;
    for (size_t dim = bytes_in(tensor) ? spec->strides.count : 0; dim--; stride *= tensor->shape[dim])
        if (tensor->shape[dim] > 1 && pm_evaluate(&spec->strides.at[dim], c->symbols) != stride)
            return BAD_INPUT(c,
                             "The model depends on the strides of '%s', and was compiled for one that is not "
                             "row-major. Compile it with a contiguous example.",
                             spec->name);
    return true;
}

/* A result that had room made for it is the first elements of that. */
static bool trim(call *c, const value *spec, pumice_tensor *tensor)
{
    if (!spec->room)
        return true;
    int64_t room = pm_tensor_bytes(tensor);
    tensor->rank = (int)spec->shape.count;
    for (int dim = 0; dim < tensor->rank; dim++)
        tensor->shape[dim] = pm_evaluate(&spec->shape.at[dim], c->symbols);
    int64_t bytes = pm_tensor_bytes(tensor);
    return (bytes != UNKNOWN && bytes <= room) || DAMAGED(c->error, "'%.60s' does not fit its room.", spec->name);
}

bool pm_bind(call *c, const size_t *fresh, size_t count)
{
    for (size_t i = 0; i < c->owner->symbols.count; i++)
        if (c->symbols[i] == UNKNOWN && c->tensors[c->owner->symbols.at[i].value].data)
            TRY(solve(c, &c->owner->symbols.at[i], &c->symbols[i]));
    for (size_t i = 0; i < count; i++) {
        const value *spec = &c->owner->values.at[fresh[i]];
        pumice_tensor *tensor = &c->tensors[fresh[i]];
        int64_t wanted, number = 0;
        for (int dim = 0; !spec->room && dim < tensor->rank; dim++)
            if (tensor->shape[dim] != (wanted = pm_evaluate(&spec->shape.at[dim], c->symbols)))
                return BAD_INPUT(c, "Dimension %d of '%s' must be %" PRId64 ", not %" PRId64 ".", dim, spec->name,
                                 wanted, tensor->shape[dim]);
        TRY(!spec->size || pm_number_in(c, tensor, &number));
        if (spec->size && number != (wanted = pm_evaluate(spec->size, c->symbols)))
            return BAD_INPUT(c, "'%s' must be %" PRId64 ", not %" PRId64 ".", spec->name, wanted, number);
        TRY(check_strides(c, spec, tensor));
    }
    FOR (const check, condition, c->owner->conditions)
        if (!pm_evaluate(&condition->size, c->symbols))
            return BAD_INPUT(c, "%s", condition->message);
    for (size_t i = 0; i < count; i++)
        TRY(trim(c, &c->owner->values.at[fresh[i]], &c->tensors[fresh[i]]));
    return true;
}

bool pm_shape_value(call *c, size_t index)
{
    const value *spec = &c->owner->values.at[index];
    pumice_tensor *tensor = &c->tensors[index];
    if (tensor->data)
        return DAMAGED(c->error, "'%.60s' is made twice.", spec->name);
    tensor->dtype = spec->dtype;
    tensor->rank = spec->room ? 1 : (int)spec->shape.count;
    for (int dim = 0; dim < tensor->rank; dim++)
        tensor->shape[dim] = pm_evaluate(spec->room ? spec->room : &spec->shape.at[dim], c->symbols);
    int64_t bytes = pm_tensor_bytes(tensor);
    return (bytes != UNKNOWN && (uint64_t)bytes <= SIZE_MAX / 2) ||
           BAD_INPUT(c, "The inputs make '%s' too large, or give it a negative extent.", spec->name);
}

bool pm_use_value(call *c, size_t index)
{
    const value *spec = &c->owner->values.at[index];
    pumice_tensor *tensor = &c->tensors[index];
    if (tensor->data)
        return true;
    TRY(pm_shape_value(c, index));
    int64_t *number;
    if (spec->blob && bytes_in(tensor) <= spec->blob->size) {
        tensor->data = (void *)spec->blob->data;
    } else if (spec->size && TAKE(number, &c->memory, 1, c->error)) {
        *number = pm_evaluate(spec->size, c->symbols);
        tensor->data = *number == UNKNOWN ? NULL : number;
    }
    return tensor->data || DAMAGED(c->error, "'%.60s' is used before it is made.", spec->name);
}
