/* Linux, Android and macOS. */
#define _FILE_OFFSET_BITS 64

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "os.h"

#ifdef __APPLE__
static const char *const LOADERS[] = {"libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib",
                                      "/usr/local/lib/libvulkan.1.dylib", "libMoltenVK.dylib"};
const char pm_loader_advice[] = "Install it and a driver, as with `brew install vulkan-loader molten-vk`.";
#else
static const char *const LOADERS[] = {"libvulkan.so.1", "libvulkan.so"};
const char pm_loader_advice[] = "Install it and a driver, as with `apt install libvulkan1 mesa-vulkan-drivers`.";
#endif

void (*pm_open_loader(void))(void)
{
    const char *path = getenv("PUMICE_VULKAN_LOADER");
    void *library = NULL;
    for (size_t i = 0; !library && i < sizeof LOADERS / sizeof *LOADERS; i++)
        library = dlopen(path && *path ? path : LOADERS[i], RTLD_NOW | RTLD_LOCAL);
    void *address = library ? dlsym(library, "vkGetInstanceProcAddr") : NULL;
    void (*entry)(void);
    memcpy(&entry, &address, sizeof entry);
    return entry;
}

const char *pm_map_descriptor(int descriptor, uint64_t offset, uint64_t size, mapping *out)
{
    struct stat status;
    if (fstat(descriptor, &status))
        return strerror(errno);
    uint64_t whole = (uint64_t)status.st_size;
    if (!S_ISREG(status.st_mode) || !whole)
        return "it is empty, or no ordinary file";
    if (offset >= whole || size > whole - offset)
        return "it is shorter than the offset and size say";
    if ((size = size ? size : whole - offset) > SIZE_MAX / 2)
        return "it is too large for this process";
    size_t lead = (size_t)(offset % (uint64_t)sysconf(_SC_PAGESIZE));
    uint8_t *pages = mmap(NULL, lead + (size_t)size, PROT_READ, MAP_PRIVATE, descriptor, (off_t)(offset - lead));
    if (pages == MAP_FAILED)
        return strerror(errno);
    *out = (mapping){pages + lead, (size_t)size, lead};
    return NULL;
}

const char *pm_map_file(const char *path, mapping *out)
{
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return strerror(errno);
    const char *problem = pm_map_descriptor(descriptor, 0, 0, out);
    close(descriptor);
    return problem;
}

void pm_unmap(mapping *old)
{
    if (old->data)
        munmap((void *)(old->data - old->lead), old->lead + old->size);
    *old = (mapping){0};
}

FILE *pm_open_file(const char *path, const char *mode) { return fopen(path, mode); }

const char *pm_replace_file(const char *path, bool (*fill)(FILE *, void *), void *context)
{
    struct stat old;
    bool exists = !stat(path, &old);
    if (exists && !S_ISREG(old.st_mode))
        return "it is no ordinary file";
    size_t room = strlen(path) + 48;
    char *draft = malloc(room);
    int descriptor = -1;
    for (int attempt = 0; draft && descriptor < 0 && (!attempt || errno == EEXIST); attempt++) {
        snprintf(draft, room, "%s.%ld-%d.tmp", path, pm_process_id(), attempt);
        descriptor = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, exists ? old.st_mode & 0777 : 0666);
    }
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "wb");
    bool written = file && fill(file, context) && !fflush(file) && !ferror(file) && !fsync(descriptor);
    int cause = errno;
    if (descriptor >= 0) {
        bool closed = !(file ? fclose(file) : close(descriptor));
        if (written && !(written = closed && !rename(draft, path)))
            cause = errno;
        if (!written)
            unlink(draft);
    }
    free(draft);
    return written ? NULL : strerror(cause);
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void pm_lock(void) { pthread_mutex_lock(&lock); }

void pm_unlock(void) { pthread_mutex_unlock(&lock); }

struct thread {
    pthread_t handle;
    void (*work)(void *);
    void *context;
};

static void *enter(void *started)
{
    ((thread *)started)->work(((thread *)started)->context);
    return NULL;
}

thread *pm_start_thread(void (*work)(void *), void *context)
{
    thread *started = malloc(sizeof *started);
    if (started) {
        *started = (thread){.work = work, .context = context};
        if (!pthread_create(&started->handle, NULL, enter, started))
            return started;
    }
    free(started);
    return NULL;
}

void pm_join_thread(thread *started)
{
    if (pthread_equal(started->handle, pthread_self()))
        pthread_detach(started->handle);
    else
        pthread_join(started->handle, NULL);
    free(started);
}

long pm_process_id(void) { return (long)getpid(); }

char **pm_arguments(int *count, char **given) { return (void)count, given; }

int64_t pm_file_size(const char *path)
{
    struct stat status;
    return stat(path, &status) ? -1 : (int64_t)status.st_size;
}

void pm_make_folder(const char *path) { mkdir(path, 0777); }

bool pm_is_separator(char character) { return character == '/'; }

double pm_milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}
