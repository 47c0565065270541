"""Folds the normalisation of a single row into the products that read it.

A product with one row runs as a reduction for each column, and each of those reads the whole row anyway. Adding up
its squares on the way costs far less than a dispatch of its own, which is what a step of decoding is made of.
"""

import functools
import operator
from collections.abc import Iterator

from pumice.ir.graph import RESULT, Graph, Loops, MatMul, Node, Tensor
from pumice.ir.index import Var
from pumice.ir.rewrite import Rewriter, substitute
from pumice.ir.scalar import Apply, Fold, Load, Reduce, Scalar, walk
from pumice.plan.dtypes import DType

_MOST_STEPS = 48  # Enough for a layer norm.


def fold_norms(graph: Graph) -> Graph:
    norms = _norm_parts(graph)

    def written_out(load: Load) -> Scalar:
        if load.tensor not in norms:
            return load
        node = norms[load.tensor]
        return expand(substitute(node.stores[0].value, dict(zip(node.axes, load.index, strict=True))))

    def expand(value: Scalar) -> Scalar:
        return Rewriter(on_load=written_out)(value)

    def folded(node: Node) -> Node:
        if not isinstance(node, MatMul) or node.precision is DType.I8 or any(x.extent != 1 for x in node.axes[:2]):
            return node
        row = expand(node.a)
        steps = list(walk(row))
        reductions = [x for x in steps if isinstance(x, Reduce)]
        if (
            not reductions
            or len(steps) > _MOST_STEPS
            or any(x.free or x.var.extent != node.k.extent for x in reductions)
        ):
            return node
        # With the scale outside the sum, the squares and the products are added in one pass.
        factors = list(_factors(row, node.k))
        inside = [x for x in factors if node.k in x.free]
        if not inside:
            return node
        scaled = Rewriter(
            {RESULT: functools.reduce(operator.mul, (x for x in factors if node.k not in x.free), RESULT)}
        )
        return node.replace(
            a=functools.reduce(operator.mul, inside), stores=tuple(x.rewritten(scaled) for x in node.stores)
        )

    return graph.with_nodes(map(folded, graph.nodes))


def _norm_parts(graph: Graph) -> dict[Tensor, Loops]:
    """Reductions to a single number, what is computed for them alone, and what follows from them until a product."""
    definitions = {
        node.stores[0].tensor: node
        for node in graph.nodes
        if isinstance(node, Loops) and node.is_definition and not node.pinned
        if not any(isinstance(x, Fold) for x in walk(node.stores[0].value))
    }
    parts: dict[Tensor, Loops] = {}
    length: dict[Tensor, int] = {}  # Of the longest chain of parts that ends here.
    for tensor, node in definitions.items():
        made = [x for x in node.reads if x in graph.writer]
        chain = 1 + max((length.get(x, 0) for x in made), default=0)
        reduces = any(isinstance(x, Reduce) for x in walk(node.stores[0].value))
        if chain > _MOST_STEPS // 4:
            continue
        if reduces and tensor.numel == 1:
            private = (x for x in made if x in definitions and graph.readers[x] == [node])
            parts |= {
                x: definitions[x]
                for x in private
                if definitions.keys() >= set(definitions[x].reads) & graph.writer.keys()
            }
        elif reduces or chain == 1 or not all(x in definitions for x in made):
            continue
        parts[tensor], length[tensor] = node, chain
    return parts


def _factors(value: Scalar, k: Var) -> Iterator[Scalar]:
    if isinstance(value, Apply) and value.op == "mul" and k in value.free:
        for argument in value.arguments:
            yield from _factors(argument, k)
    else:
        yield value
