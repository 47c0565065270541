"""Writing at positions that are data.

Where indices repeat, the last write wins, as on the CPU, and accumulation has a fixed order. Plain writes are done in
place and touch only what they change.
"""

from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.algebra import flatten
from pumice.ir.index import Index, product, symbols, variables
from pumice.ir.index_ranges import interval, known_le
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.along_dims import combine, mapped
from pumice.lowering.core.builder import Spec, check, checked_index, current, require_equal, result, scatter, settle
from pumice.lowering.core.provenance import counts_up
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, generate, normalize_dim, replaced
from pumice.lowering.ops.grouped_reductions import KINDS, Bins
from pumice.lowering.ops.indexing import is_mask, select_by, with_an_axis
from pumice.lowering.ops.merging import sort_keys
from pumice.lowering.ops.scans import pairs_are_cheap
from pumice.lowering.ops.searching import numbered
from pumice.lowering.ops.selecting import without_masks
from pumice.plan.dtypes import DType
from pumice.weights.questions import Values, question


def _slots(indices: Value, extent: Index, *, wrap: bool) -> Value:
    return generate(indices.shape, DType.I32, checked_index(indices, extent, wrap=wrap))


def _without_broadcasts(slots: Value, dim: int) -> Value:
    axes = variables(slots.shape)
    used = slots[axes].free
    return slots.reindex([x.extent if x in used or d == dim else 1 for d, x in enumerate(axes)], lambda at: at)


def _everywhere(like: Value) -> Value:
    return generate(like.shape, DType.BOOL, lambda _: True)


def _is_last(slots: Value, dim: int) -> Value:
    """Whether no later position along an axis has the same slot."""
    slots, length = _without_broadcasts(slots, dim), slots.shape[dim]
    if interval(length)[1] <= 1 or slots.numel == 0:
        return _everywhere(slots)
    if pairs_are_cheap(slots, dim):

        def element(at: Position) -> Scalar:
            def clashes(i: Position) -> Scalar:
                return ops.less(at[dim], i[0]) & ops.eq(slots[replaced(at, dim, i[0])], slots[at])

            return ~combine("max", (length,), clashes, DType.BOOL)

        return settle(Value(slots.shape, DType.BOOL, element))
    keys, order = sort_keys(slots, dim)

    def write(at: Position) -> tuple[Position, Scalar, Scalar]:
        followed = ops.less(at[dim] + 1, length) & ops.eq(keys[replaced(at, dim, at[dim] + 1)], keys[at])
        return replaced(at, dim, ops.to_index(order[at], length)), ops.cast(~followed, DType.I32), ops.TRUE

    return scatter(Spec(slots.shape, DType.I32), slots.shape, write).to(DType.BOOL)


@question(safe=(False,))
def _are_distinct(values: Values, extent: int) -> bool:
    places = values.whole() % extent
    return bool(places.unique().numel() == places.numel())


def _plainly_distinct(indices: Value, extent: Index, wrap: bool) -> bool:
    """Whether valid indices cannot repeat, as a cache's positions cannot. Then nothing need look for duplicates."""
    if indices.data is not None and isinstance(extent, int) and extent > 0:
        return _are_distinct(indices.data, extent)
    # A run longer than the axis could wrap round onto itself.
    return (not wrap or known_le(indices.numel, extent)) and counts_up(indices.reshape((indices.numel,)))


def _overwritten(x: Value, dim: int, slots: Value, values: Value, wins: Value) -> Value:
    def write(at: Position) -> tuple[Position, Scalar, Scalar]:
        return replaced(at, dim, ops.to_index(slots[at], x.shape[dim])), values[at], wins[at]

    return scatter(x, values.shape, write)


def _accumulated(x: Value, dim: int, slots: Value, values: Value, name: str, *, include_self: bool = True) -> Value:
    """`values` may be smaller than `x` along any axis, and `slots` broadcasts against it."""
    if values.numel == 0 or x.numel == 0:
        return x
    bins = Bins(_without_broadcasts(slots, dim), dim, x.shape[dim], values.numel)
    kind, old = KINDS[name], x.widened()
    totals = bins.reduced(kind, values.to(x.dtype))
    counts = settle(bins.counts()) if name == "mean" or not include_self else None

    def element(at: Position) -> Scalar:
        touched = ops.all_of([ops.less(i, extent) for i, extent in zip(at, totals.shape, strict=True)])
        new = ops.apply(kind, old[at], totals[at]) if include_self else totals[at]
        if counts is not None:
            touched &= counts[at] > 0
            if name == "mean":
                new = _mean(ops.cast(new, x.dtype) if x.dtype.is_integer else new, counts[at] + int(include_self))
        return ops.where(touched, ops.cast(new, old.dtype), old[at])

    return Value(x.shape, old.dtype, element)


