"""The rules of each stage of the IR. A rule yields what is wrong with a node, and `RULES` says where it holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeAlias

from pumice.ir import ops
from pumice.ir.chained import SECOND_SCORE, ChainedProduct
from pumice.ir.graph import (
    NEXT_RESULT,
    PEAK,
    RESULT,
    SCORE,
    STATUS,
    UNSCALED,
    WEIGHTS,
    Attention,
    Check,
    Graph,
    HostCall,
    HostNode,
    MatMul,
    Node,
    Role,
    Softmax,
    Stage,
    Store,
    Tensor,
)
from pumice.ir.handwritten import WRITE_AT, Handwritten, assigned
from pumice.ir.index import Index, Var, free, is_size
from pumice.ir.index_ranges import hint
from pumice.ir.recurrence import FED_BACK, STATE, Recurrence
from pumice.ir.rewrite import substitute
from pumice.ir.scalar import Load, Placeholder, Scalar, loads
from pumice.ir.shared_bindings import part_length
from pumice.plan.dtypes import DType
from pumice.plan.target import Limits

Faults: TypeAlias = Iterator[tuple[Node, str]]
Rule: TypeAlias = Callable[[Graph, Limits], Faults]


class InvalidGraph(Exception):
    """A lowering or a pass broke a rule. It is never the model's fault."""


def verify(graph: Graph, limits: Limits) -> None:
    for rule, first, last in RULES:
        if first <= graph.stage <= last:
            for node, fault in rule(graph, limits):
                origin = next((f" for {x}" for x in node.origins[::-1]), "")
                raise InvalidGraph(f"in the {graph.stage} stage, the {type(node).__name__} node{origin} {fault}")


def _of_each_node(rule: Callable[[Node], Iterator[str]]) -> Rule:
    return lambda graph, _: ((node, fault) for node in graph.nodes for fault in rule(node))


# Nodes


@_of_each_node
def _axes(node: Node) -> Iterator[str]:
    """Axes are distinct, the host knows their extents, and a template has three."""
    if len(set(node.axes)) < len(node.axes) or (node.OPERANDS and len(node.axes) != 3):
        yield f"has the axes {node.axes}"
    yield from (f"has an axis of {axis.extent}, which is no size" for axis in node.axes if not is_size(axis.extent))


@_of_each_node
def _scopes(node: Node) -> Iterator[str]:
    """An expression mentions only the variables and placeholders that its kernel has where it computes it."""
    fields, in_stores = _in_scope(node)
    for field, scope in fields.items():
        if stray := getattr(node, field).free.difference(scope):
            yield f"has {set(stray)} in its {field}"
    for store in node.stores:
        if stray := store.value.free.union(store.guard.free, *map(free, store.index)).difference(node.axes, in_stores):
            yield f"has {set(stray)} in its store to {store.tensor}"


def _in_scope(node: Node) -> tuple[dict[str, tuple[object, ...]], tuple[Placeholder, ...]]:
    """For each field; and for the stores, beside the axes."""
    match node:
        case MatMul(axes=(batch, m, n), k=k):
            results = (RESULT, NEXT_RESULT) if node.paired else (RESULT,)
            return {"a": (batch, m, k), "b": (batch, k, n), "scale": (batch, k, n)}, results
        case Attention(axes=(batch, i, e), j=j, d=d):
            operands = {"query": (batch, i, d), "key": (batch, j, d), "value": (batch, j, e)}
            bounds = dict.fromkeys(("visible", "hidden", "clear"), (batch, i))
            return {**operands, "score": (batch, i, j, SCORE), "plain": (SCORE,), **bounds}, (RESULT, PEAK, WEIGHTS)
        case ChainedProduct(axes=(batch, i, e), j=j, d=d, c=c):
            operands = {"query": (batch, i, d), "key": (batch, j, d), "value": (batch, j, e)}
            second = {"second_query": (batch, i, c), "second_key": (batch, j, c)}
            weight = batch, i, j, SCORE, SECOND_SCORE
            return {**operands, **second, "weight": weight, "first": (i,), "end": (i,)}, (RESULT,)
        case Recurrence(axes=(sequence, _, unit)):
            first, step = (sequence, unit), (*node.axes, *FED_BACK, *STATE)
            fields = {"first_hidden": first, "first_memory": first, "hidden": step, "memory": step}
            return {**fields, "weight": (*first, node.k, node.gate)}, STATE
        case Handwritten():
            return {}, (WRITE_AT, *(assigned(number, x.dtype) for number, x in enumerate(node.outputs)))
    return dict.fromkeys(node.EXPRESSIONS, node.axes), (RESULT,) if isinstance(node, Softmax) else ()


