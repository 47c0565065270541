"""A few long rows leave most of the device idle, so parts of each are reduced side by side first.

How few and how long depends on the layout: where the rows lie side by side, a workgroup must take many of them.
"""

from collections.abc import Iterator, Sequence

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, round_up
from pumice.ir.graph import Graph, Loops, Node, Store, Tensor
from pumice.ir.index import Index, Var, product
from pumice.ir.index_ranges import hint, interval, step, typical
from pumice.ir.rewrite import Rewriter, substitute
from pumice.ir.scalar import Reduce, Scalar, loads, walk
from pumice.ir.shared_bindings import fits_bindings
from pumice.plan.target import Target

_LONG = 16384  # One workgroup reduces this many elements in about the time that a second dispatch takes.
_PART = 4096
_SIDE_BY_SIDE = 32  # Rows that fill a line of the cache.
_COLUMN_PART = 256
_SOFTWARE_LONGEST = 1 << 22  # A whole team then stays within a software driver's limit on loops.


def split_long_reductions(graph: Graph, target: Target) -> Graph:
    def pieces(node: Node) -> Sequence[Node]:
        found = list(_split(node, target)) if isinstance(node, Loops) and node.has_loops else [node]
        return found if len(found) > 1 and all(fits_bindings(x, target) for x in found) else [node]

    return graph.with_nodes(x for node in graph.nodes for x in pieces(node))


def _split(node: Loops, target: Target) -> Iterator[Node]:
    """Reductions of the same rows and length share a pass over memory, unless one needs another."""
    cut = {x: parts for x in node.steps if isinstance(x, Reduce) and (parts := _parts(x, node, target)) > 1}
    totals: dict[Scalar, Scalar] = {}
    while cut:
        first, parts = next(iter(cut.items()))
        alike = (x for x in cut if (x.free, x.var.extent, cut[x]) == (first.free, first.var.extent, parts))
        group = [x for x in alike if cut.keys().isdisjoint(walk(x.body))]
        rows = [axis for axis in node.axes if axis in first.free]
        part, within = Var(parts, "p"), Var(round_up(ceil_div(first.var.extent, parts), 8), "r")
        axes = (part, *rows) if _lies_across(first, rows) else (*rows, part)
        partial, stores = Loops(axes=axes, stores=(), origins=node.origins), []
        for reduction in group:
            tensor = Tensor(f"{node.writes[0]}_parts{len(totals)}", (partial.size,), reduction.dtype)
            term = _term(reduction, Rewriter(totals)(reduction.body), part * within.extent + within)
            stores.append(Store(tensor, (partial.position,), Reduce(reduction.kind, within, term)))
            totals[reduction] = _total(reduction, tensor[(partial.position,)], part)
            del cut[reduction]
        yield partial.replace(stores=tuple(stores))
    yield node.rewritten(Rewriter(totals)) if totals else node


def _term(reduction: Reduce, body: Scalar, at: Index) -> Scalar:
    nothing = ops.identity(reduction.kind, reduction.dtype)
    return ops.where(ops.less(at, reduction.var.extent), substitute(body, {reduction.var: at}), nothing)


def _total(reduction: Reduce, of_part: Scalar, part: Var) -> Scalar:
    return ops.reduce(reduction.kind, (part.extent,), lambda at: substitute(of_part, {part: at[0]}))


def _lies_across(reduction: Reduce, rows: Sequence[Var]) -> bool:
    """Whether it is neighbouring rows that are neighbours in memory, and not the elements of a row."""
    read = [x for x in loads(reduction.body) if reduction.var in x.free]
    moving = [axis for axis in rows if axis.extent != 1]
    if not read or not moving:
        return False
    (offset,) = max(read, key=lambda x: typical(x.tensor.numel)).index
    return step(offset, moving[-1]) == 1 and step(offset, reduction.var) > 4


def _parts(reduction: Reduce, node: Loops, target: Target) -> int:
    if not reduction.free <= set(node.axes):
        return 1
    axes = [axis for axis in node.axes if axis in reduction.free]
    rows, length = max(hint(product(axis.extent for axis in axes)), 1), typical(reduction.var.extent)
    if target.software and interval(reduction.var.extent)[1] > _SOFTWARE_LONGEST and rows < 64:
        return 64
    if 8 * hint(node.size) > rows * length:  # Writing the rows would take as long, in as few workgroups.
        return 1
    worthwhile = length > _LONG or 16 * rows * length > target.core.dispatch_work * target.cores
    if _lies_across(reduction, axes) and worthwhile and length >= 4 * _COLUMN_PART:
        return max(min(length // _COLUMN_PART, 8 * target.cores // -(-rows // _SIDE_BY_SIDE)), 1)
    return max(min(length // _PART, 8 * target.cores // rows), 1) if length > _LONG and rows <= 2 * target.cores else 1
