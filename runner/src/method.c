/* Reads a method. Every number that refers to something is checked here; whatever depends on sizes, when recording. */
#include "plan.h"

static void read_size_or(reader *r, const json *owner, const char *key, int64_t otherwise, expression *out, scope in)
{
    json constant = {.type = JSON_INTEGER, .integer = otherwise};
    pm_read_size(r, pm_member(owner, key) ? pm_member(owner, key) : &constant, out, in);
}

static void read_index(reader *r, const json *source, size_t *out, scope in)
{
    *out = (size_t)pm_below(r, source, in.method->values.count, "a value's number");
}

static void read_symbol(reader *r, const json *source, symbol *out, size_t values)
{
    pm_only(r, source, " name low high value dim scale shift ");
    out->name = pm_required(r, source, "name", JSON_STRING)->text;
    out->low = pm_required(r, source, "low", JSON_INTEGER)->integer;
    out->high = pm_member(source, "high") ? pm_required(r, source, "high", JSON_INTEGER)->integer : INT64_MAX;
    out->value = (size_t)pm_below(r, pm_member(source, "value"), values, "a size's value");
    out->dim = pm_member(source, "dim") ? (int)pm_below(r, pm_member(source, "dim"), PUMICE_MAX_RANK, "dim") : -1;
    out->scale = pm_member(source, "scale") ? pm_required(r, source, "scale", JSON_INTEGER)->integer : 1;
    out->shift = pm_optional(r, source, "shift", JSON_INTEGER)->integer;
    if (!out->scale)
        (void)DAMAGED(r->error, "the size '%.60s' has a scale of zero.", out->name);
}

static void read_value(reader *r, const json *source, value *out, scope in)
{
    pm_only(r, source, " name dtype shape number size blob strides room ");
    out->name = pm_required(r, source, "name", JSON_STRING)->text;
    out->dtype = pm_read_dtype(r, pm_member(source, "dtype"));
    READ_LIST(r, out->shape, pm_required(r, source, "shape", JSON_ARRAY), pm_read_size, in);
    READ_LIST(r, out->strides, pm_optional(r, source, "strides", JSON_ARRAY), pm_read_size, in);
    if (out->strides.count && out->strides.count != out->shape.count)
        (void)DAMAGED(r->error, "'%.60s' has strides that do not fit it.", out->name);
    if (pm_member(source, "size") && TAKE(out->size, r->memory, 1, r->error))
        pm_read_size(r, pm_member(source, "size"), out->size, in);
    if (pm_member(source, "room") && TAKE(out->room, r->memory, 1, r->error))
        pm_read_size(r, pm_member(source, "room"), out->room, in);
    if (pm_member(source, "blob"))
        out->blob = pm_read_blob(r, pm_member(source, "blob"), in);
    if (out->shape.count > (out->size ? 0 : PUMICE_MAX_RANK) || (out->size && out->dtype > PUMICE_INT64))
        (void)DAMAGED(r->error, "'%.60s' has too many dimensions, or is a size but no integer.", out->name);
}

static void read_window(reader *r, const json *source, window *out, scope in)
{
    static const char *const SPACES[SPACE_COUNT] = {"weights", "state",  "arena",        "input",
                                                    "output",  "status", "weight_image", "image"};
    const size_t counts[SPACE_COUNT] = {
        in.plan->weights.count,   in.plan->state.count,      in.segment->arenas.count,
        in.segment->inputs.count, in.segment->outputs.count, 1,
        in.plan->images.count,    in.segment->images.count,
    };
    pm_only(r, source, " space buffer offset size writes ");
    out->space = (space)pm_one_of(r, pm_member(source, "space"), SPACES, SPACE_COUNT, "space");
    out->buffer = (size_t)pm_below(r, pm_member(source, "buffer"), counts[out->space], "a window's buffer");
    pm_read_size(r, pm_member(source, "offset"), &out->offset, in);
    pm_read_size(r, pm_member(source, "size"), &out->size, in);
    out->writes = pm_optional(r, source, "writes", JSON_BOOL)->integer;
    if (out->writes && (out->space == WEIGHTS || out->space == WEIGHT_IMAGE || out->space == INPUT))
        (void)DAMAGED(r->error, "a kernel writes to a weight or an input.");
}

static void read_loop(reader *r, const json *source, loop *out, scope in)
{
    pm_only(r, source, " end step ");
    pm_read_size(r, pm_member(source, "end"), &out->end, in);
    pm_read_size(r, pm_member(source, "step"), &out->step, in);
}

