/* Copies a segment's inputs to where its kernels read them, and its outputs from where they write them. */
#include "call.h"

typedef struct {
    call *c;
    gpu *g;
    bool is_last;
    VkCommandBuffer before, after; /* NULL until there is something to copy. */
} exchange;

static bool copy_in(exchange *x, const buffer *from, const buffer *to, size_t bytes)
{
    if (!x->before)
        TRY(pm_begin_transfers(x->g, x->c->error));
    pm_copy(x->g, x->before = x->g->transfers, from, to, bytes);
    return true;
}

static bool copy_out(exchange *x, const buffer *from, const buffer *to, size_t bytes)
{
    if (!x->after) {
        TRY((x->before || pm_reset_transfers(x->g, x->c->error)) && pm_begin(x->g, x->g->returns, x->c->error));
        pm_barrier(x->g, x->after = x->g->returns, COMPUTE, TRANSFER);
    }
    pm_copy(x->g, x->after, from, to, bytes);
    return true;
}

static buffer *host_side(const exchange *x, edge *slot) { return x->g->unified ? &slot->bound : &slot->staging; }

static bool send(exchange *x, const pumice_tensor *tensor, edge *slot)
{
    size_t bytes = bytes_in(tensor);
    const pumice_buffer *source = pm_buffer_of(x->c, tensor);
    if (source)
        return copy_in(x, &source->now, &slot->bound, bytes);
    TRY(pm_reserve(x->g, host_side(x, slot), bytes, HOST_MEMORY, x->c->error));
    memcpy(host_side(x, slot)->mapped, tensor->data, bytes);
    return x->g->unified || copy_in(x, &slot->staging, &slot->bound, bytes);
}

/* How much of an output the host needs: nothing, to read it where it lands, or a copy that lasts. */
typedef enum { NOTHING, A_LOOK, A_COPY } need;

static need need_of(const exchange *x, size_t index)
{
    need most = !x->is_last ? A_COPY : x->c->tensors[index].rank ? NOTHING : A_LOOK; /* A number may be a size. */
    for (const delivery *d = x->c->first_delivery[index]; d; d = d->next)
        most = MAX(most, is_lent(d) ? A_COPY : d->to->buffer ? NOTHING : A_LOOK);
    return most;
}

static bool expect(exchange *x, size_t index, edge *slot)
{
    call *c = x->c;
    pumice_tensor *tensor = &c->tensors[index];
    size_t bytes = bytes_in(tensor);
    for (delivery *d = x->is_last ? c->first_delivery[index] : NULL; d; d = d->next) {
        if ((d->is_sent = d->to->buffer != NULL)) {
            TRY(pm_reserve(x->g, &d->to->buffer->next, bytes, DEVICE_MEMORY, c->error));
            TRY(copy_out(x, &slot->bound, &d->to->buffer->next, bytes));
        }
    }
    need wanted = need_of(x, index);
    if (wanted != NOTHING && !x->g->unified) {
        TRY(pm_reserve(x->g, &slot->staging, bytes, READBACK_MEMORY, c->error));
        TRY(copy_out(x, &slot->bound, &slot->staging, bytes));
    }
    tensor->data = wanted == A_COPY   ? pm_take(&c->memory, bytes, 1, c->error)
                   : wanted == A_LOOK ? (void *)host_side(x, slot)->mapped
                                      : tensor;
    return tensor->data != NULL;
}

static bool receive(exchange *x, size_t index, edge *slot)
{
    need wanted = need_of(x, index);
    TRY(wanted == NOTHING || pm_invalidate(x->g, host_side(x, slot), x->c->error));
    if (wanted == A_COPY)
        memcpy(x->c->tensors[index].data, host_side(x, slot)->mapped, bytes_in(&x->c->tensors[index]));
    return true;
}

static bool end_copies(exchange *x, VkCommandBuffer commands, VkPipelineStageFlags readers)
{
    if (!commands)
        return true;
    pm_barrier(x->g, commands, TRANSFER, readers);
    return pm_check(x->g, x->g->EndCommandBuffer(commands), "record commands", x->c->error);
}

bool pm_exchange(call *c, const segment *stage, const recording *recorded, bool is_last)
{
    pumice_program *p = c->p;
    exchange x = {.c = c, .g = &p->gpu, .is_last = is_last};
    /* Whatever can fail comes before the work, which may change the state. */
    TRY(!is_last || pm_check_room(c));
    for (size_t i = 0; i < stage->inputs.count; i++)
        TRY(send(&x, &c->tensors[stage->inputs.at[i]], &p->inputs.at[i]));
    for (size_t i = 0; i < stage->outputs.count; i++)
        TRY(expect(&x, stage->outputs.at[i], &p->outputs.at[i]));
    TRY(end_copies(&x, x.before, COMPUTE | INDIRECT) && end_copies(&x, x.after, HOST));
    TRY(pm_submit(x.g, x.before, recorded->pieces.at, recorded->pieces.count, x.after, c->error));
    for (size_t i = 0; i < stage->outputs.count; i++)
        TRY(receive(&x, stage->outputs.at[i], &p->outputs.at[i]));
    return true;
}
