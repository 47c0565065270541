"""A box is a run along each axis of a tensor. Tensors are made, hashed and sent a box at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import torch

from pumice.plan.model import Blob

Box: TypeAlias = tuple[slice, ...]

PIECE = 1 << 20
"""Elements. Enough to hide the cost of a call, and few enough to stay in the processor's cache."""


def everything(shape: Sequence[int]) -> Box:
    return tuple(slice(0, extent) for extent in shape)


def extents(box: Box) -> tuple[int, ...]:
    return tuple(run.stop - run.start for run in box)


def cut(shape: Sequence[int], most: int = PIECE) -> Iterator[Box]:
    """Boxes of at most so many elements, which follow one another in row-major order."""
    if math.prod(shape) <= most:
        yield from [everything(shape)] if math.prod(shape) else []
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    length = most // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], length):
            run = slice(start, min(start + length, shape[axis]))
            yield *(slice(i, i + 1) for i in outer), run, *everything(shape[axis + 1 :])


def stretch_of(box: Box, shape: Sequence[int]) -> tuple[int, int] | None:
    """Where a box starts and stops in row-major order, if it has no gaps."""
    first = last = 0
    for run, extent in zip(box, shape, strict=True):
        first, last = first * extent + run.start, last * extent + run.stop - 1
    return (first, last + 1) if last + 1 - first == math.prod(extents(box)) else None


def covering(start: int, stop: int, shape: Sequence[int]) -> Iterator[Box]:
    """The fewest boxes that make up a stretch of a tensor in row-major order."""
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        first, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield slice(first, first + rows), *everything(shape[1:])
            start += rows * row
        else:
            length = min(row - within, stop - start)
            yield from ((slice(first, first + 1), *box) for box in covering(within, within + length, shape[1:]))
            start += length


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """With an extent of one along each axis that it is broadcast along."""
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]


def as_bytes(tensor: torch.Tensor) -> Blob:
    """In row-major order. It is the tensor's own memory where that is possible."""
    if not tensor.numel():
        return np.empty(0, np.uint8)
    packed = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return packed.as_strided((packed.numel(),), (1,)).view(torch.uint8).numpy()


def from_bytes(data: Blob, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if not data.size:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(tuple(shape))
