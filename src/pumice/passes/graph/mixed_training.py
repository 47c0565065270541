"""Half precision in a step of training, where weights are state, and products' results last until the backward pass."""

from collections.abc import Collection

from pumice.ir.graph import RESULT, Graph, MatMul, Node, Role, Store, Tensor, define
from pumice.ir.index import variables
from pumice.ir.index_ranges import typical
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Load, loads
from pumice.passes.graph.precision import (
    can_report,
    is_half,
    is_tame,
    multiplications,
    plain_sources,
    read_exactly,
    stored_as_half,
)
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_WORTH_A_COPY, _MANY_READS = 1 << 15, 256  # A weight's elements, and how often a product multiplies by each.
_SOON = 24  # Nodes. What is read later than this is being saved for the backward pass.


def copy_master_weights(graph: Graph) -> Graph:
    """Tile after tile reads a weight. So one that is state is copied once, which `store_halves` then makes a half."""
    copies: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []

    def copied(load: Load) -> Load:
        return Load(copies.get(load.tensor, load.tensor), load.index)

    for node in graph.nodes:
        if isinstance(node, MatMul) and is_half(node):
            for weight in (x for operand in node.operands for x in plain_sources(operand)):
                is_master = weight.role is Role.STATE and weight.dtype is DType.F32 and weight not in copies
                if is_master and _WORTH_A_COPY <= typical(weight.numel) <= multiplications(node) // _MANY_READS:
                    copies[weight], axes = Tensor(f"{weight}_half", weight.shape, DType.F32), variables(weight.shape)
                    nodes.append(define(copies[weight], axes, weight[axes], node.origins).replace(pinned=True))
            rewrite = Rewriter(on_load=copied)
            node = node.replace(a=rewrite(node.a), b=rewrite(node.b))
        nodes.append(node)
    return graph.with_nodes(nodes)


def store_results_as_half(graph: Graph, half: DType, target: Target) -> Graph:
    """As autocast gives them: a product's result is a half unless it joins float32, as in a residual stream.

    A weight's gradient stays float32. So does a result that only goes into the next product's, as a layer's does into
    its adapter's, whose small change would be rounded away.
    """
    operands = {x.tensor for node in filter(is_half, graph.nodes) for x in loads(*node.operands)}
    candidates = _leading_to(operands, graph) - {x for node in graph.nodes for x in read_exactly(node)}
    results: set[Tensor] = set()

    def is_result(store: Store) -> bool:
        read = {x.tensor for x in loads(store.value) if x.tensor.dtype.is_float}
        plain = store.tensor.role is Role.TEMPORARY and store.tensor.dtype is DType.F32 and not store.base
        joins_halves = all(x in results or (x.role is Role.TEMPORARY and x.dtype is half) or _is_bias(x) for x in read)
        ordinary = {x for x in read if x.role is not Role.CONSTANT}
        return plain and RESULT in store.value.free and joins_halves and is_tame(store.value, half, ordinary)

    halves: set[Tensor] = set()
    for node in filter(is_half, graph.nodes):
        for store in (x for x in node.stores if x.tensor in candidates and x.tensor in graph.readers and is_result(x)):
            results.add(store.tensor)
            first, *others = graph.readers[store.tensor]
            is_passed_on = not others and is_half(first) and graph.order[first] - graph.order[node] <= _SOON
            if not is_passed_on and (half is DType.BF16 or can_report(node, store, target)):
                halves.add(store.tensor)
    return stored_as_half(graph, halves, half)


def _is_bias(tensor: Tensor) -> bool:
    return tensor.role in (Role.STATE, Role.CONSTANT) and sum(extent != 1 for extent in tensor.shape) <= 1


def _leading_to(tensors: Collection[Tensor], graph: Graph) -> set[Tensor]:
    found = set(tensors)
    for node in reversed(graph.nodes):
        found.update(x.tensor for store in node.stores if store.tensor in found for x in loads(store.value))
        found.update(node.reads if node.operands and not found.isdisjoint(node.writes) else ())
    return found
