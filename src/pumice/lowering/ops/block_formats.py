"""What the bits of each GGUF block format mean. `weights/formats.py` has their sizes, and where their bytes lie.

A format is a function from a block and a position in it to the weight there. Every kernel is generated from that.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pumice.ir import ops
from pumice.ir.graph import Role, Tensor
from pumice.ir.index import Index
from pumice.ir.scalar import Scalar
from pumice.lowering.core.value import Position, Value, dtype_of, generate
from pumice.plan.dtypes import DType
from pumice.weights.formats import BlockFormat, Blocks

EACH_BYTE = 0x01010101

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Block:
    """One block on the device, read by the offsets that its bytes have in a file.

    An array of narrow numbers fills the lowest bits of `span` bytes, then their next bits, and so on. When those bytes
    are full it goes on to the next `span`.
    """

    words: Tensor
    format: BlockFormat
    count: int  # Of blocks in a row.
    row: Index
    number: Index

    def word(self, start: int, byte: Index = 0, bit: Index = 0) -> Scalar:
        """With that bit lowest, of the field that begins at `start`."""
        ends = list(itertools.accumulate(self.format.planes))
        plane = next(i for i, end in enumerate(ends) if start < end)
        size = self.format.planes[plane]
        at = self.format.plane_starts(self.count)[plane] + self.number * size + start - (ends[plane] - size) + byte
        return self.words[self.row, at // 4] >> ops.scalar(at % 4 * 8 + bit, DType.U32)

    def half(self, start: int) -> Scalar:
        return ops.cast(ops.bitcast(ops.cast(self.word(start), DType.I32), DType.F16), DType.F32)

    def one(self, start: int, i: Index, *, bits: int, span: int = 1) -> Scalar:
        """An array's element."""
        return self._from(start, i, bits, span) & (1 << bits) - 1

    def four(self, start: int, i: Index, *, bits: int, span: int) -> Scalar:
        """An array's element and its three neighbours, each in a byte."""
        word = self._from(start, i // 4 * 4, bits, span)
        if span == 1:  # Single bits, which a product spreads out.
            return (word & 15) * 0x204081 & EACH_BYTE
        return word if bits == 8 else word & ((1 << bits) - 1) * EACH_BYTE

    def _from(self, start: int, i: Index, bits: int, span: int) -> Scalar:
        layers = 8 // bits
        return self.word(start, i // (span * layers) * span + i % span, i // span % layers * bits)


def _float(number: Scalar, zero: int = 0) -> Scalar:
    return ops.cast(ops.cast(number, DType.I32) - zero, DType.F32)


def _looked_up(table: Sequence[int], nibbles: Scalar, i: Index) -> Scalar:
    """A table of 16 is a polynomial in the four bits of its index, and that is worked out for four bytes at once."""
    zero = -min(table)
    factors = [x + zero for x in table]
    for bit, subset in itertools.product((1, 2, 4, 8), range(16)):
        factors[subset] -= factors[subset ^ bit] if subset & bit else 0
    terms: list[Scalar] = [ops.const(EACH_BYTE, DType.U32)]
    for place in range(4):
        terms += [x & nibbles >> place for x in terms]
    word = functools.reduce(operator.add, (x * factor for x, factor in zip(terms, factors, strict=True) if factor))
    return ops.level(word, i % 4, zero, max(table) + zero)


def _on_k_line(block: Block, i: Index, level: Scalar) -> Scalar:
    """Eight scales and eight offsets of six bits, in three words. The last four of each lend their top bits."""
    group, lows = i // 32, block.word(12)

    def six_bits(own: Scalar, low: Scalar) -> Scalar:
        joined = low & 15 * EACH_BYTE | own >> 2 & 48 * EACH_BYTE
        return _float(ops.where(ops.less(group, 4), own, joined) >> ops.scalar(group % 4 * 8, DType.U32) & 63)

    scale, offset = six_bits(block.word(4), lows), six_bits(block.word(8), lows >> 4)
    return ops.apply("mad", level, block.half(0) * scale, -block.half(2) * offset)


def _q4_0(block: Block, i: Index) -> Scalar:
    return ops.level(block.four(2, i, bits=4, span=16), i % 4, 8, 15) * block.half(0)


def _q4_1(block: Block, i: Index) -> Scalar:
    return ops.apply("mad", ops.level(block.four(4, i, bits=4, span=16), i % 4, 0, 15), block.half(0), block.half(2))


def _q5_0(block: Block, i: Index) -> Scalar:
    levels = block.four(6, i, bits=4, span=16) | block.four(2, i, bits=1, span=1) << 4
    return ops.level(levels, i % 4, 16, 31) * block.half(0)


def _q5_1(block: Block, i: Index) -> Scalar:
    levels = block.four(8, i, bits=4, span=16) | block.four(4, i, bits=1, span=1) << 4
    return ops.apply("mad", ops.level(levels, i % 4, 0, 31), block.half(0), block.half(2))


def _q8_0(block: Block, i: Index) -> Scalar:
    return ops.level(block.four(2, i, bits=8, span=32) ^ 128 * EACH_BYTE, i % 4, 128, 255) * block.half(0)


def _q2_k(block: Block, i: Index) -> Scalar:
    level, both = ops.level(block.four(16, i, bits=2, span=32), i % 4, 0, 3), block.word(0, i // 16)
    return ops.apply("mad", level, block.half(80) * _float(both & 15), -block.half(82) * _float(both >> 4 & 15))


def _q3_k(block: Block, i: Index) -> Scalar:
    levels = block.four(32, i, bits=2, span=32) | block.four(0, i, bits=1, span=32) << 2
    scale = block.one(96, i // 16, bits=4, span=8) | block.one(104, i // 16, bits=2, span=4) << 4
    return ops.level(levels, i % 4, 4, 7) * (block.half(108) * _float(scale, 32))


def _q4_k(block: Block, i: Index) -> Scalar:
    return _on_k_line(block, i, ops.level(block.four(16, i, bits=4, span=32), i % 4, 0, 15))


def _q5_k(block: Block, i: Index) -> Scalar:
    levels = block.four(48, i, bits=4, span=32) | block.four(16, i, bits=1, span=32) << 4
    return _on_k_line(block, i, ops.level(levels, i % 4, 0, 31))


def _q6_k(block: Block, i: Index) -> Scalar:
    levels = block.four(0, i, bits=4, span=64) | block.four(128, i, bits=2, span=32) << 4
    scale = ops.cast(block.word(192, i // 16), DType.I8)
    return ops.level(levels, i % 4, 32, 63) * (block.half(208) * _float(scale))


def _iq4_nl(block: Block, i: Index) -> Scalar:
    return _looked_up(_NON_LINEAR, block.four(2, i, bits=4, span=16), i) * block.half(0)


def _iq4_xs(block: Block, i: Index) -> Scalar:
    scale = block.one(4, i // 32, bits=4) | block.one(2, i // 32, bits=2) << 4
    return _looked_up(_NON_LINEAR, block.four(8, i, bits=4, span=16), i) * (block.half(0) * _float(scale, 32))


def _mxfp4(block: Block, i: Index) -> Scalar:
    power = block.one(0, 0, bits=8)
    halved = ops.where(power < 2, (power + 1) << 21, (power - 1) << 23)  # The two least are subnormal.
    return _looked_up(_DOUBLED_E2M1, block.four(1, i, bits=4, span=16), i) * ops.bitcast(halved, DType.F32)


_WEIGHTS: dict[str, Callable[[Block, Index], Scalar]] = {
    x.__name__[1:].upper(): x
    for x in (_q4_0, _q4_1, _q5_0, _q5_1, _q8_0, _q2_k, _q3_k, _q4_k, _q5_k, _q6_k, _iq4_nl, _iq4_xs, _mxfp4)
}


def block_weights(matrix: Blocks) -> Value:
    data, kind = matrix.words, matrix.format
    words = Tensor(kind.name.lower(), data.shape, DType.U32, Role.CONSTANT, data)

    def element(at: Position) -> Scalar:
        block = Block(words, kind, matrix.shape[1] // kind.weights, at[0], at[1] // kind.weights)
        return _WEIGHTS[kind.name](block, at[1] % kind.weights)

    return generate(matrix.shape, dtype_of(matrix.dtype), element)
