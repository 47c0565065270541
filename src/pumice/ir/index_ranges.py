"""What can be proved about an index from the ranges of its variables and sizes."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Mapping

from pumice.ir.index import (
    INT32_MAX,
    Atom,
    Binary,
    Div,
    Index,
    Lookup,
    Max,
    Min,
    Mod,
    Monomial,
    Symbol,
    Var,
    is_size,
    polynomial,
    product,
    terms,
    total,
)

CACHE_SIZE = 1 << 15

_planned = contextvars.ContextVar[Mapping[Atom, int] | None]("planned", default=None)


@functools.lru_cache(CACHE_SIZE)
def interval(index: Index) -> tuple[int, int]:
    """The least and greatest value, for any sizes."""
    match index:
        case int():
            return index, index
        case Symbol():
            return index.low, index.high
        case Var():
            return 0, max(longest(index.extent) - 1, 0)
        case Lookup():
            low = interval(index.low)[0]
            return low, max(low, interval(index.high)[1])
        case Binary():
            (a, b), (c, d) = interval(index.left), interval(index.right)
            if isinstance(index, Min):
                return min(a, c), min(b, d)
            if isinstance(index, Max):
                return max(a, c), max(b, d)
            c, d = max(c, 1), max(d, 1)
            if isinstance(index, Div):
                return min(a // c, a // d), max(b // c, b // d)
            return 0, min(b, d - 1) if a >= 0 else d - 1
    least = greatest = 0
    for atoms, coefficient in index.terms:
        low = high = coefficient
        for atom in atoms:
            corners = [x * y for x in (low, high) for y in interval(atom)]
            low, high = min(corners), max(corners)
        least, greatest = least + low, greatest + high
    return least, greatest


def longest(extent: Index) -> int:
    """The most that an axis or a loop can be. A call that would count past 32 bits is refused before it runs."""
    return extent if isinstance(extent, int) else min(interval(extent)[1], INT32_MAX)


@functools.lru_cache(CACHE_SIZE)
def extremes(index: Index) -> tuple[Index, Index]:
    """The least and greatest value as expressions of the dynamic sizes."""
    if is_size(index):
        return index, index
    match index:
        case Var():
            return 0, index.extent - 1
        case Lookup():
            return index.low, index.high
        case Div():
            low, high = extremes(index.left)
            return low // index.right, high // index.right
        case Mod():
            return 0, index.right - 1
        case Min() | Max():
            (a, b), (c, d) = extremes(index.left), extremes(index.right)
            pick = minimum if isinstance(index, Min) else maximum
            return pick(a, c), pick(b, d)
    lows, highs = [], []
    for atoms, coefficient in terms(index):
        if len(atoms) > 1 and any(interval(atom)[0] < 0 for atom in atoms):
            low, high = interval(product(atoms))
        else:
            low, high = (product(extremes(atom)[side] for atom in atoms) for side in (0, 1))
        lows.append((low if coefficient > 0 else high) * coefficient)
        highs.append((high if coefficient > 0 else low) * coefficient)
    return total(lows), total(highs)


def known_le(a: Index, b: Index) -> bool:
    """Whether a <= b is certain. False also means "cannot tell"."""
    return _nonnegative(b - a)


def known_within(index: Index, extent: Index) -> bool:
    return known_le(0, index) and known_le(index, extent - 1)


@functools.lru_cache(CACHE_SIZE)
def _nonnegative(index: Index) -> bool:
    low, high = interval(index)
    if low >= 0 or high < 0:
        return low >= 0
    if not is_size(index):
        return _nonnegative(extremes(index)[0])
    # Count each atom up from its least value: if no coefficient is then negative, neither is the sum.
    if all(c >= 0 for _, c in terms(map_atoms(index, lambda atom: atom + interval(atom)[0]))):
        return True
    for atoms, coefficient in terms(index):
        if len(atoms) == 1 and isinstance(choice := atoms[0], Min | Max):
            cases = (_nonnegative(index + (operand - choice) * coefficient) for operand in choice.operands)
            return any(cases) if isinstance(choice, Max) == (coefficient > 0) else all(cases)
    return False


def at_most(a: Index, b: Index) -> Index:
    """One where a <= b, and zero elsewhere."""
    return clamp(b - a + 1, 0, 1)


def minimum(a: Index, b: Index) -> Index:
    return a if known_le(a, b) else b if known_le(b, a) else Min(a, b)


def maximum(a: Index, b: Index) -> Index:
    return b if known_le(a, b) else a if known_le(b, a) else Max(a, b)


def clamp(index: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(index, low), high)


def map_atoms(index: Index, replace: Callable[[Atom], Index]) -> Index:
    coefficients: dict[Monomial, int] = {}
    for atoms, factor in terms(index):
        for monomial, coefficient in terms(replace(atoms[0]) if len(atoms) == 1 else product(map(replace, atoms))):
            coefficients[monomial] = coefficients.get(monomial, 0) + factor * coefficient
    return polynomial(coefficients)


def with_sizes(size: Index, values: Mapping[Atom, Index]) -> Index:
    """With these in place of some symbols, and nothing simplified."""

    def replaced(atom: Atom) -> Index:
        if isinstance(atom, Binary):
            return type(atom)(with_sizes(atom.left, values), with_sizes(atom.right, values))
        return values.get(atom, atom)

    return map_atoms(size, replaced)


def evaluate(index: Index, values: Mapping[Atom, int]) -> int:
    """The value where the given atoms are as given, other sizes are at their hints, and all else is at its least."""
    return index if isinstance(index, int) else _evaluate(index, values, {})


def _evaluate(index: Index, values: Mapping[Atom, int], known: dict[Index, int]) -> int:
    """Views share their parts, so without `known` a chain of them would take exponential time."""
    match index:
        case int():
            return index
        case Symbol():
            return values.get(index, index.hint)
        case Var():
            return values.get(index, 0)
        case Lookup():
            return _evaluate(index.low, values, known)
        case _ if index in known:
            return known[index]
        case Binary():
            a, b = _evaluate(index.left, values, known), _evaluate(index.right, values, known)
            if isinstance(index, Min | Max):
                return min(a, b) if isinstance(index, Min) else max(a, b)
            return 0 if b == 0 else a // b if isinstance(index, Div) else a % b
    known[index] = sum(c * math.prod(_evaluate(atom, values, known) for atom in atoms) for atoms, c in index.terms)
    return known[index]


def hint(size: Index) -> int:
    """A size's value for the example inputs. For heuristics only."""
    return evaluate(size, {})


def ample(size: Index) -> int:
    """For a choice that must serve all sizes. Examples are often small, so this leans towards the upper bound."""
    return size if isinstance(size, int) else max(hint(size), min(interval(size)[1], 128))


def typical(size: Index) -> int:
    """The value to plan for: that at the sizes of `planned_for`, or else an ample one."""
    planned = _planned.get()
    return ample(size) if planned is None else evaluate(size, planned)


@contextlib.contextmanager
def planned_for(sizes: Mapping[Atom, int]) -> Iterator[None]:
    """For choosing a kernel that need only suit these sizes. Those that are left out are as in the example."""
    token = _planned.set(sizes)
    try:
        yield
    finally:
        _planned.reset(token)


def at_typical_sizes(size: Index) -> int:
    """The value where each dynamic size is `typical`. Unlike that, it keeps products, so counts can be compared."""
    return size if isinstance(size, int) else evaluate(size, {x: typical(x) for x in size.symbols})


def step(index: Index, var: Var) -> int:
    """About how far an index moves when `var` goes up by one. For heuristics only."""
    return abs(evaluate(index, {var: 1}) - evaluate(index, {}))
