/* Linux, Android and macOS. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os.h"

void *pm_open_loader(const char *path)
{
    static const char *const NAMES[] = {
#ifdef __APPLE__
        "libvulkan.1.dylib",
        "/opt/homebrew/lib/libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib",
        "libMoltenVK.dylib",
#else
        "libvulkan.so.1",
        "libvulkan.so",
#endif
    };
    void *library = NULL;
    /* Drivers leave threads and exit handlers behind, so the library stays once it is open. */
    for (size_t i = 0; !library && i < sizeof NAMES / sizeof *NAMES; i++)
        library = dlopen(path && *path ? path : NAMES[i], RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    return library;
}

void *pm_find_symbol(void *library, const char *name) { return dlsym(library, name); }

void pm_close_library(void *library)
{
    if (library)
        dlclose(library);
}

const char *pm_map_file(const char *path, void **data, size_t *size)
{
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    const char *problem = NULL;
    if (file < 0 || fstat(file, &status))
        problem = strerror(errno);
    else if (!S_ISREG(status.st_mode) || !status.st_size || (uint64_t)status.st_size > SIZE_MAX / 2)
        problem = "it is empty, too large, or no ordinary file";
    else if ((*data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0)) == MAP_FAILED)
        problem = strerror(errno);
    else
        *size = (size_t)status.st_size;
    if (file >= 0)
        close(file);
    return problem;
}

void pm_unmap_file(void *data, size_t size) { munmap(data, size); }

void pm_replace_file(const char *path, const void *data, size_t size)
{
    size_t length = strlen(path) + sizeof ".XXXXXX";
    char *temporary = malloc(length);
    if (!temporary)
        return;
    snprintf(temporary, length, "%s.XXXXXX", path);
    int file = mkstemp(temporary);
    if (file >= 0) {
        bool written = write(file, data, size) == (ssize_t)size;
        if (close(file) || !written || rename(temporary, path))
            unlink(temporary);
    }
    free(temporary);
}
