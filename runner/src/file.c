/* The container: safetensors, with a checksum, and the plans in its metadata. */
#include <inttypes.h>
#include <stdio.h>

#include "plan.h"

static const char OPENING[] = "{\"__metadata__\":{\"format\":\"pumice\",\"checksum\":\"";
static const char BEFORE_VERSION[] = "\",\"version\":\"";

enum {
    FORMAT_VERSION = 2, /* It only adds fields to version 1, with defaults, so one reader serves both. */
    CHECKSUM_AT = 8 + sizeof OPENING - 1,
    CHECKSUM_END = CHECKSUM_AT + 8,
    VERSION_AT = CHECKSUM_END + sizeof BEFORE_VERSION - 1,
};

static bool check_identity(const uint8_t *data, size_t size, pumice_error *error)
{
    static const char LFS[] = "version https://git-lfs";
    if (size >= sizeof LFS && !memcmp(data, LFS, sizeof LFS - 1))
        return FAIL(error, PUMICE_FILE_ERROR, "The file is a Git LFS pointer: run `git lfs pull` to get it.");
    if (size < VERSION_AT + 8 || memcmp(data + 8, OPENING, sizeof OPENING - 1))
        return FAIL(error, PUMICE_FILE_ERROR,
                    "The file is damaged, or not a .pumice file. `pumice compile` makes one.");
    char digits[9] = "";
    memcpy(digits, data + VERSION_AT, 8);
    long version = strtol(digits, NULL, 10);
    if (version > FORMAT_VERSION)
        return FAIL(error, PUMICE_FILE_ERROR,
                    "The file has format version %ld, and this runner reads up to %d. "
                    "Upgrade it, or compile the model again.",
                    version, FORMAT_VERSION);
    uint32_t crc = pm_crc32(pm_crc32(0, data, CHECKSUM_AT), data + CHECKSUM_END, size - CHECKSUM_END);
    snprintf(digits, sizeof digits, "%08" PRIx32, crc);
    if (memcmp(digits, data + CHECKSUM_AT, 8))
        return DAMAGED(error, "its checksum does not match, so it was truncated or changed. Copy it again.");
    bool is_known = version >= 1 && !memcmp(data + CHECKSUM_END, BEFORE_VERSION, sizeof BEFORE_VERSION - 1);
    return is_known || DAMAGED(error, "its format version is unknown.");
}

static bool read_blobs(reader *r, const json *table, const uint8_t *data, size_t size, bundle *out)
{
    TRY(TAKE(out->blobs.at, r->memory, table->count, r->error));
    size_t offset = 0;
    for (const json *entry = table->first->next; entry; entry = entry->next) {
        const json *range = pm_required(r, entry, "data_offsets", JSON_ARRAY);
        size_t end = (size_t)pm_below(r, range->count == 2 ? range->first->next : NULL, size + 1, "a blob's end");
        if (pm_below(r, range->first, end + 1, "a blob's start") != offset || !is_sound(r))
            return DAMAGED(r->error, "the blob '%.60s' does not follow the one before.", entry->key);
        out->blobs.at[out->blobs.count++] = (blob){entry->key, data + offset, end - offset};
        offset = end;
    }
    qsort(out->blobs.at, out->blobs.count, sizeof(blob), pm_compare_blobs);
    return offset == size || DAMAGED(r->error, "it is longer than its header says.");
}

bool pm_read_bundle(const uint8_t *data, size_t size, pool *memory, bundle *out, pumice_error *error)
{
    TRY(check_identity(data, size, error));
    uint64_t header;
    memcpy(&header, data, 8);
    if (header > MIN(size - 8, MAX_HEADER_BYTES))
        return DAMAGED(error, "its header's length is wrong.");
    reader r = {memory, error};
    const json *table = pm_parse_json(&r, (const char *)data + 8, (size_t)header);
    const json *metadata = pm_required(&r, table, "__metadata__", JSON_OBJECT);
    TRY(is_sound(&r) && read_blobs(&r, table, data + 8 + header, size - 8 - (size_t)header, out));

    long count = strtol(pm_required(&r, metadata, "plans", JSON_STRING)->text, NULL, 10);
    if (count < 1 || (unsigned long)count > metadata->count)
        return DAMAGED(error, "a plan is missing.");
    TRY(TAKE(out->plans.at, memory, (size_t)count, error));
    for (long number = 0; number < count && is_sound(&r); number++) {
        char key[32];
        snprintf(key, sizeof key, "plan.%ld", number);
        const json *text = pm_required(&r, metadata, key, JSON_STRING);
        out->plans.at[out->plans.count].checksum = pm_crc32(0, (const uint8_t *)text->text, text->count);
        pm_read_plan(&r, pm_parse_json(&r, text->text, text->count), &out->plans.at[out->plans.count++], out);
    }
    return is_sound(&r);
}
