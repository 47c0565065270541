"""Division, remainders and flattening of indices, simplified with known ranges.

A reshape is `unflatten(flatten(index, new_shape), old_shape)`. These rules cancel the divisions that this makes,
which would otherwise dominate every kernel.
"""

import functools
import math
from collections.abc import Iterator, Sequence

from pumice.ir.index import Div, Expr, Index, Mod, Monomial, is_size, polynomial, product, terms, total
from pumice.ir.index_ranges import CACHE_SIZE, interval, known_le, known_within


def flatten(index: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major offset of a position."""
    offset: Index = 0
    for i, extent in zip(index, shape, strict=True):
        offset = offset * extent + i if extent != 1 else offset
    return recombine(offset)


def unflatten(offset: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The position at a row-major offset, which is taken to lie inside the shape."""
    if 0 in shape:
        return (0,) * len(shape)
    index: list[Index] = [0] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(axes[1:]):
        offset, index[axis] = divide(offset, shape[axis])
    if axes:
        index[axes[0]] = offset
    return tuple(index)


def ceil_div(numerator: Index, divisor: Index) -> Index:
    return (numerator + divisor - 1) // divisor


def round_up(size: Index, multiple: int) -> Index:
    return ceil_div(size, multiple) * multiple


def known_multiple(index: Index, factor: int) -> bool:
    return all(coefficient % factor == 0 for _, coefficient in terms(index))


@functools.lru_cache(CACHE_SIZE)
def divide(numerator: Index, divisor: Index) -> tuple[Index, Index]:
    """The floored quotient and the remainder, for a divisor that is a positive size."""
    if isinstance(divisor, int):
        if divisor <= 0:
            raise ValueError(f"an index is divided by {divisor}")
        if isinstance(numerator, int):
            return divmod(numerator, divisor)
    elif not divisor.is_size:
        raise ValueError(f"an index is divided by {divisor}, which is not a size")
    whole, rest = _multiples(recombine(numerator), divisor)
    quotient, remainder = _divide_rest(rest, divisor)
    return whole + quotient, remainder


def _divide_rest(rest: Index, divisor: Index) -> tuple[Index, Index]:
    if rest == 0 or known_within(rest, divisor):
        return 0, rest
    if rest == -1:
        return -1, divisor - 1
    low, high = interval(rest)
    if isinstance(divisor, int) and low // divisor == high // divisor:
        return low // divisor, rest - low // divisor * divisor

    # (g * coarse + fine) / (g * d), where 0 <= fine < g, is coarse / d: low digits never carry.
    for factor in _factors(rest, divisor):
        coarse, fine = _multiples(rest, factor)
        if coarse != 0 and known_within(fine, factor):
            quotient, remainder = divide(coarse, _long_division(divisor, factor)[0])
            return quotient, remainder * factor + fine

    if isinstance(rest, Mod) and (parts := _long_division(rest.right, divisor))[1] == 0:
        quotient, remainder = divide(rest.left, divisor)
        return quotient % parts[0], remainder
    for atoms, coefficient in terms(rest):
        if coefficient == 1 and len(atoms) == 1 and isinstance(inner := atoms[0], Div):
            # Nested quotients become one, so that the digits of an offset have one spelling.
            merged = inner.left + (rest - inner) * inner.right
            if is_size(rest - inner):
                return _quotient(merged, inner.right * divisor), Mod(rest, divisor)
    return Div(rest, divisor), Mod(rest, divisor)


def _quotient(numerator: Index, divisor: Index) -> Index:
    whole, rest = _multiples(numerator, divisor)
    return whole + (0 if known_within(rest, divisor) else Div(rest, divisor))


def _factors(rest: Index, divisor: Index) -> Iterator[Index]:
    """Proper factors of the divisor that it shares with some coefficient."""
    content = math.gcd(*(coefficient for _, coefficient in terms(divisor)))
    for coefficient in _by_variable(rest).values():
        proper = isinstance(coefficient, Expr) and coefficient != divisor and known_le(0, coefficient)
        if proper and _long_division(divisor, coefficient)[1] == 0:
            yield coefficient
    shared = {math.gcd(content, coefficient) for atoms, coefficient in terms(rest) if atoms}
    yield from sorted((factor for factor in shared if factor not in (1, divisor)), reverse=True)


def _multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Splits an index into whole * divisor + rest, taking each variable's term whole or not at all."""
    if isinstance(divisor, int):
        whole = polynomial({atoms: c // divisor for atoms, c in terms(index) if not atoms or c % divisor == 0})
    else:
        parts = []
        for atoms, coefficient in _by_variable(index).items():
            quotient, remainder = _long_division(coefficient, divisor)
            if remainder == 0 or not atoms:
                parts.append(quotient * product(atoms))
        whole = total(parts)
    return whole, index - whole * divisor


def _by_variable(index: Index) -> dict[Monomial, Index]:
    """The terms grouped by their atoms that are not sizes, each with a size for its coefficient."""
    groups: dict[Monomial, dict[Monomial, int]] = {}
    for atoms, coefficient in terms(index):
        sizes = tuple(atom for atom in atoms if atom.is_size)
        groups.setdefault(atoms[len(sizes) :], {})[sizes] = coefficient
    return {atoms: polynomial(group) for atoms, group in groups.items()}


def _long_division(numerator: Index, divisor: Index) -> tuple[Index, Index]:
    """Polynomial division: numerator = quotient * divisor + remainder."""
    leading, scale = terms(divisor)[0]
    quotient: Index = 0
    remainder: Index = 0
    while numerator != 0:
        atoms, coefficient = terms(numerator)[0]
        left = list(atoms)
        for atom in leading:
            if atom in left:
                left.remove(atom)
        if len(left) + len(leading) == len(atoms) and coefficient % scale == 0:
            part = polynomial({tuple(left): coefficient // scale})
            quotient, numerator = quotient + part, numerator - part * divisor
        else:
            part = polynomial({atoms: coefficient})
            remainder, numerator = remainder + part, numerator - part
    return quotient, remainder


@functools.lru_cache(CACHE_SIZE)
def recombine(index: Index) -> Index:
    """Joins neighbouring digits: x % d + d * (x // d) is x, and x % d + d * (x // d % e) is x % (d * e)."""
    if isinstance(index, int) or len(index.terms) < 2 or not any(isinstance(x, Mod) for x in index.operands):
        return index
    digits = {atoms[0]: scale for atoms, scale in _by_variable(index).items() if len(atoms) == 1}
    for low, scale in digits.items():
        if not isinstance(low, Mod):
            continue
        above = low.left // low.right
        for high, high_scale in digits.items():
            if high_scale != scale * low.right:
                continue
            if isinstance(high, Div) and ((high,), 1) in terms(above):
                joined = low.left - (above - high) * low.right
            elif isinstance(high, Mod) and above % high.right == high:
                joined = Mod(low.left, low.right * high.right)
            else:
                continue
            return recombine(index + (joined - low - high * low.right) * scale)
    return index
