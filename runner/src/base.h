/* Errors, and memory that is freed all at once. */
#ifndef PUMICE_BASE_H
#define PUMICE_BASE_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "os.h"
#include "pumice.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Whatever can fail returns false, with the reason in its `error`. */
#define TRY(call)         \
    do {                  \
        if (!(call))      \
            return false; \
    } while (0)

/* Starts a public function: gives the error to fill in, cleared. */
pumice_error *pm_enter(pumice_error *given, pumice_error *spare);

/* Keeps the first error, which is the cause of any later one. */
PRINTF_LIKE(3) void pm_report(pumice_error *error, pumice_status status, const char *format, ...);
#define FAIL(...) (pm_report(__VA_ARGS__), false)
#define DAMAGED(error, ...) FAIL(error, PUMICE_FILE_ERROR, "The file is damaged: " __VA_ARGS__)
#define OUT_OF_MEMORY(error) FAIL(error, PUMICE_DEVICE_ERROR, "The host is out of memory.")

/* Appends as much as there is room for. */
PRINTF_LIKE(3) void pm_append(char *text, size_t size, const char *format, ...);

typedef struct {
    struct chunk *last;
} pool;

/* Zeroed. NULL only on failure, even for no items. */
void *pm_take(pool *memory, size_t count, size_t size, pumice_error *error);
void pm_release(pool *memory);
#define TAKE(pointer, memory, count, error) (((pointer) = pm_take(memory, count, sizeof *(pointer), error)) != NULL)

/* As zlib's: start from 0. */
uint32_t pm_crc32(uint32_t crc, const uint8_t *data, size_t size);

static inline uint64_t round_up(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

/* Every buffer is a multiple of 16 bytes, and never empty. */
static inline uint64_t padded(uint64_t size) { return round_up(MAX(size, 1), 16); }

#endif
