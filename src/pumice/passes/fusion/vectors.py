"""Folds the normalisation of a single row into the products that read it.

A product with one row runs as a reduction for each column, and each of those reads the whole row anyway. Adding up
its squares on the way costs far less than a dispatch of its own, which is what a step of decoding is made of.
"""

import functools
import operator
from collections.abc import Iterator, Mapping

from pumice.ir.graph import RESULT, Graph, Loops, MatMul, Tensor
from pumice.ir.index import Var
from pumice.ir.nesting import is_tangled
from pumice.ir.packed import is_packed
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Apply, Fold, Reduce, Scalar, loads, walk
from pumice.ir.vector_products import streams_weights, takes_its_norm
from pumice.passes.fusion.legality import Fuser
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_MOST_STEPS = 48  # Enough for a layer norm.


def fold_norms(graph: Graph, target: Target) -> Graph:
    rows = [x for x in graph.nodes if isinstance(x, MatMul) and all(axis.extent == 1 for axis in x.axes[:2])]
    if not rows:
        return graph
    fuser = Fuser(graph, target)
    norms = _norm_parts(graph, fuser)
    for node in rows:
        row, copied = _written_out(node.a, norms)
        folded = _folded(node, row) if node.precision is not DType.I8 else None
        # Packed weights gain more from their own kernel than from a norm that it cannot take.
        if folded and (not is_packed(node.b) or (streams_weights(folded) and takes_its_norm(folded))):
            fuser.fuse(folded, node, copied=copied)
    return fuser.graph


def _written_out(row: Scalar, norms: Mapping[Tensor, Loops]) -> tuple[Scalar, list[Loops]]:
    """The row in terms of what its norm reads, and the nodes that it then repeats."""
    bodies: dict[Scalar, Scalar] = {}
    copied: list[Loops] = []
    waiting = loads(row)
    while waiting and len(bodies) < _MOST_STEPS:
        if (load := waiting.pop()).tensor in norms and load not in bodies and not is_tangled(load):
            copied.append(norms[load.tensor])
            bodies[load] = copied[-1].at(load.index)
            waiting += loads(bodies[load])
    return Rewriter(expansions=bodies)(row), copied


def _folded(node: MatMul, row: Scalar) -> MatMul | None:
    steps = list(walk(row))
    reductions = [x for x in steps if isinstance(x, Reduce)]
    if not reductions or len(steps) > _MOST_STEPS or any(x.free or x.var.extent != node.k.extent for x in reductions):
        return None
    # With the scale outside the sum, the squares and the products are added in one pass.
    factors = list(_factors(row, node.k))
    inside = [x for x in factors if node.k in x.free]
    if not inside:
        return None
    scaled = Rewriter({RESULT: functools.reduce(operator.mul, (x for x in factors if node.k not in x.free), RESULT)})
    stores = tuple(store.rewritten(scaled) for store in node.stores)
    return node.replace(a=functools.reduce(operator.mul, inside), stores=stores)


def _norm_parts(graph: Graph, fuser: Fuser) -> dict[Tensor, Loops]:
    """Reductions to a single number, what is computed for them alone, and what follows from them until a product."""
    definitions = {
        node.stores[0].tensor: node
        for node in graph.nodes
        if isinstance(node, Loops) and fuser.may_copy(node) and not any(isinstance(x, Fold) for x in node.steps)
    }
    parts: dict[Tensor, Loops] = {}
    length: dict[Tensor, int] = {}  # Of the longest chain of parts that ends here.
    for tensor, node in definitions.items():
        made = [x for x in node.reads if x in graph.writer]
        chain = 1 + max((length.get(x, 0) for x in made), default=0)
        reduces = node.has_loops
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
