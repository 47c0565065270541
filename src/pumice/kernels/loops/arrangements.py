"""The same node with other axes, so that a thread's positions share their loads, or a subgroup's share lines."""

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, known_multiple, round_up, unflatten
from pumice.ir.graph import Loops, Role, Tensor
from pumice.ir.index import Atom, Index, Var, product
from pumice.ir.index_ranges import evaluate, step, typical
from pumice.ir.scalar import Load, Reduce, Scalar
from pumice.kernels.codegen.builder import stores_at_each

MOST_CHOICES = 8
_SHARED_LOADS = 4
_TILE = 32, 32  # Along the axis that is read contiguously, and along the one that is written so.
_SHORTEST_SIDE = 16
_BAND_BYTES = 128  # A line of the cache.
_TURNS = 16  # Of a window's loop, which is enough to reach its second line.


def choosing_axis(node: Loops) -> Var | None:
    """One whose next few places only choose how to combine the same loads, as the rows of a small matrix do."""
    moving = [axis for axis in node.axes if axis.extent != 1]

    def is_shared(load: Load, axis: Var) -> bool:
        if axis not in load.free:
            return isinstance(axis.extent, int) and axis.extent <= MOST_CHOICES
        return not load.children and len({evaluate(load.index[0], {axis: i}) for i in (0, 1, MOST_CHOICES - 1)}) == 1

    for axis in reversed(moving[:-1]):
        if sum(x.free >= set(moving) - {axis} and is_shared(x, axis) for x in node.loads) >= _SHARED_LOADS:
            return axis
    return None


def stacked(node: Loops, count: int) -> Loops:
    """With this many neighbours at each position: along the axis that chooses, or else the one before the last."""
    if count == 1:
        return node
    axis = node.axes[-2] if (choosing := choosing_axis(node)) is None else choosing
    stack = Var(ceil_div(axis.extent, count))
    places = (stack * count + i if stack.extent != 1 else i for i in range(count))
    stores = (x.guarded(ops.less(at, axis.extent)) for at in places for x in stores_at_each(node.stores, [{axis: at}]))
    return node.replace(axes=tuple(stack if x is axis else x for x in node.axes), stores=tuple(stores))


def padded(node: Loops, multiple: int) -> Loops:
    """With idle places at the end of the last axis, so that a thread's neighbours along it are of one line."""
    *outer, last = node.axes
    if known_multiple(last.extent, multiple):
        return node
    longer = Var(round_up(last.extent, multiple))
    stores = (x.guarded(ops.less(longer, last.extent)) for x in stores_at_each(node.stores, [{last: longer}]))
    return node.replace(axes=(*outer, longer), stores=tuple(stores))


def _image(node: Loops) -> Tensor:
    return max(node.reads, key=lambda tensor: typical(tensor.numel))


def slides_along(node: Loops, axis: Var) -> bool:
    """Whether places that are close along an axis read some of the same elements of the largest tensor, but not all."""
    image = _image(node)
    offsets = [load.index[0] for load in node.loads if load.tensor is image and not load.children]
    loops = {x.var for x in node.steps if isinstance(x, Reduce)}
    first, *others = (
        {evaluate(x, {axis: at} | dict.fromkeys(loops, turn)) for x in offsets for turn in range(_TURNS)}
        for at in (0, 1, 2)
    )
    return any(other != first and not first.isdisjoint(other) for other in others)


def band_of(node: Loops) -> int:
    """How many channels to take at a time, if they lie last and windows overlap along the third axis from the end."""
    if len(node.axes) < 3 or not isinstance(channels := node.axes[-1].extent, int) or node.axes[-3].extent == 1:
        return 0
    if slides_along(node, node.axes[-1]) or not slides_along(node, node.axes[-3]):
        return 0
    most = _BAND_BYTES // _image(node).dtype.itemsize
    return next((band for band in range(most, most // 2 - 1, -8) if channels % band == 0), 0)


def banded(node: Loops, band: int) -> Loops:
    """A workgroup then takes a few channels of several lines of an image, and not all the channels of one line."""
    if not band:
        return node
    *outer, line, column, channel = node.axes
    block, within = Var(channel.extent // band), Var(band)
    stores = stores_at_each(node.stores, [{channel: block * band + within}])
    return node.replace(axes=(*outer, column, block, line, within), stores=tuple(stores))


def turning_point(node: Loops) -> int | None:
    """For a node that transposes: how many of its axes it takes to reach the one along which it reads contiguously."""
    moving = [axis for axis in node.axes if axis.extent != 1]
    large = (x for x in node.loads if x.tensor.role is not Role.CONSTANT and x.free.issuperset(moving))
    for load in large if len(moving) > 1 else ():
        (offset,) = load.index
        if load.children or step(offset, moving[-1]) < _SHORTEST_SIDE:
            continue
        for count, axis in reversed([*enumerate(node.axes, start=1)]):  # An outer one may only shift the others.
            sides = (typical(product(x.extent for x in side)) for side in (node.axes[:count], node.axes[count:]))
            if axis.extent != 1 and step(offset, axis) == 1 and min(sides) >= _SHORTEST_SIDE:
                return count
    return None


def tiled(node: Loops) -> Loops:
    """A transposition in square tiles, whose last two axes run along what it reads and along what it writes."""
    count = turning_point(node)
    outer, inner = [], []
    guard: Scalar = ops.TRUE
    places: dict[Atom | Scalar, Index | Scalar] = {}
    for side, length in zip((node.axes[:count], node.axes[count:]), _TILE, strict=True):
        extents = [axis.extent for axis in side]
        outer.append(tile := Var(ceil_div(product(extents), length)))
        inner.append(within := Var(length))
        places.update(zip(side, unflatten(tile * length + within, extents), strict=True))
        guard = guard & ops.less(tile * length + within, product(extents))
    stores = (store.guarded(guard) for store in stores_at_each(node.stores, [places]))
    return node.replace(axes=(*outer, *inner), stores=tuple(stores))