@_of_each_node
def _ranks(node: Node) -> Iterator[str]:
    """An access has an index for each dimension."""
    accesses: list[Load | Store] = [*node.loads, *node.stores]
    for access in accesses:
        if len(access.index) != len(access.tensor.shape):
            yield f"has {len(access.index)} indices for {access.tensor}, of shape {access.tensor.shape}"


@_of_each_node
def _dtypes(node: Node) -> Iterator[str]:
    """Nothing is converted but by a cast."""
    for what, value, dtype in _typed(node):
        if value.dtype is not dtype:
            yield f"has {value.dtype}, not {dtype}, for {what}"
    if isinstance(node, MatMul) and node.scale is not UNSCALED and node.precision is not DType.I8:
        yield "scales terms that are not integers"


def _typed(node: Node) -> Iterator[tuple[str, Scalar, DType]]:
    integers = isinstance(node, MatMul) and node.precision is DType.I8
    yield from (("an operand", x, DType.I8 if integers else DType.F32) for x in node.operands if node.OPERANDS)
    known = dict.fromkeys(("scale", "score", "plain"), DType.F32) | dict.fromkeys(("visible", "clear"), DType.I32)
    known["failed"] = DType.BOOL
    known["hidden"] = DType.I32 if isinstance(node, Attention) else DType.F32
    yield from ((f"its {field}", getattr(node, field), known[field]) for field in node.EXPRESSIONS if field in known)
    for store in node.stores:
        yield "a guard", store.guard, DType.BOOL
        # A softmax is of its logit's type, whatever RESULT says.
        yield store.tensor.name, node.logit if isinstance(node, Softmax) else store.value, store.tensor.dtype


