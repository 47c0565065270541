"""Makes a node run in pieces, for the calls in which a dynamic tensor is larger than a binding.

The pieces are one kernel in a loop, so neither the code nor the plan grows with a bound. The loop goes over boxes of
the node's positions, and a window slides along each large tensor to follow what a box touches. Where one position
alone reaches further than a binding, there are two cures:

- A gather or a scatter is swept. The loop also goes over the tensor's parts, and a pass stores what falls in its own.
- For a reduction, the window is several bindings long, and each access chooses among them.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from pumice.assembly.reach import Reach, at_bounds, ends_of, is_bounded
from pumice.ir import ops
from pumice.ir.algebra import flatten, unflatten
from pumice.ir.graph import Node, Role, Store, Tensor, replace_tensors
from pumice.ir.index import INT32_MAX, Div, Expr, Index, Mod, Symbol, Var, free, polynomial, product, terms
from pumice.ir.index_ranges import clamp, hint, known_within, longest, maximum, minimum
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load, loads
from pumice.ir.shared_bindings import Apart, fits_bindings, grows_large, longest_part, spare_bindings
from pumice.passes.buffers.limits import in_parts, independent_axes
from pumice.plan.model import MOST_LOOPS, PADDING, loop_symbols
from pumice.plan.target import Limits, Target

_MOST_PARTS = 16  # Each is a load and a choice in the kernel's text, wherever the tensor is read.


@dataclass(frozen=True)
class Loop:
    """Goes from 0 to `end` by `step`. The piece's node is written in terms of `start` and `count`."""

    end: Index
    step: Index
    start: Symbol
    count: Symbol


@dataclass(frozen=True)
class Pieces:
    node: Node
    loops: tuple[Loop, ...]


