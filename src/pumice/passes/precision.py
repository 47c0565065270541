"""Half precision, after the manner of autocast: half operands and storage, and float32 arithmetic."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from pumice.ir import ops
from pumice.ir.graph import PEAK, WEIGHTS, Attention, Graph, Loops, MatMul, Node, Role, Store, Tensor
from pumice.ir.index import Expr
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Apply, Load, Reduce, Scalar, loads, walk
from pumice.plan.dtypes import DType

_LARGEST_HALF = 65504.0
_LARGE_TABLE = 1 << 16  # Elements. Smaller constants that only look-ups read are not worth their lost bits.
_ROUNDING_SENSITIVE = ("floor", "ceil", "round", "trunc", "sin", "cos")


def choose_half_products(graph: Graph) -> Graph:
    """Marks the templates that take half operands, and stores their weights, and large tables, as halves."""
    wide = _wide_ranged(graph)
    nodes: list[Node] = []
    weights: set[Tensor] = set()
    exact_weights: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node, MatMul | Attention) and node.precision is DType.F32:
            read = {load.tensor for load in loads(*node.operands)}
            plain = (x for operand in node.operands for x in _plain_sources(operand))
            constants = {x for x in plain if x.role is Role.CONSTANT and x.dtype is DType.F32}
            if (isinstance(node, MatMul) and node.exact) or read & wide or not all(map(_fits_half, constants)):
                exact_weights |= constants
            else:
                node = node.replace(precision=DType.F16)
                weights |= constants
        else:
            weights.update(load.tensor for load in node.loads if _is_large_table(load))
        nodes.append(node)
    return _stored_as_half(graph.with_nodes(nodes), weights - exact_weights)


def _wide_ranged(graph: Graph) -> set[Tensor]:
    """What comes from an exact product and has not been through a logarithm since, as a power spectrum has not."""
    wide: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node, MatMul) and node.exact:
            wide.update(node.writes)
        elif isinstance(node, Loops) and not wide.isdisjoint(node.reads):
            logarithm = any(isinstance(x, Apply) and x.op.startswith("log") for x in walk(*node.expressions))
            wide.update(() if logarithm else node.writes)
    return wide


def _fits_half(constant: Tensor) -> bool:
    assert constant.data is not None
    return bool(max(constant.data.max(initial=0), -constant.data.min(initial=0)) <= _LARGEST_HALF)


def _is_large_table(load: Load) -> bool:
    table = load.tensor
    looked_up = any(isinstance(i, Expr) and i.lookups for i in load.index)
    large = table.data is not None and table.data.size >= _LARGE_TABLE
    return looked_up and large and table.role is Role.CONSTANT and table.dtype is DType.F32 and _fits_half(table)


def store_halves(graph: Graph) -> Graph:
    """After fusion: halves in memory wherever a template would round the value anyway, or is about to.

    So a residual stream, and anything that a norm sums or that becomes a coordinate, stays float32.
    """
    operands = {x for node in graph.nodes if _is_half(node) for value in node.operands for x in _plain_sources(value)}
    exact = {x for node in graph.nodes for x in _read_exactly(node)}
    halves: set[Tensor] = set()
    for node in reversed(graph.nodes):
        for store in node.stores:
            tensor = store.tensor
            if tensor.role is not Role.TEMPORARY or tensor.dtype is not DType.F32 or store.base or tensor in exact:
                continue
            readers = graph.readers.get(tensor, ())
            on_the_way = _is_half(node) and all(_only_feeds(reader, halves) for reader in readers)
            if tensor in operands or (on_the_way and not _amplifies(store.value)):
                halves.add(tensor)
    return _stored_as_half(graph, halves)


def store_state_as_half(segments: Sequence[Graph]) -> list[Graph]:
    """Halves for the state, such as a cache, that nothing in a whole program reads but half-precision templates."""
    nodes = [node for graph in segments for node in graph.nodes]
    rounded: set[Tensor] = set()
    exact: set[Tensor] = set()
    for node in nodes:
        operands = node.operands if _is_half(node) else ()
        plain = {x for value in operands for x in _plain_sources(value)}
        elsewhere = {load.tensor for load in loads(*node.expressions[len(operands) :])}
        rounded.update(x.whole for x in plain)
        exact.update(x.whole for x in elsewhere | ({load.tensor for load in node.loads} - plain))
    states = (x for x in rounded - exact if x.role is Role.STATE and x.dtype is DType.F32 and _fits_half(x))
    wholes = {x: _halved(x) for x in states}
    parts = {x for node in nodes for x in node.reads + node.writes if x.whole in wholes}
    halves = {x: dataclasses.replace(x, dtype=DType.F16, data=None, part_of=wholes[x.whole]) for x in parts}
    return [_with_halves(graph, halves) for graph in segments]


def _is_half(node: Node) -> bool:
    return isinstance(node, MatMul | Attention) and node.precision is DType.F16


def _plain_sources(operand: Scalar) -> list[Tensor]:
    if isinstance(operand, Apply) and operand.op == "select":
        return [tensor for choice in operand.arguments[1:] for tensor in _plain_sources(choice)]
    return [operand.tensor] if isinstance(operand, Load) else []


def _read_exactly(node: Node) -> list[Tensor]:
    steps = list(walk(*node.expressions))
    sensitive = [x.value for step in steps for i in step.indices if isinstance(i, Expr) for x in i.lookups]
    sensitive += [step for step in steps if isinstance(step, Apply) and step.op in _ROUNDING_SENSITIVE]
    sensitive += node.operands if not _is_half(node) else ()
    return [*(load.tensor for load in loads(*sensitive)), *(store.base for store in node.stores if store.base)]


def _only_feeds(reader: Node, halves: set[Tensor]) -> bool:
    sums = any(isinstance(x, Reduce) and x.kind == "add" for x in walk(*reader.expressions))
    return bool(reader.writes) and halves.issuperset(reader.writes) and not sums


def _amplifies(value: Scalar) -> bool:
    if value in (PEAK, WEIGHTS):
        return True
    return isinstance(value, Apply) and value.op in ("exp", "pow", "div", "mul") and len(set(value.arguments)) == 1


def _stored_as_half(graph: Graph, tensors: set[Tensor]) -> Graph:
    return _with_halves(graph, {x: _halved(x) for x in tensors})


def _halved(tensor: Tensor) -> Tensor:
    return dataclasses.replace(tensor, dtype=DType.F16, data=None if tensor.data is None else _to_half(tensor.data))


def _with_halves(graph: Graph, halves: Mapping[Tensor, Tensor]) -> Graph:
    def widened(load: Load) -> Scalar:
        return ops.cast(Load(halves[load.tensor], load.index), DType.F32) if load.tensor in halves else load

    def narrowed(store: Store) -> Store:
        if store.tensor not in halves:
            return store
        base = store.base and halves[store.base]
        return dataclasses.replace(store, tensor=halves[store.tensor], value=ops.narrow(store.value), base=base)

    def converted(node: Node) -> Node:
        if halves.keys().isdisjoint(node.reads + node.writes):
            return node
        node = node.rewritten(Rewriter(on_load=widened))
        return node.replace(stores=tuple(map(narrowed, node.stores)))

    return graph.with_nodes(map(converted, graph.nodes))


def _to_half(data: NDArray[Any]) -> NDArray[Any]:
    return torch.from_numpy(data).half().numpy()  # Many times as fast as NumPy's own conversion.
