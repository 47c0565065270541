"""Complex arithmetic, on pairs of reals."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from pumice.ir import ops
from pumice.ir.index import Expr
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.builder import result
from pumice.lowering.core.promotion import as_value, elementwise, operand, promoted_dtype
from pumice.lowering.core.registry import aten, lowers_complex, prims
from pumice.lowering.core.value import Complex, Position, Value, generate, real_dtype
from pumice.lowering.ops.products import matmul
from pumice.plan.dtypes import DType

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Pair:
    """One complex element."""

    real: Scalar
    imag: Scalar

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> Pair:
        return Pair(-self.real, -self.imag)

    def __mul__(self, other: Pair) -> Pair:
        return Pair(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def __truediv__(self, other: Pair) -> Pair:
        """By Smith's method, which never squares the divisor."""
        flat = fn.absolute(other.real) >= fn.absolute(other.imag)
        top, bottom = (choose(flat, z, z.turned(-1)) for z in (self, other))
        slope = ops.where(fn.truth(bottom.real), bottom.imag / bottom.real, 0.0)
        scale = ops.where(fn.truth(bottom.real), bottom.real + bottom.imag * slope, 0.0)
        return Pair((top.real + top.imag * slope) / scale, (top.imag - top.real * slope) / scale)

    def scaled(self, factor: Operand) -> Pair:
        return Pair(self.real * factor, self.imag * factor)

    def shifted(self, offset: float) -> Pair:
        return Pair(self.real + offset, self.imag)

    def turned(self, sign: int) -> Pair:
        """Times i, or times -i."""
        return Pair(-self.imag, self.real) if sign > 0 else Pair(self.imag, -self.real)

    def number(self, value: float) -> Pair:
        """A real number in the same dtype."""
        return Pair(ops.const(value, self.real.dtype), ops.const(0, self.real.dtype))

    @property
    def known(self) -> float | None:
        return fn.known(self.real) if fn.known(self.imag) == 0 else None


def choose(condition: Scalar, a: Pair, b: Pair) -> Pair:
    return Pair(ops.where(condition, a.real, b.real), ops.where(condition, a.imag, b.imag))


def _parts(x: Complex | Value | Operand | complex) -> tuple[Value | Operand, Value | Operand]:
    return (x.real, x.imag) if isinstance(x, Complex | complex) else (x, 0)


def complex_pointwise(*operators: Any) -> Callable[[F], F]:
    """As `pointwise`. Every operand arrives as a `Pair`, and the function gives a `Pair` or a scalar."""

    def register(function: F) -> F:
        @functools.wraps(function)
        def lowering(*arguments: Any, **named: Any) -> Complex | Value:
            spec = result()
            dtype = real_dtype(spec.dtype if spec.dtype.is_complex else promoted_dtype(arguments))

            def element(at: Position) -> Any:
                def read(x: Any) -> Any:
                    is_operand = isinstance(x, Complex | Value | Scalar | Expr | int | float | complex)
                    return Pair(*(operand(part, dtype, at) for part in _parts(x))) if is_operand else x

                return function(*map(read, arguments), **{name: read(x) for name, x in named.items()})

            if not spec.dtype.is_complex:
                return generate(spec.shape, spec.dtype, element)
            real = generate(spec.shape, dtype, lambda at: element(at).real)
            return Complex(real, generate(spec.shape, dtype, lambda at: element(at).imag))

        lowers_complex(*operators)(lowering)
        return function

    return register


# Making and taking apart


@lowers_complex(aten.view_as_real, aten.view_as_real_copy)
def view_as_real(z: Complex) -> Value:
    def part(at: Position) -> Scalar:
        return ops.where(ops.less(at[-1], 1), z.real[at[:-1]], z.imag[at[:-1]])

    return Value((*z.shape, 2), z.real.dtype, part)


@lowers_complex(aten.view_as_complex, aten.view_as_complex_copy)
def view_as_complex(x: Value) -> Complex:
    return Complex(x.reindex(x.shape[:-1], lambda at: (*at, 0)), x.reindex(x.shape[:-1], lambda at: (*at, 1)))


@lowers_complex(aten.complex)
def from_parts(real: Value | Operand, imag: Value | Operand) -> Complex:
    spec = result()
    return Complex(*(as_value(part, real_dtype(spec.dtype)).expand(spec.shape) for part in (real, imag)))


@lowers_complex(aten._to_copy, prims.convert_element_type)
def convert(x: Complex | Value, *_: object) -> Complex | Value:
    real, imag = _parts(x)
    if result().dtype is DType.BOOL:
        return elementwise(lambda a, b: a | b, real, imag)
    return from_parts(real, imag) if result().dtype.is_complex else as_value(real, result().dtype)


