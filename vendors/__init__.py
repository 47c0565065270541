"""Builds Pumice's kernels with other vendors' compilers, on a machine that has none of their GPUs."""
