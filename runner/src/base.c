#include "base.h"

#include <stdarg.h>
#include <stdio.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Files and devices are little-endian."
#endif

pumice_error *pm_enter(pumice_error *given, pumice_error *spare)
{
    pumice_error *error = given ? given : spare;
    error->status = PUMICE_OK;
    error->message[0] = '\0';
    return error;
}

void pm_report(pumice_error *error, pumice_status status, const char *format, ...)
{
    if (error->status != PUMICE_OK)
        return;
    va_list arguments;
    va_start(arguments, format);
    error->status = status;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

void pm_append(char *text, size_t size, const char *format, ...)
{
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, size - used, format, arguments);
    va_end(arguments);
}

#ifdef PUMICE_TESTING /* Each thing then has an allocation of its own, whose ends the sanitizer can see. */
enum { APART = true };
#else
enum { APART = false };
#endif

struct chunk {
    struct chunk *previous;
    size_t used, size;
    max_align_t data[];
};

void *pm_take(pool *memory, size_t count, size_t size, pumice_error *error)
{
    size_t bytes = 0;
    bool fits = !__builtin_mul_overflow(count, size, &bytes) && bytes < SIZE_MAX / 2;
    bytes = APART ? MAX(bytes, 1) : (size_t)padded(bytes);
    struct chunk *chunk = memory->last;
    if (!fits || !chunk || bytes > chunk->size - chunk->used) {
        size_t room = APART ? bytes : MAX(bytes, chunk ? MIN(2 * chunk->size, 1 << 20) : 4096);
        if (!fits || !(chunk = calloc(1, sizeof *chunk + room))) {
            pm_report(error, PUMICE_DEVICE_ERROR, "The host is out of memory. Use a smaller model or smaller inputs.");
            return NULL;
        }
        chunk->previous = memory->last;
        chunk->size = room;
        memory->last = chunk;
    }
    chunk->used += bytes;
    return (char *)chunk->data + chunk->used - bytes;
}

void pm_release(pool *memory)
{
    while (memory->last) {
        struct chunk *previous = memory->last->previous;
        free(memory->last);
        memory->last = previous;
    }
}

uint32_t pm_crc32(uint32_t crc, const uint8_t *data, size_t size)
{
    /* Eight bytes a step. The tables take microseconds to make, which saves having any global state. */
    uint32_t table[8][256];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t value = byte;
        for (int bit = 0; bit < 8; bit++)
            value = value >> 1 ^ (value & 1 ? 0xEDB88320u : 0);
        table[0][byte] = value;
    }
    for (int lane = 1; lane < 8; lane++)
        for (int byte = 0; byte < 256; byte++)
            table[lane][byte] = table[lane - 1][byte] >> 8 ^ table[0][table[lane - 1][byte] & 255];

    crc = ~crc;
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word;
        memcpy(&word, data, 8);
        word ^= crc;
        crc = 0;
#pragma GCC unroll 8
        for (int lane = 0; lane < 8; lane++)
            crc ^= table[7 - lane][word >> 8 * lane & 255];
    }
    while (size--)
        crc = crc >> 8 ^ table[0][(crc ^ *data++) & 255];
    return ~crc;
}

static const struct {
    const char *name;
    size_t size;
} DTYPES[PUMICE_DTYPE_COUNT] = {
    {"bool", 1},    {"uint8", 1},    {"int8", 1},    {"int16", 2},   {"int32", 4},     {"uint32", 4},      {"int64", 8},
    {"float16", 2}, {"bfloat16", 2}, {"float32", 4}, {"float64", 8}, {"complex64", 8}, {"complex128", 16},
};

const char *pumice_dtype_name(pumice_dtype dtype)
{
    return (unsigned)dtype < COUNT(DTYPES) ? DTYPES[dtype].name : "unknown";
}

size_t pumice_dtype_size(pumice_dtype dtype) { return (unsigned)dtype < COUNT(DTYPES) ? DTYPES[dtype].size : 0; }
