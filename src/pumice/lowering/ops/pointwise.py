"""Arithmetic, comparison, logic and choice, one element at a time."""

import math
import operator
from collections.abc import Callable

import torch

from pumice.ir import ops
from pumice.ir.index import Index, is_size
from pumice.ir.index_ranges import known_le
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.builder import check, result
from pumice.lowering.core.promotion import as_value, elementwise, pointwise
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Value, torch_dtype
from pumice.plan.dtypes import DType

_MULTIPLIED_OUT = 8  # The highest power of a float that is as accurate by multiplying.


@pointwise(aten.add)
def add(a: Scalar, b: Scalar, alpha: Scalar) -> Scalar:
    return a + b * alpha


@pointwise(aten.sub)
def sub(a: Scalar, b: Scalar, alpha: Scalar) -> Scalar:
    return a - b * alpha


@pointwise(aten.rsub)
def rsub(a: Scalar, b: Scalar, alpha: Scalar) -> Scalar:
    return b - a * alpha


@pointwise(aten.mul)
def mul(a: Scalar, b: Scalar) -> Scalar:
    return a * b


@pointwise(aten.neg, aten._neg_view, aten._neg_view_copy)
def neg(x: Scalar) -> Scalar:
    return -x


@pointwise(aten.abs)
def absolute(x: Scalar) -> Scalar:
    return fn.absolute(x)


@pointwise(aten.sign, aten.sgn)
def sign(x: Scalar) -> Scalar:
    return x if x.dtype is DType.BOOL else ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


@pointwise(aten.copysign)
def copysign(x: Scalar, source: Scalar) -> Scalar:
    return fn.copysign(x, source)


@pointwise(aten.addcmul)
def addcmul(x: Scalar, a: Scalar, b: Scalar, *, value: Scalar) -> Scalar:
    return x + value * a * b


@pointwise(aten.addcdiv)
def addcdiv(x: Scalar, a: Scalar, b: Scalar, *, value: Scalar) -> Scalar:
    return x + value * a / b


