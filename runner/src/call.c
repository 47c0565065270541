/* Calling a method, and keeping its state safe. */
#include "call.h"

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

static bool check_supported(call *c)
{
    return !c->owner->host_operator || FAIL(c->error, PUMICE_UNSUPPORTED,
                                            "%s runs %s on the host, which needs the Python runtime. Compile with "
                                            "fallback=\"error\" to see what keeps it off the GPU.",
                                            c->owner->name, c->owner->host_operator);
}

/* A call that fails for what it found on the way may leave its caller wondering. */
static void note_state_kept(call *c)
{
    bool is_late = c->error->status == PUMICE_INTERRUPTED || c->owner->segments.count > 1;
    FOR (const segment, stage, c->owner->segments)
        is_late |= stage->binds;
    char *message = c->error->message;
    if (is_late && *message)
        pm_append(message, sizeof c->error->message,
                  "%s The program is still usable, and its state is as it was before the call.",
                  message[strlen(message) - 1] == '.' ? "" : ".");
}

static bool run_stages(call *c)
{
    bool at_risk = pm_state_is_at_risk(c->owner);
    TRY(!at_risk || copy_state(c->p, false, c->error));
    bool ran = pm_run_stages(c), done = ran && pm_deliver(c);
    bool kept = !done && !c->p->gpu.lost && (!at_risk || copy_state(c->p, true, c->error));
    if (!ran && kept)
        note_state_kept(c);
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

static bool begin(call *c, const request *asked)
{
    c->owner = asked->method;
    return check_supported(c) && pm_accept(c, asked) && check_supported(c);
}

/* What a successful call lends takes the place of what the last one did. */
static void end(call *c)
{
    if (c->error->status == PUMICE_OK) {
        pm_release(&c->p->results);
        c->p->results = c->memory;
        note_overflow(c->p, c->overflow);
    } else {
        pm_release(&c->memory);
    }
}

static void serve(pumice_program *p, const request *asked, pumice_error *error)
{
    call c = {.p = p, .error = error};
    if (begin(&c, asked) && pm_route(&c, asked))
        run_stages(&c);
    end(&c);
}

static bool admit(pumice_program *p, const char *name, request *asked, pumice_error *error)
{
    TRY(pm_is_ready(p, error) && (asked->method = pm_find_method(p, name, error)));
    p->interrupted = false;
    return true;
}

pumice_status pumice_call(pumice_program *p, const char *name, const pumice_binding *inputs, size_t input_count,
                          pumice_binding *outputs, size_t output_count, pumice_error *given)
{
    pumice_error spare, *error = pm_enter(given, &spare);
    request asked = {NULL, inputs, input_count, outputs, output_count};
    if (admit(p, name, &asked, error))
        serve(p, &asked, error);
    return error->status;
}

pumice_status pumice_start(pumice_program *p, const char *name, const pumice_binding *inputs, size_t input_count,
                           pumice_binding *outputs, size_t output_count, void (*done)(void *), void *context,
                           pumice_error *given)
{
    pumice_error spare, *error = pm_enter(given, &spare);
    request asked = {NULL, inputs, input_count, outputs, output_count};
    if (!admit(p, name, &asked, error))
        return error->status;
    p->task.work = serve;
    p->task.asked = asked;
    p->task.done = done;
    p->task.context = context;
    return pm_start_task(p, error) ? PUMICE_OK : error->status;
}

/* Binds the inputs in order, and has every output lent. */
static bool run_in_order(call *c, request *asked, const pumice_tensor *inputs, const pumice_tensor **outputs)
{
    pumice_binding *given = NULL;
    pumice_tensor *results;
    TRY(!inputs || TAKE(given, &c->memory, asked->method->inputs.count, c->error));
    for (size_t i = 0; inputs && i < MIN(asked->input_count, asked->method->inputs.count); i++)
        given[i].tensor = inputs[i];
    asked->inputs = given;
    TRY(begin(c, asked));
    size_t count = asked->output_count = c->owner->outputs.count;
    TRY(TAKE(asked->outputs, &c->memory, count, c->error) && TAKE(results, &c->memory, count, c->error));
    TRY(pm_route(c, asked) && run_stages(c));
    for (size_t i = 0; i < count; i++)
        results[i] = asked->outputs[i].tensor;
    *outputs = results;
    return true;
}

pumice_status pumice_run(pumice_program *p, const char *name, const pumice_tensor *inputs, size_t input_count,
                         const pumice_tensor **outputs, size_t *output_count, pumice_error *given)
{
    pumice_error spare;
    call c = {.p = p, .error = pm_enter(given, &spare)};
    request asked = {.input_count = input_count};
    if (!outputs || !output_count)
        pm_report(c.error, PUMICE_INPUT_ERROR, "The place for the outputs is NULL.");
    else if (admit(p, name, &asked, c.error) && run_in_order(&c, &asked, inputs, outputs))
        *output_count = asked.output_count;
    end(&c);
    return c.error->status;
}

const char *pumice_warning(const pumice_program *p) { return p && !p->task.started && *p->warning ? p->warning : NULL; }
