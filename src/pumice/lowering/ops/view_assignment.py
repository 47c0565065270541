"""Assignment to a view, as functionalization says it: `x[a:b] = y` is a new `x` that differs in one region.

Into a mutable buffer, or a small part of something large, it is a write in place. Otherwise it is a fusible select.
"""

from collections.abc import Callable, Sequence

from pumice.ir import ops
from pumice.ir.graph import Role, Tensor
from pumice.ir.index import Index, variables
from pumice.ir.index_ranges import hint
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load, Scalar
from pumice.lowering.core.builder import result, scatter, tensor_behind
from pumice.lowering.core.provenance import definition, writer
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, normalize_dim, replaced
from pumice.lowering.ops.views import checked_position, diagonal_source, slice_start

_LARGE = 1 << 16
_SMALL_PART = 8


@lowers(aten.copy.default, linear=True)
def copy(_target: Value, source: Value, *_: object) -> Value:
    shape = result().shape
    return source.reshape(source.shape[max(source.rank - len(shape), 0) :]).expand(shape)


def _assigned(
    x: Value,
    values: Value,
    place: Callable[[Position], Sequence[Index]],
    find: Callable[[Position], tuple[Scalar, Sequence[Index]]],
) -> Value:
    """`place` takes a position in `values` to one in `x`. `find` goes back, and says whether there is one."""
    values = values.to(x.dtype)
    if values.numel == 0:
        return x
    if values.numel == x.numel and values.shape == x.shape:
        return values
    if (direct := _written_directly(x, values, place)) is not None:
        return direct
    source = x[variables(x.shape)]
    small_part = hint(x.numel) >= max(_LARGE, _SMALL_PART * hint(values.numel))
    if small_part or (isinstance(source, Load) and _is_updated_in_place(source.tensor)):
        return scatter(x, values.shape, lambda at: (place(at), values[at], ops.TRUE))

    def element(at: Position) -> Scalar:
        inside, position = find(at)
        return ops.where(inside, values[position], x[at])

    return Value(x.shape, x.dtype, element)


def _is_updated_in_place(tensor: Tensor) -> bool:
    node = writer(tensor)
    return tensor.role is Role.STATE or (node is not None and node.stores[0].base is not None)


def _written_directly(x: Value, values: Value, place: Callable[[Position], Sequence[Index]]) -> Value | None:
    """`cache[layer, :, i] = y` arrives as: take the layer, write into that, put the layer back. This only writes."""
    tensor = tensor_behind(values)
    node = writer(tensor) if tensor else None
    if node is None or (store := node.stores[0]).base is None:
        return None
    axes = variables(values.shape)
    region = x.reindex(values.shape, place)
    if definition(store.base[axes]) is not region[axes]:
        return None

    def write(at: Position) -> tuple[Sequence[Index], Scalar, Scalar]:
        moved = store.rewritten(Rewriter(dict(zip(node.axes, at, strict=True))))
        return place(moved.index), moved.value, moved.guard

    return scatter(x, [axis.extent for axis in node.axes], write)


@lowers(aten.slice_scatter.default, linear=True)
def slice_scatter(x: Value, values: Value, dim: int, start: Index | None, _end: object, step: Index) -> Value:
    dim = normalize_dim(dim, x.rank)
    first = slice_start(start, x.shape[dim])

    def find(at: Position) -> tuple[Scalar, Position]:
        number, between = (at[dim] - first) // step, (at[dim] - first) % step
        return ops.within(number, values.shape[dim]) & ops.eq(between, 0), replaced(at, dim, number)

    return _assigned(x, values, lambda at: replaced(at, dim, first + at[dim] * step), find)


@lowers(aten.select_scatter.default, linear=True)
def select_scatter(x: Value, values: Value, dim: int, index: Index) -> Value:
    dim = normalize_dim(dim, x.rank)
    index = checked_position(index, x, dim)
    return _assigned(
        x,
        values,
        lambda at: (*at[:dim], index, *at[dim:]),
        lambda at: (ops.eq(at[dim], index), at[:dim] + at[dim + 1 :]),
    )


@lowers(aten.diagonal_scatter.default, linear=True)
def diagonal_scatter(x: Value, values: Value, offset: int, dim1: int, dim2: int) -> Value:
    row, column = normalize_dim(dim1, x.rank), normalize_dim(dim2, x.rank)

    def find(at: Position) -> tuple[Scalar, Position]:
        others = (i for dim, i in enumerate(at) if dim not in (row, column))
        return ops.eq(at[column] - at[row], offset), (*others, at[row if offset >= 0 else column])

    return _assigned(x, values, diagonal_source(x, offset, dim1, dim2), find)
