/* Runs .pumice files on a Vulkan device. docs/runner.md is the manual.
 *
 * No function aborts or prints. Each that can fail returns a status, and fills in `error` if that is not NULL.
 * A program, or a buffer, may be used by one thread at a time. Separate programs need no care, although those on one
 * GPU share a Vulkan device. Paths and all other text are UTF-8. */
#ifndef PUMICE_H
#define PUMICE_H

#include <stddef.h>
#include <stdint.h>

#ifndef PUMICE_EXPORTS /* Defined only while the shared library is built. */
#define PUMICE_API
#elif defined(_WIN32)
#define PUMICE_API __declspec(dllexport)
#else
#define PUMICE_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define PUMICE_MAX_RANK 64

typedef enum {
    PUMICE_OK = 0,
    PUMICE_INPUT_ERROR = 1,  /* The call does not fit the program, whose state is as it was. */
    PUMICE_FILE_ERROR = 2,   /* The file is missing, damaged, foreign or too new. */
    PUMICE_DEVICE_ERROR = 3, /* There is no suitable device, it failed, or memory ran out. */
    PUMICE_UNSUPPORTED = 4,  /* The method has host operators, which need the Python runtime. */
    PUMICE_INTERRUPTED = 5   /* By pumice_interrupt. The state is as it was. */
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

PUMICE_API const char *pumice_dtype_name(pumice_dtype dtype);
PUMICE_API size_t pumice_dtype_size(pumice_dtype dtype);

/* Loading */

typedef struct {
    const char *device;         /* An index or part of a name. NULL: PUMICE_DEVICE, or else the best one. */
    const char *pipeline_cache; /* A file that keeps the driver's compiled kernels between runs, or NULL. */
} pumice_options;

typedef struct pumice_program pumice_program;

/* Each checks the whole file, and puts the plan that suits the device best on it. `options` may be NULL. The file,
 * memory or descriptor is not needed afterwards. */
PUMICE_API pumice_status pumice_load(const char *path, const pumice_options *options, pumice_program **program,
                                     pumice_error *error);

/* `data` needs no alignment. */
PUMICE_API pumice_status pumice_load_memory(const void *data, size_t size, const pumice_options *options,
                                            pumice_program **program, pumice_error *error);

/* `size` bytes from any `offset`, such as an asset in an APK; 0 means all the rest. The descriptor stays open, at the
 * position that it had. */
PUMICE_API pumice_status pumice_load_fd(int descriptor, uint64_t offset, uint64_t size, const pumice_options *options,
                                        pumice_program **program, pumice_error *error);

/* Interrupts a call that was started, and waits for it. */
PUMICE_API void pumice_free(pumice_program *program);

/* Describing. Wherever a method is named, NULL means "forward", or the only one. Names last as long as the program. */

PUMICE_API const char *pumice_method_name(const pumice_program *program, size_t index); /* NULL past the last. */

/* Each gives a name, or NULL past the last, and a description without data if there is a place for it. A dynamic
 * extent is -1. An output is named by the keys that lead to it, as "logits" or "hidden_states.2", or else "out0",
 * "out1", ... */
PUMICE_API const char *pumice_input(const pumice_program *program, const char *method, size_t index,
                                    pumice_tensor *input);
PUMICE_API const char *pumice_output(const pumice_program *program, const char *method, size_t index,
                                     pumice_tensor *output);

/* Each gives -1 if nothing has that name. */
PUMICE_API int pumice_input_index(const pumice_program *program, const char *method, const char *name);
PUMICE_API int pumice_output_index(const pumice_program *program, const char *method, const char *name);

PUMICE_API const char *pumice_device_name(const pumice_program *program);
PUMICE_API const char *pumice_target_name(const pumice_program *program); /* Of the plan that was chosen. */

/* Tensors that stay on the device */

/* Serves every program on its GPU, and may outlive them. It takes the dtype and shape of whatever is put in it. */
typedef struct pumice_buffer pumice_buffer;

PUMICE_API pumice_status pumice_create_buffer(const pumice_program *program, pumice_buffer **buffer,
                                              pumice_error *error);
PUMICE_API void pumice_free_buffer(pumice_buffer *buffer);

PUMICE_API pumice_status pumice_upload(pumice_buffer *buffer, const pumice_tensor *tensor, pumice_error *error);
PUMICE_API pumice_status pumice_download(pumice_buffer *buffer, void *data, size_t capacity, pumice_error *error);

/* Its dtype and shape, without data. NULL until something is put in it. */
PUMICE_API const pumice_tensor *pumice_buffer_tensor(const pumice_buffer *buffer);

/* Running */

/* Runs a method on the leaves of its arguments, in order. Inputs that the model mutates are written back. The outputs
 * belong to the program, and last until its next successful call; they may be that call's inputs. */
PUMICE_API pumice_status pumice_run(pumice_program *program, const char *method, const pumice_tensor *inputs,
                                    size_t input_count, const pumice_tensor **outputs, size_t *output_count,
                                    pumice_error *error);

/* One input or output of a call, and where it is:
 *   with `buffer`,   on the device. One buffer may be both an input and an output;
 *   with `capacity`, an output is written to `tensor.data`, which has room for that many bytes;
 *   with neither,    an input is `tensor`, and an output is lent in `tensor.data`, as by pumice_run.
 * A successful call fills in the dtype and shape of each output's `tensor`, and a failed one changes nothing. */
typedef struct {
    const char *name; /* NULL: the input or output that has this binding's place. */
    pumice_tensor tensor;
    pumice_buffer *buffer;
    size_t capacity;
} pumice_binding;

/* Every input must be bound. Outputs that are not bound are never fetched. */
PUMICE_API pumice_status pumice_call(pumice_program *program, const char *method, const pumice_binding *inputs,
                                     size_t input_count, pumice_binding *outputs, size_t output_count,
                                     pumice_error *error);

/* Makes that call on another thread. Until pumice_wait has returned, the bindings and all that they point to belong to
 * the call, and the program refuses other work. `done` may be NULL. It runs on that thread when the call has ended,
 * and may itself be the one to wait, to start the next call, or to free the program. */
PUMICE_API pumice_status pumice_start(pumice_program *program, const char *method, const pumice_binding *inputs,
                                      size_t input_count, pumice_binding *outputs, size_t output_count,
                                      void (*done)(void *context), void *context, pumice_error *error);

/* Whether a call was started and has not ended. Any thread may ask. */
PUMICE_API int pumice_is_running(const pumice_program *program);

/* Gives the status of the call that was started, once. */
PUMICE_API pumice_status pumice_wait(pumice_program *program, pumice_error *error);

/* Asks the call in progress to stop where it next comes back to the host, as a loop does. One that ends first succeeds.
 * Any thread, or a signal handler, may do this. */
PUMICE_API void pumice_interrupt(pumice_program *program);

/* Why the last successful call's outputs may be wrong (a value was too large for float16), or NULL. The text lasts as
 * long as those outputs. */
PUMICE_API const char *pumice_warning(const pumice_program *program);

/* State: what the model changes from call to call, such as a cache, or weights in training */

/* Puts it back as it was when the program was compiled. */
PUMICE_API pumice_status pumice_reset(pumice_program *program, pumice_error *error);

/* Writes it as safetensors. If that fails, a file that was there is unchanged. */
PUMICE_API pumice_status pumice_save_state(pumice_program *program, const char *path, pumice_error *error);

/* Reads it back. Where the state's tensors have names, any safetensors file with some of them will do, and the rest
 * stay as they are. A file that is damaged, or does not fit, changes nothing. */
PUMICE_API pumice_status pumice_load_state(pumice_program *program, const char *path, pumice_error *error);

/* Describes one of the state's named tensors, as pumice_input does an input. */
PUMICE_API const char *pumice_state(const pumice_program *program, size_t index, pumice_tensor *tensor);

PUMICE_API pumice_status pumice_get_state(pumice_program *program, const char *name, void *data, size_t capacity,
                                          pumice_error *error);
PUMICE_API pumice_status pumice_set_state(pumice_program *program, const char *name, const pumice_tensor *tensor,
                                          pumice_error *error);

#ifdef __cplusplus
}
#endif
#endif
