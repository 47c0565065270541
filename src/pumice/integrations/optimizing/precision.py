"""The type in which a part runs when the user has named none."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from pumice.options import Options
from pumice.plan.dtypes import DType
from pumice.plan.target import Target


def fastest(options: Options, weights: Iterable[torch.Tensor], target: Target) -> Options:
    """A model of bfloat16 keeps to that where the matrix units take it. Float16 has three more bits for all others."""
    if options.precision is not None:
        return options
    largest = max((x for x in weights if x.is_floating_point()), key=torch.numel, default=None)
    is_brain = largest is not None and largest.dtype is torch.bfloat16
    keeps = is_brain and (target.fragment(DType.BF16) or not target.fragment(DType.F16))
    return replace(options, precision="bf16" if keeps else "fp16")


def for_training(options: Options, target: Target) -> Options:
    """Gradients need the range of float32, which bfloat16 has. Only matrix units make that worth its lost bits."""
    is_faster = target.multiplying(DType.BF16).fragment(DType.F16)
    return options if options.precision else replace(options, precision="bf16" if is_faster else "fp32")


def has_halves(tensors: Iterable[Any]) -> bool:
    return any(getattr(x, "dtype", None) is torch.float16 for x in tensors)


def are_finite(leaves: Sequence[Any]) -> bool:
    """A model's own halves overflow as in PyTorch, so that shows only in what comes of them."""
    floats = (x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel())
    return all(bound.isfinite() for x in floats for bound in x.detach().aminmax())


def within(options: Options, path: str) -> Options:
    """`keep_fp32` names modules from the top of what was optimized, and a part knows only its own."""
    names = [x for x in options.keep_fp32 if isinstance(x, str)]
    if any(f".{name}." in f".{path}." for name in names):
        return replace(options, precision="fp32")
    steps = path.split(".")
    ends = [".".join(steps[start:]) + "." for start in range(len(steps))]
    inner = (f"model.{name.removeprefix(end)}" for name in names for end in ends if name.startswith(end))
    return replace(options, keep_fp32=(*options.keep_fp32, *inner))
