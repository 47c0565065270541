"""Integer expressions over a method's dynamic sizes, evaluated when a command buffer is recorded."""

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
    function, (first, *others) = _OPERATORS[size.op], size.operands
    result = evaluate(first, sizes)
    for operand in others:
        result = function(result, operand if isinstance(operand, int) else evaluate(operand, sizes))
    return result


def symbols_in(size: Size) -> frozenset[str]:
    if isinstance(size, SizeOp):
        return frozenset().union(*map(symbols_in, size.operands))
    return frozenset([size] if isinstance(size, str) else [])


_INFIX = {"add": " + ", "mul": "*", "floordiv": "//", "mod": "%", "eq": " == ", "le": " <= "}


def size_text(size: Size, *, nested: bool = False) -> str:
    """As Python would write it."""
    if not isinstance(size, SizeOp):
        return str(size)
    if size.op not in _INFIX:
        return f"{size.op}({', '.join(map(size_text, size.operands))})"
    text = _INFIX[size.op].join(size_text(operand, nested=True) for operand in size.operands)
    return f"({text})" if nested else text
