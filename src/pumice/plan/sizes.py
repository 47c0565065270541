"""Integer expressions over a method's dynamic sizes, evaluated when a command buffer is recorded."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

SizeOperator: TypeAlias = Literal["add", "mul", "floordiv", "mod", "min", "max", "eq", "le"]


@dataclass(frozen=True)
class SizeOp:
    """An operator folded over two or more operands from the left. Comparisons give 0 or 1."""

    op: SizeOperator
    operands: tuple["Size", ...]


Size: TypeAlias = int | str | SizeOp
"""A constant, the name of a dynamic size, or an operation on sizes."""

_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    # An empty tensor can make a divisor zero; whatever the quotient sizes is then empty too.
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "eq": lambda a, b: int(a == b),
    "le": lambda a, b: int(a <= b),
}


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    if isinstance(size, str):
        return sizes[size]
    return functools.reduce(_OPERATORS[size.op], (evaluate(operand, sizes) for operand in size.operands))
