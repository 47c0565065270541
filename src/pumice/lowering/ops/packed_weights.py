"""Quantized weights. They stay packed in words, and whatever kernel reads one unpacks it."""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from pumice.frontend.quantization.quantizer import Quantized, QuantizedUse
from pumice.ir import ops
from pumice.ir.algebra import flatten
from pumice.ir.graph import Role, Tensor
from pumice.ir.index import Index
from pumice.ir.scalar import Const, Scalar
from pumice.lowering.core.registry import lowers
from pumice.lowering.core.value import Position, Value, constant, dtype_of, generate
from pumice.lowering.ops.block_formats import EACH_BYTE, block_weights
from pumice.plan.dtypes import DType
from pumice.weights.blocks import paired_nibbles
from pumice.weights.formats import ROW_BYTES, Blocks
from pumice.weights.questions import uniform_value
from pumice.weights.recipes import Reads
from pumice.weights.steps import step

_VALUES: weakref.WeakKeyDictionary[Quantized | Blocks, Value] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False, kw_only=True)
class Integral(Value):
    """A weight that is int8 levels times scales, and so can also go into a product as integers."""

    levels: Value
    unscaled: Value  # The levels as floats.
    scales: Value  # In the weight's shape.
    grouped: bool  # The scale changes along a row, where its position is a multiple of 16.
    sums: Callable[[], Value]  # Of each row.


def unpacked(use: QuantizedUse) -> Value:
    if use.weight not in _VALUES:
        _VALUES[use.weight] = block_weights(use.weight) if isinstance(use.weight, Blocks) else _value(use.weight)
    value = _VALUES[use.weight]
    if use.experts:
        value = value.reshape((use.experts, use.weight.shape[0] // use.experts, value.shape[1]))
    return value.permute((*range(value.rank - 2), -1, -2)) if use.transposed else value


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
    shape, bits, group = weight.shape, weight.bits, weight.group
    order = list(range(1, len(shape)))
    if len(shape) > 2 and weight.scales.shape[1] == 1:
        order = [*order[1:], 1]  # A convolution reads its input channels last.
    rows = shape[0], math.prod(shape[1:])
    is_packed = weight.levels.dtype is torch.uint32
    packed = weight.levels if is_packed else _pack(weight.levels.permute((0, *order)).reshape(rows), bits)
    words = Tensor("packed", packed.shape, DType.U32, Role.CONSTANT, packed)
    scales, zeros = constant(weight.scales), constant(weight.zeros)
    grouped, dtype = scales.shape[1] != 1, dtype_of(weight.dtype)
    wide, middle = ops.computed_in(dtype), 2 ** (bits - 1)

    def column(at: Position) -> Index:
        return flatten([at[dim] for dim in order], [shape[dim] for dim in order])

    def four(at: Position) -> Scalar:
        """A level and its neighbours, each in a byte."""
        word = words[at[0], column(at) // (32 // bits)]
        return word if bits == 8 else word >> ops.scalar(column(at) // 4 % 2 * 4, DType.U32) & 15 * EACH_BYTE

    def level(at: Position, zero: int) -> Scalar:
        return ops.level(four(at), column(at) % 4, zero, 2**bits - 1)

    def of_group(numbers: Value, at: Position) -> Scalar:
        return ops.cast(numbers[at[0], column(at) // group if grouped else 0], wide)

    def element(at: Position) -> Scalar:
        scale, zero = of_group(scales, at), of_group(zeros, at)
        if isinstance(zero, Const) and zero.value in range(256):
            return ops.cast(level(at, int(zero.value)), wide) * scale
        return ops.apply("mad", ops.cast(level(at, 0), wide), scale, -zero * scale)

    def byte(at: Position) -> Scalar:
        return ops.signed_byte(four(at) + (128 - middle) * EACH_BYTE >> ops.scalar(column(at) % 4 * 8, DType.U32))

    value = generate(shape, dtype, element)
    is_symmetric = not (is_packed or weight.zeros.replaceable) and uniform_value(weight.zeros.compact) == middle
    if dtype is not DType.F32 or (grouped and (group % 16 or len(shape) > 2)) or not is_symmetric:
        return value
    return Integral(
        shape,
        dtype,
        value.at,
        levels=Value(shape, DType.I8, byte),
        unscaled=Value(shape, dtype, lambda at: level(at, middle)),
        scales=Value(shape, dtype, functools.partial(of_group, scales)),
        grouped=grouped,
        sums=functools.cache(lambda: constant(_row_sums(weight.levels.reshape(rows), middle, weight.scales, group))),
    )


@step(Reads.ROWS, costly=True)
def _row_sums(levels: torch.Tensor, zero: int, scales: torch.Tensor, group: int) -> torch.Tensor:
    """Those of one scale are left unscaled, and so exact."""
    centred = torch.nn.functional.pad(levels.int() - zero, (0, -levels.shape[1] % group))
    groups = centred.unflatten(1, (-1, group)).sum(2)
    sums: torch.Tensor = (groups * scales.double() if scales.shape[1] > 1 else groups).sum(1)
    return sums.float()


@step(Reads.ROWS)
def _pack(levels: torch.Tensor, bits: int) -> torch.Tensor:
    padded = torch.nn.functional.pad(levels, (0, -levels.shape[1] % (ROW_BYTES * 8 // bits)))
    return (paired_nibbles(padded) if bits == 4 else padded).contiguous().view(torch.uint32)
