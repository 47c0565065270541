"""What convolutions and pools share: windows that slide along the spatial axes."""

import functools
import itertools
from collections.abc import Callable, Sequence

from pumice.ir import ops
from pumice.ir.index import Index, product
from pumice.ir.index_ranges import hint
from pumice.ir.scalar import ReduceKind, Scalar
from pumice.lowering.core.value import Position

_WRITTEN_OUT = 27  # Up to 5x5 or 3x3x3, straight-line code lets neighbouring taps share their bounds tests.
_WRITTEN_ROW = 9  # Of a larger window, a row at a time.


def per_axis(values: Sequence[Index] | Index, axes: int) -> tuple[Index, ...]:
    """An argument that may give one value for all axes."""
    given = tuple(values) if isinstance(values, Sequence) else (values,)
    return given * axes if len(given) == 1 else given


def over_window(kind: ReduceKind, taps: Sequence[Index], term: Callable[[Position], Scalar]) -> Scalar:
    """As `ops.reduce`, with a small window written out tap by tap."""
    extents = [extent for extent in taps if isinstance(extent, int)]
    if not isinstance(count := product(taps), int) or count == 0:
        return ops.reduce(kind, taps, term)
    if count > _WRITTEN_OUT:
        last = max(dim for dim, extent in enumerate(extents) if extent != 1)
        if extents[last] > _WRITTEN_ROW:
            return ops.reduce(kind, taps, term)
        return ops.reduce(kind, taps[:last], lambda row: over_window(kind, taps[last:], lambda at: term(row + at)))
    return written_out(kind, extents, term)


def written_out(kind: ReduceKind, taps: Sequence[Index], term: Callable[[Position], Scalar]) -> Scalar:
    """Of static extents."""
    places = itertools.product(*(range(hint(extent)) for extent in taps))
    values = (ops.cast(x, ops.computed_in(x.dtype)) for x in map(term, places))
    return functools.reduce(functools.partial(ops.joined, kind), values)
