"""Sizes that only the device knows while a segment runs, and the room that the host makes for them."""

import functools

from pumice.ir.index import Atom, Binary, Counted, Div, Index, Min, Mod, counts, product, terms, total
from pumice.ir.index_ranges import CACHE_SIZE, known_le, maximum, minimum

Span = tuple[Index, Index]


def room(size: Index) -> Index:
    """A size that the host knows, and that is no less than this one whatever the data."""
    return _span(size)[1] if counts(size) else size


@functools.lru_cache(CACHE_SIZE)
def _span(size: Index) -> Span:
    if not counts(size):
        return size, size
    if isinstance(size, Counted):
        return size.low, room(size.most)
    if isinstance(size, Binary):
        return _of_binary(size, _span(size.left), _span(size.right))
    scales: dict[tuple[Atom, ...], Index] = {}  # What the host knows of each term is summed first, so it can cancel.
    for atoms, coefficient in terms(size):
        unknown = tuple(filter(counts, atoms))
        scales[unknown] = scales.get(unknown, 0) + product(x for x in atoms if not counts(x)) * coefficient
    spans = [functools.reduce(_times, map(_span, unknown), (scale, scale)) for unknown, scale in scales.items()]
    return total(low for low, _ in spans), total(high for _, high in spans)


def _of_binary(atom: Binary, left: Span, right: Span) -> Span:
    divisors = [maximum(x, 1) for x in right]
    if isinstance(atom, Mod):
        return 0, divisors[1] - 1
    if isinstance(atom, Div):
        low, high = _around([a // b for a in left for b in divisors])
        return (low, high) if known_le(1, right[0]) else _around([low, high, 0])
    pick = minimum if isinstance(atom, Min) else maximum
    return pick(left[0], right[0]), pick(left[1], right[1])


def _times(a: Span, b: Span) -> Span:
    if known_le(0, a[0]) and known_le(0, b[0]):
        return a[0] * b[0], a[1] * b[1]
    return _around([x * y for x in a for y in b])


def _around(corners: list[Index]) -> Span:
    distinct = dict.fromkeys(corners)
    return functools.reduce(minimum, distinct), functools.reduce(maximum, distinct)
