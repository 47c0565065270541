"""Selecting by a mask. The offsets of its true elements are packed together, and the rest is a gather."""

from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.algebra import unflatten
from pumice.ir.index import Index, Shape, counts, product
from pumice.ir.index_ranges import at_most, minimum
from pumice.ir.scalar import Scalar
from pumice.lowering.core.along_dims import mapped
from pumice.lowering.core.builder import Spec, current, once, require, scatter
from pumice.lowering.core.extents import measured
from pumice.lowering.core.registry import aten, lowers, lowers_complex
from pumice.lowering.core.value import Complex, Declined, Position, Value, broadcast_shapes, generate
from pumice.lowering.ops.indexing import InRange, is_mask, select_by
from pumice.lowering.ops.scans import scanned
from pumice.plan.dtypes import DType


class Chosen:
    """The true elements of a mask, in row-major order."""

    def __init__(self, mask: Value) -> None:
        self._shape, length = mask.shape, mask.numel
        flags = mask.to(DType.BOOL).reshape((length,))
        self.so_far = scanned("add", flags.to(DType.I32), 0)  # How many are true, up to each and with it.
        self.count: Index = 0
        if length != 0:
            self.count = measured(ops.where(ops.less(0, length), self.so_far[length - 1,], 0), length)
        # Where room is made for all of the mask anyway, the offsets need not wait for their count.
        room = length if counts(self.count) else self.count

        def write(at: Position) -> tuple[Position, Scalar, Scalar]:
            return (ops.to_index(self.so_far[at] - 1, room),), ops.scalar(at[0], DType.I32), flags[at]

        self._offsets = scatter(Spec((room,), DType.I32), (length,), write)

    def offset(self, number: Index) -> Index:
        return ops.to_index(self._offsets[number,], product(self._shape))

    def position(self, number: Index) -> Position:
        return unflatten(self.offset(number), self._shape) if self.count != 0 else (0,) * len(self._shape)


def chosen_by(mask: Value) -> Chosen:
    """Tensors that one mask selects from share the work, and the size."""
    return once(mask, lambda: Chosen(mask))


@lowers(aten.nonzero.default)
def nonzero(x: Value) -> Value:
    chosen = chosen_by(x)

    def element(at: Position) -> Scalar:
        coordinate = ops.scalar(0, DType.I32)
        for dim, i in enumerate(chosen.position(at[0])):
            coordinate = ops.where(ops.eq(at[1], dim), i, coordinate)
        return coordinate

    return Value((chosen.count, x.rank), DType.I32, element)


@lowers_complex(aten.nonzero.default)
def complex_nonzero(x: Complex) -> Value:
    return nonzero(mapped(lambda a, b: a | b, x.real.to(DType.BOOL), x.imag.to(DType.BOOL)))


@lowers(aten.masked_select.default, linear=True)
def masked_select(x: Value, mask: Value) -> Value:
    shape = broadcast_shapes(x.shape, mask.shape)
    chosen = once((mask, shape), lambda: chosen_by(mask if mask.shape == shape else mask.expand(shape)))
    return x.expand(shape).reindex((chosen.count,), lambda at: chosen.position(at[0]))


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, linear=True)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    selection = select_by(x, without_masks(indices))
    return x.reindex(selection.shape, selection.source)


def without_masks(indices: Sequence[Value | None]) -> list[Value | None]:
    """Each mask becomes the coordinates of its true elements: an index for each of its axes."""
    masks = {x: chosen_by(x) for x in indices if x is not None and is_mask(x)}
    if any(mask.rank == 0 for mask in masks):
        raise Declined("indexes with a mask of no dimensions")
    others: list[Shape] = [x.shape[-1:] for x in indices if x is not None and x not in masks]
    lengths = broadcast_shapes(*others, *((x.count,) for x in masks.values()))

    def coordinates(mask: Value) -> list[Value | None]:
        chosen, (length,) = masks[mask], lengths
        count = chosen.count
        message = f"a mask selects {count} elements, but the other indices have {length}, in {current().origin}"
        if count != length:
            require(1, _equal(count, length) + _equal(count, 1), message)

        def along(dim: int) -> Value:
            own = generate(lengths, DType.I32, lambda at: chosen.position(minimum(at[0], count - 1))[dim])
            return InRange(own.shape, own.dtype, own.at)

        return [*map(along, range(mask.rank))]

    return [each for x in indices for each in (coordinates(x) if x in masks else [x])]


def _equal(a: Index, b: Index) -> Index:
    return at_most(a, b) * at_most(b, a)
