"""Updates in place: of state, and of any tensor that a scatter overwrites in part."""

import dataclasses
from collections.abc import Iterator

from pumice.ir import ops
from pumice.ir.graph import STATUS, Check, Graph, HostNode, Loops, Node, Role, Store, Tensor, define, replace_tensors
from pumice.ir.index import variables
from pumice.plan.model import Origin


def commit_state(graph: Graph) -> Graph:
    """Makes each state's new value a write to the state itself.

    Where that value is the state with some elements replaced, as a cache's is, only those are written. In a
    graph that the host splits, state changes in the last part alone, so that holds only for a write that nothing reads.
    """
    one_segment = not any(isinstance(node, HostNode) for node in graph.nodes)
    renamed: dict[Tensor, Tensor] = {}
    copies = []
    for state, new in graph.updates:
        chain = list(_bases(new, graph))
        if chain[-1] is state and (one_segment or new is state or (len(chain) == 2 and new not in graph.readers)):
            renamed.update({x: dataclasses.replace(x, role=Role.STATE, part_of=state) for x in chain[:-1]})
        else:
            axes = variables(state.shape)
            store = Store(dataclasses.replace(state, part_of=state), axes, new[axes], base=state)
            copies.append(Loops(axes=axes, stores=(store,), origins=(Origin(f"update of {state}"),)))
    return Graph(tuple(replace_tensors(node, renamed) for node in (*graph.nodes, *copies)), notes=graph.notes)


def _bases(tensor: Tensor | None, graph: Graph) -> Iterator[Tensor]:
    while tensor:
        yield tensor
        stores = graph.writer[tensor].stores if tensor in graph.writer else ()
        tensor = next((store.base for store in stores if store.tensor is tensor), None)


def checks_first(graph: Graph) -> Graph:
    """Moves checks, and all that they need, to the front. Each write to state then tests that none has failed."""
    early: set[Node] = set()
    for node in reversed(graph.nodes):
        if isinstance(node, Check) or node in early:
            early.add(node)
            early.update(graph.writer[x] for x in node.reads if x in graph.writer)
    if not early:
        return graph
    unfailed = ops.eq(STATUS[(0,)], 0)

    def guarded(node: Node) -> Node:
        if all(x.role is not Role.STATE for x in node.writes):
            return node
        return node.replace(stores=tuple(store.guarded(unfailed) for store in node.stores))

    return graph.with_nodes(map(guarded, sorted(graph.nodes, key=lambda node: node not in early)))


def protect_bases(graph: Graph) -> Graph:
    """Copies a tensor before it is overwritten, if its old contents are still wanted."""
    nodes: list[Node] = []
    snapshots: dict[Tensor, Tensor] = {}
    for original in graph.nodes:
        node = replace_tensors(original, snapshots)
        for number, given in enumerate(original.stores):
            store = node.stores[number]
            if not (base := store.base):
                continue
            wanted_later = any(graph.order[x] > graph.order[original] for x in graph.readers[given.base or base])
            wanted_later |= any(other.base is base for other in node.stores[number + 1 :])
            read_elsewhere = any(load.tensor is base and load is not base[store.index] for load in node.loads)
            if wanted_later or read_elsewhere or base.role is not store.tensor.role:
                copy = Tensor(f"{base}_copy", base.shape, base.dtype)
                axes = variables(base.shape)
                nodes.append(define(copy, axes, base[axes], node.origins))
                if store.tensor.role is Role.STATE:  # The state must stay where it is, so its readers move.
                    snapshots[base] = copy
                    node, copy = replace_tensors(node, snapshots), base
                store = dataclasses.replace(node.stores[number], base=copy)
                node = node.replace(stores=(*node.stores[:number], store, *node.stores[number + 1 :]))
        nodes.append(node)
    return graph.with_nodes(nodes)
