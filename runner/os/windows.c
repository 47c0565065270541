/* Windows 10 and later. Its narrow functions take a legacy code page, so all text is widened first. */
#define WIN32_LEAN_AND_MEAN
#define _CRT_SECURE_NO_WARNINGS
#include <windows.h>

#include <direct.h>
#include <errno.h>
#include <fcntl.h>
#include <io.h>
#include <process.h>
#include <shellapi.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "os.h"

enum { SUFFIX = 32, SHORT_PATH = MAX_PATH - 12 - SUFFIX, VIEW_ALIGNMENT = 1 << 16 };

const char pm_loader_advice[] = "Install the GPU's driver from its maker, which brings vulkan-1.dll.";

/* The caller frees it, and may add SUFFIX characters. Only a path that starts with \\?\ may be longer than MAX_PATH. */
static wchar_t *widened(const char *path)
{
    int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
    wchar_t *given = length ? calloc((size_t)length + SUFFIX, sizeof *given) : NULL;
    errno = length ? ENOMEM : EILSEQ;
    if (!given)
        return NULL;
    MultiByteToWideChar(CP_UTF8, 0, path, -1, given, length);
    DWORD room = GetFullPathNameW(given, 0, NULL, NULL);
    wchar_t *full = room > SHORT_PATH && wcsncmp(given, L"\\\\?\\", 4) ? calloc(room + 8 + SUFFIX, sizeof *full) : NULL;
    if (!full)
        return given;
    GetFullPathNameW(given, room, full + 8, NULL);
    bool is_share = full[8] == L'\\';
    wcscpy(full, is_share ? L"\\\\?\\UNC" : L"\\\\?\\");
    memmove(full + wcslen(full), full + 8 + is_share, (wcslen(full + 8 + is_share) + 1) * sizeof *full);
    free(given);
    return full;
}

