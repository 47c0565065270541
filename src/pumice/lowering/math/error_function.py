"""The error function and its relatives."""

import math
from typing import Any

from pumice.ir import ops
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.promotion import pointwise
from pumice.lowering.core.registry import aten
from pumice.lowering.math.approximation import Series, mp, on_half_line
from pumice.plan.dtypes import DType

_SQRT_HALF = math.sqrt(0.5)
_CENTRAL = 0.375  # How far from 1/2 a probability counts as central, not as a tail.

_erf_over_x = Series(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z), 0, 1)
_flat_erfcx = on_half_line(lambda x: (x + 0.5) * mp.erfc(x) * mp.exp(x * x), 3.5)


def _tail_quantile_ratio(log_depth: Any) -> Any:
    """x / depth, where the normal distribution has exp(-depth^2) of its weight above x."""
    depth = mp.exp(log_depth)
    return mp.findroot(lambda x: mp.log(mp.ncdf(-x)) + depth**2, depth) / depth


_central_quantile = Series(lambda z: mp.erfinv(2 * mp.sqrt(z)) * mp.sqrt(2 / z), 0, _CENTRAL**2)
_tail_quantile = Series(_tail_quantile_ratio, 0.35, 3.31)  # As far as the least float64.


def _positive_erfcx(x: Scalar) -> Scalar:
    return _flat_erfcx(x) / (x + 0.5)


def _exp_of_square(x: Scalar, sign: float) -> Scalar:
    """exp(sign x^2). The square of the coarse part is exact: exp would magnify its rounding."""
    x = fn.clamp(x, -30.0, 30.0)
    coarse = fn.trunc(x * 64.0) * (1 / 64)
    return fn.exp(sign * coarse * coarse) * fn.exp(sign * (x - coarse) * (x + coarse))


@pointwise(aten.erf)
def erf(x: Scalar) -> Scalar:
    if x.dtype is DType.F32:
        return ops.apply("erf", x)
    size = fn.absolute(x)
    return ops.where(size < 1.0, x * _erf_over_x(x * x), fn.copysign(1.0 - erfc(size), x))


@pointwise(aten.erfc)
def erfc(x: Scalar) -> Scalar:
    tail = _positive_erfcx(fn.absolute(x)) * _exp_of_square(x, -1.0)
    return ops.where(x < 0, 2.0 - tail, tail)


@pointwise(aten.special_erfcx)
def erfcx(x: Scalar) -> Scalar:
    mirrored = _positive_erfcx(fn.absolute(x))
    return ops.where(x < 0, 2.0 * _exp_of_square(x, 1.0) - mirrored, mirrored)


def normal_cdf(x: Scalar) -> Scalar:
    return 0.5 * erfc(x * -_SQRT_HALF)


@pointwise(aten.special_log_ndtr)
def log_normal_cdf(x: Scalar) -> Scalar:
    t = fn.absolute(x) * _SQRT_HALF
    scaled_tail = 0.5 * _positive_erfcx(t)
    return ops.where(x < 0, fn.log(scaled_tail) - t * t, fn.log1p(-scaled_tail * _exp_of_square(t, -1.0)))


def _quantile(offset: Scalar, tail: Scalar) -> Scalar:
    """Of the probability 1/2 + offset. `tail` is 1/2 - |offset|, which the caller has without rounding."""
    depth = fn.sqrt(-fn.log(tail))
    far = ops.where(fn.isinf(depth), fn.INF, depth * _tail_quantile(fn.log(depth)))
    return ops.where(
        fn.absolute(offset) <= _CENTRAL, offset * _central_quantile(offset * offset), fn.copysign(far, offset)
    )


@pointwise(aten.special_ndtri)
def normal_quantile(p: Scalar) -> Scalar:
    return _quantile(p - 0.5, ops.minimum(p, 1.0 - p))


@pointwise(aten.erfinv)
def erfinv(y: Scalar) -> Scalar:
    return _quantile(0.5 * y, 0.5 * (1.0 - fn.absolute(y))) * _SQRT_HALF
