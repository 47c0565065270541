/* All that the library asks of an operating system, beyond standard C. A port supplies these. */
#ifndef PUMICE_OS_H
#define PUMICE_OS_H

#include <stddef.h>

/* The Vulkan loader at `path`, or if that is NULL or empty, in the usual places. NULL if there is none. */
void *pm_open_loader(const char *path);
void *pm_find_symbol(void *library, const char *name);
void pm_close_library(void *library); /* Which may be NULL. */

/* For reading. Returns NULL, or else what is wrong, and then leaves `size` alone. */
const char *pm_map_file(const char *path, void **data, size_t *size);
void pm_unmap_file(void *data, size_t size);

/* Readers see the old file or the whole new one. If it cannot be written, the old one stays. */
void pm_replace_file(const char *path, const void *data, size_t size);

#endif