def _mean(total: Scalar, count: Scalar) -> Scalar:
    """Integers round down."""
    total = ops.cast(total, DType.I32 if total.dtype is DType.BOOL else ops.computed_in(total.dtype))
    divisor = ops.cast(ops.maximum(count, 1), total.dtype)
    quotient = total / divisor
    return quotient if total.dtype.is_float else ops.where(quotient * divisor > total, quotient - 1, quotient)


def _scatter(
    x: Value, dim: int, indices: Value, source: Value | Operand, name: str | None, include_self: bool
) -> Value:
    if indices.numel == 0:
        return x
    base, dim, indices = with_an_axis(x), normalize_dim(dim, x.rank), with_an_axis(indices)
    slots = _slots(indices, base.shape[dim], wrap=False)
    if isinstance(source, Value):
        values = with_an_axis(source).reindex(indices.shape, lambda at: at)
    else:
        values = generate(indices.shape, x.dtype, lambda _: source)
    if name is None:
        return _overwritten(base, dim, slots, values, _is_last(slots, dim)).reshape(x.shape)
    return _accumulated(base, dim, slots, values, name, include_self=include_self).reshape(x.shape)


@lowers(aten.scatter.src, linear=True)
@lowers(aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_(x: Value, dim: int, indices: Value, source: Value | Operand, *, reduce: str | None = None) -> Value:
    return _scatter(x, dim, indices, source, reduce, True)


@lowers(aten.scatter_add.default, linear=True)
def scatter_add(x: Value, dim: int, indices: Value, source: Value) -> Value:
    return _scatter(x, dim, indices, source, "sum", True)


@lowers(aten.scatter_reduce.two)
def scatter_reduce(x: Value, dim: int, indices: Value, source: Value, name: str, *, include_self: bool) -> Value:
    return _scatter(x, dim, indices, source, name, include_self)


def _by_slices(
    x: Value, dim: int, indices: Value, source: Value, *, wrap: bool = False
) -> tuple[Value, int, Value, Value]:
    """The base, axis, slots and values of an operator that sends whole slices along one axis."""
    base, dim = with_an_axis(x), normalize_dim(dim, x.rank)
    slots = _slots(indices, base.shape[dim], wrap=wrap).reshape(replaced((1,) * base.rank, dim, indices.numel))
    return base, dim, slots, source.reshape(replaced(base.shape, dim, indices.numel))


@lowers(aten.index_copy.default, linear=True)
def index_copy(x: Value, dim: int, indices: Value, source: Value, wrap: bool = False) -> Value:
    base, dim, slots, values = _by_slices(x, dim, indices, source, wrap=wrap)
    wins = _everywhere(slots) if _plainly_distinct(indices, base.shape[dim], wrap) else _is_last(slots, dim)
    return _overwritten(base, dim, slots, values, wins).reshape(x.shape)


@lowers(aten.index_add.default)
def index_add(x: Value, dim: int, indices: Value, source: Value, *, alpha: Operand) -> Value:
    scaled = mapped(lambda v: v * ops.scalar(alpha, v.dtype), source)
    return _accumulated(*_by_slices(x, dim, indices, scaled), "sum").reshape(x.shape)


@lowers(aten.index_reduce.default)
def index_reduce(x: Value, dim: int, indices: Value, source: Value, name: str, *, include_self: bool) -> Value:
    return _accumulated(*_by_slices(x, dim, indices, source), name, include_self=include_self).reshape(x.shape)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Value, dim: int, indices: Value, fill: Value | Operand) -> Value:
    shape = replaced(with_an_axis(x).shape, normalize_dim(dim, x.rank), indices.numel)
    source = generate(shape, x.dtype, lambda _: fill[()] if isinstance(fill, Value) else fill)
    return index_copy(x, dim, indices, source, wrap=True)


