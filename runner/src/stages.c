/* Goes through a method's stages: segments, branches and loops. */
#include <inttypes.h>

#include "call.h"

static bool run_all(call *c, stage_list stages);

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

static bool run_segment(call *c, const segment *stage, int64_t turns)
{
    pumice_program *p = c->p;
    FOR (const size_t, index, stage->inputs)
        TRY(pm_use_value(c, *index));
    FOR (const size_t, index, stage->outputs)
        TRY(pm_shape_value(c, *index));
    const recording *recorded = pm_recording(p, c->owner, stage, turns, c->symbols, c->tensors, c->error);
    TRY(recorded && pm_uninterrupted(p, c->error));
    uint32_t status[4] = {0};
    memcpy(p->status.mapped, status, sizeof status);
    TRY(pm_exchange(c, stage, recorded, stage->is_last));
    memcpy(status, p->status.mapped, sizeof status);
    if (status[0] && stage->checks.count)
        return failed_check(c, stage, status);
    if (!c->overflow && UINT32_MAX - status[3] < stage->overflows.count)
        c->overflow = &stage->overflows.at[UINT32_MAX - status[3]];
    return pm_bind(c, stage->outputs.at, stage->outputs.count);
}

static bool evaluate(call *c, const expression *size, int64_t *out)
{
    return (*out = pm_evaluate(size, c->symbols)) != UNKNOWN ||
           BAD_INPUT(c, "A branch or a loop depends on a size that is too large, or not yet known.");
}

static bool run_turns(call *c, const struct stage *loop_stage, int64_t at_once, int64_t *left)
{
    const segment *alone = loop_stage->body.count == 1 ? loop_stage->body.at->segment : NULL;
    pumice_tensor *more = &c->tensors[loop_stage->more];
    bool is_stale = more->data != NULL;
    TRY(pm_uninterrupted(c->p, c->error));
    TRY(alone ? run_segment(c, alone, MIN(*left, at_once)) : run_all(c, loop_stage->body));
    return more->data && !is_stale ? pm_number_in(c, more, left) : DAMAGED(c->error, "a loop does not say its end.");
}

/* What a turn makes ends with it, so a loop of any length takes no more memory. */
static bool run_loop(call *c, const struct stage *loop_stage)
{
    const size_t values = c->owner->values.count, count = c->owner->symbols.count;
    int64_t left, at_once, *symbols;
    void **data;
    TRY(evaluate(c, &loop_stage->size, &left) && evaluate(c, &loop_stage->at_once, &at_once));
    TRY(TAKE(data, &c->memory, values, c->error) && TAKE(symbols, &c->memory, count, c->error));
    for (size_t i = 0; i < values; i++)
        data[i] = c->tensors[i].data;
    memcpy(symbols, c->symbols, count * sizeof *symbols);
    const pool outer = c->memory;
    bool done = true;
    c->memory = (pool){0};
    while (done && left > 0) {
        done = run_turns(c, loop_stage, MIN(MAX(at_once, 1), MAX_AT_ONCE), &left);
        for (size_t i = 0; i < values; i++)
            c->tensors[i].data = data[i];
        memcpy(c->symbols, symbols, count * sizeof *symbols);
        pm_release(&c->memory);
    }
    c->memory = outer;
    if (c->error->status == PUMICE_INTERRUPTED)
        pm_append(c->error->message, sizeof c->error->message, " It was in the loop %s%s%s.", loop_stage->op,
                  *loop_stage->source ? " at " : "", loop_stage->source);
    return done;
}

static bool run_all(call *c, stage_list stages)
{
    int64_t holds;
    FOR (const struct stage, each, stages) {
        if (each->kind == BRANCH_STAGE)
            TRY(evaluate(c, &each->size, &holds) && run_all(c, holds ? each->body : each->otherwise));
        else
            TRY(each->kind == LOOP_STAGE ? run_loop(c, each) : run_segment(c, each->segment, 1));
    }
    return true;
}

bool pm_run_stages(call *c) { return run_all(c, c->owner->stages); }

bool pm_state_is_at_risk(const method *owner)
{
    FOR (const segment, stage, owner->segments)
        if (stage->writes_state && (!stage->is_last || stage->late_checks || stage->binds))
            return true;
    return false;
}
