"""Chebyshev series fitted while compiling, in place of tables of coefficients.

A special function is reduced to a smooth one on an interval, which mpmath evaluates. Its series is cut off where the
dtype's precision ends, so one definition serves float32 and float64.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy as np

from pumice.ir import ops
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.plan.dtypes import DType

mp: Any = mpmath.MPContext()  # Of our own, since precision is a context's setting.
mp.dps = 30

_NODES = {DType.F32: 28, DType.F64: 64}


@dataclass(frozen=True)
class Series:
    """A smooth function on an interval. It is never evaluated at the ends, so they may be limits."""

    function: Callable[[Any], Any]
    low: float
    high: float

    def __call__(self, x: Scalar) -> Scalar:
        """By Clenshaw's recurrence."""
        t = fn.mad(x, 2 / (self.high - self.low), (self.low + self.high) / (self.low - self.high))
        first, *middle, last = _coefficients(self, x.dtype)
        y, before = ops.scalar(last, x.dtype), ops.scalar(0, x.dtype)
        for coefficient in reversed(middle):
            y, before = fn.mad(t + t, y, coefficient - before), y
        return fn.mad(t, y, first - before)


@functools.cache
def _coefficients(series: Series, dtype: DType) -> tuple[float, ...]:
    count = _NODES[dtype]
    cosines = [mp.cospi(mp.mpf(step) / (2 * count)) for step in range(4 * count)]
    nodes = (series.low + (mp.mpf(series.high) - series.low) * (t + 1) / 2 for t in cosines[1 : 2 * count : 2])
    values = [series.function(x) for x in nodes]
    found = [
        float(mp.fdot((y, cosines[k * (2 * j + 1) % (4 * count)]) for j, y in enumerate(values))) * 2 / count
        for k in range(count)
    ]
    found[0] /= 2
    negligible = max(map(abs, found)) * float(np.finfo(dtype.value).eps) / 8
    length = max(k for k, coefficient in enumerate(found) if abs(coefficient) > negligible) + 1
    assert length < count, "the function is not smooth enough for its series to converge"
    return tuple(found[: max(length, 2)])


def on_half_line(function: Callable[[Any], Any], middle: float) -> Callable[[Scalar], Scalar]:
    """A series for all x >= 0, of a function that has a limit. Half of its nodes lie below `middle`."""
    series = Series(lambda u: function(middle / u - middle), 0, 1)
    return lambda x: series(middle / (x + middle))
