"""Weights are not part of a compilation: each is a recipe, which binding runs on the tensors of a checkpoint."""
