"""Convolutions on the matrix units that read each pixel once for all its taps."""
