/* What a host can ask about a program without running it. */
#include "program.h"

const method *pm_find_method(const pumice_program *p, const char *name, pumice_error *error)
{
    char names[512] = "";
    FOR (const method, each, p->plan->methods)
        if ((!name && p->plan->methods.count == 1) || !strcmp(each->name, name ? name : "forward"))
            return each;
    FOR (const method, each, p->plan->methods)
        pm_append(names, sizeof names, "%s%s", *names ? ", " : "", each->name);
    pm_report(error, PUMICE_INPUT_ERROR, "The program has no method '%s'. Name one of: %s.", name ? name : "forward",
              names);
    return NULL;
}

static const method *method_if_any(const pumice_program *p, const char *name)
{
    pumice_error ignored = {0};
    return p ? pm_find_method(p, name, &ignored) : NULL;
}

const char *pm_input_name(const method *owner, size_t place) { return owner->values.at[owner->inputs.at[place]].name; }

size_t pm_input_place(const method *owner, const char *name)
{
    for (size_t place = 0; place < owner->inputs.count; place++)
        if (!strcmp(pm_input_name(owner, place), name))
            return place;
    return SIZE_MAX;
}

size_t pm_output_place(const method *owner, const char *name)
{
    for (size_t place = 0; place < owner->outputs.count; place++)
        if (!strcmp(owner->output_names[place], name))
            return place;
    return SIZE_MAX;
}

static void describe(const value *spec, pumice_tensor *out)
{
    if (!out)
        return;
    *out = (pumice_tensor){.dtype = spec->dtype, .rank = (int)spec->shape.count};
    for (int dim = 0; dim < out->rank; dim++)
        out->shape[dim] = MAX(pm_evaluate(&spec->shape.at[dim], NULL), -1);
}

const char *pumice_input(const pumice_program *p, const char *name, size_t index, pumice_tensor *input)
{
    const method *owner = method_if_any(p, name);
    if (!owner || index >= owner->inputs.count)
        return NULL;
    describe(&owner->values.at[owner->inputs.at[index]], input);
    return pm_input_name(owner, index);
}

const char *pumice_output(const pumice_program *p, const char *name, size_t index, pumice_tensor *output)
{
    const method *owner = method_if_any(p, name);
    if (!owner || index >= owner->outputs.count)
        return NULL;
    describe(&owner->values.at[owner->outputs.at[index]], output);
    return owner->output_names[index];
}

static int index_of(const method *owner, const char *name, size_t (*find)(const method *, const char *))
{
    size_t place = owner && name ? find(owner, name) : SIZE_MAX;
    return place == SIZE_MAX ? -1 : (int)place;
}

int pumice_input_index(const pumice_program *p, const char *method_name, const char *name)
{
    return index_of(method_if_any(p, method_name), name, pm_input_place);
}

int pumice_output_index(const pumice_program *p, const char *method_name, const char *name)
{
    return index_of(method_if_any(p, method_name), name, pm_output_place);
}

const char *pumice_method_name(const pumice_program *p, size_t index)
{
    return p && index < p->plan->methods.count ? p->plan->methods.at[index].name : NULL;
}

const char *pumice_device_name(const pumice_program *p) { return p ? p->gpu.properties.deviceName : NULL; }

const char *pumice_target_name(const pumice_program *p) { return p ? p->plan->name : NULL; }
