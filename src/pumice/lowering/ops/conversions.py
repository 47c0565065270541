"""Changes of dtype, and operators on the bits of a number."""

import functools
import math
import operator

import torch

from pumice.ir import ops
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.builder import result
from pumice.lowering.core.promotion import elementwise, pointwise
from pumice.lowering.core.registry import aten, lowers, prims
from pumice.lowering.core.value import Declined, Position, Value, generate, torch_dtype
from pumice.plan.dtypes import DType

_HALF_REBIAS = (127 - 15) << 10  # Between the exponents of float32 and float16, in float16's place.


@lowers(aten._to_copy, prims.convert_element_type)
def convert(x: Value, *_: object) -> Value:
    return x.to(result().dtype)


def bits_of(x: Scalar) -> Scalar:
    """The bits that store a value, as an int64 if there are 64 and otherwise as the low ones of an int32."""
    if x.dtype.itemsize >= 4:
        return ops.bitcast(x, DType.I64 if x.dtype.itemsize == 8 else DType.I32)
    if not x.dtype.is_float:
        return ops.cast(x, DType.I32) & ((1 << 8 * x.dtype.itemsize) - 1)
    wide = ops.cast(x, DType.F32)
    bits = bits_of(wide)
    if x.dtype is DType.BF16:
        return bits >> 16 & 0xFFFF
    size = fn.absolute(wide)
    normal = ((bits & 0x7FFFFFFF) >> 13) - _HALF_REBIAS
    subnormal = ops.cast(size * 2.0**24, DType.I32)
    magnitude = fn.cases((size < 2.0**-14, subnormal), (size < fn.INF, normal), otherwise=bits >> 13 & 0x7FFF)
    return magnitude | (bits >> 16 & 0x8000)


def from_bits(bits: Scalar, dtype: DType) -> Scalar:
    """The inverse of `bits_of`. Bits beyond the dtype's width are ignored."""
    bits = ops.cast(bits, DType.I64 if dtype.itemsize == 8 else DType.I32)
    if dtype.itemsize >= 4:
        return ops.bitcast(bits, dtype)
    if not dtype.is_float:
        return ops.cast(bits & 0xFF if dtype is DType.BOOL else bits, dtype)
    if dtype is DType.BF16:
        return ops.cast(from_bits(bits << 16, DType.F32), dtype)
    magnitude = bits & 0x7FFF
    subnormal = bits_of(ops.cast(magnitude, DType.F32) * 2.0**-24)
    normal = (magnitude + _HALF_REBIAS) << 13
    wide = fn.cases((magnitude < 0x400, subnormal), (magnitude < 0x7C00, normal), otherwise=normal | 0x7F800000)
    return ops.cast(from_bits(wide | (bits & 0x8000) << 16, DType.F32), dtype)


@lowers(aten.view.dtype, aten.view_copy.dtype)
def reinterpret(x: Value, _dtype: object) -> Value:
    """The last axis grows or shrinks with the width. The low bytes come first."""
    spec = result()
    old, new = x.dtype.itemsize, spec.dtype.itemsize

    def element(at: Position) -> Scalar:
        if old == new:
            return from_bits(bits_of(x[at]), spec.dtype)
        *outer, last = at
        if old > new:
            whole, part = last // (old // new), last % (old // new)
            return from_bits(bits_of(x[(*outer, whole)]) >> part * 8 * new, spec.dtype)
        parts = [bits_of(x[(*outer, last * (new // old) + part)]) for part in range(new // old)]
        if new == 8:
            parts = [ops.cast(part, DType.I64) & 0xFFFFFFFF for part in parts]
        return from_bits(functools.reduce(operator.or_, (p << 8 * old * i for i, p in enumerate(parts))), spec.dtype)

    return x if x.dtype is spec.dtype else Value(spec.shape, spec.dtype, element)


@pointwise(aten.nextafter)
def nextafter(x: Scalar, toward: Scalar) -> Scalar:
    dtype = result().dtype
    start, goal = (bits_of(ops.cast(v, dtype)) for v in (x, toward))
    sign = ops.const(1 << 8 * dtype.itemsize - 1, start.dtype)
    # On the bits alone, since a device may take subnormal floats for zero.
    size, goal_size = start & ~sign, goal & ~sign
    outward = ops.eq(start & sign, goal & sign) & (size < goal_size)
    stepped = fn.cases(
        (ops.eq(start, goal) | ops.eq(size | goal_size, 0), goal),
        (ops.eq(size, 0), goal & sign | 1),
        otherwise=ops.where(outward, start + 1, start - 1),
    )
    return ops.where(ops.isnan(x) | ops.isnan(toward), fn.NAN, from_bits(stepped, dtype))


@lowers(aten.frexp)
def frexp(x: Value) -> tuple[Value, Value]:
    x = x.widened()
    width = round(-math.log2(torch.finfo(torch_dtype(x.dtype)).eps))  # Of the fraction.
    half = bits_of(ops.const(0.5, x.dtype))

    def split(v: Scalar) -> tuple[Scalar, Scalar]:
        size = bits_of(v) & ops.integer_range(half.dtype)[1]
        subnormal = size < 1 << width
        bits = ops.where(subnormal, bits_of(ops.cast(size, v.dtype)), size)
        exponent = (bits - half >> width) - ops.where(subnormal, (half >> width) + width, 0)
        fraction = fn.copysign(from_bits(bits & (1 << width) - 1 | half, v.dtype), v)
        plain = fn.truth(size) & (fn.absolute(v) < fn.INF)
        return ops.where(plain, fraction, v), ops.where(plain, exponent, 0)

    return elementwise(lambda v: split(v)[0], x), generate(x.shape, DType.I32, lambda at: split(x[at])[1])


def _fake_quantized(x: Value, scale: Value | float, zero: Value | int, low: int, high: int) -> tuple[Value, Value]:
    """Rounded to the integers from low to high and scaled back, and whether each was within them."""

    def level(v: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
        return fn.round_to_even(v * (1.0 / scale)) + zero

    def within(v: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
        return (level(v, scale, zero) >= low) & (level(v, scale, zero) <= high)

    restored = elementwise(lambda v, s, z: (fn.clamp(level(v, s, z), low, high) - z) * s, x, scale, zero)
    return restored, elementwise(within, x, scale, zero)


@lowers(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize(x: Value, scale: float, zero: int, low: int, high: int) -> tuple[Value, Value]:
    return _fake_quantized(x, scale, zero, low, high)


@lowers(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_channels(x: Value, scale: Value, zero: Value, dim: int, low: int, high: int) -> tuple[Value, Value]:
    if zero.dtype.is_float:
        raise Declined("has floating-point zero points")
    shape = (x.shape[dim], *[1] * (x.rank - 1 - dim))
    return _fake_quantized(x, scale.reshape(shape), zero.reshape(shape), low, high)
