"""From optimised graphs and their kernels to a plan."""
