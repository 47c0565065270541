"""The second half of fusion: a pointwise node joins the kernel that made its input, as more stores of that kernel.

It may do so through any reshape and permutation. Its own axes are then worked out from the producer's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pumice.ir.algebra import flatten
from pumice.ir.digits import invert
from pumice.ir.graph import Graph, Loops, Node, Tensor, joint_origins
from pumice.ir.index import Index
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Scalar
from pumice.passes.fusion.legality import Fuser
from pumice.plan.target import Target


@dataclass(frozen=True)
class _Made:
    """A tensor that some kernel has a value for at each of its positions."""

    value: Scalar
    position: Callable[[Sequence[Index]], Index]  # From an index of the tensor to that position, flattened.


@dataclass(eq=False)
class _Kernel:
    node: Node
    depth: int = 0  # The longest chain of kernels before it.


def merge_epilogues(graph: Graph, target: Target) -> Graph:
    fuser = Fuser(graph, target)
    writer: dict[Tensor, _Kernel] = {}
    made: dict[Tensor, _Made] = {}

    def join(node: Node, kernel: _Kernel, latest: _Kernel) -> bool:
        if kernel.depth < latest.depth or not (found := _joined(node, kernel.node, made)):
            return False
        joined, result = found
        host, moved = (kernel.node, node) if kernel is latest else (node, kernel.node)
        if not fuser.fuse(joined, host, [moved]):
            return False
        kernel.node, made[node.writes[0]] = joined, result
        return True

    for node in graph.nodes:
        producers = sorted({writer[x] for x in node.reads if x in writer}, key=lambda x: -fuser.place(x.node))
        # The end of the longest chain is best, since the other producers can then run beside that chain.
        kernel = next((x for x in sorted(producers, key=lambda x: -x.depth) if join(node, x, producers[0])), None)
        if kernel is None:
            kernel = _Kernel(node)
            for store in node.stores:
                if store.index == node.axes:
                    made[store.tensor] = _Made(store.value, partial(flatten, shape=store.tensor.shape))
        kernel.depth = max((kernel.depth, *(x.depth + 1 for x in producers if x is not kernel)))
        writer.update(dict.fromkeys(node.writes, kernel))
    return fuser.graph


def _joined(node: Node, producer: Node, made: dict[Tensor, _Made]) -> tuple[Node, _Made] | None:
    """The producer with the node's store as well, and how it then makes that tensor."""
    if not isinstance(node, Loops) or not node.is_definition or node.has_loops:
        return None
    (store,), written = node.stores, set(producer.writes)
    shared = [load for load in node.loads if load.tensor in written]
    if not shared or any(load.tensor not in made for load in shared) or producer.size != node.size:
        return None
    position, *others = {made[load.tensor].position(load.index) for load in shared}
    axes = None if others else invert(position, node.axes, producer.position)
    if axes is None:
        return None
    moved = store.rewritten(Rewriter(axes | {load: made[load.tensor].value for load in shared}))
    joined = producer.replace(stores=(*producer.stores, moved), origins=joint_origins(producer, node))
    return joined, _Made(moved.value, lambda at: Rewriter(dict(zip(node.axes, at, strict=True))).index(position))
