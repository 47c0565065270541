"""The one test of whether nodes may become one kernel. Fusers build the kernel and judge its worth; this allows it.

It knows nothing of their patterns. It looks at which tensors each node reads and changes, and at the kernel's size.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pumice.ir import ops
from pumice.ir.graph import Check, Graph, Loops, Node, Role, Stage, Tensor, counts_in
from pumice.ir.index import Index
from pumice.ir.length import LONGEST, LONGEST_IN_TEMPLATE, length, own_length
from pumice.ir.nesting import DEEPEST, MOST_DIVISIONS, depth, divisions, indices_in
from pumice.ir.scalar import Load, Scalar, walk
from pumice.ir.shared_bindings import bindings_needed
from pumice.plan.target import Target


@dataclass(frozen=True)
class Outline:
    """What the test must know of a kernel, so that a fuser can put off building it."""

    node: Node  # It is of this kind, and has these stores.
    reads: frozenset[Tensor]
    indices: frozenset[Index]
    operands: int  # Their length.
    rest: int

    @classmethod
    def of(cls, node: Node) -> Outline:
        operands = length(*node.operands)
        rest = length(*node.expressions[len(node.operands) :]) if node.operands else sum(map(own_length, node.steps))
        indices = frozenset(i for store in node.stores for i in store.index) | indices_in(node.steps)
        return cls(node, frozenset(node.reads), indices, operands, rest)

    @property
    def sizes(self) -> tuple[int, ...]:
        arithmetic = frozenset().union(*map(divisions, self.indices))
        return self.operands, self.rest, max(map(depth, self.indices), default=0), len(arithmetic)

    @property
    def bounds(self) -> tuple[int, ...]:
        alternatives = len({store.guard for store in self.node.stores})  # Such as the epilogues of sibling products.
        rest = LONGEST_IN_TEMPLATE * alternatives if self.node.operands else LONGEST
        return LONGEST_IN_TEMPLATE, rest, DEEPEST, MOST_DIVISIONS

    def computing(self, load: Load, body: Scalar, *, in_operand: bool) -> Outline:
        """With `body` in place of the load. Every load of that tensor must be replaced in turn."""
        steps = list(walk(body))
        added = max(sum(map(own_length, steps)) - length(load), 0)
        read = (*(x.tensor for x in steps if isinstance(x, Load)), *(x.tensor for x in counts_in(steps)))
        return replace(
            self,
            reads=self.reads.union(read) - {load.tensor},
            indices=self.indices | indices_in(steps),
            operands=self.operands + added * in_operand,
            rest=self.rest + added * (not in_operand),
        )


class Fuser:
    """A graph in which nodes are being fused.

    A kernel runs where its `host` did. It does the work of that node and the `moved` ones, which then go. It also
    repeats the work of the `copied` ones, which stay until `prune` finds them unread.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._places: dict[Node, int] = {}
        self._readers: dict[Tensor, set[Node]] = defaultdict(set)
        self._changers: dict[Tensor, set[Node]] = defaultdict(set)
        for place, node in enumerate(graph.nodes):
            self._add(node, place)

    @property
    def graph(self) -> Graph:
        return self._graph.with_nodes(sorted(self._places, key=self.place))

    def __contains__(self, node: Node) -> bool:
        return node in self._places

    def place(self, node: Node) -> int:
        return self._places[node]

    def readers(self, tensor: Tensor) -> list[Node]:
        """In the order of running."""
        return sorted(self._readers[tensor], key=self.place)

    def fuse(self, kernel: Node, host: Node, moved: Sequence[Node] = (), copied: Sequence[Node] = ()) -> bool:
        """Puts the kernel in the graph, if that is allowed."""
        if not self.allows(Outline.of(kernel), host, moved, copied):
            return False
        place = self.place(host)
        for node in (host, *moved):
            self._remove(node)
        self._add(kernel, place)
        return True

    def allows(self, kernel: Outline, host: Node, moved: Sequence[Node] = (), copied: Sequence[Node] = ()) -> bool:
        members = (host, *moved)
        return (
            all(map(self.may_copy, copied))
            and all(self._can_move(node, self.place(host), members) for node in moved)
            and all(self._can_hand_over(node, members, kernel) for node in members)
            and not any(self._is_lost(tensor, members, kernel) for node in members for tensor in node.writes)
            and self._fits(kernel, (*members, *copied))
        )

    def may_copy(self, node: Node) -> bool:
        """Whether any element of its result can be worked out anywhere. Later stages overwrite what it reads."""
        functional = self._graph.stage is Stage.FUNCTIONAL
        return functional and isinstance(node, Loops) and node.is_definition and not node.pinned

    def _can_move(self, node: Node, to: int, members: Sequence[Node]) -> bool:
        """It passes no node that changes what it touches, or reads what it changes."""
        first, last = sorted((self.place(node), to))
        return not any(first < self.place(x) < last and x not in members for x in self._conflicts(node))

    def _conflicts(self, node: Node) -> Iterator[Node]:
        for tensor in node.reads:
            yield from self._changers[tensor]
        for tensor in self._changes(node):
            yield from self._changers[tensor] | self._readers[tensor]

    def _can_hand_over(self, node: Node, members: Sequence[Node], kernel: Outline) -> bool:
        """No barrier orders a kernel's threads, so what one member gives another must go through registers.

        The giver must then know every element: it has the only store to the tensor, with no guard and no base.
        """
        for tensor in self._changes(node):
            if any(x is not node and (x in self._readers[tensor] or x in self._changers[tensor]) for x in members):
                stores = [store for x in self._changers[tensor] for store in x.stores if store.tensor is tensor]
                if tensor not in node.writes or tensor in kernel.reads:
                    return False
                if len(stores) > 1:
                    return False
                if stores[0].guard is not ops.TRUE or stores[0].base:
                    return False
        return True

    def _is_lost(self, tensor: Tensor, members: Sequence[Node], kernel: Outline) -> bool:
        """Whether the kernel leaves out a store that something else needs."""
        if tensor in kernel.node.writes:
            return False
        updates = any(tensor is new for _, new in self._graph.updates)
        return updates or tensor.role is not Role.TEMPORARY or not self._readers[tensor].issubset(members)

    def _fits(self, kernel: Outline, members: Sequence[Node]) -> bool:
        """In the bindings, and in the bounds on its text. It may be past one of those as far as a member was."""
        node = kernel.node
        if bindings_needed(node, kernel.reads.union(node.writes), self._target) > self._target.limits.bindings:
            return False
        alike = [x for x in members if type(x) is type(node)]
        return all(
            size <= bound or any(size <= Outline.of(x).sizes[number] for x in alike)
            for number, (size, bound) in enumerate(zip(kernel.sizes, kernel.bounds, strict=True))
        )

    def _changes(self, node: Node) -> tuple[Tensor, ...]:
        """While the graph is functional, a store only reads its base."""
        overwrites = self._graph.stage > Stage.FUNCTIONAL or isinstance(node, Check)
        return node.writes + node.overwrites if overwrites else node.writes

    def _add(self, node: Node, place: int) -> None:
        self._places[node] = place
        for tensor in node.reads:
            self._readers[tensor].add(node)
        for tensor in self._changes(node):
            self._changers[tensor].add(node)

    def _remove(self, node: Node) -> None:
        del self._places[node]
        for tensor in node.reads + self._changes(node):
            self._readers[tensor].discard(node)
            self._changers[tensor].discard(node)
