"""Grids that depend on sizes which only the device knows.

Workgroups past the real end return at once, so a grid may simply be that of the bound. But each still takes about a
nanosecond to start, so a large one is worked out on the device.
"""

from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.graph import Loops, Store, Tensor
from pumice.ir.index import Index, counts, product
from pumice.ir.index_ranges import interval, maximum, typical
from pumice.ir.rooms import room
from pumice.passes.buffers.memory import Memory
from pumice.plan.dtypes import DType
from pumice.plan.model import PADDING, Origin, Space, Window
from pumice.plan.target import Target

_FEW_GROUPS = 8  # For each core.
_UNCUT_WORK = 2_500_000_000  # For each core. A runtime cannot cut a grid that it does not know.
_MOST_SIZES = 3  # Each has a binding, and so has the grid.


class Grids:
    """Those of one segment, in an arena after all of its others."""

    def __init__(self, memory: Memory, target: Target) -> None:
        self._memory, self._target = memory, target
        self._spacing = max(target.limits.offset_alignment, PADDING)
        self._offsets: dict[tuple[Index, ...], int] = {}
        self.unwritten: list[Loops] = []  # They must run, and be waited for, before what has asked for a window.

    @property
    def arenas(self) -> tuple[int, ...]:
        return (self._spacing * len(self._offsets),) if self._offsets else ()

    def window(self, groups: Sequence[Index], work: Index, origins: tuple[Origin, ...]) -> Window | None:
        """Where the grid will be, if that pays."""
        cores, sizes = self._target.cores, {x for count in groups for x in counts(count)}
        if not 0 < len(sizes) <= _MOST_SIZES or typical(product(map(room, groups))) <= _FEW_GROUPS * cores:
            return None
        if interval(room(work))[1] > _UNCUT_WORK * cores:
            return None
        arena, key = len(self._memory.arenas), tuple(groups)
        if key not in self._offsets:
            tensor = Tensor("grid", (len(groups),), DType.I32)
            self._offsets[key] = self._spacing * len(self._offsets)
            self._memory.places[tensor] = arena, self._offsets[key]
            stores = (Store(tensor, (i,), ops.scalar(maximum(x, 0), DType.I32)) for i, x in enumerate(groups))
            self.unwritten.append(Loops(axes=(), stores=tuple(stores), origins=origins))
        return Window(Space.ARENA, arena, self._offsets[key], PADDING)
