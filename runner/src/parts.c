/* Reads what both plans and methods are made of. */
#include "plan.h"

int pm_compare_blobs(const void *a, const void *b) { return strcmp(((const blob *)a)->name, ((const blob *)b)->name); }

const blob *pm_read_blob(reader *r, const json *name, scope in)
{
    static const blob NOTHING = {"", (const uint8_t *)"", 0};
    blob key = {.name = pm_expect(r, name, JSON_STRING, "a blob's name")->text};
    const blob *found = bsearch(&key, in.bundle->blobs.at, in.bundle->blobs.count, sizeof key, pm_compare_blobs);
    if (!found)
        (void)DAMAGED(r->error, "the blob '%.60s' is missing.", key.name);
    return found ? found : &NOTHING;
}

pumice_dtype pm_read_dtype(reader *r, const json *name)
{
    const char *names[PUMICE_DTYPE_COUNT];
    for (int dtype = 0; dtype < PUMICE_DTYPE_COUNT; dtype++)
        names[dtype] = pumice_dtype_name((pumice_dtype)dtype);
    return (pumice_dtype)pm_one_of(r, name, names, COUNT(names), "dtype");
}

void pm_read_image(reader *r, const json *source, image_form *out, scope in)
{
    pm_only(r, source, " size texel blob ");
    pm_read_size(r, pm_member(source, "size"), &out->size, in);
    out->texel = (uint32_t)pm_below(r, pm_member(source, "texel"), 17, "texel");
    if (out->texel != 4 && out->texel != 8 && out->texel != 16)
        (void)DAMAGED(r->error, "an image has texels of an unknown size.");
    if (!in.method) {
        out->blob = pm_read_blob(r, pm_member(source, "blob"), in);
        if (out->size.op != CONSTANT || out->size.value < (int64_t)out->blob->size || out->size.value > MAX_BYTES)
            (void)DAMAGED(r->error, "the blob '%.60s' does not fit its image.", out->blob->name);
    }
}
