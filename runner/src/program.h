/* A plan on a device. */
#ifndef PUMICE_PROGRAM_H
#define PUMICE_PROGRAM_H

#include "gpu.h"

enum { RECORDINGS = 128 };

/* An input or an output of a segment. Where the host cannot reach what kernels bind, it goes through `staging`. */
typedef struct {
    buffer bound, staging;
} edge;

/* A segment at one set of sizes. */
typedef struct {
    const segment *segment; /* NULL while unused. */
    pool memory;
    int64_t turns, *symbols;
    VkCommandPool commands;
    VkDescriptorPool descriptors;
    LIST(VkCommandBuffer) pieces;
} recording;

/* A call's arguments, as the host gave them. */
typedef struct {
    const method *method;
    const pumice_binding *inputs;
    size_t input_count;
    pumice_binding *outputs;
    size_t output_count;
} request;

/* A call on another thread, from its start until it has been waited for. */
typedef struct {
    void (*work)(pumice_program *p, const request *asked, pumice_error *error);
    request asked;
    void (*done)(void *context);
    void *context;
    thread *thread; /* Under the lock. Whoever takes it is the one who waits. */
    atomic_bool started, running;
    pumice_error error;
} task;

struct pumice_program {
    pool memory;
    bundle bundle;
    gpu gpu;
    const plan *plan;
    LIST(pipeline) pipelines;
    LIST(buffer) weights, state, undo;
    LIST(image) weight_images;
    buffer status;

    /* All segments share these, which grow to the largest need so far. */
    LIST(buffer) arenas;
    LIST(edge) inputs, outputs;
    LIST(image) images[3]; /* By the size of their texels, and their number in the segment. */

    recording recordings[RECORDINGS]; /* The most recently used comes first. */
    pool results;
    char warning[1024]; /* From the last successful run. */
    task task;
    atomic_bool interrupted;
};

struct pumice_buffer {
    gpu gpu;
    pumice_tensor tensor;
    bool is_filled;
    buffer now, next; /* A call writes `next`, and they change places if it succeeds. */
    buffer uploads, downloads;
};

/* record.c. `tensors` holds each of the method's values, with shapes for the segment's inputs and outputs. */
const recording *pm_recording(pumice_program *p, const method *owner, const segment *stage, int64_t turns,
                              const int64_t *symbols, const pumice_tensor *tensors, pumice_error *error);
void pm_forget_recordings(pumice_program *p);

/* task.c */
bool pm_is_ready(pumice_program *p, pumice_error *error); /* It exists, has its device, and has no task. */
bool pm_start_task(pumice_program *p, pumice_error *error);
bool pm_uninterrupted(pumice_program *p, pumice_error *error);

/* describe.c. The places are SIZE_MAX if nothing has that name. */
const method *pm_find_method(const pumice_program *p, const char *name, pumice_error *error);
const char *pm_input_name(const method *owner, size_t place);
size_t pm_input_place(const method *owner, const char *name);
size_t pm_output_place(const method *owner, const char *name);

/* buffers.c */
bool pm_fill_next(pumice_buffer *target, const void *data, size_t size, pumice_error *error);
void pm_take_next(pumice_buffer *target, const pumice_tensor *form);

#endif
