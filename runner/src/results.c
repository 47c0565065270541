/* Takes a call's results to where the host wants them: all of them, or if anything fails, none. */
#include <inttypes.h>

#include "call.h"

static bool find_place(call *c, const char *name, size_t *place)
{
    const method *owner = c->owner;
    if ((*place = name ? pm_output_place(owner, name) : *place) < owner->outputs.count)
        return true;
    if (!name)
        return BAD_INPUT(c, "%s has only %zu outputs.", owner->name, owner->outputs.count);
    char names[640] = "";
    for (size_t i = 0; i < owner->outputs.count; i++)
        pm_append(names, sizeof names, "%s%s", i ? ", " : "", owner->output_names[i]);
    return BAD_INPUT(c, "%s has no output '%s'. Name one of: %s.", owner->name, name, names);
}

static bool add_delivery(call *c, size_t index, const char *name, const pumice_binding *to, pumice_binding *output)
{
    if (to->buffer && to->buffer->gpu.device != c->p->gpu.device)
        return BAD_INPUT(c, "The buffer of '%s' is on another device. Create it from this program.", name);
    for (size_t i = 0; to->buffer && i < c->deliveries.count; i++)
        if (c->deliveries.at[i].to->buffer == to->buffer)
            return BAD_INPUT(c, "The buffer of '%s' would be written twice. Give each result its own.", name);
    delivery *d = &c->deliveries.at[c->deliveries.count++];
    *d = (delivery){.value = index, .name = name, .to = to, .output = output, .next = c->first_delivery[index]};
    c->first_delivery[index] = d;
    return true;
}

/* As far as the sizes are known, so that as a rule this comes before any work. */
static bool check_room(call *c, const delivery *d)
{
    const value *spec = &c->owner->values.at[d->value];
    if (!d->output || d->to->buffer || is_lent(d))
        return true;
    pumice_tensor form = {.dtype = spec->dtype, .rank = (int)spec->shape.count};
    for (int dim = 0; dim < form.rank; dim++)
        form.shape[dim] = pm_evaluate(&spec->shape.at[dim], c->symbols);
    int64_t bytes = pm_tensor_bytes(d->tensor.data ? &d->tensor : &form);
    size_t room = d->to->tensor.data ? d->to->capacity : 0;
    return bytes == UNKNOWN || (uint64_t)bytes <= room ||
           BAD_INPUT(c, "Output '%s' has %" PRId64 " bytes, and there is room for %zu.", d->name, bytes, room);
}

bool pm_check_room(call *c)
{
    FOR (const delivery, d, c->deliveries)
        TRY(check_room(c, d));
    return true;
}

bool pm_route(call *c, const request *asked)
{
    const method *owner = c->owner;
    if (asked->output_count && !asked->outputs)
        return BAD_INPUT(c, "The outputs' bindings are NULL.");
    TRY(TAKE(c->first_delivery, &c->memory, owner->values.count, c->error));
    TRY(TAKE(c->deliveries.at, &c->memory, MIN(asked->output_count, SIZE_MAX / 2) + owner->write_backs.count,
             c->error));
    FOR (const write_back, each, owner->write_backs)
        for (size_t i = 0; i < owner->inputs.count; i++)
            if (owner->inputs.at[i] == each->input) {
                TRY(add_delivery(c, each->value, pm_input_name(owner, i), c->inputs[i], NULL));
                break;
            }
    for (size_t i = 0; i < asked->output_count; i++) {
        pumice_binding *output = &asked->outputs[i];
        size_t place = i;
        TRY(find_place(c, output->name, &place));
        TRY(add_delivery(c, owner->outputs.at[place], owner->output_names[place], output, output));
    }
    return pm_check_room(c);
}

static bool send(call *c, const delivery *d)
{
    gpu *g = &c->p->gpu;
    pumice_buffer *source = pm_buffer_of(c, &d->tensor), *target = d->to->buffer;
    size_t bytes = bytes_in(&d->tensor);
    if (!source)
        return pm_fill_next(target, d->tensor.data, bytes, c->error);
    TRY(pm_reserve(g, &target->next, bytes, DEVICE_MEMORY, c->error) && pm_begin_transfers(g, c->error));
    pm_copy(g, g->transfers, &source->now, &target->next, bytes);
    return pm_run_transfers(g, c->error);
}

/* Moves a value that is in the caller's memory, or in the program's, into the call's own. */
static bool keep(call *c, delivery *d)
{
    const void *data = d->tensor.data;
    bool is_foreign = false;
    FOR (const value, each, c->owner->values)
        is_foreign |= each->blob && each->blob->data == data;
    for (size_t i = 0; i < c->owner->inputs.count; i++)
        is_foreign |= c->inputs[i]->tensor.data == data;
    if (!is_foreign)
        return pm_to_host(c, &d->tensor);
    TRY(d->tensor.data = pm_take(&c->memory, bytes_in(&d->tensor), 1, c->error));
    memcpy(d->tensor.data, data, bytes_in(&d->tensor));
    return true;
}

static bool prepare(call *c, delivery *d)
{
    TRY(pm_use_value(c, d->value));
    d->tensor = c->tensors[d->value];
    pumice_buffer *target = d->to->buffer;
    if (!d->output && bytes_in(&d->tensor) != bytes_in(target ? &target->tensor : &d->to->tensor))
        return DAMAGED(c->error, "an input is written back at another size.");
    return target ? d->is_sent || send(c, d) : check_room(c, d) && keep(c, d);
}

static void commit(const delivery *d)
{
    pumice_buffer *target = d->to->buffer;
    void *place = is_lent(d) ? d->tensor.data : d->to->tensor.data;
    if (target)
        pm_take_next(target, d->output ? &d->tensor : &target->tensor);
    else if (!is_lent(d) && bytes_in(&d->tensor))
        memcpy(place, d->tensor.data, bytes_in(&d->tensor));
    if (d->output) {
        d->output->tensor = d->tensor;
        d->output->tensor.data = target ? NULL : place;
    }
}

bool pm_deliver(call *c)
{
    FOR (delivery, d, c->deliveries)
        TRY(prepare(c, d));
    FOR (const delivery, d, c->deliveries)
        commit(d);
    return true;
}
