/* Integer expressions over a method's dynamic sizes. */
#include <stdio.h>

#include "plan.h"

void pm_read_size(reader *r, const json *source, expression *out, scope in)
{
    static const char *const OPERATORS[] = {"add", "mul", "floordiv", "mod", "min", "max", "eq", "le"};
    *out = (expression){.op = CONSTANT};
    if (source && source->type == JSON_STRING) {
        for (size_t i = 0; in.method && i < in.method->symbols.count; i++)
            if (!strcmp(in.method->symbols.at[i].name, source->text))
                *out = (expression){.op = SYMBOL, .value = (int64_t)i};
        if (out->op == SYMBOL && in.segment)
            in.segment->uses[out->value] = true;
        for (size_t i = 0; i < 2 * in.loops; i++) {
            char name[32];
            snprintf(name, sizeof name, "#%s%zu", i % 2 ? "count" : "start", i / 2);
            if (!strcmp(name, source->text))
                *out = (expression){.op = SYMBOL, .value = (int64_t)(in.method->symbols.count + i)};
        }
        if (out->op != SYMBOL)
            (void)DAMAGED(r->error, "there is no size '%.60s'.", source->text);
    } else if (source && source->type == JSON_ARRAY && source->count >= 3) {
        json operands = {.type = JSON_ARRAY, .count = source->count - 1, .first = source->first->next};
        out->op = (int)pm_one_of(r, source->first, OPERATORS, COUNT(OPERATORS), "operator");
        READ_LIST(r, out->operands, &operands, pm_read_size, in);
    } else {
        out->value = pm_expect(r, source, JSON_INTEGER, "a size")->integer;
    }
}

static int64_t apply(int op, int64_t a, int64_t b)
{
    int64_t result;
    if (a == UNKNOWN || b == UNKNOWN)
        return UNKNOWN;
    switch (op) {
    case ADD: return __builtin_add_overflow(a, b, &result) ? UNKNOWN : result;
    case MUL: return __builtin_mul_overflow(a, b, &result) ? UNKNOWN : result;
    case FLOORDIV: return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0;
    case MOD: return b ? a % b + (a % b && (a < 0) != (b < 0) ? b : 0) : 0;
    case LEAST: return MIN(a, b);
    case MOST: return MAX(a, b);
    case EQ: return a == b;
    default: return a <= b;
    }
}

int64_t pm_evaluate(const expression *size, const int64_t *symbols)
{
    if (size->op == CONSTANT)
        return size->value;
    if (size->op == SYMBOL)
        return symbols ? symbols[size->value] : UNKNOWN;
    int64_t result = pm_evaluate(size->operands.at, symbols);
    for (size_t i = 1; i < size->operands.count; i++)
        result = apply((int)size->op, result, pm_evaluate(&size->operands.at[i], symbols));
    return result;
}

int64_t pm_tensor_bytes(const pumice_tensor *tensor)
{
    int64_t bytes = (int64_t)pumice_dtype_size(tensor->dtype);
    for (int dim = 0; dim < tensor->rank; dim++)
        bytes = tensor->shape[dim] < 0 ? UNKNOWN : apply(MUL, bytes, tensor->shape[dim]);
    return bytes > MAX_BYTES ? UNKNOWN : bytes;
}
