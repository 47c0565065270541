/* A plan on a device. */
#ifndef PUMICE_PROGRAM_H
#define PUMICE_PROGRAM_H

#include "gpu.h"

enum { RECORDINGS = 16 };

/* An input or an output of a segment. Kernels use `device` where the host cannot reach what is near them. */
typedef struct {
    buffer host, device;
} edge;

/* A segment at one set of sizes. */
typedef struct {
    const segment *segment; /* NULL while unused. */
    pool memory;
    int64_t *symbols;
    VkCommandPool commands;
    VkDescriptorPool descriptors;
    LIST(VkCommandBuffer) pieces;
} recording;

struct pumice_program {
    void *mapping;
    size_t mapping_size;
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
};

/* `tensors` holds each of the method's values, with shapes for the segment's inputs and outputs. */
const recording *pm_recording(pumice_program *p, const method *owner, const segment *stage, const int64_t *symbols,
                              const pumice_tensor *tensors, pumice_error *error);
void pm_forget_recordings(pumice_program *p);

const method *pm_find_method(const pumice_program *p, const char *name, pumice_error *error);

/* Starts a public function: gives the error to fill in, cleared. */
pumice_error *pm_enter(pumice_error *given, pumice_error *spare);

#endif
