"""Checking the compiler and the device against PyTorch."""
