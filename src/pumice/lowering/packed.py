"""Quantized weights. They stay packed in words, and whatever kernel reads one unpacks it."""

import functools
import weakref
from dataclasses import dataclass

import torch

from pumice.frontend.quantizer import Quantized, QuantizedUse
from pumice.ir import ops
from pumice.ir.algebra import flatten
from pumice.ir.graph import Role, Tensor
from pumice.ir.index import Index
from pumice.ir.scalar import Const, Scalar
from pumice.lowering.registry import lowers
from pumice.lowering.value import Position, Value, constant, dtype_of, generate
from pumice.plan.dtypes import DType

_ROW_BYTES = 16  # Rows start where the widest load can.
_VALUES: weakref.WeakKeyDictionary[Quantized, Value] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False, kw_only=True)
class PackedBytes(Value):
    """A weight that is int8 levels times a scale for each row, and so can also go into a product as integers."""

    levels: Value
    unscaled: Value  # The levels as floats.
    scales: Value
    sums: Value  # Of each row's levels.


def unpacked(use: QuantizedUse) -> Value:
    if use.weight not in _VALUES:
        _VALUES[use.weight] = _value(use.weight)
    return _VALUES[use.weight].permute((1, 0)) if use.transposed else _VALUES[use.weight]


@lowers("pumice.dequantize.default")
def dequantize(q: Value, scales: Value, zeros: Value | None, group: int, _bits: int) -> Value:
    """Of what is not a constant, such as an activation with no zero point."""
    wide = ops.computed_in(scales.dtype)

    def element(at: Position) -> Scalar:
        place = at[0], flatten(at[1:], q.shape[1:]) // group
        level = ops.cast(q[at], wide)
        return (level if zeros is None else level - ops.cast(zeros[place], wide)) * ops.cast(scales[place], wide)

    return Value(q.shape, wide, element)


def _value(weight: Quantized) -> Value:
    shape, bits, group = tuple(weight.levels.shape), weight.bits, weight.group
    order = list(range(1, len(shape)))
    if len(shape) > 2 and weight.scales.shape[1] == 1:
        order = [*order[1:], 1]  # A convolution reads its input channels last.
    words = _pack(weight.levels.permute(0, *order).reshape(shape[0], -1), bits)
    scales, zeros = constant(weight.scales), constant(weight.zeros)
    one_group, dtype = scales.shape[1] == 1, dtype_of(weight.dtype)
    wide = ops.computed_in(dtype)

    def column_of(at: Position) -> Index:
        return flatten([at[dim] for dim in order], [shape[dim] for dim in order])

    def level(at: Position, zero: float) -> Scalar:
        column = column_of(at)
        return _level(words[at[0], column // (32 // bits)], column % (32 // bits) * bits, bits, zero)

    def element(at: Position) -> Scalar:
        scale, zero = (ops.cast(x[at[0], 0 if one_group else column_of(at) // group], wide) for x in (scales, zeros))
        if isinstance(zero, Const) and zero.value in range(256):
            return ops.cast(level(at, zero.value), wide) * scale
        return ops.apply("mad", ops.cast(level(at, 0), wide), scale, -zero * scale)

    def byte(at: Position) -> Scalar:
        column = column_of(at)
        return ops.signed_byte(words[at[0], column // 4] >> ops.scalar(column % 4 * 8, DType.U32))

    value = generate(shape, dtype, element)
    if bits != 8 or not one_group or not bool((weight.zeros == 128).all()):
        return value
    sums = weight.levels.flatten(1).sum(1, dtype=torch.int32) - 128 * weight.levels[0].numel()
    return PackedBytes(
        shape,
        dtype,
        value.at,
        levels=Value(shape, DType.I8, byte),
        unscaled=Value(shape, DType.F32, lambda at: level(at, 128)),
        scales=scales.reshape(shape[:1]).to(DType.F32),
        sums=constant(sums.float()),
    )


def _pack(levels: torch.Tensor, bits: int) -> Tensor:
    padded = torch.nn.functional.pad(levels, (0, -levels.shape[1] % (_ROW_BYTES * 8 // bits)))
    packed = padded[:, ::2] | padded[:, 1::2] << 4 if bits == 4 else padded
    data = packed.contiguous().numpy().view("<u4")
    return Tensor("packed", data.shape, DType.U32, Role.CONSTANT, data)


def _level(word: Scalar, shift: Index, bits: int, zero: float) -> Scalar:
    """A field of a word, less a whole number, without the conversion instruction, which GPUs run slowly.

    The field is left where it lies in the mantissa, under an exponent that makes its lowest bit worth one.
    """
    unsigned = functools.partial(ops.scalar, dtype=DType.U32)
    half_word = ops.where(ops.less(shift, 16), word, word >> 16)
    place = shift % 16
    power = (127 + 23 - unsigned(place)) << 23
    field = half_word & unsigned(2**bits - 1) << unsigned(place)
    return ops.bitcast(field | power, DType.F32) - (ops.bitcast(power, DType.F32) + zero)
