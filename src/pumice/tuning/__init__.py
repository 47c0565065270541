"""Chooses how each node is run."""

from collections.abc import Hashable, Sequence

from pumice.ir.graph import Node
from pumice.kernels.generate import candidates
from pumice.options import Options
from pumice.plan.target import Target


def choose(nodes: Sequence[Node], target: Target, options: Options) -> list[Hashable]:
    return [next(iter(candidates(node, target))) for node in nodes]
