"""Runs PyTorch's own operator samples through export and Pumice."""
