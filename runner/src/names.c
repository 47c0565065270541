/* Names a method's outputs after the keys that lead to them. Nothing else depends on the tree, so any will do. */
#include "plan.h"

typedef struct {
    reader *r;
    method *out;
    size_t named;
    char path[256];
} namer;

static const json *part(const json *tree, const char *key, json_type type)
{
    const json *found = pm_member(tree, key);
    return found && found->type == type ? found : NULL;
}

static void name_next(namer *n, bool has_key)
{
    char numbered[32], *name;
    snprintf(numbered, sizeof numbered, "out%zu", n->named);
    const char *text = has_key ? n->path : numbered;
    if (TAKE(name, n->r->memory, strlen(text) + 1, n->r->error))
        n->out->output_names[n->named] = strcpy(name, text);
    n->named++;
}

static void walk(namer *n, const json *tree, bool has_key)
{
    const json *kind = part(tree, "kind", JSON_STRING), *children = part(tree, "children", JSON_ARRAY);
    if (kind && !strcmp(kind->text, "leaf") && n->named < n->out->outputs.count)
        name_next(n, has_key);
    if (!children)
        return;
    const json *keys = part(tree, "keys", JSON_ARRAY), *key = keys ? keys->first : NULL;
    size_t length = strlen(n->path), place = 0;
    EACH (child, children) {
        const json *text = part(key, "text", JSON_STRING);
        char number[24];
        snprintf(number, sizeof number, "%zu", place++);
        pm_append(n->path, sizeof n->path, "%s%s", length ? "." : "", text ? text->text : number);
        walk(n, child, has_key || text);
        n->path[length] = '\0';
        key = key ? key->next : NULL;
    }
}

void pm_name_outputs(reader *r, const json *results, method *out)
{
    namer n = {.r = r, .out = out};
    if (!TAKE(out->output_names, r->memory, out->outputs.count, r->error))
        return;
    walk(&n, results, false);
    while (n.named < out->outputs.count)
        name_next(&n, false);
}
