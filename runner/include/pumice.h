/* Runs .pumice files on a Vulkan device. docs/runner.md is the manual.
 *
 * No function aborts or prints. Each that can fail returns a status, and fills in `error` if that is not NULL.
 * A program may be used by one thread at a time; separate programs share nothing. */
#ifndef PUMICE_H
#define PUMICE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PUMICE_MAX_RANK 64

typedef enum {
    PUMICE_OK = 0,
    PUMICE_INPUT_ERROR = 1,  /* The call does not fit the program, whose state is as it was. */
    PUMICE_FILE_ERROR = 2,   /* The file is missing, damaged, foreign or too new. */
    PUMICE_DEVICE_ERROR = 3, /* There is no suitable device, it failed, or memory ran out. */
    PUMICE_UNSUPPORTED = 4   /* The method has host operators, which need the Python runtime. */
} pumice_status;

typedef struct {
    pumice_status status;
    char message[1024];
} pumice_error;

typedef enum {
    PUMICE_BOOL,
    PUMICE_UINT8,
    PUMICE_INT8,
    PUMICE_INT16,
    PUMICE_INT32,
    PUMICE_UINT32,
    PUMICE_INT64,
    PUMICE_FLOAT16,
    PUMICE_BFLOAT16,
    PUMICE_FLOAT32,
    PUMICE_FLOAT64,
    PUMICE_COMPLEX64,
    PUMICE_COMPLEX128,
    PUMICE_DTYPE_COUNT
} pumice_dtype;

/* Row-major, in the host's memory. A Python number is a tensor of rank 0. */
typedef struct {
    pumice_dtype dtype;
    int rank;
    int64_t shape[PUMICE_MAX_RANK];
    void *data;
} pumice_tensor;

typedef struct {
    const char *device;         /* An index or part of a name. NULL: PUMICE_DEVICE, or else the best one. */
    const char *pipeline_cache; /* A file that keeps the driver's compiled kernels between runs, or NULL. */
} pumice_options;

typedef struct pumice_program pumice_program;

/* Checks the whole file, and puts the plan that suits the device best on it. `options` may be NULL. */
pumice_status pumice_load(const char *path, const pumice_options *options, pumice_program **program,
                          pumice_error *error);

/* The same for a file in memory, such as an Android asset, which must outlive the program. */
pumice_status pumice_load_memory(const void *data, size_t size, const pumice_options *options, pumice_program **program,
                                 pumice_error *error);

void pumice_free(pumice_program *program);

/* Runs a method (NULL: "forward", or the only one) on the leaves of its arguments, in order. Inputs that the model
 * mutates are written back. The outputs belong to the program, and last until its next successful run; they may be
 * that run's inputs. */
pumice_status pumice_run(pumice_program *program, const char *method, const pumice_tensor *inputs, size_t input_count,
                         const pumice_tensor **outputs, size_t *output_count, pumice_error *error);

/* Why the last successful run's outputs may be wrong (a value was too large for float16), or NULL. The text lasts as
 * long as those outputs. */
const char *pumice_warning(const pumice_program *program);

/* Puts the state back as it was when the program was compiled. */
pumice_status pumice_reset(pumice_program *program, pumice_error *error);

/* Describes an input without data; a dynamic extent is -1. Returns its name, or NULL if there is no such input. */
const char *pumice_input(const pumice_program *program, const char *method, size_t index, pumice_tensor *input);

const char *pumice_method_name(const pumice_program *program, size_t index); /* NULL past the last. */
const char *pumice_device_name(const pumice_program *program);
const char *pumice_target_name(const pumice_program *program); /* Of the plan that was chosen. */
const char *pumice_dtype_name(pumice_dtype dtype);
size_t pumice_dtype_size(pumice_dtype dtype);

#ifdef __cplusplus
}
#endif
#endif