static void read_dispatch(reader *r, const json *source, dispatch *out, scope in)
{
    pm_only(r, source, " kernel windows constants groups barrier guard indirect origins flops work loops ");
    out->kernel = (size_t)pm_below(r, pm_member(source, "kernel"), in.plan->kernels.count, "a kernel's number");
    read_size_or(r, source, "guard", 1, &out->guard, in);
    READ_LIST(r, out->loops, pm_optional(r, source, "loops", JSON_ARRAY), read_loop, in);
    in.loops = MIN(out->loops.count, MAX_LOOPS);
    READ_LIST(r, out->windows, pm_required(r, source, "windows", JSON_ARRAY), read_window, in);
    READ_LIST(r, out->constants, pm_required(r, source, "constants", JSON_ARRAY), pm_read_size, in);
    READ_LIST(r, out->groups, pm_required(r, source, "groups", JSON_ARRAY), pm_read_size, in);
    out->barrier = pm_required(r, source, "barrier", JSON_BOOL)->integer;
    read_size_or(r, source, "flops", 0, &out->flops, in);
    read_size_or(r, source, "work", -1, &out->work, in);
    if (pm_member(source, "indirect") && TAKE(out->indirect, r->memory, 1, r->error))
        read_window(r, pm_member(source, "indirect"), out->indirect, in);
    if (!is_sound(r))
        return;
    const kernel *code = &in.plan->kernels.at[out->kernel];
    bool fits = out->windows.count == code->bindings && out->constants.count == code->constants &&
                out->groups.count == 3 && !(out->indirect && is_image(out->indirect->space)) &&
                out->loops.count <= MAX_LOOPS;
    for (size_t i = 0; fits && i < code->bindings; i++) {
        const window *bound = &out->windows.at[i];
        fits = code->kinds[i] == (!is_image(bound->space) ? STORAGE_BUFFER
                                  : bound->writes         ? STORAGE_IMAGE
                                                          : SAMPLED_IMAGE);
    }
    if (!fits)
        (void)DAMAGED(r->error, "the kernel '%.60s' is given the wrong bindings, constants, groups or loops.",
                      code->name);
}

static void read_check(reader *r, const json *source, check *out, scope in)
{
    pm_only(r, source, in.segment ? " message bound " : " message holds ");
    out->message = pm_required(r, source, "message", JSON_STRING)->text;
    read_size_or(r, source, in.segment ? "bound" : "holds", 0, &out->size, in);
}

static void read_overflow(reader *r, const json *source, overflow *out, const char *keys)
{
    pm_only(r, source, keys);
    const json *origin = pm_required(r, source, "origin", JSON_OBJECT);
    out->op = pm_required(r, origin, "op", JSON_STRING)->text;
    out->source = pm_optional(r, origin, "source", JSON_STRING)->text;
    out->module = pm_optional(r, origin, "module", JSON_STRING)->text;
    out->keep_fp32 = pm_required(r, source, "keep_fp32", JSON_ARRAY);
    EACH (name, out->keep_fp32)
        pm_expect(r, name, JSON_STRING, "a name in keep_fp32");
}

static void note_symbols(const expression *size, bool *uses)
{
    if (size->op == SYMBOL)
        uses[size->value] = true;
    FOR (const expression, operand, size->operands)
        note_symbols(operand, uses);
}

static void note_effects(segment *out, scope in)
{
    for (size_t i = 0; i < out->inputs.count + out->outputs.count; i++) {
        size_t index = i < out->inputs.count ? out->inputs.at[i] : out->outputs.at[i - out->inputs.count];
        FOR (const expression, extent, in.method->values.at[index].shape)
            note_symbols(extent, out->uses);
        FOR (const symbol, size, in.method->symbols)
            out->binds |= i >= out->inputs.count && size->value == index;
    }
    FOR (const dispatch, step, out->dispatches)
        FOR (const window, each, step->windows)
            out->writes_state |= each->space == STATE && each->writes && !in.plan->state.at[each->buffer].grows;
}

static void read_segment(reader *r, const json *source, segment *out, scope in)
{
    in.segment = out;
    if (!TAKE(out->uses, r->memory, in.method->symbols.count, r->error))
        return;
    pm_only(r, source, " inputs outputs arenas dispatches checks late_checks images overflows ");
    READ_LIST(r, out->inputs, pm_required(r, source, "inputs", JSON_ARRAY), read_index, in);
    READ_LIST(r, out->outputs, pm_required(r, source, "outputs", JSON_ARRAY), read_index, in);
    READ_LIST(r, out->arenas, pm_required(r, source, "arenas", JSON_ARRAY), pm_read_size, in);
    READ_LIST(r, out->images, pm_optional(r, source, "images", JSON_ARRAY), pm_read_image, in);
    READ_LIST(r, out->dispatches, pm_required(r, source, "dispatches", JSON_ARRAY), read_dispatch, in);
    READ_LIST(r, out->checks, pm_optional(r, source, "checks", JSON_ARRAY), read_check, in);
    READ_LIST(r, out->overflows, pm_optional(r, source, "overflows", JSON_ARRAY), read_overflow, " origin keep_fp32 ");
    out->late_checks = pm_optional(r, source, "late_checks", JSON_BOOL)->integer;
    if (is_sound(r))
        note_effects(out, in);
}

