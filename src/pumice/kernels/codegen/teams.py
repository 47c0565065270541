"""Threads that share the work of one row."""

from dataclasses import dataclass

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, known_multiple
from pumice.ir.index import Index, Var
from pumice.ir.scalar import Scalar
from pumice.plan.target import Feature, Target


@dataclass(frozen=True)
class Team:
    """The threads that work on one row. Each takes `width` elements at a time."""

    lane: Var
    size: int
    width: int
    most_unrolled: int  # A thread's share of a row is written out up to this many elements.
    spacing: int = 1  # From one of its threads to the next. Those between are of other teams.

    def width_for(self, extent: Index) -> int:
        width = self.width
        while not known_multiple(extent, width):
            width //= 2
        return width

    def unrolled(self, extent: Index) -> list[tuple[Index, Scalar]] | None:
        """This thread's positions along a short row, each with whether it exists."""
        width = self.width_for(extent)
        rounds = ceil_div(extent, self.size * width)
        if not isinstance(rounds, int) or rounds * width > max(self.most_unrolled, width):
            return None
        starts = [(i * self.size + self.lane) * width for i in range(rounds)]
        return [(start + part, ops.less(start, extent)) for start in starts for part in range(width)]


def has_shuffles(target: Target) -> bool:
    return target.has(Feature.SUBGROUP_OPS) and target.subgroup_size is not None
