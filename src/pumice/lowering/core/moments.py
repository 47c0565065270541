"""Means and variances. Each distance is taken from a mean that is already known, so a large one cancels nothing."""

import dataclasses
from collections.abc import Callable, Sequence

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, unflatten
from pumice.ir.graph import Loops, Store
from pumice.ir.index import Index, Var, product
from pumice.ir.index_ranges import at_typical_sizes, minimum
from pumice.ir.scalar import Scalar
from pumice.lowering.core.along_dims import averaged, count, mapped, reduced
from pumice.lowering.core.builder import current, settle
from pumice.lowering.core.value import Position, Value, stored

_LONGEST_WHOLE = 12288  # As many as one workgroup keeps in its registers.
_PART = 256
_SHORTEST_PART = 32


def in_parts(x: Value, dims: Sequence[int]) -> bool:
    """Whether `moments` takes dispatches of its own. Otherwise it can join the kernel that uses it."""
    return x.numel != 0 and at_typical_sizes(count(x, dims)) > _LONGEST_WHOLE


def moments(x: Value, dims: Sequence[int], repeated: Sequence[int] = ()) -> tuple[Value, Value]:
    """The mean, and the sum of squared distances from it. They may have a copy at each place along `repeated`."""
    x = x.widened()
    if in_parts(x, dims):
        return _merged(x, list(dims), repeated)
    mean = settle(averaged(x, dims))
    return mean, reduced("add", mapped(lambda v, m: (v - m) * (v - m), x, mean), dims)


def _merged(x: Value, dims: list[int], repeated: Sequence[int]) -> tuple[Value, Value]:
    """Memory is read once, for the moments of parts that fit registers. A second kernel merges those.

    A part keeps to one place along the first axis. That is often the channel, which may lie first or last in memory.
    """
    inner = dims[1:] if at_typical_sizes(count(x, dims[1:])) >= _SHORTEST_PART else dims
    outer = [dim for dim in range(x.rank) if dim not in inner]
    extents = [x.shape[dim] for dim in inner]
    length = product(extents)
    part = _part_length(length)
    parts = ceil_div(length, part)

    def size(number: Index) -> Index:
        return minimum(length - number * part, part)

    def of_part(at: Position) -> tuple[Scalar, Scalar]:
        def total(term: Callable[[Scalar], Scalar]) -> Scalar:
            def masked(i: Position) -> Scalar:
                offset = at[-1] * part + i[0]
                place = dict(zip(outer + inner, (*at[:-1], *unflatten(offset, extents)), strict=True))
                return ops.where(ops.less(offset, length), term(x[[place[dim] for dim in range(x.rank)]]), 0)

            return ops.reduce("add", (part,), masked)

        mean = total(lambda v: v) / size(at[-1])
        return mean, total(lambda v: (v - mean) * (v - mean))

    means, squares = _settled_together((*(x.shape[dim] for dim in outer), parts), of_part)
    across = [dim for dim in outer if dim in dims]

    def of_all(at: Position) -> tuple[Scalar, Scalar]:
        def total(term: Callable[[Position, Index], Scalar]) -> Scalar:
            def of_each(i: Position) -> Scalar:
                place = dict(enumerate(at)) | dict(zip(across, i, strict=False))
                return term((*(place[dim] for dim in outer), i[-1]), size(i[-1]))

            return ops.reduce("add", (*(x.shape[dim] for dim in across), parts), of_each)

        mean = total(lambda i, n: means[i] * n) / count(x, dims)
        return mean, total(lambda i, n: squares[i] + (means[i] - mean) * (means[i] - mean) * n)

    return _settled_together([1 if d in dims and d not in repeated else n for d, n in enumerate(x.shape)], of_all)


def _part_length(length: Index) -> int:
    """One that leaves no short part, if there is such."""
    if not isinstance(length, int):
        return _PART
    return next((part for part in range(_PART, _PART // 2, -4) if length % part == 0), min(length, _PART))


def _settled_together(shape: Sequence[Index], both: Callable[[Position], tuple[Scalar, Scalar]]) -> tuple[Value, Value]:
    at = tuple(0 if extent == 1 else Var(extent) for extent in shape)
    axes = tuple(axis for axis in at if isinstance(axis, Var))
    stores = []
    for name, value in zip(("mean", "squares"), both(at), strict=True):
        tensor = current().temporary([axis.extent for axis in axes], value.dtype)
        stores.append(Store(dataclasses.replace(tensor, name=f"{tensor}_{name}"), axes, value))
    current().add(Loops, axes=axes, stores=tuple(stores), pinned=True)
    kept = [dim for dim, extent in enumerate(shape) if extent != 1]
    mean, squares = (stored(x.tensor).reindex(shape, lambda i: [i[dim] for dim in kept]) for x in stores)
    return mean, squares
