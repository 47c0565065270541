"""Cuts a graph into as few GPU segments as the host's part in it allows. What they hand on stays on the device."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from pumice.ir.control import Nest, bound_by, with_inner
from pumice.ir.graph import Check, Graph, Held, HostCall, HostNode, Node, Role, Tensor, define, replace_tensors
from pumice.ir.index import Index, Symbol, symbols, variables
from pumice.ir.index_ranges import typical
from pumice.ir.scalar import Fold, Reduce

_SENT_AGAIN = 1 << 16  # Bytes. A smaller input takes less time to send once more than a dispatch takes to keep it.


def partition(graph: Graph, given: tuple[Tensor, ...]) -> list[Graph | HostNode]:
    """The stages in order. `given` are the method's inputs, whose sizes are known from the start."""
    if not any(isinstance(node, HostNode) for node in graph.nodes):
        return [graph] if graph.nodes else []
    turns = _turns(graph, given)
    stages: dict[int, list[Node]] = defaultdict(list)
    held: dict[Tensor, tuple[Tensor, int]] = {}  # With the turn that leaves it.
    for node in sorted(graph.nodes, key=turns.__getitem__):
        turn = turns[node]
        if isinstance(node, HostNode):
            stages[turn].append(node)
            continue
        late = {x: held[x][0] for x in node.reads if x in held and held[x][1] < turn}
        stages[turn].append(replace_tensors(node, late))
        for tensor in filter(_is_worth_holding, node.reads + node.writes):
            readers = (x for x in graph.readers.get(tensor, ()) if not isinstance(x, HostNode))
            if tensor not in held and any(turns[x] > turn for x in readers):
                held[tensor] = Held().tensor(tensor.shape, tensor.dtype, Role.INPUT, tensor.name), turn
                sent, axes = dataclasses.replace(held[tensor][0], role=Role.OUTPUT), variables(tensor.shape)
                stages[turn].append(define(sent, axes, tensor[axes], node.origins))
    result: list[Graph | HostNode] = []
    for turn, nodes in stages.items():
        result += [node for node in nodes if isinstance(node, HostNode)] if turn % 2 else [graph.with_nodes(nodes)]
    return result


def _is_worth_holding(tensor: Tensor) -> bool:
    if tensor.role is Role.INPUT and not tensor.held:
        return typical(tensor.numel) * tensor.dtype.itemsize > _SENT_AGAIN
    return tensor.role is Role.TEMPORARY


def _turns(graph: Graph, given: tuple[Tensor, ...]) -> dict[Node, int]:
    """The device has the even turns and the host the odd ones. Each node's is no earlier than those it needs."""
    known = {symbol for tensor in given for symbol in _host_symbols(tensor)}
    binder: dict[Symbol, Node] = {}
    needs: dict[Node, list[Node]] = {}
    earliest: dict[Node, int] = {}
    for node in graph.nodes:
        needs[node] = [graph.writer[x] for x in node.reads if x in graph.writer]
        needs[node] += [binder[x] for each in with_inner([node]) for x in _symbols(each) if x in binder]
        turn = max((earliest[x] for x in needs[node]), default=0)
        earliest[node] = turn + (turn % 2 != isinstance(node, HostNode))
        for symbol in _bound_by(node) - known:
            binder.setdefault(symbol, node)

    end = max(earliest.values())
    end += end % 2
    latest = dict.fromkeys(graph.nodes, end)
    for node in reversed(graph.nodes):
        if isinstance(node, HostNode):
            latest[node] = earliest[node] - 1
        elif any(x.role is Role.STATE for x in node.writes):
            earliest[node] = end
        for need in needs[node]:
            latest[need] = min(latest[need], latest[node])

    # The fewest turns that give each device node one inside its span: always take the nearest deadline.
    on_device = [node for node in graph.nodes if not isinstance(node, HostNode)]
    taken: list[int] = []
    for node in sorted(on_device, key=latest.__getitem__):
        if not taken or taken[-1] < earliest[node]:
            taken.append(latest[node])
    return earliest | {node: next(turn for turn in taken if turn >= earliest[node]) for node in on_device}


def _bound_by(node: Node) -> set[Symbol]:
    if isinstance(node, HostCall):
        return {x for tensor in node.outputs for x in _host_symbols(tensor)}
    return set(bound_by(node))


def _host_symbols(tensor: Tensor) -> Iterator[Symbol]:
    size = tensor.host.size if tensor.host else None
    for index in tensor.shape if size is None else (size,):
        yield from symbols(index)


def _symbols(node: Node) -> set[Symbol]:
    indices: list[Index] = [*node.axes, *(i for store in node.stores for i in store.index)]
    indices += [node.bound] if isinstance(node, Check) else [node.turns] if isinstance(node, Nest) else []
    for step in node.steps:
        indices += (*step.indices, step.var) if isinstance(step, Reduce | Fold) else step.indices
    touched = node.reads if isinstance(node, HostNode) else node.reads + node.writes
    return {x for index in indices for x in symbols(index)} | {x for t in touched for x in _host_symbols(t)}
