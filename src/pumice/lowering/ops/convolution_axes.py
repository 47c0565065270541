"""Which input and which weight each tap of a convolution meets, along one spatial axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.index import Index
from pumice.ir.index_ranges import hint
from pumice.ir.scalar import Scalar
from pumice.lowering.core.sliding import per_axis


@dataclass(frozen=True)
class Axis:
    """How the outputs along one spatial axis meet the input and the kernel.

    An output is `step * phases + phase`. Only a transposed convolution has several phases: each meets one tap in
    `stride` and is an ordinary convolution with those, so no time goes on the zeros between the inputs.
    """

    size: Index
    kernel: Index
    stride: Index
    padding: Index
    dilation: Index
    transposed: bool

    @property
    def phases(self) -> Index:
        return self.stride if self.transposed and self.dilation == 1 else 1

    @property
    def taps(self) -> Index:
        return ceil_div(self.kernel, self.phases)

    def weight_tap(self, phase: Index, tap: Index) -> Index:
        return tap * self.phases + (phase + self.padding) % self.phases

    def source(self, step: Index, phase: Index, tap: Index) -> tuple[Index, Scalar]:
        """The input that a tap reads, and whether there is one."""
        real = ops.less(self.weight_tap(phase, tap), self.kernel)
        if not self.transposed:
            index = step * self.stride + tap * self.dilation - self.padding
        elif self.dilation == 1:
            index = step + (phase + self.padding) // self.stride - tap
        else:
            spread = step + self.padding - tap * self.dilation
            index, real = spread // self.stride, ops.less(spread % self.stride, 1)
        return index, real & ops.within(index, self.size)


def axes_of(
    sizes: Sequence[Index], *kernel_stride_padding_dilation: Sequence[Index], transposed: bool = False
) -> tuple[Axis, ...]:
    settings = (per_axis(values, len(sizes)) for values in kernel_stride_padding_dilation)
    return tuple(Axis(n, k, s, p, d, transposed) for n, k, s, p, d in zip(sizes, *settings, strict=True))


@dataclass(frozen=True)
class Phases:
    """Outputs of a transposed convolution that lie a stride apart meet the same taps, a `period` apart.

    These are `count` phases from `first` on, which all have as many taps.
    """

    axis: Axis
    period: int
    first: int
    count: int
    taps: int

    @classmethod
    def along(cls, axis: Axis) -> list["Phases"]:
        period = hint(axis.stride) // math.gcd(hint(axis.stride), hint(axis.dilation))
        taps, longer = divmod(hint(axis.kernel), period)
        kinds = cls(axis, period, 0, longer, taps + 1), cls(axis, period, longer, period - longer, taps)
        return [kind for kind in kinds if kind.count and kind.taps]

    def tap(self, phase: Index, number: Index) -> Index:
        return self.first + phase + number * self.period

    def source(self, step: Index, phase: Index, number: Index) -> Index:
        """The input that this tap meets at the phase's output in this stride of the axis."""
        a = self.axis
        return (
            step
            - (self.tap(phase, 0) * a.dilation - a.padding) // a.stride
            - number * self.period * a.dilation // a.stride
        )

    def phase(self, i: Index) -> tuple[Index, Scalar]:
        """Of an output, and whether it is one of these."""
        place, common = i + self.axis.padding, hint(self.axis.stride) // self.period
        inverse = pow(hint(self.axis.dilation) // common, -1, self.period)
        phase = place // common * inverse % self.period - self.first
        return phase, ops.less(place % common, 1) & ops.within(phase, self.count)