@pointwise(aten.lerp)
def lerp(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    near = fn.absolute(weight) < 0.5
    return fn.mad(ops.where(near, weight, weight - 1.0), end - start, ops.where(near, start, end))


# Division


@pointwise(aten.reciprocal)
def reciprocal(x: Scalar) -> Scalar:
    return 1.0 / x


def true_quotient(a: Scalar, b: Scalar) -> Scalar:
    divisor = fn.known(b)
    if divisor is not None and abs(math.frexp(divisor)[0]) == 0.5 and 1e-30 < abs(divisor) < 1e30:
        return a * (1 / divisor)
    return a / b


def truncated_quotient(a: Scalar, b: Scalar) -> Scalar:
    # PyTorch rounds a quotient of halves before it truncates it.
    return fn.trunc(ops.cast(a / b, result().dtype)) if a.dtype.is_float else a / b


def truncated_remainder(a: Scalar, b: Scalar) -> Scalar:
    return fn.fmod(a, b) if a.dtype.is_float else a - a / b * b


def floored_quotient(a: Scalar, b: Scalar) -> Scalar:
    if (positions := _as_positions(a, b)) is not None:
        return ops.scalar(positions[0] // positions[1], a.dtype)
    rest = truncated_remainder(a, b)
    step = ops.cast(_overshoots(rest, b), a.dtype)
    if not a.dtype.is_float:
        return a / b - step
    # Without its remainder the quotient is whole, but for rounding: 1.0 // 0.1 is 9.
    whole = fn.round_to_even((a - rest) / b) - step
    return fn.cases((ops.eq(b, 0), a / b), (ops.eq(whole, 0), fn.copysign(0.0, a / b)), otherwise=whole)


def floored_remainder(a: Scalar, b: Scalar) -> Scalar:
    if (positions := _as_positions(a, b)) is not None:
        return ops.scalar(positions[0] % positions[1], a.dtype)
    rest = truncated_remainder(a, b)
    return ops.where(_overshoots(rest, b), rest + b, rest)


def _overshoots(rest: Scalar, divisor: Scalar) -> Scalar:
    return ~ops.eq(rest, 0) & ((rest < 0) ^ (divisor < 0))


def _as_positions(a: Scalar, b: Scalar) -> tuple[Index, Index] | None:
    """The operands as indices, if index arithmetic can divide them."""
    i, j = ops.as_index(a), ops.as_index(b)
    return (i, j) if i is not None and j is not None and is_size(j) and known_le(1, j) else None


def _divided(function: Callable[[Scalar, Scalar], Scalar], a: Value | Operand, b: Value | Operand) -> Value:
    spec = result()
    if spec.dtype.is_integer and 0 not in spec.shape:
        check(as_value(b, spec.dtype).widened(), lambda divisor: ops.eq(divisor, 0), "an integer is divided by zero")
    return elementwise(function, a, b)


@lowers(aten.div)
def div(a: Value | Operand, b: Value | Operand, *, rounding_mode: str | None = None) -> Value:
    return _divided({None: true_quotient, "trunc": truncated_quotient, "floor": floored_quotient}[rounding_mode], a, b)


@lowers(aten.floor_divide)
def floor_divide(a: Value | Operand, b: Value | Operand) -> Value:
    return _divided(floored_quotient, a, b)


@lowers(aten.remainder)
def remainder(a: Value | Operand, b: Value | Operand) -> Value:
    return _divided(floored_remainder, a, b)


@lowers(aten.fmod)
def fmod(a: Value | Operand, b: Value | Operand) -> Value:
    return _divided(truncated_remainder, a, b)


@pointwise(aten.gcd)
def gcd(a: Scalar, b: Scalar) -> Scalar:
    def euclid(_: Index, pair: tuple[Scalar, ...]) -> tuple[Scalar, Scalar]:
        x, y = pair
        done = ops.eq(y, 0)
        return ops.where(done, x, y), truncated_remainder(x, ops.where(done, 1, y))

    # Fibonacci numbers take longest: under 1.5 rounds for each bit.
    return fn.absolute(ops.fold(12 * result().dtype.itemsize + 2, (a, b), euclid)[0])


@pointwise(aten.lcm)
def lcm(a: Scalar, b: Scalar) -> Scalar:
    common = gcd(a, b)
    return fn.absolute(a / ops.where(ops.eq(common, 0), 1, common) * b)


# Powers and rounding


@pointwise(aten.pow)
def power(x: Scalar, y: Scalar) -> Scalar:
    exponent = fn.known(y)
    if not x.dtype.is_float:
        return fn.whole_power(x, int(exponent)) if exponent is not None and exponent >= 0 else _integer_power(x, y)
    if exponent in (0.5, -0.5):
        return fn.sqrt(x) if exponent == 0.5 else fn.rsqrt(x)
    if exponent is not None and exponent in range(-2, _MULTIPLIED_OUT + 1):
        return fn.whole_power(x, int(exponent)) if exponent >= 0 else 1.0 / fn.whole_power(x, -int(exponent))
    return fn.power(x, y)


def _integer_power(x: Scalar, y: Scalar) -> Scalar:
    def square_and_multiply(_: Index, state: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
        total, base, bits = state
        return ops.where(fn.truth(bits & 1), total * base, total), base * base, bits >> 1

    total, *_ = ops.fold(8 * result().dtype.itemsize, (ops.const(1, x.dtype), x, y), square_and_multiply)
    return ops.where((y < 0) & ~ops.eq(fn.absolute(x), 1), 0, total)


@pointwise(aten.floor)
def floor(x: Scalar) -> Scalar:
    return fn.floor(x) if x.dtype.is_float else x


@pointwise(aten.ceil)
def ceil(x: Scalar) -> Scalar:
    return fn.ceil(x) if x.dtype.is_float else x


@pointwise(aten.trunc)
def trunc(x: Scalar) -> Scalar:
    return fn.trunc(x) if x.dtype.is_float else x


@pointwise(aten.frac)
def frac(x: Scalar) -> Scalar:
    return x - fn.trunc(x)


@lowers(aten.round)
def round_(x: Value, *, decimals: int = 0) -> Value:
    scale = 10.0 ** min(abs(decimals), 308)

    def rounded(v: Scalar) -> Scalar:
        return fn.round_to_even(v * scale) / scale if decimals >= 0 else fn.round_to_even(v / scale) * scale

    return elementwise(rounded, x) if x.dtype.is_float else x


# Comparison and logic


def _not_equal(a: Scalar, b: Scalar) -> Scalar:
    return ~ops.eq(a, b)


pointwise(aten.eq, compares=True)(ops.eq)
pointwise(aten.ne, compares=True)(_not_equal)
pointwise(aten.lt, compares=True)(operator.lt)
pointwise(aten.le, compares=True)(operator.le)
pointwise(aten.gt, compares=True)(operator.gt)
pointwise(aten.ge, compares=True)(operator.ge)
pointwise(aten.isnan, compares=True)(ops.isnan)
pointwise(aten.isinf, compares=True)(fn.isinf)
pointwise(aten.signbit, compares=True)(fn.signbit)

# The logical operators give bool, so that is what their operands become.
pointwise(aten.bitwise_and, aten.logical_and)(operator.and_)
pointwise(aten.bitwise_or, aten.logical_or)(operator.or_)
pointwise(aten.bitwise_xor, aten.logical_xor)(operator.xor)
pointwise(aten.bitwise_not, aten.logical_not)(operator.invert)


@pointwise(aten.bitwise_left_shift, aten.__lshift__)
def shift_left(x: Scalar, count: Scalar) -> Scalar:
    last = 8 * x.dtype.itemsize - 1
    return ops.where((count < 0) | (count > last), 0, x << (count & last))


@pointwise(aten.bitwise_right_shift, aten.__rshift__)
def shift_right(x: Scalar, count: Scalar) -> Scalar:
    last = 8 * x.dtype.itemsize - 1
    return ops.where((count < 0) | (count > last), -ops.cast(x < 0, x.dtype), x >> (count & last))


# Choice

pointwise(aten.maximum)(ops.maximum)
pointwise(aten.minimum)(ops.minimum)
pointwise(aten.clamp, aten.clamp_min, aten.hardtanh)(fn.clamp)


@pointwise(aten.clamp_max)
def clamp_max(x: Scalar, high: Scalar) -> Scalar:
    return fn.clamp(x, high=high)


@pointwise(aten.fmax)
def fmax(a: Scalar, b: Scalar) -> Scalar:
    return ops.where((a > b) | ops.isnan(b), a, b)


@pointwise(aten.fmin)
def fmin(a: Scalar, b: Scalar) -> Scalar:
    return ops.where((a < b) | ops.isnan(b), a, b)


@pointwise(aten.where.self)
def where(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return ops.where(fn.truth(condition), a, b)


@pointwise(aten.masked_fill)
def masked_fill(x: Scalar, mask: Scalar, fill: Scalar) -> Scalar:
    return ops.where(fn.truth(mask), fill, x)


@pointwise(aten.heaviside)
def heaviside(x: Scalar, at_zero: Scalar) -> Scalar:
    return ops.where(ops.eq(x, 0), at_zero, ops.cast(x > 0, x.dtype))


@lowers(aten.nan_to_num)
def nan_to_num(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    if not x.dtype.is_float:
        return x
    largest = torch.finfo(torch_dtype(x.dtype)).max
    above, below = largest if high is None else high, -largest if low is None else low

    def finite(v: Scalar) -> Scalar:
        special = (ops.isnan(v), nan or 0.0), (ops.eq(v, fn.INF), above), (ops.eq(v, -fn.INF), below)
        return fn.cases(*special, otherwise=v)

    return elementwise(finite, x)
