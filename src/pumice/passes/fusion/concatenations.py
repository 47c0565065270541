"""Writes the parts of a concatenation in place: each by the kernel that makes it, as one more store."""

import itertools
from collections.abc import Mapping

from pumice.ir import ops
from pumice.ir.algebra import known_multiple
from pumice.ir.digits import invert
from pumice.ir.graph import Graph, Loops, MatMul, Node, Role, Tensor, joint_origins
from pumice.ir.index import Var
from pumice.ir.index_ranges import hint, step
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Apply, Load
from pumice.passes.buffers.limits import cut_by
from pumice.passes.fusion.legality import Fuser
from pumice.passes.graph.ordering import waves
from pumice.passes.graph.prune import prune
from pumice.plan.target import Target

_MOST_STORES = 6  # Of one kernel. A dense network would otherwise give its first layer dozens.
_VECTOR = 4
_FROM_MEMORY = 3  # Bytes that come from a cache in the time that one comes from memory.
_WAITING = 1.5  # Kernels that write one tensor cannot overlap. In dispatches, what that costs each.


def write_parts_in_place(graph: Graph, target: Target) -> Graph:
    found = {node: parts for node in graph.nodes if (parts := _parts(node))}
    if not found:
        return graph
    made = {tensor: number for number, wave in enumerate(waves(graph)) for node in wave for tensor in node.writes}
    for node, parts in found.items():
        if node in graph.order:
            graph = _in_place(graph, node, parts, made, target) or graph
    return prune(graph)


def _parts(node: Node) -> list[Loops]:
    """A pointwise node that chooses by one of its axes, cut along it."""
    if not isinstance(node, Loops) or node.has_loops or node.overwrites or node.when != 1:
        return []
    if any(x.guard is not ops.TRUE or x.tensor.role is not Role.TEMPORARY for x in node.stores):
        return []
    conditions = (x.arguments[0] for x in node.steps if isinstance(x, Apply) and x.op == "select")
    cuts = {cut for condition in conditions if (cut := cut_by(condition, node))}
    if len({axis for axis, _ in cuts}) != 1:
        return []
    axis, parts = next(iter(cuts))[0], []
    for start, end in itertools.pairwise([0, *sorted(at for _, at in cuts), hint(axis.extent)]):
        own = Var(end - start, axis.name)
        axes = tuple(own if x is axis else x for x in node.axes)
        parts.append(node.rewritten(Rewriter({axis: own + start})).replace(axes=axes))
    return parts


def _in_place(graph: Graph, node: Node, parts: list[Loops], made: Mapping[Tensor, int], target: Target) -> Graph | None:
    """One part may be left to a dispatch of its own."""
    variable = {part: [x for x in part.loads if x.tensor.role is not Role.CONSTANT] for part in parts}
    loaded = {part: own[0] for part, own in variable.items() if len(own) == 1 and own[0].tensor in graph.writer}
    producers = {part: graph.writer[load.tensor] for part, load in loaded.items()}
    joined = {part: both for part, load in loaded.items() if (both := _joined(producers[part], part, load))}
    left = [part for part in parts if part not in joined]
    sources = [loaded[part].tensor for part in joined]
    moved = sum(hint(x.numel) * x.dtype.itemsize for x in sources) * _FROM_MEMORY
    waiting = len(sources) - len({made[x] for x in sources})
    if len(left) > 1 or moved / (target.core.dispatch_work * target.cores) + (not left) - _WAITING * waiting < 0.5:
        return None
    ordered = sorted(joined, key=lambda part: graph.order[producers[part]])
    fuser = Fuser(graph.with_nodes(y for x in graph.nodes for y in (ordered + left if x is node else [x])), target)
    fused = (producers[x] in fuser and fuser.fuse(joined[x], producers[x], [x]) for x in ordered)
    return fuser.graph if all(fused) else None


def _joined(producer: Node, part: Loops, load: Load) -> Node | None:
    """The producer with the part's stores, if it can make those as vectors."""
    if not isinstance(producer, MatMul | Loops) or producer.overwrites or producer.when != 1 or not producer.axes:
        return None
    if not producer.size == part.size == load.tensor.numel or len(producer.stores) >= _MOST_STORES:
        return None
    store, last = next(x for x in producer.stores if x.tensor is load.tensor), producer.axes[-1]
    if (axes := invert(load.index[0], part.axes, store.index[0])) is None:
        return None
    stores = part.rewritten(Rewriter(axes | {load: store.value})).stores
    vectors = Rewriter({last: Var(last.extent // _VECTOR) * _VECTOR})
    if not all(step(x.index[0], last) == 1 and known_multiple(vectors.index(x.index[0]), _VECTOR) for x in stores):
        return None
    return producer.replace(stores=producer.stores + stores, origins=joint_origins(producer, part))
