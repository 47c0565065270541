"""What the numbers in a float constant are like, and so whether halves can stand for them."""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pumice.ir.graph import Tensor
from pumice.plan.dtypes import DType

LARGEST_HALF = 65504.0

SMALLEST_NORMAL = 2.0**-14
"""Halves below this have fewer bits, and some devices take them for zero."""

_FAINT = 8 * SMALLEST_NORMAL  # Weights that are mostly under this have too many subnormals among them.
_WHOLE_HALVES = 2048  # Every whole number up to this is a half.
_FLAT = 2.0**-6  # Values that differ by less than this share of their size keep five bits of the difference.
_SAMPLE, _SAMPLE_ROWS = 1 << 13, 256


class Contents(NamedTuple):
    peak: float  # Infinite if any value is not finite. All the rest are from a sample.
    size: float  # The root mean square of the finite values.
    upper: float  # The magnitude that nine in ten are under, zeros aside.
    counts: bool  # It holds only whole numbers, of which a half would change some.

    def fits_half(self, factor: float = 1.0) -> bool:
        """`factor` is what its values are typically multiplied by before they are rounded."""
        return self.peak <= LARGEST_HALF and self.upper * factor >= _FAINT and not self.counts

    @property
    def keeps_units(self) -> bool:
        """Whether halves hold its values to better than one."""
        return self.peak <= _WHOLE_HALVES


_KNOWN: weakref.WeakKeyDictionary[Tensor, Contents] = weakref.WeakKeyDictionary()


def contents_of(tensor: Tensor) -> Contents:
    """Of a constant, or of a state as it starts."""
    if tensor not in _KNOWN:
        _KNOWN[tensor] = _examined(tensor)
    return _KNOWN[tensor]


def peak_of(constant: Tensor) -> float:
    """Also for a part of a constant, or several laid end to end."""
    return max(contents_of(x).peak for x in constant.pieces or (constant.whole,))


def has_frail_line(weight: Tensor) -> bool:
    """Whether halves would spoil some row or column, however well they hold the rest."""
    assert weight.data is not None
    values = _as_torch(weight.data, weight.dtype).squeeze()
    return values.dim() > 1 and any(_any_frail(values.movedim(dim, 0).flatten(1)) for dim in range(values.dim()))


def has_frail_column(table: Tensor) -> bool:
    """As `has_frail_line`, from a sample of the rows. Faint rows are ordinary here: those of words never seen."""
    assert table.data is not None
    rows = _as_torch(table.data, table.dtype)[:: -(-len(table.data) // _SAMPLE_ROWS) | 1]
    return _any_frail(rows.reshape(len(rows), -1).T)


def _any_frail(lines: torch.Tensor) -> bool:
    if not lines.numel():
        return False
    peak, spread = lines.abs().amax(1), lines.amax(1) - lines.amin(1)
    faint = (peak > 0) & (peak < SMALLEST_NORMAL)
    flat = (spread > 0) & (spread < _FLAT * peak)
    counts = (lines == lines.round()).all(1)
    return bool((faint | ((flat | counts) & (lines.half() != lines).any(1))).any())


def _examined(tensor: Tensor) -> Contents:
    data = tensor.data
    assert data is not None
    if not data.size:
        return Contents(0.0, 0.0, math.inf, counts=False)
    values = _as_torch(data, tensor.dtype)
    peak = float(torch.maximum(values.amax(), -values.amin()))
    step = -(-data.size // _SAMPLE) | 1  # Odd, so that it does not keep to a few columns.
    sample = _as_torch(data.flat[::step], tensor.dtype).double().abs().numpy()
    finite = sample[np.isfinite(sample)]
    nonzero = finite[finite > 0]
    whole = peak > _WHOLE_HALVES and (finite == finite.round()).all()
    return Contents(
        peak=math.inf if math.isnan(peak) else peak,
        size=math.hypot(*finite) / math.sqrt(max(finite.size, 1)),
        upper=float(np.quantile(nonzero, 0.9)) if nonzero.size else math.inf,
        counts=bool(whole and (values.half() != values).any()),
    )


def _as_torch(data: NDArray[Any], dtype: DType) -> torch.Tensor:
    values = torch.from_numpy(data)
    return values.view(torch.bfloat16) if dtype is DType.BF16 else values
