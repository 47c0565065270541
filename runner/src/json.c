#include "json.h"

#include <inttypes.h>

enum { MAX_DEPTH = 96 };

typedef struct {
    reader *r;
    const char *at, *end;
} parser;

static bool invalid(parser *p) { return DAMAGED(p->r->error, "its JSON is invalid."); }

static bool skip(parser *p, const char *word)
{
    while (p->at < p->end && (*p->at == ' ' || *p->at == '\n' || *p->at == '\r' || *p->at == '\t'))
        p->at++;
    size_t length = strlen(word);
    if ((size_t)(p->end - p->at) < length || memcmp(p->at, word, length))
        return false;
    p->at += length;
    return true;
}

static bool hex_digits(const char **at, const char *end, uint32_t *code)
{
    *code = 0;
    for (int i = 0; i < 4; i++) {
        static const char DIGITS[] = "0123456789abcdef";
        const char *digit = *at < end ? memchr(DIGITS, *(*at)++ | 0x20, 16) : NULL;
        TRY(digit);
        *code = *code << 4 | (uint32_t)(digit - DIGITS);
    }
    return true;
}

static char *put_utf8(char *out, uint32_t code)
{
    int extra = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (char)(extra ? 0xFF80u >> extra | code >> 6 * extra : code);
    while (extra--)
        *out++ = (char)(0x80 | (code >> 6 * extra & 63));
    return out;
}

/* After the opening quote. */
static bool parse_string(parser *p, const char **text, uint32_t *length)
{
    size_t size = 0, room = (size_t)(p->end - p->at);
    while (size < room && p->at[size] != '"')
        size += p->at[size] == '\\' ? 2 : 1;
    if (size >= room)
        return invalid(p);
    const char *close = p->at + size;
    char *out;
    TRY(TAKE(out, p->r->memory, size + 1, p->r->error));
    *text = out;
    while (p->at < close) {
        static const char ESCAPES[] = "\"\\/bfnrt", MEANINGS[] = "\"\\/\b\f\n\r\t";
        char c = *p->at++;
        const char *escape = c == '\\' ? memchr(ESCAPES, *p->at++, 8) : NULL;
        uint32_t code, low;
        if (c != '\\' || escape) {
            *out++ = escape ? MEANINGS[escape - ESCAPES] : c;
        } else if (p->at[-1] == 'u' && hex_digits(&p->at, close, &code)) {
            const char *after = close - p->at >= 6 && !memcmp(p->at, "\\u", 2) ? p->at + 2 : close;
            if (code >> 10 == 0x36 && hex_digits(&after, close, &low) && low >> 10 == 0x37) {
                code = 0x10000 + ((code & 1023) << 10 | (low & 1023));
                p->at = after;
            }
            out = put_utf8(out, code);
        } else {
            return invalid(p);
        }
    }
    *length = (uint32_t)(out - *text);
    p->at = close + 1;
    return true;
}

static bool parse_integer(parser *p, int64_t *integer)
{
    int sign = skip(p, "-") ? -1 : 1;
    const char *start = p->at;
    while (p->at < p->end && *p->at >= '0' && *p->at <= '9')
        if (__builtin_mul_overflow(*integer, 10, integer) ||
            __builtin_add_overflow(*integer, sign * (*p->at++ - '0'), integer))
            return invalid(p);
    return p->at > start || invalid(p);
}

static bool parse_value(parser *p, json *value, int depth);

static bool parse_items(parser *p, json *value, json_type type, int depth)
{
    if (depth >= MAX_DEPTH)
        return DAMAGED(p->r->error, "its JSON nests more than %d deep.", MAX_DEPTH);
    const char *close = type == JSON_ARRAY ? "]" : "}";
    value->type = type;
    for (json **link = &value->first; !skip(p, close); link = &(*link)->next, value->count++) {
        uint32_t length;
        if (value->count && !skip(p, ","))
            return invalid(p);
        TRY(TAKE(*link, p->r->memory, 1, p->r->error));
        if (type == JSON_OBJECT && !(skip(p, "\"") && parse_string(p, &(*link)->key, &length) && skip(p, ":")))
            return invalid(p);
        TRY(parse_value(p, *link, depth + 1));
    }
    return true;
}

static bool parse_value(parser *p, json *value, int depth)
{
    if (skip(p, "\"")) {
        value->type = JSON_STRING;
        return parse_string(p, &value->text, &value->count);
    }
    if (skip(p, "["))
        return parse_items(p, value, JSON_ARRAY, depth);
    if (skip(p, "{"))
        return parse_items(p, value, JSON_OBJECT, depth);
    if ((value->integer = skip(p, "true")) || skip(p, "false")) {
        value->type = JSON_BOOL;
        return true;
    }
    if (skip(p, "null"))
        return true;
    value->type = JSON_INTEGER;
    return parse_integer(p, &value->integer);
}

const json *pm_parse_json(reader *r, const char *text, size_t size)
{
    parser p = {r, text, text + size};
    json *root;
    bool parsed = TAKE(root, r->memory, 1, r->error) && parse_value(&p, root, 0) && skip(&p, "");
    return pm_expect(r, parsed && (p.at == p.end || invalid(&p)) ? root : NULL, JSON_OBJECT, "the document");
}

const json *pm_member(const json *object, const char *key)
{
    if (object && object->type == JSON_OBJECT)
        EACH (member, object)
            if (!strcmp(member->key, key))
                return member->type == JSON_NULL ? NULL : member;
    return NULL;
}

static const json EMPTY[] = {
    {.type = JSON_NULL},  {.type = JSON_BOOL},   {.type = JSON_INTEGER}, {.type = JSON_STRING, .text = ""},
    {.type = JSON_ARRAY}, {.type = JSON_OBJECT},
};

const json *pm_expect(reader *r, const json *value, json_type type, const char *what)
{
    if (value && value->type == type)
        return value;
    (void)DAMAGED(r->error, "%s is missing or of the wrong type.", what);
    return &EMPTY[type];
}

const json *pm_required(reader *r, const json *object, const char *key, json_type type)
{
    return pm_expect(r, pm_member(object, key), type, key);
}

const json *pm_optional(reader *r, const json *object, const char *key, json_type type)
{
    return pm_member(object, key) ? pm_required(r, object, key, type) : &EMPTY[type];
}

uint64_t pm_below(reader *r, const json *value, uint64_t end, const char *what)
{
    int64_t integer = pm_expect(r, value, JSON_INTEGER, what)->integer;
    if (integer >= 0 && (uint64_t)integer < end)
        return (uint64_t)integer;
    return DAMAGED(r->error, "%s is %" PRId64 ", which is out of range.", what, integer);
}

size_t pm_one_of(reader *r, const json *value, const char *const *names, size_t count, const char *what)
{
    const char *text = pm_expect(r, value, JSON_STRING, what)->text;
    for (size_t i = 0; i < count; i++)
        if (!strcmp(names[i], text))
            return i;
    return DAMAGED(r->error, "'%.60s' is not a known %s.", text, what);
}

void pm_only(reader *r, const json *object, const char *keys)
{
    EACH (member, pm_expect(r, object, JSON_OBJECT, "an object")) {
        size_t length = strlen(member->key);
        const char *at = keys;
        while (length && *at && (at = strstr(at + 1, member->key)) && (at[-1] != ' ' || at[length] != ' '))
            ;
        if (!length || !at || !*at)
            (void)DAMAGED(r->error, "the field '%.60s' is not known.", member->key);
    }
}
