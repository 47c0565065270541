"""The node of a kernel whose body somebody wrote in Slang.

The body reaches tensors only through generated functions, of a position that it chooses as it runs. To the passes those
are a gather for each input and a guarded scatter for each output, so layouts, views, updates in place, shared bindings
and tensors in parts all serve it as they do any node.
"""

import functools
from dataclasses import dataclass
from typing import Self

from pumice.ir import ops
from pumice.ir.graph import Node, Store
from pumice.ir.index import Expr, Index, Shape
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Placeholder, Scalar
from pumice.plan.dtypes import DType

READ_AT, WRITE_AT = Placeholder("read_at", DType.I32), Placeholder("write_at", DType.I32)
"""A row-major position in an input, and in an output."""


@dataclass(frozen=True)
class Code:
    name: str
    body: str  # Of a function that each thread calls.
    header: str = ""  # What comes before that function: others, constants, shared memory.
    workgroup: int = 128
    author: str = ""  # If it is not Pumice's own: how to name it to the user, whose mistake any error then is.


@dataclass(frozen=True)
class Array:
    """A tensor as the body knows it."""

    name: str
    shape: Shape
    dtype: DType  # Of an element in a register.


@functools.cache
def assigned(number: int, dtype: DType) -> Placeholder:
    """What the body assigns to an element of that output."""
    return Placeholder(f"assigned{number}", dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class Handwritten(Node):
    """Its one axis counts threads. It may read back what it has stored, so none of its stores can be left out."""

    code: Code
    inputs: tuple[Array, ...]
    elements: tuple[Scalar, ...]  # Of each input, at READ_AT.
    outputs: tuple[Array, ...]
    names: tuple[tuple[str, int | None], ...]  # Each takes the next of the numbers, or is an array of so many.
    numbers: tuple[Scalar, ...]
    rounds: Index = 0  # Of one thread's loops, where that is known.

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.elements

    @property
    def expressions(self) -> tuple[Scalar, ...]:
        sizes = (x for array in self.inputs + self.outputs for x in array.shape if isinstance(x, Expr))
        own = *self.elements, *self.numbers, *(ops.scalar(size, DType.I32) for size in sizes)
        return *own, *(x for store in self.stores for x in store.expressions)

    def stores_of(self, number: int) -> list[Store]:
        """An output has one for each of its parts, and none if it is empty."""
        return [store for store in self.stores if assigned(number, self.outputs[number].dtype) in store.value.free]

    def rewritten(self, rewrite: Rewriter) -> Self:
        elements, numbers = (tuple(map(rewrite, values)) for values in (self.elements, self.numbers))
        return super().rewritten(rewrite).replace(elements=elements, numbers=numbers)