/* Notes the first host operator, and gives the most segments that there can be. */
static size_t survey_stages(reader *r, const json *stages, method *out)
{
    static const char *const LISTS[] = {"then", "otherwise", "body"};
    size_t count = stages->count;
    EACH (stage, stages) {
        if (!out->host_operator && pm_member(stage, "reason"))
            out->host_operator = pm_required(r, pm_member(stage, "origin"), "op", JSON_STRING)->text;
        for (size_t i = 0; i < COUNT(LISTS); i++)
            count += survey_stages(r, pm_optional(r, stage, LISTS[i], JSON_ARRAY), out);
    }
    return count;
}

typedef struct {
    scope in;
    method *owner;
} stage_scope;

static void read_stage(reader *r, const json *source, struct stage *out, stage_scope at)
{
    if (pm_member(source, "condition")) {
        out->kind = BRANCH_STAGE;
        pm_only(r, source, " condition then otherwise ");
        pm_read_size(r, pm_member(source, "condition"), &out->size, at.in);
        READ_LIST(r, out->body, pm_required(r, source, "then", JSON_ARRAY), read_stage, at);
        READ_LIST(r, out->otherwise, pm_required(r, source, "otherwise", JSON_ARRAY), read_stage, at);
    } else if (pm_member(source, "turns")) {
        const json *origin = pm_required(r, source, "origin", JSON_OBJECT);
        out->kind = LOOP_STAGE;
        pm_only(r, source, " turns body more origin at_once ");
        out->op = pm_required(r, origin, "op", JSON_STRING)->text;
        out->source = pm_optional(r, origin, "source", JSON_STRING)->text;
        pm_read_size(r, pm_member(source, "turns"), &out->size, at.in);
        read_size_or(r, source, "at_once", 1, &out->at_once, at.in);
        READ_LIST(r, out->body, pm_required(r, source, "body", JSON_ARRAY), read_stage, at);
        read_index(r, pm_member(source, "more"), &out->more, at.in);
        const value *more = is_sound(r) ? &at.owner->values.at[out->more] : NULL;
        if (more && (more->shape.count || more->dtype > PUMICE_INT64))
            (void)DAMAGED(r->error, "a loop does not say its end.");
    } else {
        out->segment = &at.owner->segments.at[at.owner->segments.count++];
        read_segment(r, source, out->segment, at.in);
    }
}

static void note_last(stage_list stages)
{
    const struct stage *last = stages.count ? &stages.at[stages.count - 1] : NULL;
    if (last && last->kind == BRANCH_STAGE) {
        note_last(last->body);
        note_last(last->otherwise);
    } else if (last && last->segment) {
        last->segment->is_last = true;
    }
}

static void read_write_back(reader *r, const json *source, write_back *out, scope in)
{
    pm_only(r, source, " input value ");
    read_index(r, pm_member(source, "input"), &out->input, in);
    read_index(r, pm_member(source, "value"), &out->value, in);
    bool is_input = false;
    FOR (const size_t, index, in.method->inputs)
        is_input |= *index == out->input;
    if (!is_input)
        (void)DAMAGED(r->error, "something that is no input is written back.");
}

void pm_read_method(reader *r, const json *source, method *out, scope in)
{
    const json *variants = pm_optional(r, source, "variants", JSON_ARRAY);
    if (in.method && variants->count)
        (void)DAMAGED(r->error, "a variant has variants.");
    in.method = out;
    pm_only(r, source, " name values arguments inputs results outputs stages symbols conditions write_backs variants ");
    out->name = pm_required(r, source, "name", JSON_STRING)->text;
    const json *stages = pm_required(r, source, "stages", JSON_ARRAY);
    size_t most_segments = survey_stages(r, stages, out);
    const json *values = pm_required(r, source, "values", JSON_ARRAY);
    READ_LIST(r, out->symbols, pm_optional(r, source, "symbols", JSON_ARRAY), read_symbol, values->count);
    READ_LIST(r, out->values, values, read_value, in);
    READ_LIST(r, out->inputs, pm_required(r, source, "inputs", JSON_ARRAY), read_index, in);
    READ_LIST(r, out->outputs, pm_required(r, source, "outputs", JSON_ARRAY), read_index, in);
    pm_name_outputs(r, pm_member(source, "results"), out);
    if (!out->host_operator && TAKE(out->segments.at, r->memory, most_segments, r->error))
        READ_LIST(r, out->stages, stages, read_stage, ((stage_scope){in, out}));
    note_last(out->stages);
    READ_LIST(r, out->conditions, pm_optional(r, source, "conditions", JSON_ARRAY), read_check, in);
    READ_LIST(r, out->write_backs, pm_optional(r, source, "write_backs", JSON_ARRAY), read_write_back, in);
    READ_LIST(r, out->variants, variants, pm_read_method, in);
    for (size_t i = 0; is_sound(r) && i < out->symbols.count; i++) {
        const symbol *size = &out->symbols.at[i];
        const value *from = &out->values.at[size->value];
        if (size->dim < 0 ? from->shape.count || from->dtype > PUMICE_INT64 : (size_t)size->dim >= from->shape.count)
            (void)DAMAGED(r->error, "the size '%.60s' cannot be read from '%.60s'.", size->name, from->name);
    }
}
