/* libFuzzer's target: loads a file, calls all its methods, and loads a state into it. scripts/fuzz-runner runs it.
 *
 * Changed bytes would seldom get past a checksum, a length and two levels of quoting. So an input that starts with a
 * brace is a bare plan, then perhaps a zero and a file of state, and is put in a container here. Any other is a whole
 * file, whose checksum is mended. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base.h"
#include "driver.h"

enum { CHECKSUM_AT = 55, CHECKSUM_END = 63, MOST_INPUTS = 16, INPUT_BYTES = 1 << 12 };

/* The blobs are named by their sizes, and that of 20 bytes passes for SPIR-V. */
static const char HEAD[] =
    "12345678{\"__metadata__\":{\"format\":\"pumice\",\"checksum\":\"00000000\",\"version\":\"2\","
    "\"plans\":\"1\",\"plan.0\":\"";
static const char TABLE[] = "\"},\"20\":{\"data_offsets\":[0,20]},\"0\":{\"data_offsets\":[20,20]},"
                            "\"4\":{\"data_offsets\":[20,24]},\"32\":{\"data_offsets\":[24,56]}}";
static const char BLOBS[56] = "\x03\x02\x23\x07";

static uint8_t *contained(const uint8_t *plan, size_t length, size_t *size)
{
    uint8_t *file = malloc(sizeof HEAD + 2 * length + sizeof TABLE + sizeof BLOBS);
    uint8_t *at = mempcpy(file, HEAD, sizeof HEAD - 1);
    for (size_t i = 0; i < length; *at++ = plan[i++])
        if (plan[i] == '"' || plan[i] == '\\')
            *at++ = '\\';
    at = mempcpy(at, TABLE, sizeof TABLE - 1);
    memcpy(file, &(uint64_t){(uint64_t)(at - file) - 8}, 8);
    *size = (size_t)((uint8_t *)mempcpy(at, BLOBS, sizeof BLOBS) - file);
    return realloc(file, *size);
}

static void mend_checksum(uint8_t *file, size_t size)
{
    char digits[9];
    uint32_t crc = pm_crc32(pm_crc32(0, file, CHECKSUM_AT), file + CHECKSUM_END, size - CHECKSUM_END);
    snprintf(digits, sizeof digits, "%08" PRIx32, crc);
    memcpy(file + CHECKSUM_AT, digits, 8);
}

/* SIZE_MAX if it is too large to be given. */
static size_t bytes_in(const pumice_tensor *tensor)
{
    size_t bytes = pumice_dtype_size(tensor->dtype);
    for (int dim = 0; dim < tensor->rank; dim++)
        if (__builtin_mul_overflow(bytes, tensor->shape[dim], &bytes))
            return SIZE_MAX;
    return bytes;
}

static void call(pumice_program *program, const char *method, int64_t extent, bool on_device)
{
    static pumice_binding inputs[MOST_INPUTS], outputs[3];
    size_t count = 0;
    for (pumice_tensor form; count < MOST_INPUTS && pumice_input(program, method, count, &form); count++) {
        for (int dim = 0; dim < form.rank; dim++)
            form.shape[dim] = form.shape[dim] < 0 ? extent : form.shape[dim];
        form.data = bytes_in(&form) <= INPUT_BYTES ? calloc(bytes_in(&form), 1) : NULL;
        if (form.data && bytes_in(&form))
            *(char *)form.data = (char)extent;
        inputs[count] = (pumice_binding){.tensor = form};
        if (on_device && !pumice_create_buffer(program, &inputs[count].buffer, NULL))
            pumice_upload(inputs[count].buffer, &form, NULL);
    }
    /* The last output, to each kind of place. */
    const char *name = NULL;
    for (size_t i = 0; pumice_output(program, method, i, &outputs[0].tensor); i++)
        name = pumice_output(program, method, i, NULL);
    outputs[0] = outputs[1] = (pumice_binding){.name = name};
    outputs[2] = (pumice_binding){.name = name, .tensor.data = malloc(64), .capacity = 64};
    pumice_create_buffer(program, &outputs[1].buffer, NULL);
    if (!pumice_call(program, method, inputs, count, outputs, !name ? 0 : on_device ? 3 : 1, NULL) && name)
        pm_crc32(0, outputs[0].tensor.data, bytes_in(&outputs[0].tensor));
    free(outputs[2].tensor.data);
    pumice_free_buffer(outputs[1].buffer);
    while (count--) {
        free(inputs[count].tensor.data);
        pumice_free_buffer(inputs[count].buffer);
    }
}

static void load_state(pumice_program *program, const uint8_t *data, size_t size)
{
    char path[32];
    int file = memfd_create("state", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    if (write(file, data, size) == (ssize_t)size)
        pumice_load_state(program, path, NULL);
    close(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    bool is_bare = size && *data == '{';
    size_t length = is_bare ? strnlen((const char *)data, size) : size, file_size = size;
    uint8_t *file = is_bare ? contained(data, length, &file_size) : memcpy(malloc(size), data, size);
    if (file_size >= CHECKSUM_END)
        mend_checksum(file, file_size);
    restart_driver((unsigned)size);
    pumice_program *program;
    pumice_load_memory(file, file_size, NULL, &program, NULL);
    free(file);
    const char *method;
    for (size_t i = 0; i < 4 && (method = pumice_method_name(program, i)); i++) {
        call(program, method, 3, false);
        call(program, method, (int64_t)(size % 5 * (size % 5)), true);
    }
    if (program && length < size)
        load_state(program, data + length + 1, size - length - 1);
    pumice_reset(program, NULL);
    pumice_free(program);
    return 0;
}
