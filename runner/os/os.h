/* All that the runner asks of an operating system, beyond standard C. A port supplies these.
 *
 * Paths are UTF-8. A function that gives text gives NULL if all is well, and otherwise what is wrong. */
#ifndef PUMICE_OS_H
#define PUMICE_OS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __MINGW32__ /* Where `printf` means Microsoft's, from before C99. */
#define PRINTF_LIKE(text) __attribute__((format(__MINGW_PRINTF_FORMAT, text, text + 1)))
#else
#define PRINTF_LIKE(text) __attribute__((format(printf, text, text + 1)))
#endif

/* The loader's vkGetInstanceProcAddr, from PUMICE_VULKAN_LOADER or the usual places; or NULL. The library stays open,
 * since drivers leave threads and exit handlers behind. */
void (*pm_open_loader(void))(void);
extern const char pm_loader_advice[];

typedef struct {
    const uint8_t *data;
    size_t size;
    size_t lead; /* The bytes before `data` that make the start a whole page. */
} mapping;

/* For reading. A `size` of 0 means all the rest. */
const char *pm_map_descriptor(int descriptor, uint64_t offset, uint64_t size, mapping *out);
const char *pm_map_file(const char *path, mapping *out);
void pm_unmap(mapping *old); /* Which may be zeroed. */

FILE *pm_open_file(const char *path, const char *mode); /* As fopen. */

/* Readers see the old file or the whole new one. If `fill` or any write fails, the old one stays. */
const char *pm_replace_file(const char *path, bool (*fill)(FILE *file, void *context), void *context);

/* One lock for the process, which is not recursive. */
void pm_lock(void);
void pm_unlock(void);

typedef struct thread thread;
thread *pm_start_thread(void (*work)(void *context), void *context); /* NULL if it cannot. */
void pm_join_thread(thread *started); /* A thread that joins itself is left to end alone. */

long pm_process_id(void);

/* The rest is only for the tools. */

char **pm_arguments(int *count, char **given); /* Those of `main` as UTF-8, or NULL. The console then shows that too. */
int64_t pm_file_size(const char *path);        /* -1 if there is none. */
void pm_make_folder(const char *path);
bool pm_is_separator(char character);
double pm_milliseconds(void);

#endif
