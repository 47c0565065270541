/* Reads and writes a program's state: a tensor at a time, or all of it as a safetensors file. */
#include <inttypes.h>

#include "program.h"

enum { CHUNK_BYTES = 8 << 20 };

static const char OPENING[] = "{\"__metadata__\":{\"format\":\"pumice-state\",\"checksum\":\"";

#define MISFIT(error, ...) FAIL(error, PUMICE_INPUT_ERROR, __VA_ARGS__)

typedef struct {
    pumice_program *p;
    pumice_error *error;
    pool memory;
    buffer staging;
    variables parts;
} errand;

static bool begin(errand *e, const void *needed)
{
    TRY(pm_is_ready(e->p, e->error));
    e->parts = e->p->plan->variables;
    return needed || MISFIT(e->error, "The path, name or tensor is NULL.");
}

static pumice_status end(errand *e)
{
    if (e->staging.size)
        pm_destroy_buffer(&e->p->gpu, &e->staging);
    pm_release(&e->memory);
    return e->error->status;
}

static size_t bytes_of(const variable *part) { return (size_t)pm_tensor_bytes(&part->form); }

/* Where a plan does not name its state, a file holds each block whole. */
static bool list_blocks(errand *e)
{
    if (e->parts.count)
        return true;
    TRY(TAKE(e->parts.at, &e->memory, e->p->state.count, e->error));
    for (size_t i = 0; i < e->p->state.count; i++) {
        char *name;
        if (e->p->plan->state.at[i].scratch)
            continue;
        TRY(TAKE(name, &e->memory, 32, e->error));
        snprintf(name, 32, "state.%zu", i);
        e->parts.at[e->parts.count++] =
            (variable){name, {PUMICE_UINT8, 1, {(int64_t)e->p->state.at[i].size}, NULL}, i, 0};
    }
    return true;
}

static const variable *find(const errand *e, const char *name)
{
    FOR (const variable, part, e->parts)
        if (!strcmp(part->name, name))
            return part;
    (void)MISFIT(e->error, "The program's state has no tensor '%.200s'. pumice_state lists those that it has.", name);
    return NULL;
}

static bool fits(const errand *e, const variable *part, const pumice_tensor *given)
{
    const pumice_tensor *form = &part->form;
    if (given->dtype == form->dtype && given->rank == form->rank &&
        !memcmp(given->shape, form->shape, (size_t)form->rank * sizeof *form->shape))
        return true;
    char shape[256] = "";
    for (int dim = 0; dim < form->rank; dim++)
        pm_append(shape, sizeof shape, "%s%" PRId64, dim ? ", " : "", form->shape[dim]);
    return MISFIT(e->error, "'%s' has another dtype or shape than the program's, which is %s[%s].", part->name,
                  pumice_dtype_name(form->dtype), shape);
}

static bool get(errand *e, const variable *part, size_t start, void *data, size_t size)
{
    return pm_read_buffer(&e->p->gpu, &e->p->state.at[part->block], part->offset + start, data, size, &e->staging,
                          e->error);
}

static bool set(errand *e, const variable *part, const void *data)
{
    return pm_write_buffer(&e->p->gpu, &e->p->state.at[part->block], part->offset, data, bytes_of(part), &e->staging,
                           e->error);
}

const char *pumice_state(const pumice_program *p, size_t index, pumice_tensor *tensor)
{
    if (!p || index >= p->plan->variables.count)
        return NULL;
    if (tensor)
        *tensor = p->plan->variables.at[index].form;
    return p->plan->variables.at[index].name;
}

pumice_status pumice_get_state(pumice_program *p, const char *name, void *data, size_t capacity, pumice_error *given)
{
    pumice_error spare;
    errand e = {.p = p, .error = pm_enter(given, &spare)};
    const variable *part = begin(&e, name) ? find(&e, name) : NULL;
    size_t room = data ? capacity : 0;
    if (part && bytes_of(part) > room)
        (void)MISFIT(e.error, "'%s' has %zu bytes, and there is room for %zu.", name, bytes_of(part), room);
    else if (part)
        get(&e, part, 0, data, bytes_of(part));
    return end(&e);
}

pumice_status pumice_set_state(pumice_program *p, const char *name, const pumice_tensor *tensor, pumice_error *given)
{
    pumice_error spare;
    errand e = {.p = p, .error = pm_enter(given, &spare)};
    const variable *part = begin(&e, tensor && tensor->data ? name : NULL) ? find(&e, name) : NULL;
    if (part && fits(&e, part, tensor))
        set(&e, part, tensor->data);
    return end(&e);
}

static int widest_first(const void *a, const void *b)
{
    const variable *first = *(const variable *const *)a, *second = *(const variable *const *)b;
    int difference = (int)pumice_dtype_size(second->form.dtype) - (int)pumice_dtype_size(first->form.dtype);
    return difference ? difference : (first > second) - (first < second);
}

