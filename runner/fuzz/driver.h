/* A Vulkan driver that runs no kernel. Its memory is the heap's, so the sanitizers see every copy and binding. */
#ifndef PUMICE_FUZZ_DRIVER_H
#define PUMICE_FUZZ_DRIVER_H

/* Renews its patience, which ends long work. `mood` chooses its kind of memory and what kernels seem to write. */
void restart_driver(unsigned mood);

#endif
