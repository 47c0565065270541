"""What convolutions and pools share: windows that slide along the spatial axes."""

import functools
import itertools
from collections.abc import Callable, Sequence

from pumice.ir import ops
from pumice.ir.index import Index, product
from pumice.ir.scalar import Apply, ReduceKind, Scalar
from pumice.lowering.core.value import Position
from pumice.plan.dtypes import DType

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
    values = map(term, itertools.product(*map(range, extents)))
    return functools.reduce(functools.partial(_joined, kind), (ops.cast(x, ops.computed_in(x.dtype)) for x in values))


def _joined(kind: ReduceKind, total: Scalar, term: Scalar) -> Scalar:
    """A weighted tap is one instruction, as it is in a loop."""
    if kind == "add" and term.dtype is DType.F32 and isinstance(term, Apply) and term.op == "mul":
        return ops.apply("mad", *term.arguments, total)
    return ops.apply(kind, total, term)
