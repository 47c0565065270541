"""Elementary functions of a complex argument, with C's branch cuts."""

import functools
import math

from pumice.ir import ops
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.registry import aten
from pumice.lowering.math import transcendental as real
from pumice.lowering.ops.complex import Pair, absolute, angle, choose, complex_pointwise, is_zero, reciprocal


def _wave(size: Scalar, wave: Scalar) -> Scalar:
    """A wave's exact zero stays one even if its size has overflowed."""
    return ops.where(ops.eq(wave, 0), wave, size * wave)


@complex_pointwise(aten.exp)
def exp(z: Pair) -> Pair:
    root = fn.exp(0.5 * z.real)
    return Pair(root * fn.cos(z.imag) * root, _wave(root, _wave(root, fn.sin(z.imag))))


@complex_pointwise(aten.exp2)
def exp2(z: Pair) -> Pair:
    return exp(z.scaled(math.log(2)))


@complex_pointwise(aten.expm1)
def expm1(z: Pair) -> Pair:
    sine = fn.sin(0.5 * z.imag)
    return Pair(fn.expm1(z.real) * fn.cos(z.imag) - 2.0 * sine * sine, exp(z).imag)


@complex_pointwise(aten.sigmoid)
def sigmoid(z: Pair) -> Pair:
    return reciprocal(exp(-z).shifted(1.0))


@complex_pointwise(aten.silu)
def silu(z: Pair) -> Pair:
    return z * sigmoid(z)


@complex_pointwise(aten.log)
def log(z: Pair) -> Pair:
    return Pair(fn.log(absolute(z)), angle(z))


@complex_pointwise(aten.log2)
def log2(z: Pair) -> Pair:
    return log(z).scaled(math.log2(math.e))


@complex_pointwise(aten.log10)
def log10(z: Pair) -> Pair:
    return log(z).scaled(math.log10(math.e))


@complex_pointwise(aten.log1p)
def log1p(z: Pair) -> Pair:
    far = log(z.shifted(1.0))
    near = 0.5 * fn.log1p(z.real * (2.0 + z.real) + z.imag * z.imag)
    return Pair(ops.where(absolute(z) < 0.5, near, far.real), far.imag)


@complex_pointwise(aten.sqrt)
def sqrt(z: Pair) -> Pair:
    larger = fn.sqrt(0.5 * fn.absolute(z.real) + 0.5 * absolute(z))
    smaller = ops.where(is_zero(z), 0.0, 0.5 * fn.absolute(z.imag) / larger)
    left = z.real < 0
    return Pair(ops.where(left, smaller, larger), fn.copysign(ops.where(left, larger, smaller), z.imag))


@complex_pointwise(aten.rsqrt)
def rsqrt(z: Pair) -> Pair:
    return reciprocal(sqrt(z))


@complex_pointwise(aten.pow)
def power(z: Pair, exponent: Pair) -> Pair:
    if (known := exponent.known) in (0.5, -0.5):
        return sqrt(z) if known == 0.5 else rsqrt(z)
    if known is not None and known in range(-2, 4):
        product = functools.reduce(Pair.__mul__, [z] * abs(int(known)) or [z.number(1)])
        return product if known >= 0 else reciprocal(product)
    at_zero = choose(is_zero(exponent), z.number(1), z.number(0))
    return choose(is_zero(z) & (is_zero(exponent) | (exponent.real > 0)), at_zero, exp(exponent * log(z)))


@complex_pointwise(aten.sinh)
def sinh(z: Pair) -> Pair:
    return Pair(fn.sinh(z.real) * fn.cos(z.imag), _wave(fn.cosh(z.real), fn.sin(z.imag)))


@complex_pointwise(aten.cosh)
def cosh(z: Pair) -> Pair:
    return Pair(fn.cosh(z.real) * fn.cos(z.imag), _wave(fn.sinh(z.real), fn.sin(z.imag)))


@complex_pointwise(aten.tanh)
def tanh(z: Pair) -> Pair:
    x = fn.clamp(z.real, -40.0, 40.0)  # Further out, nothing changes but what overflows.
    sine, cosine = fn.sinh(x), fn.cos(z.imag)
    size = sine * sine + cosine * cosine
    return Pair(sine * fn.cosh(x) / size, fn.sin(z.imag) * cosine / size)


@complex_pointwise(aten.sin)
def sin(z: Pair) -> Pair:
    return sinh(z.turned(1)).turned(-1)


@complex_pointwise(aten.sinc)
def sinc(z: Pair) -> Pair:
    return choose(is_zero(z), z.number(1), sin(z.scaled(math.pi)) / z.scaled(math.pi))


@complex_pointwise(aten.cos)
def cos(z: Pair) -> Pair:
    return cosh(z.turned(1))


@complex_pointwise(aten.tan)
def tan(z: Pair) -> Pair:
    return tanh(z.turned(1)).turned(-1)


# The inverses follow Kahan's "Branch cuts for complex elementary functions".


@complex_pointwise(aten.asin)
def asin(z: Pair) -> Pair:
    a, b = sqrt((-z).shifted(1.0)), sqrt(z.shifted(1.0))
    return Pair(fn.atan2(z.real, (a * b).real), real.asinh(a.real * b.imag - a.imag * b.real))


@complex_pointwise(aten.acos)
def acos(z: Pair) -> Pair:
    return Pair(2.0 * fn.atan2(sqrt((-z).shifted(1.0)).real, sqrt(z.shifted(1.0)).real), -asin(z).imag)


@complex_pointwise(aten.asinh)
def asinh(z: Pair) -> Pair:
    return asin(z.turned(1)).turned(-1)


@complex_pointwise(aten.acosh)
def acosh(z: Pair) -> Pair:
    turned = acos(z)
    return Pair(fn.absolute(turned.imag), fn.copysign(turned.real, z.imag))


@complex_pointwise(aten.atanh)
def atanh(z: Pair) -> Pair:
    return (log1p(z) - log1p(-z)).scaled(0.5)


@complex_pointwise(aten.atan)
def atan(z: Pair) -> Pair:
    return atanh(z.turned(1)).turned(-1)
