"""Scalar expressions: the bodies of loops.

They are interned, pure and total. A load outside its tensor gives some element of that tensor and harms nothing,
so padding and concatenation are plain selects, and no expression needs control flow. Build them with the
functions in `ops`, or with Python's operators, which call those. `==` is identity: compare values with `ops.eq`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from pumice.ir.index import Expr, Free, Index, Var, free
from pumice.ir.interning import Interned, cached_property
from pumice.plan.dtypes import DType

if TYPE_CHECKING:
    from pumice.ir.graph import Tensor

Number: TypeAlias = bool | int | float
ReduceKind: TypeAlias = Literal["add", "mul", "max", "min"]


def _operator(name: str, *, swapped: bool = False) -> Callable[[Scalar, Operand], Scalar]:
    def method(self: Scalar, other: Operand) -> Scalar:
        from pumice.ir import ops  # The simplifying constructors are built on these classes.

        return ops.apply(name, other, self) if swapped else ops.apply(name, self, other)

    return method


class Scalar:
    dtype: DType

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    @property
    def bound(self) -> tuple[Var | Placeholder, ...]:
        return ()

    @cached_property
    def children(self) -> tuple[Scalar, ...]:
        """The operands, and the data that the indices depend on."""
        return self.operands + tuple(x.value for i in self.indices if isinstance(i, Expr) for x in i.lookups)

    @cached_property
    def free(self) -> Free:
        """The loop variables and placeholders that the value depends on."""
        return frozenset().union(*(x.free for x in self.operands), *map(free, self.indices)).difference(self.bound)

    def __post_init__(self) -> None:
        self.free  # noqa: B018  Worked out from the leaves up, so that a long chain never recurses.

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__, __rand__ = _operator("and"), _operator("and", swapped=True)
    __or__, __ror__ = _operator("or"), _operator("or", swapped=True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", swapped=True)
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)

    def __neg__(self) -> Scalar:
        from pumice.ir import ops

        return ops.apply("neg", self)

    def __invert__(self) -> Scalar:
        from pumice.ir import ops

        return ops.apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known while compiling")

    def __repr__(self) -> str:
        from pumice.ir.printing import show

        return show(self)


Operand: TypeAlias = Scalar | Number | Expr


@dataclass(frozen=True, eq=False, repr=False)
class Const(Scalar, metaclass=Interned):
    text: str  # The value's repr, which unlike the value tells -0.0 from 0.0 and makes NaN equal itself.
    dtype: DType

    @cached_property
    def value(self) -> Any:
        if self.dtype is DType.BOOL:
            return self.text == "True"
        return float(self.text) if self.dtype.is_float else int(self.text)


@dataclass(frozen=True, eq=False, repr=False)
class IndexValue(Scalar, metaclass=Interned):
    """An index as an int32 or int64 value. It is computed in 32 bits either way: `ops.scalar` knows when it may be."""

    index: Index
    dtype: DType

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Scalar, metaclass=Interned):
    tensor: Tensor
    index: tuple[Index, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.tensor.dtype

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.index


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Scalar, metaclass=Interned):
    """A primitive applied to operands. `ops` lists the primitives."""

    op: str
    arguments: tuple[Scalar, ...]
    dtype: DType

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.arguments

    def __post_init__(self) -> None:
        """Most scalars are these, and most have the variables of one of their arguments."""
        found: Free = frozenset()
        for x in self.arguments:
            found = x.free if found <= x.free else found if x.free <= found else found | x.free
        vars(self).update(free=found, children=self.arguments)


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Scalar, metaclass=Interned):
    """`body` combined over every value of `var`, in an order of the kernel's choosing. NaN wins max and min."""

    kind: ReduceKind
    var: Var
    body: Scalar

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.body.dtype

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.body,)

    @property
    def bound(self) -> tuple[Var | Placeholder, ...]:
        return (self.var,)


class Placeholder(Scalar):
    """A value that something around the expression supplies: a template's accumulator, or what a loop carries."""

    def __init__(self, name: str, dtype: DType) -> None:
        self.name, self.dtype = name, dtype
        self.free = frozenset((self,))


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Scalar, metaclass=Interned):
    """One result of a sequential loop: `carried` starts as `initial` and becomes `updated`, `count` times over."""

    var: Var
    count: Index  # May be data. Never more than the extent of a variable that is used; else that is only an estimate.
    carried: tuple[Placeholder, ...]
    initial: tuple[Scalar, ...]
    updated: tuple[Scalar, ...]
    result: int

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.carried[self.result].dtype

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.initial + self.updated

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.count,)

    @property
    def bound(self) -> tuple[Var | Placeholder, ...]:
        return (self.var, *self.carried)


def walk(*roots: Scalar) -> Iterator[Scalar]:
    """Each distinct subexpression once, operands before their users."""
    seen: set[Scalar] = set()
    path: list[Scalar] = []
    waiting = [iter(roots)]
    while waiting:
        for node in waiting[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                waiting.append(iter(node.children))
                break
        else:
            waiting.pop()
            if path:
                yield path.pop()


def loads(*roots: Scalar) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load)]
