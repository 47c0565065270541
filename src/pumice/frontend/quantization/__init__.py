"""Quantized weights: those that a model comes with, and those that `quantize=` makes."""
