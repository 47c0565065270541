"""Reshapes sums for the device: products too thin for a template, and reductions too long for one workgroup."""

from collections.abc import Callable, Iterator

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, round_up
from pumice.ir.graph import RESULT, Graph, Loops, MatMul, Node, Store, Tensor
from pumice.ir.index import Index, Var, product
from pumice.ir.index_ranges import hint, interval, typical
from pumice.ir.rewrite import Rewriter, substitute
from pumice.ir.scalar import Reduce, Scalar
from pumice.ir.vector_products import streams_weights, takes_its_norm
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_LONG = 16384  # One workgroup reduces this many elements in about the time that a second dispatch takes.
_PART = 4096
_SOFTWARE_LONGEST = 1 << 22  # A whole team then stays within a software driver's limit on loops.


def reduce_thin_products(graph: Graph, has_template: Callable[[Node], bool]) -> Graph:
    """A product with one row or column reuses nothing, so it runs best as a reduction, where it also fuses freely.

    But large or packed weights have a kernel of their own, which takes them on the right.
    """

    def rewritten(node: Node) -> Node:
        if not isinstance(node, MatMul) or (all(axis.extent != 1 for axis in node.axes[1:]) and has_template(node)):
            return node
        batch, m, n = node.axes
        row = node if m.extent == 1 else node.replace(axes=(batch, n, m), a=node.b, b=node.a)
        if row.axes[1].extent == 1 != row.axes[2].extent and streams_weights(row) and takes_its_norm(row):
            return row
        a, b = (ops.cast(x, DType.F32) for x in node.operands)
        rewrite = Rewriter({RESULT: Reduce("add", node.k, a * b * node.scale)})
        return Loops(axes=node.axes, stores=tuple(x.rewritten(rewrite) for x in node.stores), origins=node.origins)

    return graph.with_nodes(map(rewritten, graph.nodes))


def split_long_reductions(graph: Graph, target: Target) -> Graph:
    """A few long rows leave most of the device idle, so parts of each are reduced side by side first."""
    return graph.with_nodes(
        x for node in graph.nodes for x in (_split(node, target) if isinstance(node, Loops) else [node])
    )


def _split(node: Loops, target: Target) -> Iterator[Node]:
    totals: dict[Scalar, Scalar] = {}
    for reduction in node.steps:
        if not isinstance(reduction, Reduce) or not reduction.free <= set(node.axes):
            continue
        reduction, original = Rewriter(totals)(reduction), reduction
        assert isinstance(reduction, Reduce)
        rows = tuple(axis for axis in node.axes if axis in reduction.free)
        parts = _parts(reduction, product(axis.extent for axis in rows), target)
        if parts == 1:
            continue
        length = reduction.var.extent
        part, within = Var(parts, "p"), Var(round_up(ceil_div(length, parts), 8), "r")
        position = part * within.extent + within
        term = substitute(reduction.body, {reduction.var: position})
        term = ops.where(ops.less(position, length), term, ops.identity(reduction.kind, term.dtype))
        axes = (*rows, part)
        partial = Tensor(f"{node.stores[0].tensor}_parts", tuple(axis.extent for axis in axes), term.dtype)
        store = Store(partial, axes, Reduce(reduction.kind, within, term))
        yield Loops(axes=axes, stores=(store,), origins=node.origins, pinned=True)
        totals[original] = ops.reduce(reduction.kind, (parts,), lambda at, x=partial, rows=rows: x[rows + at])  # type: ignore[misc]
    yield node.rewritten(Rewriter(totals)) if totals else node


def _parts(reduction: Reduce, rows: Index, target: Target) -> int:
    length = reduction.var.extent
    if target.software and interval(length)[1] > _SOFTWARE_LONGEST and typical(rows) < 64:
        return 64
    return (
        max(min(typical(length) // _PART, 4 * target.cores // max(hint(rows), 1)), 1) if typical(length) > _LONG else 1
    )
