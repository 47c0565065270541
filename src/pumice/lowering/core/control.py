"""Branches, loops and sizes that depend on data. A body is a function that lowers, and may use any value around it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from pumice.ir import ops
from pumice.ir.control import Branch, ReadSize, Repeat, bound_by
from pumice.ir.graph import Condition, Graph, Held, HostForm, HostNode, Node, Role, Tensor, replace_tensors
from pumice.ir.index import Index, Shape, Symbol, is_size, symbols
from pumice.ir.index_ranges import minimum
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import current, scatter, settle, whole_tensor, write
from pumice.lowering.core.random_bits import drawing_from, first_words
from pumice.lowering.core.value import Declined, Value, generate, stored
from pumice.plan.dtypes import DType

Values: TypeAlias = Sequence[Value]


def read_size(value: Scalar, symbol: Symbol, name: str = "") -> Symbol:
    """From here on the symbol is a dynamic size like any other. A value outside its bounds fails the call."""
    current().add(ReadSize, symbol=symbol, inputs=(_for_the_host(name or symbol.name, value, symbol),))
    return symbol


def branch(
    predicate: Scalar | Index,
    if_true: Callable[[], Values],
    if_false: Callable[[], Values],
    shapes: Sequence[Shape] | None = None,
) -> list[Value]:
    """Only one of the two runs. Results that differ in shape need `shapes`, in sizes that both bodies read."""
    taken = _truth(predicate)
    if isinstance(taken, int):
        results = (if_true if taken else if_false)()
        return list(results if shapes is None else map(Value.reshape, results, shapes))
    outside, memory = _Outside(), dict[int, Held]()
    graphs = []
    for lower, runs in ((if_true, taken), (if_false, 1 - taken)):
        with _body(runs) as body:
            results = lower()
            for number, value in enumerate(results):
                write(memory.setdefault(number, Held()).tensor(value.shape, value.dtype, Role.OUTPUT), value)
        graphs.append(outside.closed(body))
    outputs = tuple(
        held.tensor(shapes[number] if shapes else results[number].shape, results[number].dtype, Role.INPUT)
        for number, held in memory.items()
    )
    first, second = ([x for node in graph.nodes for x in bound_by(node)] for graph in graphs)
    binds = tuple(symbol for symbol in first if symbol in second)
    bodies = tuple((graph,) for graph in graphs)
    current().add(Branch, turns=taken, bodies=bodies, binds=binds, inputs=outside.inputs, outputs=outputs)
    return list(map(stored, outputs))


def loop(initial: Values, holds: Callable[[Values], Scalar], body: Callable[[Values], Values]) -> list[Value]:
    """What is carried, after as many turns as start with `holds` true. That is lowered twice, or more."""

    def turn(carried: Values) -> tuple[Values, Scalar]:
        following = body(carried)
        return following, holds(following)

    return _looped(_truth(holds(initial)), initial, turn)


def repeat(
    count: Index, initial: Values, body: Callable[[Index, Values], tuple[Values, Values]]
) -> tuple[list[Value], list[Value]]:
    """`body` takes the turn's number and what is carried, and gives what to carry on, and some rows.

    The result is what is carried in the end, and each row's values from all the turns, stacked.
    """
    stacks: list[Tensor] = []
    extent = 1 if count == 0 else count

    def turn(carried: Values) -> tuple[Values, Scalar]:
        counter, *own = carried
        # Rows are placed by this copy, so that the counter can change beside their stores and not after them.
        done = settle(generate((), DType.I32, lambda _: counter[()] + 1), pinned=True)
        following, rows = body(ops.to_index(counter[()], extent), own)
        stacks.extend(_stacked(row, ops.to_index(done[()] - 1, extent), count) for row in rows)
        return [done, *following], ops.scalar(count, DType.I32) - done[()]

    _, *final = _looped(count, [generate((), DType.I32, lambda _: 0), *initial], turn, stacks)
    return final[: len(initial)], final[len(initial) :]


def _stacked(row: Value, turn: Index, count: Index) -> Tensor:
    stack = Held().tensor((count, *row.shape), row.dtype, Role.STATE)
    current().updates[stack] = scatter(stored(stack), row.shape, lambda at: ((turn, *at), row[at], ops.TRUE))
    return stack


def _looped(
    turns: Index, initial: Values, turn: Callable[[Values], tuple[Values, Scalar]], filled: Sequence[Tensor] = ()
) -> list[Value]:
    """A turn also says how many more are sure to follow. It adds to `filled` the state that starts as nothing."""
    builder, outside = current(), _Outside()
    carried = [Held().tensor(value.shape, value.dtype, Role.STATE) for value in initial]
    around, builder.updates = builder.updates, {}
    try:
        with _body(minimum(turns, 1)) as body, drawing_from(Held().tensor((4,), DType.I32, Role.STATE)) as generator:
            following, more = turn(list(map(stored, carried)))
            said = _for_the_host("more", more)
            builder.updates.update(zip(carried, following, strict=True))
            body.updates = [(state, whole_tensor(value.to(state.dtype))) for state, value in builder.updates.items()]
    finally:
        builder.updates = around
    changed = [state for state, _ in body.updates]
    if lasting := [state for state in changed if not state.held]:
        raise Declined(f"changes {lasting[0].name} in a loop")
    own = {symbol for node in body.nodes for symbol in bound_by(node)}
    if any(not own.isdisjoint(symbols(extent)) for stack in filled for extent in stack.shape):
        raise Declined("stacks results whose shape depends on the data of each step")
    starts = [*zip(carried, initial, strict=True), *([(generator, first_words())] if generator in changed else [])]
    for state, value in starts:
        outside.send(replace(state, role=Role.OUTPUT), value)
    graph, outputs = outside.closed(body), tuple(replace(x, role=Role.INPUT) for x in (*carried, *filled))
    inputs = tuple(x for x in outside.inputs if x not in changed)
    builder.add(Repeat, turns=turns, bodies=((graph,),), more=said, inputs=inputs, outputs=outputs)
    return list(map(stored, outputs))


def _truth(predicate: Scalar | Index) -> Index:
    """As a size that is 0 or 1. The device is asked only if the sizes so far do not say."""
    holds = ops.scalar(predicate, DType.BOOL)
    if holds in (ops.TRUE, ops.FALSE):
        return int(holds is ops.TRUE)
    if not isinstance(predicate, Scalar) and is_size(predicate):
        return minimum(predicate * predicate, 1)
    return read_size(holds, Symbol(f"holds{next(current().decisions)}", 0, 1, 1))


def _for_the_host(name: str, value: Scalar, size: Symbol | None = None) -> Tensor:
    dtype = DType.I64 if value.dtype is DType.I64 else DType.I32
    tensor = Tensor(name, (), dtype, Role.OUTPUT, host=HostForm(dtype, (), True, size))
    write(tensor, generate((), dtype, lambda _: value))
    return tensor


@dataclass
class _Body:
    nodes: list[Node] = field(default_factory=list)
    updates: list[tuple[Tensor, Tensor]] = field(default_factory=list)


@contextmanager
def _body(runs: Index) -> Iterator[_Body]:
    """Gathers the nodes that are added meanwhile. What they need of the sizes matters only if `runs` is one."""
    builder, body = current(), _Body()
    around, first = (builder.nodes, builder.origin, builder.is_nested), len(builder.conditions)
    builder.nodes, builder.is_nested = body.nodes, True
    try:
        yield body
    finally:
        builder.nodes, builder.origin, builder.is_nested = around
    builder.conditions[first:] = [Condition(runs * x.margin, x.message) for x in builder.conditions[first:]]


class _Outside:
    """What the bodies of one branch or loop take from the graph around them."""

    def __init__(self) -> None:
        self._copies: dict[Tensor, Tensor] = {}
        self._inputs: dict[Tensor, None] = {}

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._inputs)

    def send(self, tensor: Tensor, value: Value) -> None:
        write(tensor, value)
        self._inputs[tensor] = None

    def closed(self, body: _Body) -> Graph:
        """A graph whose kernels read held copies of the temporaries and inputs outside it."""
        made = {tensor for node in body.nodes for tensor in node.writes}
        reads = [(x, isinstance(node, HostNode)) for node in body.nodes for x in node.reads]
        for tensor, by_host in (*reads, *((new, False) for _, new in body.updates)):
            if tensor in made or tensor.role is Role.CONSTANT:
                continue
            if by_host or tensor.held or tensor.role is Role.STATE:
                self._inputs[tensor] = None
            elif tensor not in self._copies:
                self._copies[tensor] = Held().tensor(tensor.shape, tensor.dtype, Role.INPUT, tensor.name)
                self.send(replace(self._copies[tensor], role=Role.OUTPUT), stored(tensor))
        nodes = (x if isinstance(x, HostNode) else replace_tensors(x, self._copies) for x in body.nodes)
        return Graph(tuple(nodes), tuple((state, self._copies.get(new, new)) for state, new in body.updates))
