/* NumPy's .npy files. Each function returns NULL, or what went wrong. */
#ifndef PUMICE_NPY_H
#define PUMICE_NPY_H

#include "pumice.h"

/* Takes either byte order and either element order. The caller frees the data. */
const char *npy_read(const char *path, pumice_tensor *tensor);

/* NumPy has no bfloat16, so that is written as float32. */
const char *npy_write(const char *path, const pumice_tensor *tensor);

/* Makes float64 into float32, int32 into int64, and float32 into bfloat16. Returns whether it changed anything. */
int npy_convert(pumice_tensor *tensor, pumice_dtype wanted);

size_t npy_count(const pumice_tensor *tensor);

#endif
