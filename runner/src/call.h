/* One call of a method. */
#ifndef PUMICE_CALL_H
#define PUMICE_CALL_H

#include "program.h"

/* A place that a value goes to when the call succeeds: an output that is bound, or an input that is written back. */
typedef struct delivery {
    size_t value;
    const char *name;
    const pumice_binding *to;
    pumice_binding *output; /* The same, or NULL for an input. */
    pumice_tensor tensor;   /* The value, once it is safe from the other deliveries. */
    bool is_sent;           /* To its buffer's `next`. */
    struct delivery *next;  /* Of the same value. */
} delivery;

typedef struct {
    pumice_program *p;
    const method *owner;
    pool memory;
    const pumice_binding **inputs; /* In the method's order. */
    /* One for each value. Its data is NULL until it exists, and is the pumice_buffer itself while it is only in one. */
    pumice_tensor *tensors;
    int64_t *symbols;
    LIST(delivery) deliveries;
    delivery **first_delivery; /* For each value. */
    const overflow *overflow;  /* The first that happened. */
    pumice_error *error;
} call;

#define BAD_INPUT(c, ...) FAIL((c)->error, PUMICE_INPUT_ERROR, __VA_ARGS__)

static inline size_t bytes_in(const pumice_tensor *tensor) { return (size_t)pm_tensor_bytes(tensor); }

static inline bool is_lent(const delivery *d) { return d->output && !d->to->buffer && !d->to->capacity; }

/* values.c */
pumice_buffer *pm_buffer_of(const call *c, const pumice_tensor *tensor); /* NULL if it is on the host. */
bool pm_to_host(call *c, pumice_tensor *tensor);
bool pm_number_in(call *c, pumice_tensor *tensor, int64_t *out);
bool pm_shape_value(call *c, size_t index);               /* Before it is made. */
bool pm_use_value(call *c, size_t index);                 /* A constant or a size is made when it is first used. */
bool pm_bind(call *c, const size_t *fresh, size_t count); /* After values have come to exist. */

/* arguments.c: checks the inputs, and makes the variant that takes them the owner. */
bool pm_accept(call *c, const request *asked);

/* results.c: says where values go, and at the end takes them there. */
bool pm_route(call *c, const request *asked);
bool pm_check_room(call *c);
bool pm_deliver(call *c);

/* edges.c: submits a segment between the copies of its inputs and outputs. The last serves only the deliveries. */
bool pm_exchange(call *c, const segment *stage, const recording *recorded, bool is_last);

/* stages.c */
bool pm_run_stages(call *c);
bool pm_state_is_at_risk(const method *owner); /* Whether a call can still fail after it has written some state. */

#endif