@lowers_complex(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def full(*arguments: Any) -> Complex | Value:
    return convert(arguments[-1])


@lowers_complex(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@lowers_complex(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty)
def zeros(*_: object) -> Complex | Value:
    return full(0)


@lowers_complex(aten.ones, aten.ones_like, aten.new_ones)
def ones(*_: object) -> Complex | Value:
    return full(1)


@complex_pointwise(aten.polar)
def polar(size: Pair, angle: Pair) -> Pair:
    return Pair(fn.cos(angle.real), fn.sin(angle.real)).scaled(size.real)


@complex_pointwise(aten.abs)
def absolute(z: Pair) -> Scalar:
    return fn.hypot(z.real, z.imag)


@complex_pointwise(aten.angle)
def angle(z: Pair) -> Scalar:
    return fn.atan2(z.imag, z.real)


@complex_pointwise(aten.sgn)
def direction(z: Pair) -> Pair:
    size = absolute(z)
    return choose(fn.truth(size), Pair(z.real / size, z.imag / size), z.number(0))


@complex_pointwise(aten._conj, aten._conj_copy, aten._conj_physical)
def conjugate(z: Pair) -> Pair:
    return Pair(z.real, -z.imag)


# Arithmetic


def _times(z: Pair, factor: Pair) -> Pair:
    return z * factor if factor.known is None else z.scaled(factor.real)


@complex_pointwise(aten.add)
def add(a: Pair, b: Pair, alpha: Pair) -> Pair:
    return a + _times(b, alpha)


@complex_pointwise(aten.sub)
def sub(a: Pair, b: Pair, alpha: Pair) -> Pair:
    return a - _times(b, alpha)


@complex_pointwise(aten.rsub)
def rsub(a: Pair, b: Pair, alpha: Pair) -> Pair:
    return b - _times(a, alpha)


complex_pointwise(aten.neg, aten._neg_view, aten._neg_view_copy)(Pair.__neg__)
complex_pointwise(aten.mul)(Pair.__mul__)
complex_pointwise(aten.div)(Pair.__truediv__)


@complex_pointwise(aten.reciprocal)
def reciprocal(z: Pair) -> Pair:
    return z.number(1) / z


@complex_pointwise(aten.addcmul)
def addcmul(z: Pair, a: Pair, b: Pair, *, value: Pair) -> Pair:
    return z + _times(a, value) * b


@complex_pointwise(aten.addcdiv)
def addcdiv(z: Pair, a: Pair, b: Pair, *, value: Pair) -> Pair:
    return z + _times(a, value) / b


@complex_pointwise(aten.lerp)
def lerp(start: Pair, end: Pair, weight: Pair) -> Pair:
    near = absolute(weight) < 0.5
    return choose(near, start, end) + choose(near, weight, weight.shifted(-1.0)) * (end - start)


@lowers_complex(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def complex_matmul(a: Complex, b: Complex) -> Complex:
    def summed(first: Value, second: Value, sign: float) -> Value:
        return Value(first.shape, first.dtype, lambda at: first[at] + second[at] * sign)

    real = summed(matmul(a.real, b.real), matmul(a.imag, b.imag), -1.0)
    return Complex(real, summed(matmul(a.real, b.imag), matmul(a.imag, b.real), 1.0))


# Comparison and choice


@complex_pointwise(aten.eq)
def equal(a: Pair, b: Pair) -> Scalar:
    return ops.eq(a.real, b.real) & ops.eq(a.imag, b.imag)


@complex_pointwise(aten.ne)
def not_equal(a: Pair, b: Pair) -> Scalar:
    return ~equal(a, b)


@complex_pointwise(aten.logical_not)
def is_zero(z: Pair) -> Scalar:
    return equal(z, z.number(0))


complex_pointwise(aten.logical_and)(lambda a, b: ~is_zero(a) & ~is_zero(b))
complex_pointwise(aten.logical_or)(lambda a, b: ~is_zero(a) | ~is_zero(b))
complex_pointwise(aten.logical_xor)(lambda a, b: is_zero(a) ^ is_zero(b))


@complex_pointwise(aten.isnan)
def isnan(z: Pair) -> Scalar:
    return ops.isnan(z.real) | ops.isnan(z.imag)


@complex_pointwise(aten.isinf)
def isinf(z: Pair) -> Scalar:
    return fn.isinf(z.real) | fn.isinf(z.imag)


@complex_pointwise(aten.where.self)
def where(condition: Pair, a: Pair, b: Pair) -> Pair:
    return choose(fn.truth(condition.real), a, b)


@complex_pointwise(aten.masked_fill)
def masked_fill(z: Pair, mask: Pair, fill: Pair) -> Pair:
    return where(mask, fill, z)
