"""Pointwise work, reductions and checks, whose kernels are generated whole."""
