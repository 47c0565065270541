"""Chooses how each node is run: by the generators' own rules, or by timing their candidates on the device."""

from collections.abc import Hashable, Sequence

from pumice.ir.forms import OncePerForm
from pumice.ir.graph import Node
from pumice.kernels.generate import candidates
from pumice.kernels.ranges import at_example
from pumice.options import Options
from pumice.plan.target import Target


def choose(nodes: Sequence[Node], target: Target, options: Options) -> list[Hashable]:
    """For the example's sizes."""
    with at_example(target):
        if options.tune:
            from pumice.tuning.search import tuned  # Only tuning needs a live device.

            return tuned(nodes, target, options.device)
        return list(map(OncePerForm(lambda node: next(candidates(node, target))), nodes))