void (*pm_open_loader(void))(void)
{
    wchar_t path[4 * MAX_PATH];
    DWORD length = GetEnvironmentVariableW(L"PUMICE_VULKAN_LOADER", path, ARRAYSIZE(path));
    HMODULE library = length && length < ARRAYSIZE(path)
                          ? LoadLibraryW(path)
                          : LoadLibraryExW(L"vulkan-1.dll", NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    return library ? (void (*)(void))GetProcAddress(library, "vkGetInstanceProcAddr") : NULL;
}

static const char *map_handle(HANDLE file, uint64_t offset, uint64_t size, mapping *out)
{
    LARGE_INTEGER length;
    if (GetFileType(file) != FILE_TYPE_DISK || !GetFileSizeEx(file, &length) || !length.QuadPart)
        return "it is empty, or no ordinary file";
    uint64_t whole = (uint64_t)length.QuadPart, start = offset - offset % VIEW_ALIGNMENT;
    if (offset >= whole || size > whole - offset)
        return "it is shorter than the offset and size say";
    if ((size = size ? size : whole - offset) > SIZE_MAX / 2)
        return "it is too large for this process";
    size_t lead = (size_t)(offset - start);
    HANDLE section = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
    if (!section)
        return "it is not open for reading";
    uint8_t *pages = MapViewOfFile(section, FILE_MAP_READ, (DWORD)(start >> 32), (DWORD)start, lead + (size_t)size);
    CloseHandle(section);
    if (pages)
        *out = (mapping){pages + lead, (size_t)size, lead};
    return pages ? NULL : "there is no room to map it";
}

#ifdef _UCRT
static void go_on(const wchar_t *expression, const wchar_t *function, const wchar_t *file, unsigned line, uintptr_t at)
{
    (void)expression, (void)function, (void)file, (void)line, (void)at;
}
#endif

const char *pm_map_descriptor(int descriptor, uint64_t offset, uint64_t size, mapping *out)
{
#ifdef _UCRT /* It ends the process for a descriptor that is not open, unless told otherwise. */
    _invalid_parameter_handler usual = _set_thread_local_invalid_parameter_handler(go_on);
    HANDLE file = (HANDLE)_get_osfhandle(descriptor);
    _set_thread_local_invalid_parameter_handler(usual);
#else
    HANDLE file = (HANDLE)_get_osfhandle(descriptor);
#endif
    return file == INVALID_HANDLE_VALUE ? strerror(EBADF) : map_handle(file, offset, size, out);
}

const char *pm_map_file(const char *path, mapping *out)
{
    wchar_t *wide = widened(path);
    int descriptor = wide ? _wopen(wide, _O_RDONLY | _O_BINARY | _O_NOINHERIT) : -1;
    const char *problem = descriptor < 0 ? strerror(errno) : pm_map_descriptor(descriptor, 0, 0, out);
    if (descriptor >= 0)
        _close(descriptor);
    free(wide);
    return problem;
}

void pm_unmap(mapping *old)
{
    if (old->data)
        UnmapViewOfFile(old->data - old->lead);
    *old = (mapping){0};
}

FILE *pm_open_file(const char *path, const char *mode)
{
    wchar_t *wide = widened(path), how[] = {(wchar_t)mode[0], (wchar_t)mode[1], 0};
    FILE *file = wide ? _wfopen(wide, how) : NULL;
    free(wide);
    return file;
}

/* A virus scanner or an indexer holds a new file for a moment. */
static bool move_over(const wchar_t *from, const wchar_t *to)
{
    for (DWORD pause = 1; !MoveFileExW(from, to, MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH); pause *= 2) {
        if (pause > 256)
            return false;
        Sleep(pause);
    }
    return true;
}

const char *pm_replace_file(const char *path, bool (*fill)(FILE *, void *), void *context)
{
    wchar_t *wide = widened(path), *draft = wide ? widened(path) : NULL;
    if (draft) /* No other running thread has this number. */
        _ultow(GetCurrentThreadId(), wcscat(draft, L".tmp") + wcslen(wide) + 4, 16);
    FILE *file = draft ? _wfopen(draft, L"wb") : NULL;
    bool written = file && fill(file, context) && !fflush(file) && !ferror(file) && !_commit(_fileno(file));
    const char *problem = written ? NULL : strerror(errno);
    if (file && fclose(file) && written)
        problem = strerror(errno);
    if (!problem && !move_over(draft, wide))
        problem = "it is open in another program, read-only, or no ordinary file";
    if (problem && file)
        _wremove(draft);
    free(draft);
    free(wide);
    return problem;
}

static SRWLOCK lock = SRWLOCK_INIT;

void pm_lock(void) { AcquireSRWLockExclusive(&lock); }

void pm_unlock(void) { ReleaseSRWLockExclusive(&lock); }

struct thread {
    HANDLE handle;
    void (*work)(void *);
    void *context;
};

static unsigned __stdcall enter(void *started)
{
    ((thread *)started)->work(((thread *)started)->context);
    return 0;
}

thread *pm_start_thread(void (*work)(void *), void *context)
{
    thread *started = malloc(sizeof *started);
    if (started) {
        *started = (thread){.work = work, .context = context};
        if ((started->handle = (HANDLE)_beginthreadex(NULL, 0, enter, started, 0, NULL)))
            return started;
    }
    free(started);
    return NULL;
}

void pm_join_thread(thread *started)
{
    if (GetThreadId(started->handle) != GetCurrentThreadId())
        WaitForSingleObject(started->handle, INFINITE);
    CloseHandle(started->handle);
    free(started);
}

long pm_process_id(void) { return (long)GetCurrentProcessId(); }

static UINT code_page;

static void restore_console(void) { SetConsoleOutputCP(code_page); }

char **pm_arguments(int *count, char **given)
{
    (void)given;
    if ((code_page = GetConsoleOutputCP()) && SetConsoleOutputCP(CP_UTF8))
        atexit(restore_console);
    wchar_t **wide = CommandLineToArgvW(GetCommandLineW(), count);
    char **words = wide ? calloc((size_t)*count + 1, sizeof *words) : NULL;
    for (int i = 0; words && i < *count; i++) {
        int size = WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, NULL, 0, NULL, NULL);
        if (!(words[i] = malloc((size_t)size)))
            return NULL;
        WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, words[i], size, NULL, NULL);
    }
    LocalFree(wide);
    return words;
}

int64_t pm_file_size(const char *path)
{
    WIN32_FILE_ATTRIBUTE_DATA status;
    wchar_t *wide = widened(path);
    bool exists = wide && GetFileAttributesExW(wide, GetFileExInfoStandard, &status);
    free(wide);
    return exists ? (int64_t)status.nFileSizeHigh << 32 | status.nFileSizeLow : -1;
}

void pm_make_folder(const char *path)
{
    wchar_t *wide = widened(path);
    if (wide)
        _wmkdir(wide);
    free(wide);
}

bool pm_is_separator(char character) { return character == '/' || character == '\\'; }

double pm_milliseconds(void)
{
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return 1e3 * (double)now.QuadPart / (double)rate.QuadPart;
}