@_of_each_node
def _pairing(node: Node) -> Iterator[str]:
    """A paired product stores nothing at odd columns, and has whole pairs."""
    if isinstance(node, MatMul) and node.paired:
        column = node.axes[2]
        odd = {column: 2 * Var(column.extent // 2) + 1}
        if column.extent % 2 != 0 or any(substitute(store.guard, odd) is not ops.FALSE for store in node.stores):
            yield "is paired, but not along its columns"


@_of_each_node
def _roles(node: Node) -> Iterator[str]:
    """Kernels read no output, and write nothing that is given to them. State changes only in place."""
    if isinstance(node, HostNode):
        for tensor in node.reads:
            if tensor.host is None and (isinstance(node, HostCall) or not (tensor.held or tensor.role is Role.STATE)):
                yield f"takes {tensor}, which it cannot reach"
        return
    yield from (f"reads the output {x}" for x in node.reads if x.role is Role.OUTPUT)
    for store in node.stores:
        tensor, base = store.tensor, store.base
        if tensor.role in (Role.INPUT, Role.CONSTANT, Role.STATUS):
            yield f"writes the {tensor.role.value} {tensor}"
        if tensor.role is Role.STATE and (base is None or base.whole is not tensor.whole):
            yield f"writes the state {tensor.whole} without starting from it"
        if base and (base.shape, base.dtype, base.start) != (tensor.shape, tensor.dtype, tensor.start):
            yield f"makes {tensor} from {base}, which is of another shape or type"


# Writers and readers


def _written_before_read(graph: Graph, _: Limits) -> Faults:
    """All that write a tensor come before all that read it, and a temporary has some that do."""
    for position, node in enumerate(graph.nodes):
        for tensor in node.reads:
            if tensor in graph.writer and graph.order[graph.writer[tensor]] >= position:
                yield node, f"reads {tensor} before it is complete"
            elif tensor not in graph.writer and tensor.role is Role.TEMPORARY:
                yield node, f"reads {tensor}, which nothing writes"


def _written_in_full(graph: Graph, _: Limits) -> Faults:
    """Stores with neither a guard nor a base have as many positions as their tensor has elements."""
    positions: Counter[Tensor] = Counter()
    uncounted: set[Tensor] = set()
    for node in graph.nodes:
        for store in node.stores:
            if store.guard is ops.TRUE and not store.base:
                positions[store.tensor] += hint(node.size * node.when)
            else:
                uncounted.add(store.tensor)
    for tensor, count in positions.items():
        unused = not any(hint(node.when) for node in (graph.writer[tensor], *graph.readers.get(tensor, ())))
        if count > hint(tensor.numel) or (count < hint(tensor.numel) and tensor not in uncounted and not unused):
            yield graph.writer[tensor], f"leaves {tensor} with {count} stores for {hint(tensor.numel)} elements"


def _uncut(graph: Graph, _: Limits) -> Faults:
    """A tensor is whole, and has one store. An update in place has a node to itself, and no columns are paired."""
    stores = Counter(store.tensor for node in graph.nodes for store in node.stores)
    for node in graph.nodes:
        yield from ((node, f"shares the writing of {x}") for x in node.writes if stores[x] > 1)
        yield from ((node, f"has a part of {x}") for x in node.reads + node.writes if x.numel != x.whole.numel)
        if len(node.stores) > 1 and node.overwrites and not isinstance(node, Handwritten):
            yield node, "has other stores beside an update in place"
        if isinstance(node, MatMul) and node.paired:
            yield node, "is paired, and might yet be cut"


# Memory


@_of_each_node
def _dispatchable(node: Node) -> Iterator[str]:
    if isinstance(node, Softmax | HostNode):
        yield "is no kernel"


@_of_each_node
def _overwrites_only_its_own(node: Node) -> Iterator[str]:
    """Threads run in any order, so of what is overwritten, each may read only the elements that it writes."""
    own = {store.base[store.index] for store in node.stores if store.base}
    bases = {load.tensor for load in own}
    yield from (f"reads {x}, which it overwrites elsewhere" for x in node.loads if x.tensor in bases and x not in own)
    for store in node.stores:
        if store.base and store.base.role is not store.tensor.role:
            yield f"overwrites the {store.base.role.value} {store.base}"


def _not_read_once_overwritten(graph: Graph, _: Limits) -> Faults:
    """Memory holds one tensor at a time. Only the other pieces of a node that was cut may still name its base."""
    memory: dict[Tensor, Tensor] = {}
    holds: dict[tuple[Tensor, Index], Tensor] = {}

    def place(tensor: Tensor) -> tuple[Tensor, Index]:
        return memory.get(tensor.whole, tensor.whole), tensor.start

    for node in graph.nodes:
        memory.update({store.tensor.whole: place(store.base)[0] for store in node.stores if store.base})
        for tensor in node.reads:
            if tensor.role in (Role.TEMPORARY, Role.STATE):
                held = holds.setdefault(place(tensor), tensor)
                if held is not tensor and not any(x.tensor is held and x.base is tensor for x in node.stores):
                    yield node, f"reads {tensor}, whose memory holds {held}"
        holds.update({place(tensor): tensor for tensor in node.writes})


def _state_waits_for_checks(graph: Graph, _: Limits) -> Faults:
    """A call that fails a check leaves the state as it was."""
    if any(isinstance(node, Check) for node in graph.nodes):
        for node in graph.nodes:
            for store in node.stores:
                tested = store.guard is ops.FALSE or any(load.tensor is STATUS for load in loads(store.guard))
                if store.tensor.role is Role.STATE and not tested:
                    yield node, f"writes the state {store.tensor.whole} even if a check has failed"


@_of_each_node
def _flat(node: Node) -> Iterator[str]:
    yield from (f"has {x}, of shape {x.shape}" for x in node.reads + node.writes if len(x.shape) != 1)


def _within_a_binding(graph: Graph, limits: Limits) -> Faults:
    """Of static tensors. Too many bindings in one operator are the model's doing, and assembly says so."""
    for node in graph.nodes:
        for tensor in node.reads + node.writes:
            if isinstance(tensor.numel, int) and (part_length(tensor, limits) or tensor.numel) < tensor.numel:
                yield node, f"has {tensor}, which is larger than a binding"


RULES: tuple[tuple[Rule, Stage, Stage], ...] = (
    (_axes, Stage.FUNCTIONAL, Stage.CUT),
    (_ranks, Stage.FUNCTIONAL, Stage.CUT),
    (_scopes, Stage.FUNCTIONAL, Stage.CUT),
    (_dtypes, Stage.FUNCTIONAL, Stage.CUT),
    (_roles, Stage.FUNCTIONAL, Stage.CUT),
    (_written_before_read, Stage.FUNCTIONAL, Stage.CUT),
    (_uncut, Stage.FUNCTIONAL, Stage.FLAT),
    (_written_in_full, Stage.FUNCTIONAL, Stage.CUT),
    (_dispatchable, Stage.IN_PLACE, Stage.CUT),
    (_overwrites_only_its_own, Stage.IN_PLACE, Stage.CUT),
    (_not_read_once_overwritten, Stage.IN_PLACE, Stage.CUT),
    (_state_waits_for_checks, Stage.IN_PLACE, Stage.CUT),
    (_flat, Stage.FLAT, Stage.CUT),
    (_within_a_binding, Stage.CUT, Stage.CUT),
    (_pairing, Stage.CUT, Stage.CUT),
)
"""Each with the first and the last stage in which it holds."""
