"""Integer expressions over a method's dynamic sizes, evaluated when a command buffer is recorded."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

SizeOperator: TypeAlias = Literal["add", "mul", "floordiv", "mod", "min", "max", "eq", "le"]


@dataclass(frozen=True, eq=False)
class SizeOp:
    """An operator folded over two or more operands from the left. Comparisons give 0 or 1.

    Equal expressions are one object. A plan repeats a few hundred of them all over, and so each is worked out once.
    """

    op: SizeOperator
    operands: tuple["Size", ...]

    def __new__(cls, op: SizeOperator, operands: tuple["Size", ...]) -> "SizeOp":
        with _lock:
            return _expressions.setdefault((op, operands), super().__new__(cls))

    def __reduce__(self) -> tuple[object, ...]:
        return SizeOp, (self.op, self.operands)

    @functools.cached_property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*map(symbols_in, self.operands))


_expressions: weakref.WeakValueDictionary[object, SizeOp] = weakref.WeakValueDictionary()
_lock = threading.RLock()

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


class Evaluator(dict[Size, int]):
    """Maps each size to its value, given those of the symbols, and remembers what it has worked out."""

    def __missing__(self, size: Size) -> int:
        if isinstance(size, str):
            raise KeyError(size)
        if isinstance(size, SizeOp):
            value = functools.reduce(_OPERATORS[size.op], [self[operand] for operand in size.operands])
        else:
            value = size
        self[size] = value
        return value


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else Evaluator(sizes.items())[size]


def symbols_in(size: Size) -> frozenset[str]:
    if isinstance(size, SizeOp):
        return size.symbols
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
