"""Integer expressions for sizes and positions: polynomials over loop variables, dynamic sizes and a few other atoms.

An `Index` is a plain `int` whenever it is constant. Anything else is an interned `Expr` in canonical form, so `==`
means "the same expression", not "the same value for these sizes". Division floors, as in Python, and every
divisor is a positive size. The simplifying constructors are in `algebra`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from pumice.ir.interning import Interned, cached_property

if TYPE_CHECKING:
    from pumice.ir.graph import Tensor
    from pumice.ir.scalar import Placeholder, Scalar

INT32_MAX = 2**31 - 1

Monomial: TypeAlias = tuple["Atom", ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]
Free: TypeAlias = "frozenset[Var | Placeholder]"

_serials = itertools.count()
_RANK = operator.attrgetter("rank")


class Expr:
    """An index that is not a constant."""

    @property
    def terms(self) -> Terms:
        raise NotImplementedError

    @property
    def operands(self) -> tuple[Index, ...]:
        return ()

    @cached_property
    def free(self) -> Free:
        """The loop variables and placeholders that the value depends on."""
        return frozenset().union(*map(free, self.operands))

    @cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        """The parts that are data, not arithmetic."""
        return tuple(dict.fromkeys(found for x in self.operands if isinstance(x, Expr) for found in x.lookups))

    @cached_property
    def is_size(self) -> bool:
        """Whether the host can work it out from the dynamic sizes alone."""
        return not self.free and not self.lookups

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The dynamic sizes in its arithmetic, and in the extents of its variables."""
        return frozenset().union(*map(symbols, self.operands))

    def __add__(self, other: Index) -> Index:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return total((self, other)) if other != 0 else self

    def __mul__(self, other: Index) -> Index:
        if not isinstance(other, int | Expr):
            return NotImplemented
        if other == 1:
            return self
        product: dict[Monomial, int] = {}
        for left, a in self.terms:
            for right, b in terms(other):
                monomial = tuple(sorted(left + right, key=_RANK)) if left and right else left or right
                product[monomial] = product.get(monomial, 0) + a * b
        return polynomial(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return _divmod(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divmod(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return _divmod(other, self)[1]

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known while compiling")


Index: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Index, ...]


class Atom(Expr):
    """A factor of a polynomial's term."""

    @cached_property
    def terms(self) -> Terms:
        return (((self,), 1),)

    @cached_property
    def rank(self) -> tuple[int, str]:
        """Sizes sort by name and the rest by age, so that like layers give like text."""
        return (-1, repr(self)) if self.is_size else (next(_serials), "")


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Atom, metaclass=Interned):
    """A dynamic size. `hint` is its value in the example inputs, which only heuristics may use."""

    name: str
    low: int
    high: int
    hint: int

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset((self,))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Counted(Symbol):
    """A size that a kernel works out, and that others read from `tensor`. The host knows only its `most`."""

    most: Index
    tensor: Tensor


class Var(Atom):
    """A loop variable that runs from 0 to `extent` - 1. Each one made is distinct."""

    def __init__(self, extent: Index, name: str = "i") -> None:
        self.extent, self.name = extent, name
        self.rounds = extent  # How far it goes on average, where data may end its loop early. Only for estimates.
        self.rank = (next(_serials), "")
        self.free = frozenset((self,))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols(self.extent)

    def __repr__(self) -> str:
        return f"{self.name}{self.rank[0]}"


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Atom, metaclass=Interned):
    left: Index
    right: Index

    @property
    def operands(self) -> tuple[Index, ...]:
        return self.left, self.right

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({self.left}, {self.right})"


class Div(Binary): ...


class Mod(Binary): ...


class Min(Binary): ...


class Max(Binary): ...


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Atom, metaclass=Interned):
    """An int32 scalar used as an index, known to lie between two sizes, both included."""

    value: Scalar
    low: Index
    high: Index

    @cached_property
    def free(self) -> Free:
        return self.value.free

    @cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        return (self,)

    def __repr__(self) -> str:
        return f"<{self.value}>"


@dataclass(frozen=True, eq=False, repr=False)
class Polynomial(Expr, metaclass=Interned):
    summands: Terms

    @property
    def terms(self) -> Terms:
        return self.summands

    @cached_property
    def operands(self) -> tuple[Index, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.summands for atom in monomial))

    def __repr__(self) -> str:
        parts = ("*".join(map(repr, atoms if c == 1 and atoms else (c, *atoms))) for atoms, c in self.summands)
        return " + ".join(parts).replace("+ -", "- ")


def terms(index: Index) -> Terms:
    """The summands, highest degree first; a constant one comes last."""
    if isinstance(index, int):
        return (((), index),) if index else ()
    return index.terms


def polynomial(coefficients: Mapping[Monomial, int]) -> Index:
    kept = [term for term in coefficients.items() if term[1]]
    if not kept:
        return 0
    if len(kept) == 1:
        atoms, coefficient = kept[0]
        if not atoms:
            return coefficient
        if coefficient == 1 and len(atoms) == 1:
            return atoms[0]
    else:
        kept.sort(key=lambda term: (-len(term[0]), *map(_RANK, term[0])))
    return Polynomial(tuple(kept))


def total(summands: Iterable[Index]) -> Index:
    coefficients: dict[Monomial, int] = {}
    for summand in summands:
        for monomial, coefficient in terms(summand):
            coefficients[monomial] = coefficients.get(monomial, 0) + coefficient
    return polynomial(coefficients)


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors)


def free(index: Index) -> Free:
    return frozenset() if isinstance(index, int) else index.free


def symbols(index: Index) -> frozenset[Symbol]:
    return frozenset() if isinstance(index, int) else index.symbols


def counts(index: Index) -> list[Counted]:
    return [symbol for symbol in symbols(index) if isinstance(symbol, Counted)]


def is_size(index: Index) -> bool:
    return isinstance(index, int) or index.is_size


def constant_term(index: Index) -> int:
    summands = terms(index)
    return summands[-1][1] if summands and not summands[-1][0] else 0


def variables(shape: Iterable[Index], name: str = "i") -> tuple[Var, ...]:
    return tuple(Var(extent, name) for extent in shape)


class CommonAxes:
    """One variable for each place and extent. Renamed to these, expressions of different nodes can be compared."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, Index], Var] = {}

    def __call__(self, extents: Iterable[Index]) -> tuple[Var, ...]:
        return tuple(self._known.setdefault(key, Var(key[1])) for key in enumerate(extents))

    def renaming(self, axes: Sequence[Var]) -> dict[Var, Var]:
        return dict(zip(axes, self(axis.extent for axis in axes), strict=True))


def _divmod(numerator: Index, divisor: Index) -> tuple[Index, Index]:
    from pumice.ir.algebra import divide  # The simplifier is built on these classes.

    return divide(numerator, divisor)
