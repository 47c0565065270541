"""Weights in four bits: each 32 of a row are `(levels - zero) * scale`. Finding those is heavy, so a GPU can do it.

Its sums round differently from the CPU's, so `on_device` is part of each step, and of its result's name.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.export import Dim

from pumice.weights.boxes import PIECE
from pumice.weights.recipes import Reads
from pumice.weights.steps import step

GROUP = 32
_PIECE = 1 << 23  # Weights in one call of a GPU, which then takes far longer than the call itself.

OfGroups: TypeAlias = Callable[..., torch.Tensor]
"""A function of tensors that have a row for each group."""

Compile: TypeAlias = Callable[[torch.nn.Module, tuple[torch.Tensor, ...], Any], OfGroups]
"""Makes a program from a module, its example inputs and their dynamic shapes."""


def _best_lines(groups: torch.Tensor) -> torch.Tensor:
    """Each group's scale and offset: the best of the lines fitted through the levels that a few spacings give."""
    x = groups.float()
    low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
    # Large weights matter more than their share of the squared error says.
    care = x.square().mean(1, keepdim=True).sqrt() + x.abs() + 1e-30
    care /= care.sum(1, keepdim=True)

    def mean(values: torch.Tensor) -> torch.Tensor:
        return torch.sum(care * values, 1, keepdim=True)

    centre = mean(x)
    centred = x - centre
    scale = ((high - low) / 15).clamp(min=1e-30)
    zero, explained = -low / scale, torch.zeros_like(scale)
    for steps in (15.0, 14.5, 14.0, 15.4, 15.8, 16.3):
        spacing = ((high - low) / steps).clamp(min=1e-30)
        levels = ((x - (low + high) / 2) / spacing + 7.5).round_().clamp_(0, 15)
        average = mean(levels)
        covariance, variance = mean(levels * centred), mean((levels - average).square_())
        fitted = covariance / variance
        # No line runs through a group whose weights all take one level, whatever rounding makes of its variance.
        better = (covariance * fitted > explained) & (variance > 0.01) & ((centre / fitted).abs() < 64)
        scale, zero = torch.where(better, fitted, scale), torch.where(better, average - centre / fitted, zero)
        explained = torch.where(better, covariance * fitted, explained)
    return torch.cat([torch.where(high > low, scale, 0), zero * scale], 1)


def paired_nibbles(levels: torch.Tensor) -> torch.Tensor:
    """Of each eight in a row, four go in the low halves of a word's bytes and four in the high halves."""
    low, high = levels.unflatten(1, (-1, 2, 4)).unbind(2)
    paired: torch.Tensor = low | high << 4
    return paired.flatten(1)


def _nibbles(groups: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    levels = (groups.float() / scales + zeros).round_().clamp_(0, 15).to(torch.uint8)
    return paired_nibbles(levels)


def _on_host(function: OfGroups, *tensors: torch.Tensor) -> torch.Tensor:
    """A few groups at a time, so that what is made on the way stays in the cache."""
    if tensors[0].is_meta:
        return function(*tensors)
    runs = zip(*(x.split(PIECE // GROUP) for x in tensors), strict=True)
    return torch.cat([function(*run) for run in runs])


def _in_groups(weight: torch.Tensor) -> torch.Tensor:
    missing = -weight.shape[1] % GROUP
    return (torch.nn.functional.pad(weight, (0, missing)) if missing else weight).reshape(-1, GROUP)


@step(Reads.ROWS, costly=True, piece=_PIECE)
def search(weight: torch.Tensor, on_device: bool, run: OfGroups = _on_host) -> torch.Tensor:
    """Each row's scales and offsets, as [rows, groups, 2]."""
    return (run if on_device else _on_host)(_best_lines, _in_groups(weight)).reshape(len(weight), -1, 2)


@step(Reads.ROWS, piece=_PIECE)
def packed_levels(
    weight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, on_device: bool, run: OfGroups = _on_host
) -> torch.Tensor:
    """Eight to a word."""
    given = _in_groups(weight), scales.reshape(-1, 1), zeros.reshape(-1, 1)
    return (run if on_device else _on_host)(_nibbles, *given).reshape(len(weight), -1).view(torch.uint32)


class _Function(torch.nn.Module):
    def __init__(self, function: OfGroups) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.function(*tensors)


def device_steps(compile_program: Compile) -> dict[str, OfGroups]:
    """An evaluator's substitutes. Each function is compiled when it is first needed, for any number of groups."""
    most = _PIECE // GROUP

    @functools.cache
    def program(function: OfGroups, kinds: tuple[tuple[int, torch.dtype], ...]) -> OfGroups:
        examples = tuple(torch.ones(most, width, dtype=dtype, device="cpu") for width, dtype in kinds)
        groups = Dim("groups", min=2, max=2 * most)
        return compile_program(_Function(function).eval(), examples, (({0: groups},) * len(kinds),))

    def run(function: OfGroups, *tensors: torch.Tensor) -> torch.Tensor:
        if not 2 <= len(tensors[0]) <= 2 * most:  # One group, or a row that is longer than a piece.
            return _on_host(function, *tensors)
        return program(function, tuple((x.shape[1], x.dtype) for x in tensors))(*tensors)

    return {each.op: functools.partial(each.function, run=run) for each in (search, packed_levels)}
