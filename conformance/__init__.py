"""Runs PyTorch's own operator samples through export and Pumice."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Export and OpInfo would start CUDA, which does not survive a fork.
