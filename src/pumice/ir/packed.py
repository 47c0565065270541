"""Packed weights as expressions. Every format is a line through levels, which lie four to a word.

That one shape lets a kernel scale a sum of products once for many weights, and multiply four levels in one instruction.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pumice.ir import ops
from pumice.ir.scalar import Apply, Const, Scalar, walk
from pumice.plan.dtypes import DType

_ONE, _ZERO = ops.const(1, DType.F32), ops.const(0, DType.F32)


class Line(NamedTuple):
    """level * scale + offset, where the level is byte number `place` of `word`, less `zero`."""

    level: Scalar
    word: Scalar
    place: Scalar
    zero: int
    top: int  # No byte of the word is larger.
    scale: Scalar = _ONE
    offset: Scalar = _ZERO

    @property
    def reach(self) -> Scalar:
        """No weight on the line is larger."""
        return ops.apply("abs", self.scale) * float(max(self.top - self.zero, self.zero)) + ops.apply(
            "abs", self.offset
        )


def line_of(value: Scalar) -> Line | None:
    match value:
        case Apply("level", (word, place, Const() as zero, Const() as top)):
            return Line(value, word, place, zero.value, top.value)
        case Apply("mul", (Apply("level") as level, scale)) if line := line_of(level):
            return line._replace(scale=scale)
        case Apply("mad", (Apply("level") as level, scale, offset)) if line := line_of(level):
            return line._replace(scale=scale, offset=offset)
    return None


def on_one_line(values: Sequence[Scalar]) -> list[Line] | None:
    """If these are packed weights that differ only in their levels."""
    lines = [line for x in values if (line := line_of(x))]
    alike = len(lines) == len(values) and len({(x.zero, x.top, x.scale, x.offset) for x in lines}) == 1
    return lines if alike else None


def words_of(lines: Sequence[Line]) -> list[Scalar] | None:
    """If each four are the bytes of one word, in their order."""
    words = [x.word for x in lines[::4]]
    whole = all((x.word, x.place) == (words[i // 4], ops.const(i % 4, DType.U32)) for i, x in enumerate(lines))
    return words if whole else None


def is_level(step: Scalar) -> bool:
    return isinstance(step, Apply) and step.op == "level"


def is_packed(value: Scalar) -> bool:
    """Whether a packed weight is anywhere in it."""
    return any(map(is_level, walk(value)))


def unrounded(value: Scalar) -> Scalar:
    """A packed weight without its rounding to the model's 16-bit type, which would only cost time and accuracy."""
    if isinstance(value, Apply) and value.op == "cast" and value.dtype.is_float:
        inner = unrounded(value.arguments[0])
        return inner if line_of(inner) else value
    return value
