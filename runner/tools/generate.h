/* Generates tokens from a file that a language model's `save` wrote. docs/decoding.md describes its methods. */
#ifndef PUMICE_GENERATE_H
#define PUMICE_GENERATE_H

#include "pumice.h"

typedef struct {
    int64_t count; /* The most tokens to add to each sequence. */
    uint64_t seed;
    /* Gets the newest token of each sequence. `warning` is as `pumice_warning` gave it. */
    void (*receive)(const int64_t *tokens, size_t sequences, const char *warning);
} generation;

/* The prompt is int64, of one sequence or several, with negative numbers for padding. The result is that with the new
 * tokens after it, and the caller frees its data. */
pumice_status generate(pumice_program *program, const pumice_tensor *prompt, const generation *how,
                       pumice_tensor *result, pumice_error *error);

#endif
