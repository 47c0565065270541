"""Chooses the generator for each kind of node."""

from collections.abc import Hashable, Iterator

from pumice.ir.graph import Loops, Node
from pumice.kernels import loops
from pumice.kernels.launch import Launch
from pumice.plan.target import Target


def candidates(node: Node, target: Target) -> Iterator[Hashable]:
    """The ways to run a node, each a frozen dataclass. The first is the default; the rest are for tuning."""
    assert isinstance(node, Loops)
    return loops.schedules(node, target)


def generate(node: Node, target: Target, choice: Hashable) -> Launch:
    assert isinstance(node, Loops) and isinstance(choice, loops.Schedule)
    return loops.generate_loops(node, target, choice)


def has_template(node: Node, target: Target) -> bool:
    """Whether a template can run this product or attention. If not, it is composed from simpler nodes."""
    return False
