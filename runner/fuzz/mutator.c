/* Most changes keep the JSON well formed: one value becomes another of the document's, or an awkward one. */
#include "base.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

typedef struct {
    const char *start;
    size_t length;
} span;

static span value_at(const char *start, const char *end)
{
    const char *at = start;
    bool quoted = false;
    for (int depth = 0; at < end && (quoted || depth || !strchr(",]}", *at)); at++) {
        quoted ^= *at == '"';
        depth += quoted ? 0 : (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
    }
    return (span){start, (size_t)(at - start)};
}

static span any_value(const char *text, size_t size, unsigned *seed)
{
    const char *at = text + (size_t)rand_r(seed) % size, *end = text + size;
    while (at < end && !(at > text && (at[-1] == ':' || at[-1] == '[' || (at[-1] == ',' && *at != '"'))))
        at++;
    return value_at(at, end);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed)
{
    static const char AWKWARD[] = ",0,1,2,3,4,16,17,-1,64,65,257,4096,65536,2147483648,281474976710655,true,false,null,"
                                  "9223372036854775807,-9223372036854775808,[],{},\"\",\"n\",\"#start0\",\"20\",\"0\","
                                  "\"state\",\"image\",\"status\",\"bool\",\"int64\",[\"mul\",\"n\",\"n\",-1],[0,0],";
    if (size < 2 || rand_r(&seed) % 5 == 0)
        return LLVMFuzzerMutate(data, size, room);
    char *text = (char *)data;
    span old = any_value(text, size, &seed), fresh = any_value(text, size, &seed);
    int how = rand_r(&seed) % 8;
    if (how < 4) {
        fresh = (span){AWKWARD, 0};
        for (int skips = rand_r(&seed) % 34; skips-- >= 0;)
            fresh = value_at(fresh.start + fresh.length + 1, AWKWARD + sizeof AWKWARD - 1);
    } else if (how < 6 && old.start + old.length < text + size && old.start[old.length] == ',') {
        fresh = (span){old.start, how == 4 ? old.length + 1 : 0}; /* Repeats an item, or drops it. */
        old.length = how == 4 ? 0 : old.length + 1;
    }
    if (size - old.length + fresh.length > room)
        return size;
    char *copy = memcpy(malloc(fresh.length + 1), fresh.start, fresh.length), *place = text + (old.start - text);
    memmove(place + fresh.length, place + old.length, size - (size_t)(place - text) - old.length);
    memcpy(place, copy, fresh.length);
    free(copy);
    return size - old.length + fresh.length;
}
