"""Cuts a graph with host calls in it into as few GPU segments as those calls allow."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from pumice.ir.graph import Check, Graph, HostCall, HostForm, Node, Role, Tensor, define
from pumice.ir.index import Index, Symbol, symbols, variables
from pumice.ir.scalar import Fold, Reduce
from pumice.passes.buffers.in_place import replace_tensors


def partition(graph: Graph, given: tuple[Tensor, ...]) -> list[Graph | HostCall]:
    """The stages in order. `given` are the method's inputs, whose sizes are known from the start."""
    if not any(isinstance(node, HostCall) for node in graph.nodes):
        return [graph] if graph.nodes else []
    turns = _turns(graph, given)
    stages: dict[int, list[Node]] = defaultdict(list)
    received: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        turn = turns[node]
        late = {x: received[x] for x in node.reads if x in received and turns[graph.writer[x]] < turn}
        stages[turn].append(node if isinstance(node, HostCall) else replace_tensors(node, late))
        for tensor in node.writes:
            if tensor.role is Role.TEMPORARY and any(turns[x] > turn for x in graph.readers.get(tensor, ())):
                sent = dataclasses.replace(tensor, role=Role.OUTPUT, host=HostForm(tensor.dtype, tensor.shape))
                received[tensor] = dataclasses.replace(sent, role=Role.INPUT, part_of=sent)
                axes = variables(tensor.shape)
                stages[turn].append(define(sent, axes, tensor[axes], node.origins))
    result: list[Graph | HostCall] = []
    for turn, nodes in sorted(stages.items()):
        result += [node for node in nodes if isinstance(node, HostCall)] if turn % 2 else [graph.with_nodes(nodes)]
    return result


def _turns(graph: Graph, given: tuple[Tensor, ...]) -> dict[Node, int]:
    """The device has the even turns and the host the odd ones. Each node's is no earlier than those it needs."""
    known = {symbol for tensor in given for symbol in _host_symbols(tensor)}
    binder: dict[Symbol, Node] = {}
    needs: dict[Node, list[Node]] = {}
    earliest: dict[Node, int] = {}
    for node in graph.nodes:
        needs[node] = [graph.writer[x] for x in node.reads if x in graph.writer]
        needs[node] += [binder[x] for x in _symbols(node) if x in binder]
        turn = max((earliest[x] for x in needs[node]), default=0)
        earliest[node] = turn + (turn % 2 != isinstance(node, HostCall))
        if isinstance(node, HostCall):
            for symbol in {x for tensor in node.outputs for x in _host_symbols(tensor)} - known:
                binder.setdefault(symbol, node)

    end = max(earliest.values())
    end += end % 2
    latest = dict.fromkeys(graph.nodes, end)
    for node in reversed(graph.nodes):
        if isinstance(node, HostCall):
            latest[node] = earliest[node] - 1
        elif any(x.role is Role.STATE for x in node.writes):
            earliest[node] = end
        for need in needs[node]:
            latest[need] = min(latest[need], latest[node])

    # The fewest turns that give each device node one inside its span: always take the nearest deadline.
    on_device = [node for node in graph.nodes if not isinstance(node, HostCall)]
    taken: list[int] = []
    for node in sorted(on_device, key=latest.__getitem__):
        if not taken or taken[-1] < earliest[node]:
            taken.append(latest[node])
    return earliest | {node: next(turn for turn in taken if turn >= earliest[node]) for node in on_device}


def _host_symbols(tensor: Tensor) -> Iterator[Symbol]:
    size = tensor.host.size if tensor.host else None
    for index in tensor.shape if size is None else (size,):
        yield from symbols(index)


def _symbols(node: Node) -> set[Symbol]:
    indices: list[Index] = [*node.axes, *(i for store in node.stores for i in store.index)]
    indices += [node.bound] if isinstance(node, Check) else []
    for step in node.steps:
        indices += (*step.indices, step.var) if isinstance(step, Reduce | Fold) else step.indices
    touched = node.reads if isinstance(node, HostCall) else node.reads + node.writes
    return {x for index in indices for x in symbols(index)} | {x for t in touched for x in _host_symbols(t)}
