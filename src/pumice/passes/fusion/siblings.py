"""Runs products of one left operand in one dispatch: queries, keys and values, or a gated layer's two halves.

Their weights are not copied. They are laid end to end, where other kernels and methods still find each by itself.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from pumice.ir import ops
from pumice.ir.algebra import known_multiple
from pumice.ir.graph import NEXT_RESULT, RESULT, UNSCALED, Graph, MatMul, Node, Role, Store, Tensor, joint_origins
from pumice.ir.index import CommonAxes, Index, Var, total
from pumice.ir.index_ranges import step
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load, Scalar, loads
from pumice.passes.fusion.legality import Fuser
from pumice.passes.graph.ordering import waves
from pumice.plan.target import Target

_MOST_SIBLINGS = 4  # Each brings its epilogue's code along.
_LINE_BYTES = 256  # Weights start on such lines.
_MOST_BYTES = 1 << 27  # Larger products fill any device by themselves.
_RUN = 8  # Results are stored this many at a time, and such a run must belong to one product.


def merge_gated_products(graph: Graph, target: Target) -> Graph:
    """A product that is only read by its sibling's epilogue, element for element, is never stored."""
    fuser = Fuser(graph, target)
    for gate in graph.nodes:
        if gate in fuser and isinstance(gate, MatMul) and _is_mergeable(gate) and len(gate.stores) == 1:
            for value in fuser.readers(gate.writes[0])[:1]:
                if isinstance(value, MatMul) and (pair := _paired(gate, value, target)):
                    fuser.fuse(pair, value, [gate])
    return fuser.graph


def _paired(gate: MatMul, value: MatMul, target: Target) -> MatMul | None:
    if value.paired or not _is_mergeable(value) or _extents(gate) != _extents(value):
        return None
    gate = _on_axes(gate, value, value.axes[2]).replace(axes=value.axes, k=value.k)
    if gate.a is not value.a or gate.precision is not value.precision:
        return None
    (store,) = gate.stores
    batch, m, n = value.axes
    column, joined_column = Var(2 * n.extent, "n"), Var(2 * n.extent, "n")
    if (weights := _joined_weights([gate, value], joined_column, target, target.limits.buffer_range)) is None:
        return None
    halved, even = Rewriter({n: column // 2}), ops.less(column % 2, 1)
    joined = Rewriter({Load(store.tensor, store.index): store.value, RESULT: NEXT_RESULT})
    return value.replace(
        axes=(batch, m, column),
        b=Rewriter({joined_column: column % 2 * n.extent + column // 2})(weights),
        stores=tuple(x.rewritten(joined).rewritten(halved).guarded(even) for x in value.stores),
        origins=joint_origins(gate, value),
        paired=True,
    )


def merge_sibling_products(graph: Graph, target: Target) -> Graph:
    """Independent products go side by side, where they share tiles of the left operand and fill the device together."""
    ordered = [sorted(wave, key=_is_mergeable) for wave in waves(graph)]
    fuser = Fuser(graph.with_nodes(node for wave in ordered for node in wave), target)

    def merge(family: Sequence[MatMul]) -> bool:
        merged = _side_by_side(family, target)
        return merged is not None and fuser.fuse(merged, family[0], family[1:])

    common = CommonAxes()
    for wave in ordered:
        families: dict[Hashable, list[MatMul]] = defaultdict(list)
        for node in wave:
            if isinstance(node, MatMul) and _is_mergeable(node):
                families[_left_operand(node, common), node.paired].append(node)
        for family in families.values():
            while family:
                counts = range(min(len(family), _MOST_SIBLINGS), 1, -1)
                del family[: next((count for count in counts if merge(family[:count])), 1)]
    return graph if all(node in fuser for node in graph.nodes) else fuser.graph


def _side_by_side(family: Sequence[MatMul], target: Target) -> MatMul | None:
    first = family[0]
    column = Var(total(node.axes[2].extent for node in family), "n")
    if (weights := _joined_weights(family, column, target, _MOST_BYTES)) is None:
        return None
    start: Index = 0
    stores: list[Store] = []
    for node in family:
        own = ops.within(column - start, node.axes[2].extent)
        stores += (store.guarded(own) for store in _on_axes(node, first, column - start).stores)
        start += node.axes[2].extent
    origins = joint_origins(*family)
    return first.replace(axes=(*first.axes[:2], column), b=weights, stores=tuple(stores), origins=origins)


def _joined_weights(family: Sequence[MatMul], column: Var, target: Target, most: int) -> Scalar | None:
    """The first product's right operand, running on through the others' constants, if that is what they read."""
    first, constants = family[0], [list(dict.fromkeys(x.tensor for x in loads(node.b))) for node in family]
    if any(len(own) != len(constants[0]) for own in constants):
        return None
    places: list[dict[Tensor, tuple[Tensor, Index]]] = [{} for _ in family]
    for pieces in zip(*constants, strict=True):
        if (whole := _end_to_end(pieces, target, most)) is None:
            return None
        for number, piece in enumerate(pieces):
            places[number][piece] = whole, total(x.numel for x in pieces[:number])

    def operand(number: int, at: Index) -> Scalar:
        def moved(load: Load) -> Scalar:
            whole, start = places[number][load.tensor]
            return Load(whole, (start + load.index[0],))

        return Rewriter(on_load=moved)(_on_axes(family[number], first, at).b)

    start: Index = 0
    for number, node in enumerate(family):
        if operand(0, start + node.axes[2]) is not operand(number, node.axes[2]):
            return None
        start += node.axes[2].extent
    return operand(0, column)


def _end_to_end(pieces: Sequence[Tensor], target: Target, most: int) -> Tensor | None:
    dtype, line = pieces[0].dtype, max(target.limits.offset_alignment, _LINE_BYTES)
    sizes = [x.whole.data.nbytes if x.role is Role.CONSTANT and x.whole.data is not None else 0 for x in pieces]
    fit = all(size and size % line == 0 for size in sizes) and sum(sizes) <= min(target.limits.buffer_range, most)
    wholes = tuple(dict.fromkeys(x.whole for x in pieces if x.dtype is dtype and x.numel == x.whole.numel))
    if not fit or len(wholes) < len(pieces):
        return None
    return Tensor("siblings", (sum(sizes) // dtype.itemsize,), dtype, Role.CONSTANT, pieces=wholes)


def _is_mergeable(node: Node) -> bool:
    if not isinstance(node, MatMul) or not known_multiple(node.axes[2].extent, _RUN) or node.scale is not UNSCALED:
        return False
    return node.paired or all(step(store.index[0], node.axes[2]) == 1 for store in node.stores)


def _on_axes(node: MatMul, other: MatMul, column: Index) -> MatMul:
    given = dict(zip((*node.axes, node.k), (*other.axes[:2], column, other.k), strict=True))
    return node.rewritten(Rewriter(given))


def _extents(node: MatMul) -> tuple[Index, ...]:
    return tuple(axis.extent for axis in (*node.axes, node.k))


def _left_operand(node: MatMul, common: CommonAxes) -> Hashable:
    renaming = common.renaming((*node.axes[:2], node.k))
    return Rewriter(renaming)(node.a), *renaming.values(), node.precision
