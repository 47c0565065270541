"""Functions of scalars for lowerings to compose. The primitives among them are in `kernels/library/math.slang`."""

import functools
import math
from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.scalar import Const, Operand, Scalar
from pumice.plan.dtypes import DType

INF, NAN = math.inf, math.nan


def _primitive(name: str) -> functools.partial[Scalar]:
    return functools.partial(ops.apply, name)


absolute, copysign, mad, fmod = map(_primitive, ("abs", "copysign", "mad", "fmod"))
floor, ceil, trunc, round_to_even = map(_primitive, ("floor", "ceil", "trunc", "round"))
sqrt, rsqrt, power = map(_primitive, ("sqrt", "rsqrt", "pow"))
exp, expm1, log, log1p, log2, log10 = map(_primitive, ("exp", "expm1", "log", "log1p", "log2", "log10"))
sin, cos, tanh, atan2 = map(_primitive, ("sin", "cos", "tanh", "atan2"))
fast_div, fast_exp = map(_primitive, ("fast_div", "fast_exp"))  # A few units in the last place worse.


def known(x: Operand | None) -> float | None:
    """The number that an operand is, if that is known while compiling."""
    if isinstance(x, Const):
        number: float = x.value
        return number
    return x if isinstance(x, int | float) else None


def cases(*branches: tuple[Scalar, Operand], otherwise: Scalar) -> Scalar:
    """The value beside the first condition that holds."""
    for condition, value in reversed(branches):
        otherwise = ops.where(condition, value, otherwise)
    return otherwise


def truth(x: Scalar) -> Scalar:
    return ops.cast(x, DType.BOOL)


def isinf(x: Scalar) -> Scalar:
    return ops.eq(absolute(x), INF) if x.dtype.is_float else ops.FALSE


def signbit(x: Scalar) -> Scalar:
    return (copysign(1.0, x) if x.dtype.is_float else x) < 0


def is_whole(x: Scalar) -> Scalar:
    return ops.eq(floor(x), x)


def clamp(x: Scalar, low: Operand | None = None, high: Operand | None = None) -> Scalar:
    """NaN wins. Against a number, one comparison does it."""

    def is_number(bound: Operand) -> bool:
        return x.dtype.is_float and (number := known(bound)) is not None and not math.isnan(number)

    if low is not None:
        x = ops.where(x < low, low, x) if is_number(low) else ops.maximum(x, low)
    if high is not None:
        x = ops.where(x > high, high, x) if is_number(high) else ops.minimum(x, high)
    return x


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """By Horner's rule. The constant term comes first."""
    *others, leading = coefficients
    return functools.reduce(lambda y, c: mad(y, x, c), reversed(others), ops.scalar(leading, x.dtype))


def whole_power(x: Scalar, exponent: int) -> Scalar:
    if exponent < 2:
        return x if exponent else ops.const(1, x.dtype)
    root = whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def hypot(a: Scalar, b: Scalar) -> Scalar:
    """Scaled by a power of two, so that the squares neither overflow nor vanish."""
    edge = 2.0 ** (500 if a.dtype is DType.F64 else 50)
    step = 2.0 ** (600 if a.dtype is DType.F64 else 80)
    size = absolute(a) + absolute(b)
    one = ops.const(1, a.dtype)
    scale, undo = (cases((size > edge, 1 / s), (size < 1 / edge, s), otherwise=one) for s in (step, 1 / step))
    x, y = a * scale, b * scale
    return ops.where(isinf(a) | isinf(b), INF, sqrt(mad(x, x, y * y)) * undo)


def sigmoid(x: Scalar) -> Scalar:
    return fast_div(1.0, 1.0 + fast_exp(-x))


def softplus(x: Scalar) -> Scalar:
    return clamp(x, 0.0) + log1p(exp(-absolute(x)))


def log_add_exp(a: Scalar, b: Scalar) -> Scalar:
    return ops.where(isinf(a) & ops.eq(a, b), a, ops.maximum(a, b) + log1p(exp(-absolute(a - b))))


def times_exp(factor: Operand, x: Scalar) -> Scalar:
    """factor * exp(x), which may be finite where exp(x) is not."""
    root = exp(0.5 * x)
    return root * factor * root


def sinh(x: Scalar) -> Scalar:
    size = absolute(x)
    grown = expm1(size)
    return copysign(ops.where(size < 20.0, 0.5 * (grown + grown / (grown + 1.0)), times_exp(0.5, size)), x)


def cosh(x: Scalar) -> Scalar:
    size = absolute(x)
    grown = exp(size)
    return ops.where(size < 20.0, 0.5 * (grown + 1.0 / grown), times_exp(0.5, size))


def sin_pi(x: Scalar) -> Scalar:
    """sin(pi x), exactly zero at whole numbers."""
    nearest = round_to_even(x)
    sine = sin(math.pi * (x - nearest))
    return ops.where(is_whole(0.5 * nearest), sine, -sine)