@dataclass(frozen=True, eq=False)
class _Cluster:
    """Accesses to one tensor that move together, and so share a window."""

    tensor: Tensor
    offsets: Sequence[Index]
    reach: Reach
    limits: Limits
    parts: int = 1  # The window's bindings.

    @property
    def room(self) -> int:
        """The reach that fits, beside the rounding of the window's start and the distances between the accesses."""
        most = self.limits.buffer_range // self.tensor.dtype.itemsize
        length = most + (self.parts - 1) * longest_part(self.tensor, self.limits)
        return length - _alignment(self.tensor, self.limits) - most // 4 * (len(self.offsets) > 1)

    @property
    def always_fits(self) -> bool:
        """With boxes that are small enough."""
        largest = min(at_bounds(self.tensor.numel), self.limits.allocation // self.tensor.dtype.itemsize)
        return (
            at_bounds(self.reach.fixed) <= self.room or self.parts * longest_part(self.tensor, self.limits) >= largest
        )

    def widened(self, most: int) -> "_Cluster":
        """With the parts that it needs, or as many as it may have."""
        wider = (dataclasses.replace(self, parts=parts) for parts in range(1, most))
        return next((x for x in wider if x.always_fits), dataclasses.replace(self, parts=most))


def outgrows(tensor: Tensor, limits: Limits) -> bool:
    """Whether it may be larger than a binding within its bounds, and yet be held and counted."""
    most = limits.buffer_range // tensor.dtype.itemsize
    possible = limits.allocation > limits.buffer_range and most < INT32_MAX
    return possible and is_bounded(tensor.numel) and at_bounds(tensor.numel) > most


def cut(node: Node, target: Target, images: Collection[Tensor]) -> Pieces | None:
    """None if there are too few bindings for that."""
    limits = target.limits
    digits = {axis: _digits(axis, node) for axis in independent_axes(node)}
    node = node.rewritten(Rewriter({axis: flatten(own, [x.extent for x in own]) for axis, own in digits.items()}))
    axes = [digit for own in digits.values() for digit in own]
    accesses = {x: found for x, found in _accesses(node).items() if outgrows(x, limits) and x.whole not in images}
    sliding, swept = _ways(node, accesses, axes, limits)

    loops: list[Loop] = []
    moved: dict[Var, Index] = {}
    inside = {axis: axis for axis in axes}  # Each one's variable within a box.
    for axis, step in _steps(sliding, axes).items():
        loops.append(_loop(len(loops), axis.extent, step))
        inside[axis] = Var(loops[-1].count, axis.name)
        moved[axis] = loops[-1].start + inside[axis]
    into_box = Rewriter(moved)
    node = node.rewritten(into_box)
    windows: dict[tuple[Tensor, Index], tuple[Apart, Index]] = {}
    parts: dict[Tensor, int] = {}
    for cluster in sliding:
        offsets = [*map(into_box.index, cluster.offsets)]
        window = _sliding_window(cluster, offsets)
        parts[window[0]] = cluster.parts
        windows |= {(cluster.tensor, _without_data(offset)): window for offset in offsets}
    for tensor in swept:
        length, offset = longest_part(tensor, limits), into_box.index(accesses[tensor][0])
        last = maximum(tensor.numel - 1, 0)  # There is one pass even if the tensor is empty.
        loops.append(_loop(len(loops), last // length + 1, 1))
        start = loops[-1].start * length
        windows[tensor, _without_data(offset)] = Apart.of(tensor, start, minimum(tensor.numel - start, length)), start
        here = ops.eq(clamp(offset, 0, last) // length, loops[-1].start)
        node = node.replace(stores=tuple(store.guarded(here) for store in node.stores))
    node = _through(node, windows)
    node = in_parts(node, _parts(node, parts, limits), limits)
    node = _flattened(node, {axis: [inside[digit] for digit in own] for axis, own in digits.items()})

    # A window that spanned several of these could be too large itself.
    growing = (x for x in node.reads + node.writes if x.role is Role.TEMPORARY and grows_large(x, limits))
    found = next((x for x in (_kept_apart(node, growing), node) if fits_bindings(x, target)), None)
    return Pieces(found, tuple(loops)) if found and len(loops) < MOST_LOOPS else None


def _flattened(node: Node, digits: dict[Var, list[Var]]) -> Node:
    """With one axis again in place of each axis's digits."""
    axes = {axis: Var(product(x.extent for x in own), axis.name) for axis, own in digits.items()}
    spread: dict[Var, Index] = {}
    for axis, own in digits.items():
        spread.update(zip(own, unflatten(axes[axis], [x.extent for x in own]), strict=True))
    return node.rewritten(Rewriter(spread)).replace(axes=tuple(axes.get(axis, axis) for axis in node.axes))


def _kept_apart(node: Node, tensors: Iterable[Tensor]) -> Node:
    return replace_tensors(node, {x: Apart.of(x, 0, x.numel) for x in tensors if not isinstance(x, Apart)})


def _accesses(node: Node) -> dict[Tensor, list[Index]]:
    """The offsets in each tensor. An update in place counts as one to its base."""
    places = [(x.tensor, x.index[0]) for x in node.loads] + [(x.base or x.tensor, x.index[0]) for x in node.stores]
    found: dict[Tensor, list[Index]] = {}
    for tensor, offset in dict.fromkeys(places):
        found.setdefault(tensor, []).append(offset)
    return found


def _digits(axis: Var, node: Node) -> list[Var]:
    """The axes that were flattened into one, as a convolution's rows are, found from how accesses divide it."""

    def periods(index: Index) -> Iterator[Index]:
        if isinstance(index, Div | Mod) and index.left is axis:
            yield index.right
        elif isinstance(index, Expr) and axis in index.free:
            for operand in index.operands:
                yield from periods(operand)

    found = dict.fromkeys(x for offsets in _accesses(node).values() for offset in offsets for x in periods(offset))
    extents, below = [], product(())
    for period in sorted(found, key=at_bounds):
        if period % below == 0 and axis.extent % period == 0:
            extents.append(period // below)
            below = period
    return [Var(extent, axis.name) for extent in (axis.extent // below, *reversed(extents))]


def _ways(
    node: Node, accesses: dict[Tensor, list[Index]], axes: Sequence[Var], limits: Limits
) -> tuple[list[_Cluster], list[Tensor]]:
    """What slides, and what is swept."""
    clusters = {tensor: _clusters(tensor, offsets, axes, limits) for tensor, offsets in accesses.items()}
    swept = [x for x, own in clusters.items() if not own[0].always_fits and _can_sweep(node, accesses[x], axes)]
    sliding = {tensor: own for tensor, own in clusters.items() if tensor not in swept}
    spare = spare_bindings(_kept_apart(node, accesses), limits)
    found: list[_Cluster] = []
    for number, (tensor, own) in enumerate(sorted(sliding.items(), key=lambda x: _parts_of(x[1]))):
        most = min(1 + max(spare, 0) // (len(sliding) - number), _MOST_PARTS)
        whole = _Cluster(tensor, accesses[tensor], Reach(tensor.numel - 1, {}), limits)
        if len(own) > most or _parts_of([whole]) <= min(_parts_of(own), most):
            own = [whole]
        for others, cluster in reversed([*enumerate(sorted(own, key=lambda x: -_parts_of([x])))]):
            found.append(cluster.widened(most - others))
            most -= found[-1].parts
            spare -= found[-1].parts
        spare += 1
    return found, swept


def _parts_of(clusters: Iterable[_Cluster]) -> int:
    """How many bindings they would like."""
    return sum(cluster.widened(_MOST_PARTS + 1).parts for cluster in clusters)


def _clusters(tensor: Tensor, offsets: Sequence[Index], axes: Sequence[Var], limits: Limits) -> list[_Cluster]:
    most = limits.buffer_range // tensor.dtype.itemsize

    def corners_of(offset: Index) -> list[int]:
        """Where it is when each axis in turn is at its end, and when none is."""
        corners = ({x: x.extent - 1 if x is axis else 0 for x in free(offset)} for axis in (*axes, None))
        return [at_bounds(Rewriter(corner).index(offset)) for corner in corners]

    groups: list[tuple[list[int], list[Index]]] = []
    for offset in offsets:
        own = corners_of(_without_data(offset)) if len(offsets) > 1 else []
        near = (group for first, group in groups if math.dist(first, own) <= most // 8)
        if (group := next(near, None)) is None:
            groups.append((own, group := []))
        group.append(offset)
    return [_Cluster(tensor, group, Reach.largest(Reach.of(x, axes) for x in group), limits) for _, group in groups]


def _can_sweep(node: Node, offsets: Sequence[Index], axes: Sequence[Var]) -> bool:
    """Each position must have just one place in the tensor, which earlier passes cannot have changed."""
    (offset, *others), bases = offsets, {store.base for store in node.stores}
    read = loads(*(x.value for x in offset.lookups)) if isinstance(offset, Expr) else []
    return bool(node.stores) and not others and free(offset) <= set(axes) and bases.isdisjoint(x.tensor for x in read)


def _steps(clusters: Sequence[_Cluster], axes: Sequence[Var]) -> dict[Var, Index]:
    """The axes to cut, and how much of each a box takes. Those of one cluster share its room equally."""
    chosen: set[Var] = set()
    for cluster in clusters:
        reach, fits = cluster.reach, at_bounds(cluster.reach.fixed) <= cluster.room
        spans = {axis: at_bounds(reach.along(axis)) for axis in reach.slopes}
        for axis in sorted(spans, key=spans.__getitem__, reverse=True):
            if at_bounds(reach.without(chosen)) > cluster.room and (fits or spans[axis] > cluster.room):
                chosen.add(axis)

    def longest_step(cluster: _Cluster, axis: Var) -> Index:
        room = cluster.room - cluster.reach.without(chosen)
        # Where even one position is too much, the call fails at its first piece, and must not have millions.
        least = 0 if at_bounds(room) >= 0 else cluster.room // 16
        return Div(maximum(room, least), cluster.reach.slopes[axis] * len(chosen & cluster.reach.slopes.keys())) + 1

    steps = {x: [longest_step(y, x) for y in clusters if x in y.reach.slopes] for x in axes if x in chosen}
    return {axis: functools.reduce(minimum, own) for axis, own in steps.items()}


def _loop(number: int, end: Index, step: Index) -> Loop:
    start, count = loop_symbols(number)
    return Loop(end, step, Symbol(start, 0, longest(end) - 1, 0), Symbol(count, 1, longest(end), hint(end)))


def _sliding_window(cluster: _Cluster, offsets: Sequence[Index]) -> tuple[Apart, Index]:
    """With where it starts in the tensor. `offsets` are the cluster's, within a box."""
    tensor, (lows, highs) = cluster.tensor, zip(*map(ends_of, offsets), strict=True)
    if cluster.reach.fixed == tensor.numel - 1:
        return Apart.of(tensor, 0, tensor.numel), 0
    low, end = functools.reduce(minimum, lows), functools.reduce(maximum, highs) + 1
    # The ends are clipped only if need be, so that the kernel often has the very text of the whole node's.
    if not all(_is_linear(x) and known_within(x, tensor.numel) for x in cluster.offsets):
        low = maximum(minimum(low, tensor.numel - 1), 0)
        end = minimum(maximum(end, low + 1), tensor.numel)
    start = low - low % _alignment(tensor, cluster.limits)
    return Apart.of(tensor, start, end - start), start


def _alignment(tensor: Tensor, limits: Limits) -> int:
    return max(limits.offset_alignment, PADDING) // tensor.dtype.itemsize


def _is_linear(index: Index) -> bool:
    moving = ([x for x in atoms if not x.is_size] for atoms, _ in terms(index))
    return all(len(atoms) <= 1 and all(isinstance(x, Var) for x in atoms) for atoms in moving)


def _without_data(offset: Index) -> Index:
    """What tells an access apart while the loads inside its offset are being replaced."""
    return polynomial({atoms: scale for atoms, scale in terms(offset) if not any(x.lookups for x in atoms)})


def _through(node: Node, windows: dict[tuple[Tensor, Index], tuple[Apart, Index]]) -> Node:
    def load(whole: Load) -> Load:
        window, start = windows.get((whole.tensor, _without_data(whole.index[0])), (whole.tensor, 0))
        return Load(window, (whole.index[0] - start,))

    def store(whole: Store) -> Store:
        if (found := windows.get((whole.base or whole.tensor, _without_data(whole.index[0])))) is None:
            return whole
        window, start = found
        tensor, base = (Apart.of(whole.tensor, start, window.numel), window) if whole.base else (window, None)
        return dataclasses.replace(whole, tensor=tensor, index=(whole.index[0] - start,), base=base)

    node = node.rewritten(Rewriter(on_load=load))
    return node.replace(stores=tuple(map(store, node.stores)))


def _parts(node: Node, counts: dict[Tensor, int], limits: Limits) -> dict[Tensor, list[Tensor]]:
    """The last takes all that is left, and one that is empty lies at the tensor's start."""

    def part(tensor: Tensor, number: int, count: int) -> Tensor:
        start = number * longest_part(tensor, limits)
        left = maximum(tensor.numel - start, 0)
        length = left if number == count - 1 else minimum(left, longest_part(tensor, limits))
        return Apart.of(tensor, start * minimum(left, 1), length)

    counts = counts | {store.tensor: counts[store.base] for store in node.stores if store.base in counts}
    return {
        tensor: [part(tensor, number, count) for number in range(count)]
        for tensor, count in counts.items()
        if count > 1
    }
