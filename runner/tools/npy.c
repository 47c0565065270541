#include "npy.h"

#include <errno.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "os.h"

enum { MAX_HEADER = 4096 };

static const char MAGIC[] = "\x93NUMPY";
static const char *const CODES[PUMICE_DTYPE_COUNT] = {"b1", "u1", "i1", "i2", "i4", "u4", "i8",
                                                      "f2", NULL, "f4", "f8", "c8", "c16"};

size_t npy_count(const pumice_tensor *tensor)
{
    size_t count = 1;
    for (int dim = 0; dim < tensor->rank; dim++)
        count *= (size_t)tensor->shape[dim];
    return count;
}

/* The text of a key's value in the header's dict. */
static const char *field(const char *header, const char *key)
{
    const char *at = strstr(header, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), "'\": ") : "";
}

static const char *parse_header(const char *header, pumice_tensor *tensor, size_t *bytes)
{
    const char *type = field(header, "descr"), *at = field(header, "shape");
    size_t length = strcspn(type, "'\"");
    int dtype = 0;
    while (dtype < PUMICE_DTYPE_COUNT &&
           !(CODES[dtype] && strlen(CODES[dtype]) + 1 == length && !strncmp(type + 1, CODES[dtype], length - 1)))
        dtype++;
    if (dtype == PUMICE_DTYPE_COUNT)
        return "its dtype is not one that a program can take";
    tensor->dtype = (pumice_dtype)dtype;
    *bytes = pumice_dtype_size(tensor->dtype);
    if (*at++ != '(')
        return "its header has no shape";
    while (*(at += strspn(at, ", ")) != ')') {
        char *end;
        long long extent = strtoll(at, &end, 10);
        if (end == at || extent < 0 || tensor->rank == PUMICE_MAX_RANK || __builtin_mul_overflow(*bytes, extent, bytes))
            return "its shape is invalid";
        tensor->shape[tensor->rank++] = extent;
        at = end;
    }
    return NULL;
}

static void swap_bytes(pumice_tensor *tensor, size_t bytes)
{
    size_t width = pumice_dtype_size(tensor->dtype) / (tensor->dtype >= PUMICE_COMPLEX64 ? 2 : 1);
    for (unsigned char *at = tensor->data, *end = at + bytes; at < end; at += width) {
        for (size_t i = 0; i < width / 2; i++) {
            unsigned char low = at[i];
            at[i] = at[width - 1 - i];
            at[width - 1 - i] = low;
        }
    }
}

static bool to_row_major(pumice_tensor *tensor, size_t bytes)
{
    size_t width = pumice_dtype_size(tensor->dtype);
    char *out = malloc(bytes + 1);
    for (size_t from = 0; out && from < bytes / width; from++) {
        size_t rest = from, to = 0;
        for (int dim = 0; dim < tensor->rank; dim++) {
            to = to * (size_t)tensor->shape[dim] + rest % (size_t)tensor->shape[dim];
            rest /= (size_t)tensor->shape[dim];
        }
        memcpy(out + to * width, (char *)tensor->data + from * width, width);
    }
    free(tensor->data);
    return (tensor->data = out) != NULL;
}

static const char *read_from(FILE *file, int64_t file_size, pumice_tensor *tensor)
{
    char start[8], header[MAX_HEADER] = "";
    uint32_t length = 0;
    size_t bytes;
    if (!fread(start, sizeof start, 1, file) || memcmp(start, MAGIC, 6))
        return "it is not a .npy file";
    if (!fread(&length, start[6] == 1 ? 2 : 4, 1, file) || length >= MAX_HEADER || !fread(header, length, 1, file))
        return "its header is damaged";
    const char *problem = parse_header(header, tensor, &bytes);
    if (problem)
        return problem;
    if (file_size < 0 || (uint64_t)file_size < bytes)
        return "it is shorter than its shape says";
    if (!(tensor->data = malloc(bytes + 1)))
        return "there is no memory for it";
    if (fread(tensor->data, 1, bytes, file) != bytes)
        return "it is shorter than its shape says";
    if (*field(header, "descr") == '>')
        swap_bytes(tensor, bytes);
    return *field(header, "fortran_order") != 'T' || to_row_major(tensor, bytes) ? NULL : "there is no memory for it";
}

const char *npy_read(const char *path, pumice_tensor *tensor)
{
    *tensor = (pumice_tensor){0};
    FILE *file = pm_open_file(path, "rb");
    if (!file)
        return strerror(errno);
    const char *problem = read_from(file, pm_file_size(path), tensor);
    fclose(file);
    return problem;
}

const char *npy_write(const char *path, const pumice_tensor *tensor)
{
    bool widen = tensor->dtype == PUMICE_BFLOAT16;
    char header[MAX_HEADER];
    int length =
        sprintf(header, "{'descr': '<%s', 'fortran_order': False, 'shape': (", widen ? "f4" : CODES[tensor->dtype]);
    for (int dim = 0; dim < tensor->rank; dim++)
        length += sprintf(header + length, "%" PRId64 ",", tensor->shape[dim]);
    length += sprintf(header + length, ")}%*s\n", 63 - (length + 12) % 64, "");

    FILE *file = pm_open_file(path, "wb");
    if (!file)
        return strerror(errno);
    fprintf(file, "%s%c%c%c%c%s", MAGIC, 1, 0, length & 255, length >> 8, header);
    size_t count = npy_count(tensor);
    for (size_t i = 0; widen && i < count; i++)
        fwrite(&(uint32_t){(uint32_t)((const uint16_t *)tensor->data)[i] << 16}, 4, 1, file);
    if (!widen)
        fwrite(tensor->data, pumice_dtype_size(tensor->dtype), count, file);
    bool failed = ferror(file);
    return fclose(file) || failed ? strerror(errno) : NULL;
}

int npy_convert(pumice_tensor *tensor, pumice_dtype wanted)
{
    bool known = (tensor->dtype == PUMICE_FLOAT64 && wanted == PUMICE_FLOAT32) ||
                 (tensor->dtype == PUMICE_INT32 && wanted == PUMICE_INT64) ||
                 (tensor->dtype == PUMICE_FLOAT32 && wanted == PUMICE_BFLOAT16);
    size_t count = npy_count(tensor);
    void *out = known ? calloc(count + 1, pumice_dtype_size(wanted)) : NULL;
    if (!out)
        return 0;
    for (size_t i = 0; i < count; i++) {
        if (wanted == PUMICE_FLOAT32) {
            ((float *)out)[i] = (float)((const double *)tensor->data)[i];
        } else if (wanted == PUMICE_INT64) {
            ((int64_t *)out)[i] = ((const int32_t *)tensor->data)[i];
        } else {
            uint32_t bits = ((const uint32_t *)tensor->data)[i];
            bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
            ((uint16_t *)out)[i] = (uint16_t)(is_nan ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
        }
    }
    free(tensor->data);
    tensor->data = out;
    tensor->dtype = wanted;
    return 1;
}
