"""Gives a product the two epilogues that attention's projections have, and that `epilogues` cannot join.

A rotary embedding reads two columns that lie half a head apart, and a gate two that lie half a row apart. The product
takes its columns in an order that makes those neighbours, so that one thread has both. A write to a cache is a scatter,
which is not safe to move until checks and updates in place have been settled.
"""

from pumice.ir import ops
from pumice.ir.algebra import flatten, known_multiple
from pumice.ir.digits import invert
from pumice.ir.graph import NEXT_RESULT, RESULT, UNSCALED, Graph, Loops, MatMul, Store, joint_origins
from pumice.ir.index import Var, constant_term
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load
from pumice.passes.fusion.legality import Fuser
from pumice.plan.target import Target

_MOST_STEPS = 60
_RUN = 4  # Each half of a head is still stored as vectors.


def merge_rotations(graph: Graph, target: Target) -> Graph:
    fuser = Fuser(graph, target)
    for node in graph.nodes:
        if isinstance(node, MatMul) and _is_plain(node):
            for reader in fuser.readers(node.writes[0])[:1]:
                if isinstance(reader, Loops) and (joined := _joined(node, reader)):
                    fuser.fuse(joined, reader, [node])
    return fuser.graph


def _is_plain(node: MatMul) -> bool:
    """Whether it only writes its results, in their own order."""
    return [store.index for store in node.stores] == [(node.position,)] and node.scale is UNSCALED


def _joined(node: MatMul, reader: Loops) -> MatMul | None:
    (made,), (batch, m, n) = node.stores, node.axes
    offsets = [load.index[0] for load in reader.loads if load.tensor is made.tensor]
    gates = 2 * reader.size == node.size
    if not offsets or not (gates or reader.size == node.size) or len(reader.steps) > _MOST_STEPS or reader.has_loops:
        return None
    apart, first = max(abs(constant_term(offset)) for offset in offsets), offsets[0] - constant_term(offsets[0])
    pair, column = Var(n.extent // 2), Var(n.extent, "n")
    if gates and apart:
        pairs = flatten((batch, m, pair), (batch.extent, m.extent, pair.extent))
        axes = invert(first // (2 * apart) * apart + first % (2 * apart), reader.axes, pairs)
    else:
        axes = None if gates else invert(first, reader.axes, node.position)
    if axes is None:
        return None
    stores = [store.rewritten(Rewriter(axes)) for store in reader.stores]
    if not apart:
        joined = node.replace(stores=_reading(stores, [made]))
    elif apart % _RUN == 0 and known_multiple(n.extent, 2 * apart):
        low = pair // apart * 2 * apart + pair % apart
        halves = Rewriter({n: low}), Rewriter({n: low + apart, RESULT: NEXT_RESULT})
        stores = stores if gates else [x.rewritten(half) for half in halves for x in stores]
        both = _reading(stores, list(map(made.rewritten, halves)))
        halved, even = Rewriter({pair: column // 2}), ops.less(column % 2, 1)
        joined = node.replace(
            axes=(batch, m, column),
            b=Rewriter({n: halved.index(low) + column % 2 * apart})(node.b),
            stores=tuple(store.rewritten(halved).guarded(even) for store in both),
            paired=True,
        )
    else:
        return None
    return joined.replace(origins=joint_origins(node, reader))


def _reading(stores: list[Store], made: list[Store]) -> tuple[Store, ...]:
    """The stores, with the values that are made in place of loads of them."""
    rewrite = Rewriter({Load(store.tensor, store.index): store.value for store in made})
    return tuple(store.rewritten(rewrite) for store in stores)
