"""Nodes at which the host decides what the device does next. Like a host call, each lies between two segments."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from pumice.ir.graph import Graph, HostNode, Node, Tensor
from pumice.ir.index import Index, Symbol

Stages: TypeAlias = tuple[Graph | HostNode, ...]
"""One graph until it is partitioned, and then segments with what lies between them."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ReadSize(HostNode):
    """Binds a symbol to its one input, a number that kernels worked out."""

    symbol: Symbol


@dataclass(frozen=True, eq=False, kw_only=True)
class Nest(HostNode):
    """Has graphs of its own. From outside they read only constants and `inputs`, and they give only `outputs`."""

    bodies: tuple[Stages, ...]
    turns: Index  # It decides whether the first body runs, and how often.

    def with_segments(self, replaced: Callable[[Graph], Iterable[Graph | HostNode]]) -> Nest:
        return self.replace(bodies=tuple(with_segments(body, replaced) for body in self.bodies))


@dataclass(frozen=True, eq=False, kw_only=True)
class Branch(Nest):
    """Runs its first body if `turns` is one, and its second if that is zero. Both write the outputs' memory."""

    binds: tuple[Symbol, ...] = ()  # The sizes that both bodies read, each in its own way.


@dataclass(frozen=True, eq=False, kw_only=True)
class Repeat(Nest):
    """Runs its body, in which what is carried is state. Each turn says in `more` how many others are sure to follow."""

    more: Tensor


def bound_by(node: Node) -> tuple[Symbol, ...]:
    """The sizes that it has read from the device."""
    return (node.symbol,) if isinstance(node, ReadSize) else node.binds if isinstance(node, Branch) else ()


def segments_in(stages: Iterable[Graph | HostNode]) -> Iterator[Graph]:
    for stage in stages:
        if isinstance(stage, Graph):
            yield stage
        elif isinstance(stage, Nest):
            yield from segments_in(x for body in stage.bodies for x in body)


def with_segments(stages: Stages, replaced: Callable[[Graph], Iterable[Graph | HostNode]]) -> Stages:
    """Meets them in the order of `segments_in`."""
    found: list[Graph | HostNode] = []
    for stage in stages:
        if isinstance(stage, Graph):
            found += replaced(stage)
        else:
            found.append(stage.with_segments(replaced) if isinstance(stage, Nest) else stage)
    return tuple(found)


def with_inner(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, after those of its bodies."""
    for node in nodes:
        for graph in segments_in([node] if isinstance(node, Nest) else ()):
            yield from with_inner(graph.nodes)
        yield node
