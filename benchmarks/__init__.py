"""Times Pumice beside PyTorch on CUDA. Run `python -m benchmarks --help` in the checkout."""
