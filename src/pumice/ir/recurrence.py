"""The node of a recurrent layer that is one kernel for all of time, and what it takes of a device."""

from dataclasses import dataclass
from typing import Self

from pumice.ir.graph import Node, Tensor
from pumice.ir.index import Index, Var
from pumice.ir.scalar import Placeholder, Scalar
from pumice.plan.dtypes import DType
from pumice.plan.target import Limits, MatrixShape, Target

FED_BACK = tuple(Placeholder(f"fed_back{gate}", DType.F32) for gate in range(4))
"""For each gate: the sum over `k` of its weight times unit k's last hidden value."""

STATE = Placeholder("hidden", DType.F32), Placeholder("memory", DType.F32)
"""A unit's own two values: before the step in `Recurrence.hidden` and `memory`, and after it in the stores."""

CHUNK = 4
"""How many neighbouring units a wide layer's kernel multiplies at once, and so loads the weights of."""

MATRIX_ROWS, MATRIX_THREADS = 16, 256
"""The sequences and the threads of a workgroup that takes a step on the matrix units."""

_MOST_SPLITS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrence(Node):
    """With axes (sequence, time, unit), STATE starts as the first values and becomes (hidden, memory) at each time."""

    k: Var
    gate: Var
    weight: Scalar  # Of sequence, unit, k and gate.
    first_hidden: Scalar
    first_memory: Scalar
    hidden: Scalar
    memory: Scalar
    carry: Tensor  # Flat scratch of `carried` values for each sequence, so that a kernel can stop and go on.
    wide: bool  # The whole device takes each step, in a dispatch of its own. Or else a sequence has one workgroup.
    directions: tuple[Index, Index]  # How many runs of sequences share their weights, and how long each run is.
    precision: DType = DType.F32  # If it is a half, the hidden state is rounded to that for the matrix units.

    OPERANDS = ("weight",)
    EXPRESSIONS = ("first_hidden", "first_memory", "hidden", "memory")

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return *super().writes, self.carry

    @property
    def stacked(self) -> bool:
        """Whether the runs are layers: `k` then counts the units of the run before, if any, and then a run's own."""
        return self.k.extent != self.axes[2].extent


def carried(units: int, *, wide: bool) -> int:
    """A wide layer has the hidden state twice, since its workgroups read all of one while they write the next."""
    return (len(STATE) + 1) * -(-units // CHUNK) * CHUNK if wide else len(STATE) * units


def fragment_for_steps(target: Target, half: DType) -> MatrixShape | None:
    """If the device has room for such a workgroup, and fragments that divide its tile."""
    shape = target.multiplying(half).fragment(DType.F16)
    roomy = target.most_threads >= MATRIX_THREADS and target.limits.shared_bytes >= 1 << 15
    return shape if shape and roomy and MATRIX_ROWS % shape.m == MATRIX_ROWS % shape.n == 32 % shape.k == 0 else None


@dataclass(frozen=True)
class Workgroup:
    lanes: int  # Units that are worked on side by side.
    splits: int  # Threads that share each one's product.

    @classmethod
    def fitting(cls, units: Index, limits: Limits) -> Self | None:
        """The largest that helps, if shared memory holds the state beside a vector of sums for each thread."""
        if not isinstance(units, int) or (room := (limits.shared_bytes - 12 * units) // 16) < 64:
            return None
        threads = 1 << min(room, limits.invocations).bit_length() - 1
        lanes = min(1 << (units - 1).bit_length(), threads)
        return cls(lanes, max(min(threads // lanes, units // 8, _MOST_SPLITS), 1))

    def rounds(self, units: int, steps: int) -> int:
        """Of one thread's loops."""
        return steps * (-(-units // self.lanes) * (-(-units // self.splits) + self.splits + 2) + 2) + 2 * units
