/* Checks a call's inputs, and finds the variant of its method that takes them. */
#include "call.h"

static bool find_place(call *c, const char *name, size_t *place)
{
    const method *owner = c->owner;
    if (!name || !strcmp(name, pm_input_name(owner, *place)) || (*place = pm_input_place(owner, name)) != SIZE_MAX)
        return true;
    char names[640] = "";
    for (size_t i = 0; i < owner->inputs.count; i++)
        pm_append(names, sizeof names, "%s%s", i ? ", " : "", pm_input_name(owner, i));
    return BAD_INPUT(c, "%s has no input '%s'. Name one of: %s.", owner->name, name, names);
}

static bool put_in_order(call *c, const pumice_binding *given, size_t count)
{
    const method *owner = c->owner;
    if (count != owner->inputs.count || (count && !given))
        return BAD_INPUT(c, "%s takes %zu inputs, but was given %zu.", owner->name, owner->inputs.count,
                         given ? count : 0);
    TRY(TAKE(c->inputs, &c->memory, count, c->error));
    for (size_t i = 0; i < count; i++) {
        size_t place = i;
        TRY(find_place(c, given[i].name, &place));
        const char *name = pm_input_name(owner, place);
        const pumice_buffer *source = given[i].buffer;
        if (c->inputs[place])
            return BAD_INPUT(c, "Input '%s' is bound twice.", name);
        if (source && source->gpu.device != c->p->gpu.device)
            return BAD_INPUT(c, "The buffer of input '%s' is on another device. Download it.", name);
        if (source && !source->is_filled)
            return BAD_INPUT(c, "Nothing has been put in the buffer of input '%s'.", name);
        c->inputs[place] = &given[i];
    }
    return true;
}

static bool take_input(call *c, size_t index, const pumice_binding *given)
{
    const value *spec = &c->owner->values.at[index];
    pumice_tensor *tensor = &c->tensors[index];
    *tensor = given->buffer ? given->buffer->tensor : given->tensor;
    if (given->buffer)
        tensor->data = given->buffer;
    if (tensor->dtype != spec->dtype)
        return BAD_INPUT(c, "Input '%s' has dtype %s, but the program takes %s.", spec->name,
                         pumice_dtype_name(tensor->dtype), pumice_dtype_name(spec->dtype));
    if (tensor->rank != (int)spec->shape.count)
        return BAD_INPUT(c, "Input '%s' has %d dimensions, but the program takes %zu.", spec->name, tensor->rank,
                         spec->shape.count);
    int64_t bytes = pm_tensor_bytes(tensor);
    if (bytes == UNKNOWN || (uint64_t)bytes > SIZE_MAX / 2 || (bytes && !tensor->data))
        return BAD_INPUT(c, "Input '%s' has a negative extent, is too large, or has no data.", spec->name);
    if (!bytes)
        tensor->data = tensor;
    return true;
}

static bool overlap(const call *c, const pumice_tensor *a, const pumice_tensor *b)
{
    uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
    return MAX(first, second) < MIN(first + bytes_in(a), second + bytes_in(b)) &&
           pm_buffer_of(c, a) == pm_buffer_of(c, b);
}

static bool accept(call *c)
{
    const method *owner = c->owner;
    TRY(TAKE(c->tensors, &c->memory, owner->values.count, c->error));
    TRY(TAKE(c->symbols, &c->memory, owner->symbols.count, c->error));
    for (size_t i = 0; i < owner->symbols.count; i++)
        c->symbols[i] = UNKNOWN;
    for (size_t i = 0; i < owner->inputs.count; i++)
        TRY(take_input(c, owner->inputs.at[i], c->inputs[i]));
    FOR (const write_back, each, owner->write_backs)
        FOR (const size_t, other, owner->inputs)
            if (*other != each->input && overlap(c, &c->tensors[each->input], &c->tensors[*other]))
                return BAD_INPUT(c, "Input '%s' is changed by the model, and shares memory with '%s'. Pass a copy.",
                                 owner->values.at[each->input].name, owner->values.at[*other].name);
    return pm_bind(c, owner->inputs.at, owner->inputs.count);
}

/* If no variant takes the inputs either, the error is the method's own. */
bool pm_accept(call *c, const request *asked)
{
    const method *own = c->owner;
    pumice_error *error = c->error, ignored = {0};
    TRY(put_in_order(c, asked->inputs, asked->input_count));
    bool accepted = accept(c);
    c->error = &ignored;
    for (size_t i = 0; !accepted && i < own->variants.count; i++) {
        c->owner = &own->variants.at[i];
        accepted = c->owner->inputs.count == own->inputs.count && accept(c);
    }
    c->error = accepted ? pm_enter(error, NULL) : error;
    return accepted;
}
