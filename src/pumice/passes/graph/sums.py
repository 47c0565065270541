"""Makes reductions of the products that are too thin for a template."""

from collections.abc import Callable

from pumice.ir import ops
from pumice.ir.graph import RESULT, Graph, Loops, MatMul, Node
from pumice.ir.index_ranges import typical
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Reduce
from pumice.ir.vector_products import streams_weights, takes_its_norm
from pumice.plan.dtypes import DType
from pumice.plan.target import Target


def reduce_thin_products(graph: Graph, target: Target, has_template: Callable[[Node], bool]) -> Graph:
    """A product with one row or column reuses nothing, so it runs best as a reduction, where it also fuses freely.

    But large or packed weights have a kernel of their own, which takes them on the right. And a convolution
    reuses its pixels.
    """

    def rewritten(node: Node) -> Node:
        if not isinstance(node, MatMul) or (all(axis.extent != 1 for axis in node.axes[1:]) and has_template(node)):
            return node
        batch, m, n = node.axes
        on_matrix_units = node.precision in (DType.F16, DType.BF16) and target.fragment(DType.F16)
        if node.window and on_matrix_units and typical(m.extent) >= target.busy_threads // 4:
            return node
        row = node if m.extent == 1 else node.replace(axes=(batch, n, m), a=node.b, b=node.a)
        if row.axes[1].extent == 1 != row.axes[2].extent and streams_weights(row) and takes_its_norm(row):
            return row
        a, b = (ops.cast(x, DType.F32) for x in node.operands)
        rewrite = Rewriter({RESULT: Reduce("add", node.k, a * b * node.scale)})
        return Loops(axes=node.axes, stores=tuple(x.rewritten(rewrite) for x in node.stores), origins=node.origins)

    return graph.with_nodes(map(rewritten, graph.nodes))
