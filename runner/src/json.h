/* As much JSON as the format uses, and typed access to it. */
#ifndef PUMICE_JSON_H
#define PUMICE_JSON_H

#include "base.h"

typedef enum { JSON_NULL, JSON_BOOL, JSON_INTEGER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } json_type;

typedef struct json {
    json_type type;
    uint32_t count;  /* Of items, or of a string's bytes. */
    const char *key; /* Within an object. */
    struct json *next;
    union {
        int64_t integer;
        const char *text;
        struct json *first;
    };
} json;

/* A reader goes on after a mistake, giving zeros and empty things, so its caller tests `error` once at the end. */
typedef struct {
    pool *memory;
    pumice_error *error;
} reader;

#define EACH(item, list) for (const json *item = (list)->first; item; item = item->next)

const json *pm_parse_json(reader *r, const char *text, size_t size);

/* NULL if the member is absent or null, or there is no object. */
const json *pm_member(const json *object, const char *key);

const json *pm_expect(reader *r, const json *value, json_type type, const char *what);
const json *pm_required(reader *r, const json *object, const char *key, json_type type);
const json *pm_optional(reader *r, const json *object, const char *key, json_type type);

/* An integer from 0 up to but not including `end`. */
uint64_t pm_below(reader *r, const json *value, uint64_t end, const char *what);

/* The place of a string among `names`. */
size_t pm_one_of(reader *r, const json *value, const char *const *names, size_t count, const char *what);

/* A member that this reader does not know might change what the others mean. `keys` are set between spaces. */
void pm_only(reader *r, const json *object, const char *keys);

static inline bool is_sound(const reader *r) { return r->error->status == PUMICE_OK; }

#endif
