/* Running a method: checks its inputs, binds its sizes, and replays its segments. */
#include <inttypes.h>

#include "program.h"

typedef struct {
    pumice_program *p;
    const method *owner;
    pool memory;
    pumice_tensor *tensors; /* One for each value. Its data is NULL until it exists. */
    int64_t *symbols;
    const overflow *overflow; /* The first that happened. */
    pumice_error *error;
} call;

#define BAD_INPUT(c, ...) FAIL((c)->error, PUMICE_INPUT_ERROR, __VA_ARGS__)

static size_t bytes_in(const pumice_tensor *tensor) { return (size_t)pm_tensor_bytes(tensor); }

static int64_t number_in(const pumice_tensor *tensor)
{
    uint64_t bits = 0;
    size_t size = pumice_dtype_size(tensor->dtype);
    memcpy(&bits, tensor->data, size);
    bool is_signed = tensor->dtype != PUMICE_BOOL && tensor->dtype != PUMICE_UINT8 && tensor->dtype != PUMICE_UINT32;
    uint64_t sign = is_signed ? (uint64_t)1 << (8 * size - 1) : 0;
    return (int64_t)((bits ^ sign) - sign);
}

static bool solve(call *c, const symbol *size, int64_t *out)
{
    const pumice_tensor *tensor = &c->tensors[size->value];
    int64_t extent = size->dim < 0 ? number_in(tensor) : tensor->shape[size->dim], shifted;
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

/* After the arguments or a segment's results have come to exist. */
static bool bind(call *c, const size_t *fresh, size_t count)
{
    for (size_t i = 0; i < c->owner->symbols.count; i++)
        if (c->symbols[i] == UNKNOWN && c->tensors[c->owner->symbols.at[i].value].data)
            TRY(solve(c, &c->owner->symbols.at[i], &c->symbols[i]));
    for (size_t i = 0; i < count; i++) {
        const value *spec = &c->owner->values.at[fresh[i]];
        const pumice_tensor *tensor = &c->tensors[fresh[i]];
        int64_t wanted;
        for (int dim = 0; dim < tensor->rank; dim++)
            if (tensor->shape[dim] != (wanted = pm_evaluate(&spec->shape.at[dim], c->symbols)))
                return BAD_INPUT(c, "Dimension %d of '%s' must be %" PRId64 ", not %" PRId64 ".", dim, spec->name,
                                 wanted, tensor->shape[dim]);
        if (spec->size && number_in(tensor) != (wanted = pm_evaluate(spec->size, c->symbols)))
            return BAD_INPUT(c, "'%s' must be %" PRId64 ", not %" PRId64 ".", spec->name, wanted, number_in(tensor));
        TRY(check_strides(c, spec, tensor));
    }
    FOR (const check, condition, c->owner->conditions)
        if (!pm_evaluate(&condition->size, c->symbols))
            return BAD_INPUT(c, "%s", condition->message);
    return true;
}

static bool accept(call *c, const pumice_tensor *inputs, size_t count)
{
    const method *owner = c->owner;
    TRY(TAKE(c->tensors, &c->memory, owner->values.count, c->error));
    TRY(TAKE(c->symbols, &c->memory, owner->symbols.count, c->error));
    for (size_t i = 0; i < owner->symbols.count; i++)
        c->symbols[i] = UNKNOWN;
    if (count != owner->inputs.count || (count && !inputs))
        return BAD_INPUT(c, "%s takes %zu inputs, but was given %zu.", owner->name, owner->inputs.count,
                         inputs ? count : 0);
    for (size_t i = 0; i < count; i++) {
        const value *spec = &owner->values.at[owner->inputs.at[i]];
        pumice_tensor *tensor = &c->tensors[owner->inputs.at[i]];
        *tensor = inputs[i];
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
    }
    FOR (const write_back, each, owner->write_backs) {
        const pumice_tensor *changed = &c->tensors[each->input];
        FOR (const size_t, index, owner->inputs) {
            const pumice_tensor *other = &c->tensors[*index];
            uintptr_t a = (uintptr_t)changed->data, b = (uintptr_t)other->data;
            if (other != changed && MAX(a, b) < MIN(a + bytes_in(changed), b + bytes_in(other)))
                return BAD_INPUT(c, "Input '%s' is changed by the model, and shares memory with '%s'. Pass a copy.",
                                 owner->values.at[each->input].name, owner->values.at[*index].name);
        }
    }
    return bind(c, owner->inputs.at, count);
}

static bool shape(call *c, size_t index)
{
    const value *spec = &c->owner->values.at[index];
    pumice_tensor *tensor = &c->tensors[index];
    if (tensor->data)
        return DAMAGED(c->error, "'%.60s' is made twice.", spec->name);
    tensor->dtype = spec->dtype;
    tensor->rank = (int)spec->shape.count;
    for (int dim = 0; dim < tensor->rank; dim++)
        tensor->shape[dim] = pm_evaluate(&spec->shape.at[dim], c->symbols);
    int64_t bytes = pm_tensor_bytes(tensor);
    return (bytes != UNKNOWN && (uint64_t)bytes <= SIZE_MAX / 2) ||
           BAD_INPUT(c, "The inputs make '%s' too large, or give it a negative extent.", spec->name);
}

/* A constant or a size is made when it is first used. */
static bool use(call *c, size_t index)
{
    const value *spec = &c->owner->values.at[index];
    pumice_tensor *tensor = &c->tensors[index];
    if (tensor->data)
        return true;
    TRY(shape(c, index));
    int64_t *number;
    if (spec->blob && bytes_in(tensor) <= spec->blob->size) {
        tensor->data = (void *)spec->blob->data;
    } else if (spec->size && TAKE(number, &c->memory, 1, c->error)) {
        *number = pm_evaluate(spec->size, c->symbols);
        tensor->data = *number == UNKNOWN ? NULL : number;
    }
    return tensor->data || DAMAGED(c->error, "'%.60s' is used before it is made.", spec->name);
}

static bool failed_check(call *c, const segment *stage, const uint32_t status[3])
{
    const check *failed = &stage->checks.at[MIN(status[0] - 1, stage->checks.count - 1)];
    char message[sizeof c->error->message] = "";
    for (const char *at = failed->message; *at;) {
        bool is_value = !strncmp(at, "{value}", 7), is_bound = !strncmp(at, "{bound}", 7);
        int64_t found = (int64_t)((uint64_t)status[2] << 32 | status[1]);
        if (is_value || is_bound)
            pm_append(message, sizeof message, "%" PRId64, is_value ? found : pm_evaluate(&failed->size, c->symbols));
        else
            pm_append(message, sizeof message, "%c", *at);
        at += is_value || is_bound ? 7 : 1;
    }
    return BAD_INPUT(c, "%s", message);
}

static bool run_segment(call *c, const segment *stage)
{
    pumice_program *p = c->p;
    FOR (const size_t, index, stage->inputs)
        TRY(use(c, *index));
    FOR (const size_t, index, stage->outputs)
        TRY(shape(c, *index));
    const recording *recorded = pm_recording(p, c->owner, stage, c->symbols, c->tensors, c->error);
    TRY(recorded);
    /* Whatever can fail comes before the work, which may change the state. */
    FOR (const size_t, index, stage->outputs)
        TRY(c->tensors[*index].data = pm_take(&c->memory, bytes_in(&c->tensors[*index]), 1, c->error));
    for (size_t i = 0; i < stage->inputs.count; i++) {
        const pumice_tensor *tensor = &c->tensors[stage->inputs.at[i]];
        memcpy(p->inputs.at[i].host.mapped, tensor->data, bytes_in(tensor));
    }
    uint32_t status[4] = {0};
    memcpy(p->status.mapped, status, sizeof status);
    TRY(pm_submit(&p->gpu, recorded->pieces.at, recorded->pieces.count, c->error));
    memcpy(status, p->status.mapped, sizeof status);
    if (status[0] && stage->checks.count)
        return failed_check(c, stage, status);
    if (!c->overflow && UINT32_MAX - status[3] < stage->overflows.count)
        c->overflow = &stage->overflows.at[UINT32_MAX - status[3]];
    for (size_t i = 0; i < stage->outputs.count; i++) {
        const pumice_tensor *tensor = &c->tensors[stage->outputs.at[i]];
        TRY(pm_invalidate(&p->gpu, &p->outputs.at[i].host, c->error));
        memcpy(tensor->data, p->outputs.at[i].host.mapped, bytes_in(tensor));
    }
    return bind(c, stage->outputs.at, stage->outputs.count);
}

/* Whether the call can still fail after it has written some state. */
static bool state_is_at_risk(const call *c)
{
    bool at_risk = c->owner->segments.count > 1;
    FOR (const segment, stage, c->owner->segments)
        at_risk |= stage->late_checks;
    for (size_t i = 0; i < c->owner->symbols.count; i++)
        at_risk |= c->symbols[i] == UNKNOWN;
    return at_risk && c->p->state.count;
}

/* What grows is too large to keep a copy of. */
static bool copy_state(pumice_program *p, bool back, pumice_error *error)
{
    gpu *g = &p->gpu;
    for (size_t i = 0; i < p->state.count; i++)
        if (!p->plan->state.at[i].grows && !p->undo.at[i].size)
            TRY(pm_create_buffer(g, p->state.at[i].size, DEVICE_MEMORY, &p->undo.at[i], error));
    TRY(pm_begin_transfers(g, error));
    for (size_t i = 0; i < p->state.count; i++) {
        VkBuffer state = p->state.at[i].handle, undo = p->undo.at[i].handle;
        if (undo)
            g->CmdCopyBuffer(g->transfers, back ? undo : state, back ? state : undo, 1,
                             &(VkBufferCopy){0, 0, p->state.at[i].size});
    }
    return pm_run_transfers(g, error);
}

/* Moves a value that is still in the caller's memory, or in the file, into the call's own. */
static bool keep(call *c, size_t index, pumice_tensor *out)
{
    TRY(use(c, index));
    *out = c->tensors[index];
    bool is_foreign = c->owner->values.at[index].blob != NULL;
    FOR (const size_t, input, c->owner->inputs)
        is_foreign |= *input == index;
    if (is_foreign) {
        TRY(out->data = pm_take(&c->memory, bytes_in(out), 1, c->error));
        memcpy(out->data, c->tensors[index].data, bytes_in(out));
    }
    return true;
}

static bool finish(call *c, pumice_tensor **results)
{
    const method *owner = c->owner;
    pumice_tensor *finals;
    TRY(TAKE(*results, &c->memory, owner->outputs.count, c->error));
    TRY(TAKE(finals, &c->memory, owner->write_backs.count, c->error));
    for (size_t i = 0; i < owner->outputs.count; i++)
        TRY(keep(c, owner->outputs.at[i], &(*results)[i]));
    for (size_t i = 0; i < owner->write_backs.count; i++) {
        TRY(keep(c, owner->write_backs.at[i].value, &finals[i]));
        if (bytes_in(&finals[i]) != bytes_in(&c->tensors[owner->write_backs.at[i].input]))
            return DAMAGED(c->error, "an input is written back at another size.");
    }
    for (size_t i = 0; i < owner->write_backs.count; i++)
        memcpy(c->tensors[owner->write_backs.at[i].input].data, finals[i].data, bytes_in(&finals[i]));
    return true;
}

/* If no variant takes the inputs either, the error is the method's own. */
static bool choose_variant(call *c, const pumice_tensor *inputs, size_t count)
{
    const method *own = c->owner;
    pumice_error *error = c->error, ignored = {0};
    bool accepted = accept(c, inputs, count);
    c->error = &ignored;
    for (size_t i = 0; !accepted && i < own->variants.count; i++) {
        c->owner = &own->variants.at[i];
        accepted = accept(c, inputs, count);
    }
    c->error = accepted ? pm_enter(error, NULL) : error;
    return accepted;
}

static bool check_supported(call *c)
{
    return !c->owner->host_operator || FAIL(c->error, PUMICE_UNSUPPORTED,
                                            "%s runs %s on the host, which needs the Python runtime. Compile with "
                                            "fallback=\"error\" to see what keeps it off the GPU.",
                                            c->owner->name, c->owner->host_operator);
}

static bool run(call *c, const pumice_tensor *inputs, size_t input_count, pumice_tensor **results)
{
    gpu *g = &c->p->gpu;
    TRY(check_supported(c) && pm_check(g, g->lost ? VK_ERROR_DEVICE_LOST : VK_SUCCESS, "run the program", c->error));
    TRY(choose_variant(c, inputs, input_count) && check_supported(c));

    bool at_risk = state_is_at_risk(c), done = true;
    TRY(!at_risk || copy_state(c->p, false, c->error));
    FOR (const segment, stage, c->owner->segments)
        done = done && run_segment(c, stage);
    done = done && finish(c, results);
    if (!done && at_risk && !g->lost)
        copy_state(c->p, true, c->error);
    return done;
}

static void note_overflow(pumice_program *p, const overflow *site)
{
    *p->warning = '\0';
    if (!site)
        return;
    pm_append(p->warning, sizeof p->warning, "%s%s%s", site->op, *site->source ? " at " : "", site->source);
    if (*site->module)
        pm_append(p->warning, sizeof p->warning, " (in %s)", site->module);
    pm_append(p->warning, sizeof p->warning,
              " has a value that is too large for float16, so the results may be wrong. Compile with keep_fp32=[");
    EACH (name, site->keep_fp32)
        pm_append(p->warning, sizeof p->warning, "'%s'%s", name->text, name->next ? ", " : "");
    pm_append(p->warning, sizeof p->warning, "], or with precision='fp32'.");
}

pumice_status pumice_run(pumice_program *p, const char *name, const pumice_tensor *inputs, size_t input_count,
                         const pumice_tensor **outputs, size_t *output_count, pumice_error *given)
{
    pumice_error spare;
    call c = {.p = p, .error = pm_enter(given, &spare)};
    pumice_tensor *results = NULL;
    if (!p || !outputs || !output_count) {
        pm_report(c.error, PUMICE_INPUT_ERROR, "The program, or the place for its outputs, is NULL.");
    } else if ((c.owner = pm_find_method(p, name, c.error)) && run(&c, inputs, input_count, &results)) {
        pm_release(&p->results);
        p->results = c.memory;
        note_overflow(p, c.overflow);
        *outputs = results;
        *output_count = c.owner->outputs.count;
    } else {
        pm_release(&c.memory);
    }
    return c.error->status;
}

const char *pumice_warning(const pumice_program *p) { return p && *p->warning ? p->warning : NULL; }