static void write_entry(FILE *file, const variable *part, uint64_t offset)
{
    fputs(",\"", file);
    for (const char *at = part->name; *at; at++)
        fprintf(file, (uint8_t)*at < ' ' || *at == '"' || *at == '\\' ? "\\u%04x" : "%c", *at);
    fprintf(file, "\":{\"dtype\":\"%s\",\"shape\":[", pm_safetensors_dtypes[part->form.dtype]);
    for (int dim = 0; dim < part->form.rank; dim++)
        fprintf(file, "%s%" PRId64, dim ? "," : "", part->form.shape[dim]);
    fprintf(file, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", offset, offset + bytes_of(part));
}

static bool write_file(FILE *file, void *context)
{
    errand *e = context;
    const variable **order; /* In which each tensor is aligned. */
    uint8_t *chunk;
    TRY(TAKE(order, &e->memory, e->parts.count, e->error) && TAKE(chunk, &e->memory, CHUNK_BYTES, e->error));
    for (size_t i = 0; i < e->parts.count; i++)
        order[i] = &e->parts.at[i];
    qsort(order, e->parts.count, sizeof *order, widest_first);

    uint64_t header = 0, offset = 0;
    fprintf(file, "%8s%s%8s\",\"plan\":\"%08" PRIx32 "\"}", "", OPENING, "", e->p->plan->checksum);
    for (size_t i = 0; i < e->parts.count; offset += bytes_of(order[i++]))
        write_entry(file, order[i], offset);
    fprintf(file, "}%*s", 7 - (int)(ftell(file) % 8), "");
    header = (uint64_t)ftell(file) - sizeof header;

    uint32_t crc = 0;
    for (size_t i = 0; i < e->parts.count; i++) {
        for (size_t start = 0, bytes = bytes_of(order[i]); start < bytes; start += CHUNK_BYTES) {
            size_t size = MIN(CHUNK_BYTES, bytes - start);
            TRY(get(e, order[i], start, chunk, size) && fwrite(chunk, size, 1, file));
            crc = pm_crc32(crc, chunk, size);
        }
    }
    return !fseek(file, 0, SEEK_SET) && fwrite(&header, sizeof header, 1, file) &&
           fprintf(file, "%s%08" PRIx32, OPENING, crc) > 0;
}

pumice_status pumice_save_state(pumice_program *p, const char *path, pumice_error *given)
{
    pumice_error spare;
    errand e = {.p = p, .error = pm_enter(given, &spare)};
    const char *problem = begin(&e, path) && list_blocks(&e) ? pm_replace_file(path, write_file, &e) : NULL;
    if (problem)
        pm_report(e.error, PUMICE_FILE_ERROR, "Cannot write %s: %s. A file that was there is unchanged.", path,
                  problem);
    return end(&e);
}

/* A block that grows may have been larger or smaller when it was saved. */
static bool regrow(errand *e, variable *part, const pumice_tensor *saved)
{
    pumice_program *p = e->p;
    buffer *old = &p->state.at[part->block], larger = {0};
    const block nothing = {0};
    if ((uint64_t)saved->shape[0] > old->size) {
        TRY(pm_create_buffer(&p->gpu, (uint64_t)saved->shape[0], DEVICE_MEMORY, &larger, e->error));
        pm_forget_recordings(p);
        pm_destroy_buffer(&p->gpu, old);
        *old = larger;
    }
    part->form.shape[0] = saved->shape[0];
    return pm_write_block(&p->gpu, &nothing, old, &e->staging, e->error);
}

static bool load(errand *e, const mapping *file)
{
    const plan *chosen = e->p->plan;
    saved_state saved = {0};
    const variable **places;
    TRY(pm_read_state(file->data, file->size, &e->memory, &saved, e->error) && list_blocks(e));
    TRY(TAKE(places, &e->memory, saved.tensors.count, e->error));
    bool is_raw = !chosen->variables.count;
    if (is_raw && (saved.plan != chosen->checksum || saved.tensors.count != e->parts.count))
        return MISFIT(e->error, "The file is not the state of this program, or of the plan that this device takes.");
    for (size_t i = 0; i < saved.tensors.count; i++) {
        const variable *tensor = &saved.tensors.at[i];
        TRY(places[i] = find(e, tensor->name));
        bool grows = is_raw && chosen->state.at[places[i]->block].grows;
        TRY((grows && tensor->form.dtype == PUMICE_UINT8 && tensor->form.rank == 1) ||
            fits(e, places[i], &tensor->form));
    }
    for (size_t i = 0; i < saved.tensors.count; i++) {
        variable part = *places[i];
        const pumice_tensor *tensor = &saved.tensors.at[i].form;
        TRY(!is_raw || !chosen->state.at[part.block].grows || regrow(e, &part, tensor));
        TRY(set(e, &part, tensor->data));
    }
    return true;
}

pumice_status pumice_load_state(pumice_program *p, const char *path, pumice_error *given)
{
    pumice_error spare;
    errand e = {.p = p, .error = pm_enter(given, &spare)};
    mapping file = {0};
    const char *problem = begin(&e, path) ? pm_map_file(path, &file) : NULL;
    if (problem)
        pm_report(e.error, PUMICE_FILE_ERROR, "Cannot read %s: %s.", path, problem);
    else if (file.data)
        load(&e, &file);
    pm_unmap(&file);
    return end(&e);
}
