"""Roots, exponentials, logarithms and trigonometry."""

import math

from pumice.ir import ops
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.promotion import pointwise
from pumice.lowering.core.registry import aten

_HUGE = 2.0**30  # Beside its square, 1 is lost even in float64.

pointwise(aten.sqrt)(fn.sqrt)
pointwise(aten.rsqrt)(fn.rsqrt)
pointwise(aten.hypot)(fn.hypot)
pointwise(aten.exp)(fn.exp)
pointwise(aten.expm1)(fn.expm1)
pointwise(aten.log)(fn.log)
pointwise(aten.log1p)(fn.log1p)
pointwise(aten.log2)(fn.log2)
pointwise(aten.log10)(fn.log10)
pointwise(aten.logaddexp)(fn.log_add_exp)
pointwise(aten.sin)(fn.sin)
pointwise(aten.cos)(fn.cos)
pointwise(aten.atan2)(fn.atan2)
pointwise(aten.sinh)(fn.sinh)
pointwise(aten.cosh)(fn.cosh)
pointwise(aten.tanh)(fn.tanh)


@pointwise(aten.exp2)
def exp2(x: Scalar) -> Scalar:
    return fn.power(2.0, x)


@pointwise(aten.ldexp)
def ldexp(x: Scalar, exponent: Scalar) -> Scalar:
    # In two steps, since the power alone may be out of range.
    first = ops.where(fn.isinf(exponent), 0.0, fn.trunc(0.5 * exponent))
    return x * exp2(first) * exp2(exponent - first)


@pointwise(aten.logaddexp2)
def logaddexp2(a: Scalar, b: Scalar) -> Scalar:
    gain = fn.log1p(exp2(-fn.absolute(a - b))) * math.log2(math.e)
    return ops.where(fn.isinf(a) & ops.eq(a, b), a, ops.maximum(a, b) + gain)


@pointwise(aten.xlogy)
def xlogy(x: Scalar, y: Scalar) -> Scalar:
    return ops.where(ops.eq(x, 0) & ~ops.isnan(y), 0.0, x * fn.log(y))


@pointwise(aten.special_xlog1py)
def xlog1py(x: Scalar, y: Scalar) -> Scalar:
    return ops.where(ops.eq(x, 0) & ~ops.isnan(y), 0.0, x * fn.log1p(y))


@pointwise(aten.logit)
def logit(x: Scalar, eps: Scalar | None) -> Scalar:
    if eps is not None and (fn.known(eps) or 0) >= 0:
        x = fn.cases((x < eps, eps), (x > 1.0 - eps, 1.0 - eps), otherwise=x)
    return fn.log(x / (1.0 - x))


@pointwise(aten.tan)
def tan(x: Scalar) -> Scalar:
    return fn.sin(x) / fn.cos(x)


@pointwise(aten.sinc)
def sinc(x: Scalar) -> Scalar:
    return ops.where(ops.eq(x, 0), 1.0, fn.sin_pi(x) / (math.pi * x))


@pointwise(aten.atan)
def atan(x: Scalar) -> Scalar:
    return fn.atan2(x, 1.0)


@pointwise(aten.asin)
def asin(x: Scalar) -> Scalar:
    return fn.atan2(x, fn.sqrt((1.0 - x) * (1.0 + x)))


@pointwise(aten.acos)
def acos(x: Scalar) -> Scalar:
    return fn.atan2(fn.sqrt((1.0 - x) * (1.0 + x)), x)


@pointwise(aten.angle)
def angle(x: Scalar) -> Scalar:
    return fn.cases((ops.isnan(x), x), (x < 0, math.pi), otherwise=ops.const(0, x.dtype))


@pointwise(aten.asinh)
def asinh(x: Scalar) -> Scalar:
    size = fn.absolute(x)
    return fn.copysign(_log1p_or_log_double(size + x * x / (1.0 + fn.sqrt(fn.mad(x, x, 1.0))), size), x)


@pointwise(aten.acosh)
def acosh(x: Scalar) -> Scalar:
    excess = x - 1.0
    return ops.where(x < 1.0, fn.NAN, _log1p_or_log_double(excess + fn.sqrt(excess * (x + 1.0)), x))


def _log1p_or_log_double(near: Scalar, x: Scalar) -> Scalar:
    """log(1 + near), which tends to log(2x) before `near` overflows."""
    huge = x > _HUGE
    return fn.log1p(ops.where(huge, x - 1.0, near)) + ops.cast(huge, x.dtype) * math.log(2)


@pointwise(aten.atanh)
def atanh(x: Scalar) -> Scalar:
    size = fn.absolute(x)
    return fn.copysign(ops.where(size > 1.0, fn.NAN, 0.5 * fn.log1p(2.0 * size / (1.0 - size))), x)
