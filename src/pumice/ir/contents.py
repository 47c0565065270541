"""What the numbers in a float constant are like, and so whether halves can stand for them.

The answers are coarse, so that other checkpoints of a model nearly always give the same.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from pumice.ir.graph import Tensor
from pumice.plan.dtypes import DType
from pumice.weights.questions import Values, peek, question
from pumice.weights.recipes import Recipe, Step, squeezed

LARGEST_HALF = 65504.0

SMALLEST_NORMAL = 2.0**-14
"""Halves below this have fewer bits, and some devices take them for zero."""

_FAINT_NORMALS = 8  # Weights that are mostly under this many smallest normals have too many subnormals among them.
_FAINT = _FAINT_NORMALS * SMALLEST_NORMAL
_FLAT = 16  # Values that differ by less than this many epsilons of their size keep five bits of the difference.
_SAMPLE, _SAMPLE_ROWS = 1 << 13, 256
_AT_ONCE = 1 << 18
_COUNTABLE = 2.0**24  # Beyond this every float32 is whole, so that says nothing.
_BOUNDS = (16.0, 128.0, 2048.0)


def fits_half(tensor: Tensor, half: DType, factor: float = 1.0) -> bool:
    """`factor` is what its values are typically multiplied by before they are rounded."""
    return _fits_half(_recipe(tensor), half.value, factor)


def is_within(tensor: Tensor, limit: float) -> bool:
    """Whether every value is finite, and no larger than this."""
    return _is_within(_recipe(tensor), limit)


def keeps_units(tensor: Tensor, half: DType) -> bool:
    """Whether halves hold its values to better than one."""
    return is_within(tensor, _whole_up_to(getattr(torch, half.value)))


def peak_of(constant: Tensor) -> float:
    """A bound with room to grow. Also for a part of a constant, or several laid end to end."""

    def bound(tensor: Tensor) -> float:
        peak = _contents(peek(_recipe(tensor))).peak
        roomy = next((x for x in _BOUNDS if 4 * peak <= x), LARGEST_HALF)
        return roomy if is_within(tensor, roomy) else math.inf

    return max(map(bound, constant.pieces or (constant.whole,)))


def size_of(tensor: Tensor) -> float:
    """The root mean square of the finite values. Other weights will have it to within a few powers of two."""
    recipe = _recipe(tensor)
    return _size_of_matrix(recipe) if len(squeezed(recipe.shape)) > 1 else _size_of_vector(recipe)


def has_frail_line(weight: Tensor, half: DType) -> bool:
    """Whether halves would spoil some row or column, however well they hold the rest."""
    shape = squeezed(_recipe(weight).shape)
    return len(shape) > 1 and _has_frail_line(_recipe(weight).reshape(shape), half.value, tuple(range(len(shape))))


def has_frail_column(table: Tensor, half: DType) -> bool:
    """As `has_frail_line`, from a sample of the rows. Faint rows are ordinary here: those of words never seen."""
    count, *others = (whole := _recipe(table)).shape
    rows = whole.slice(0, 0, count, -(-count // _SAMPLE_ROWS) | 1)
    return _has_frail_line(rows.reshape((rows.shape[0], math.prod(others))), half.value, (1,))


def _recipe(tensor: Tensor) -> Recipe:
    """Of a constant, or of a state as it starts."""
    assert tensor.data is not None
    return tensor.data


@question(safe=(False,))
def _fits_half(values: Values, name: str, factor: float) -> bool:
    found, dtype = _contents(values), getattr(torch, name)
    if found.peak > torch.finfo(dtype).max or found.upper * factor < _FAINT_NORMALS * torch.finfo(dtype).tiny:
        return False
    counts = found.whole and _whole_up_to(dtype) < found.peak <= _COUNTABLE
    return not (counts and any((piece.to(dtype) != piece).any() for piece in values.pieces()))


def _whole_up_to(dtype: torch.dtype) -> float:
    """It holds every whole number up to this."""
    return 2 / torch.finfo(dtype).eps


@question(safe=(False,))
def _is_within(values: Values, limit: float) -> bool:
    peak = _contents(values).peak
    return peak <= limit and peak < math.inf


def _is_near(old: float, new: float, least: float) -> bool:
    """Growth hardly matters, since kernels report overflows. Nothing reports an underflow."""
    return new == old or (least if old else _FAINT) <= new <= max(16 * old, 256)


@question(close=lambda old, new: _is_near(old, new, old / 4))  # A chain of products compounds any shrinking.
def _size_of_matrix(values: Values) -> float:
    return _contents(values).size


@question(close=lambda old, new: _is_near(old, new, min(old / 16, 2.0**-10)))  # Biases and scales vary widely.
def _size_of_vector(values: Values) -> float:
    return _contents(values).size


@question(safe=(True,))
def _has_frail_line(values: Values, name: str, dims: tuple[int, ...]) -> bool:
    whole, dtype = values.whole(), getattr(torch, name)
    lines = (whole.movedim(dim, 0).flatten(1) for dim in dims)
    return any(_any_frail(some, dtype) for x in lines for some in x.split(max(_AT_ONCE // max(x.shape[1], 1), 1)))


def _any_frail(lines: torch.Tensor, dtype: torch.dtype) -> bool:
    if not lines.numel():
        return False
    low, high = lines.amin(1), lines.amax(1)
    peak, spread = torch.maximum(high, -low), high - low
    faint = (peak > 0) & (peak < torch.finfo(dtype).tiny)
    flat = (spread > 0) & (spread < _FLAT * torch.finfo(dtype).eps * peak)
    doubtful = flat | (peak > _whole_up_to(dtype))
    lines, flat = lines[doubtful], flat[doubtful]
    counts = ((lines == lines.round()) & (lines.abs() <= _COUNTABLE)).all(1)
    return bool(faint.any() or ((flat | counts) & (lines.to(dtype) != lines).any(1)).any())


class _Contents(NamedTuple):
    peak: float  # Infinite if any value is not finite. All the rest are from a sample.
    size: float
    upper: float  # The magnitude that nine in ten are under, zeros aside.
    whole: bool  # It holds only whole numbers.


def _contents(values: Values) -> _Contents:
    """Order and width make no difference, so a weight is read once, as it lies in its checkpoint."""
    recipe = values.recipe.narrowest
    while isinstance(recipe, Step) and recipe.op in ("reshape", "permute"):
        (recipe,) = recipe.operands
    return Values(recipe, values.evaluator).summary(_summarised)


def _summarised(values: Values) -> _Contents:
    if not (count := math.prod(values.shape)):
        return _Contents(0.0, 0.0, math.inf, whole=False)
    step = -(-count // _SAMPLE) | 1  # Odd, so that it does not keep to a few columns.
    peak, samples, seen = 0.0, [], 0
    for piece in values.pieces():
        low, high = piece.aminmax()
        largest = float(torch.maximum(high, -low))
        peak = math.inf if math.isnan(largest) else max(peak, largest)
        samples.append(piece.reshape(-1)[-seen % step :: step].double().abs())
        seen += piece.numel()
    sample = torch.cat(samples).numpy()
    finite = sample[np.isfinite(sample)]
    nonzero = finite[finite > 0]
    return _Contents(
        peak=peak,
        size=math.hypot(*finite) / math.sqrt(max(finite.size, 1)),
        upper=float(np.quantile(nonzero, 0.9)) if nonzero.size else math.inf,
        whole=bool((finite == finite.round()).all()),
    )
