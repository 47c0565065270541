/* Reads named tensors: those that a plan's state is made of, and those in a safetensors file. */
#include "plan.h"

const char *const pm_safetensors_dtypes[PUMICE_DTYPE_COUNT] = {"BOOL", "U8",   "I8",  "I16", "I32", "U32", "I64",
                                                               "F16",  "BF16", "F32", "F64", "C64", "C128"};

/* Gives its bytes. */
static uint64_t read_form(reader *r, const json *source, pumice_dtype dtype, variable *out)
{
    const json *shape = pm_required(r, source, "shape", JSON_ARRAY);
    out->form.dtype = dtype;
    EACH (extent, shape)
        if (out->form.rank < PUMICE_MAX_RANK)
            out->form.shape[out->form.rank++] = (int64_t)pm_below(r, extent, MAX_BYTES, "an extent");
    int64_t bytes = pm_tensor_bytes(&out->form);
    if (bytes == UNKNOWN || shape->count > PUMICE_MAX_RANK)
        return DAMAGED(r->error, "'%.60s' is too large, or has too many dimensions.", out->name);
    return (uint64_t)bytes;
}

void pm_read_variable(reader *r, const json *source, variable *out, scope in)
{
    pm_only(r, source, " name dtype shape block offset ");
    out->name = pm_required(r, source, "name", JSON_STRING)->text;
    out->block = (size_t)pm_below(r, pm_member(source, "block"), in.plan->state.count, "a variable's block");
    out->offset = pm_below(r, pm_member(source, "offset"), MAX_BYTES, "a variable's offset");
    uint64_t bytes = read_form(r, source, pm_read_dtype(r, pm_member(source, "dtype")), out);
    if (is_sound(r) && out->offset + bytes > in.plan->state.at[out->block].size)
        (void)DAMAGED(r->error, "'%.60s' leaves its buffer.", out->name);
}

static void read_tensor(reader *r, const json *entry, variable *out, const blob *data)
{
    const json *range = pm_required(r, entry, "data_offsets", JSON_ARRAY);
    size_t dtype = pm_one_of(r, pm_member(entry, "dtype"), pm_safetensors_dtypes, PUMICE_DTYPE_COUNT, "dtype");
    out->name = entry->key;
    uint64_t bytes = read_form(r, entry, (pumice_dtype)dtype, out);
    uint64_t end = pm_below(r, range->count == 2 ? range->first->next : NULL, data->size + 1, "a tensor's end");
    uint64_t start = pm_below(r, range->first, end + 1, "a tensor's start");
    out->form.data = (void *)(data->data + start);
    if (end - start != bytes)
        (void)DAMAGED(r->error, "'%.60s' is not as long as its shape says.", out->name);
}

static int64_t hex_in(reader *r, const json *metadata, const char *key)
{
    return (int64_t)(uint32_t)strtoul(pm_required(r, metadata, key, JSON_STRING)->text, NULL, 16);
}

bool pm_read_state(const uint8_t *data, size_t size, pool *memory, saved_state *out, pumice_error *error)
{
    uint64_t header = UINT64_MAX;
    if (size > 8 && data[8] == '{')
        memcpy(&header, data, 8);
    if (header > MAX_HEADER_BYTES || header > size - 8)
        return FAIL(error, PUMICE_FILE_ERROR, "The file is damaged, or is not safetensors.");
    reader r = {memory, error};
    const blob rest = {"", data + 8 + header, size - 8 - (size_t)header};
    const json *table = pm_parse_json(&r, (const char *)data + 8, (size_t)header);
    const json *metadata = pm_optional(&r, table, "__metadata__", JSON_OBJECT);
    const char *format = pm_optional(&r, metadata, "format", JSON_STRING)->text;
    if (!strcmp(format, "pumice"))
        return FAIL(error, PUMICE_FILE_ERROR, "The file is a program, and not its state.");
    bool is_ours = !strcmp(format, "pumice-state");
    out->plan = is_ours ? hex_in(&r, metadata, "plan") : -1;
    if (is_ours && hex_in(&r, metadata, "checksum") != pm_crc32(0, rest.data, rest.size))
        return DAMAGED(error, "its checksum does not match, so it was truncated or changed.");
    TRY(TAKE(out->tensors.at, memory, table->count, error));
    EACH (entry, table)
        if (is_sound(&r) && strcmp(entry->key, "__metadata__"))
            read_tensor(&r, entry, &out->tensors.at[out->tensors.count++], &rest);
    return is_sound(&r);
}