@lowers(aten.put.default, linear=True)
def put(x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    flat = x.reshape((x.numel,))
    if accumulate:
        return _accumulated(*_by_slices(flat, 0, indices, source, wrap=True), "sum").reshape(x.shape)
    return index_copy(flat, 0, indices, source, wrap=True).reshape(x.shape)


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Value, indices: Value, size: Sequence[Index], *_: object) -> Value:
    planes = x.shape[: -len(size)]
    flat = (*planes, product(x.shape[-len(size) :]))
    zeros = generate((*planes, product(size)), x.dtype, lambda _: 0)
    return _scatter(zeros, -1, indices.reshape(flat), x.reshape(flat), None, True).reshape(result().shape)


def _broadcast_to(values: Value, shape: Sequence[Index]) -> Value:
    """As `expand`, but assignment also drops leading axes of extent 1. PyTorch cannot vouch for a mask's count."""
    values = values.reshape(values.shape[max(values.rank - len(shape), 0) :])
    for given, wanted in zip(values.shape[::-1], shape[::-1], strict=False):
        if given != 1 and symbols(wanted).intersection(current().measured):
            require_equal(given, wanted, f"{given} values are assigned to {wanted} elements, in {current().origin}")
    return values.expand(shape)


@lowers(aten.index_put.default, aten._unsafe_index_put.default, linear=True)
def index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(map(is_mask, given.values())):
        if len(given) > 1:
            return index_put(x, without_masks(indices), values, accumulate)
        ((dim, mask),) = given.items()
        return _put_by_mask(x, dim, mask.to(DType.BOOL), values.to(x.dtype), accumulate)
    selection = select_by(x, indices)
    values, extents = _broadcast_to(values, selection.shape), [x.shape[dim] for dim in given]
    if values.numel == 0:
        return x

    def slot(pick: Position) -> Index:
        return flatten([coordinate(pick) for coordinate in selection.coordinates.values()], extents)

    first, picks = selection.first, product(selection.picked)
    slots = generate(selection.picked, DType.I32, slot).reshape((picks,))
    if not accumulate:
        distinct = any(
            index.numel == picks and _plainly_distinct(index, x.shape[dim], True) for dim, index in given.items()
        )
        wins = (_everywhere(slots) if distinct else _is_last(slots, 0)).reshape(selection.picked)
        return scatter(x, values.shape, lambda at: (selection.source(at), values[at], wins[selection.pick(at)]))

    # With the indexed axes gathered into one, this is index_add.
    others = [dim for dim in range(x.rank) if dim not in given]
    dims = [*others[:first], *given, *others[first:]]
    moved = x.permute(dims)
    base = moved.reshape((*moved.shape[:first], product(extents), *moved.shape[first + len(given) :]))
    slots = slots.reshape(replaced((1,) * base.rank, first, picks))
    summed = _accumulated(base, first, slots, values.reshape(replaced(base.shape, first, picks)), "sum")
    return summed.reshape(moved.shape).permute([dims.index(dim) for dim in range(x.rank)])


def _put_by_mask(x: Value, dim: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """`x[..., mask] = values`, where the mask's axes start at `dim`. Each element of `x` fetches its own value."""
    end = dim + mask.rank
    axis = values.rank - (x.rank - end) - 1  # The one of `values` that has an entry for each true element.
    wanted = values.shape[axis] if axis >= 0 else 1
    numbers = generate(mask.shape, DType.I32, lambda _: 0)
    if wanted != 1:
        numbers, total = numbered(mask)
        check(total, lambda n: ~ops.eq(n, wanted), "a mask selects {value} elements, but {bound} are assigned", wanted)
    values = _broadcast_to(values, (*x.shape[:dim], wanted, *x.shape[end:]))

    def element(at: Position) -> Scalar:
        new = values[*at[:dim], ops.to_index(numbers[at[dim:end]], wanted), *at[end:]]
        return ops.where(mask[at[dim:end]], x[at] + new if accumulate else new, x[at])

    return x if wanted == 0 else Value(x.shape, x.dtype, element)


@lowers(aten.masked_scatter.default, linear=True)
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape, supply = result().shape, source.numel
    x, mask, source = x.expand(shape), mask.to(DType.BOOL).expand(shape), source.reshape((supply,))
    numbers, total = numbered(mask)
    check(total, lambda n: n > supply, "a mask selects {value} elements, but the source has only {bound}", supply)
    if supply == 0:
        return x
    return Value(shape, x.dtype, lambda at: ops.where(mask[at], source[ops.to_index(numbers[at], supply),], x[at]))
