"""Random bits as a pure function of a seed, a count of calls, a place in the graph and a position in a tensor.

The seed and the count are state. So every call draws anew, `reset()` starts the sequence again, and the numbers do
not depend on the device or on how kernels were fused. Under torch.compile they are an input instead, which
PyTorch's generator fills for each call.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from pumice.ir import ops
from pumice.ir.algebra import flatten
from pumice.ir.graph import Role, Tensor
from pumice.ir.index import Index, Shape
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.builder import current
from pumice.lowering.core.value import Declined, Position, Value, generate
from pumice.plan.dtypes import DType
from pumice.weights.recipes import SEED, filled, join

_STATE = "random generator"  # No buffer of a module can have this name.
_COUNT_LOW, _COUNT_HIGH, _SEED_LOW, _SEED_HIGH = range(4)
_PRECISION = {DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}


@dataclass(frozen=True)
class Stream:
    """The random numbers of one element. Different values of `draw` give independent ones."""

    state: Tensor
    site: int
    element: Index

    def word(self, draw: Index = 0, half: int = 0) -> Scalar:
        """32 random bits, as a uint32."""
        low, high, *seed = (self.state[(i,)] for i in (_COUNT_LOW, _COUNT_HIGH, _SEED_LOW, _SEED_HIGH))
        counter = (self.element, 2 * draw + half, low, high ^ self.site << 12)
        return ops.apply("philox", *(ops.scalar(x, DType.U32) for x in (*counter, *seed)))

    def integer(self, draw: Index = 0) -> Scalar:
        """64 random bits."""
        return ops.cast(self.word(draw), DType.I64) << 32 | ops.cast(self.word(draw, 1), DType.I64)

    def uniform(self, dtype: DType, draw: Index = 0) -> Scalar:
        """In [0, 1), widened, on a grid that `dtype` holds exactly: rounding never makes it 1."""
        bits, wide = _PRECISION[dtype], ops.computed_in(dtype)
        if bits <= 32:
            return ops.cast(self.word(draw) >> 32 - bits, wide) * 2.0**-bits
        return fn.mad(
            ops.cast(self.word(draw, 1) >> 64 - bits, wide), 2.0**-bits, ops.cast(self.word(draw), wide) * 2.0**-32
        )

    def exponential(self, dtype: DType, draw: Index = 0) -> Scalar:
        """Finite and never zero."""
        wide = ops.computed_in(dtype)
        return -fn.log1p(-fn.clamp(self.uniform(wide, draw), 2.0 ** -(_PRECISION[wide] + 1)))

    def normal(self, dtype: DType, draw: Index = 0) -> Scalar:
        """By Box and Muller's method, which uses up `draw` and the next."""
        angle = math.tau * self.uniform(ops.computed_in(dtype), draw + 1)
        return fn.sqrt(2.0 * self.exponential(dtype, draw)) * fn.cos(angle)


@dataclass(frozen=True)
class Noise:
    """A stream for each position of a shape."""

    state: Tensor
    site: int
    shape: Shape

    def __getitem__(self, position: Position) -> Stream:
        return Stream(self.state, self.site, flatten(position, self.shape))


def noise(shape: Shape, generator: object = None) -> Noise:
    """Fresh randomness for the operator being lowered."""
    if generator is not None:
        raise Declined("draws from a torch.Generator of its own, which lives on the host")
    builder = current()
    if _STATE not in builder.states:
        words = join([filled((_SEED_LOW,), 0, torch.int32), SEED])
        builder.states[_STATE] = Tensor(_STATE, words.shape, DType.I32, Role.STATE, words)
    state = builder.states[_STATE]
    if state.role is Role.STATE:
        builder.updates[state] = _counted(state)
    return Noise(state, next(builder.random_sites), shape)


def draw_from(seed: Tensor) -> None:
    """Makes an input stand for the seed and the count."""
    current().states[_STATE] = seed


@contextmanager
def drawing_from(generator: Tensor) -> Iterator[Tensor]:
    """For the body of a loop, which has a generator of its own, and counts turns as the program's counts calls."""
    states = current().states
    outer, states[_STATE] = states.get(_STATE), generator
    try:
        yield generator
    finally:
        del states[_STATE]
        states.update({_STATE: outer} if outer else {})


def first_words() -> Value:
    """Of such a generator: its seed is drawn from the one around it."""
    drawn = noise((4,))
    return generate((4,), DType.I32, lambda at: ops.where(ops.less(at[0], _SEED_LOW), 0, drawn[at].word()))


def _counted(state: Tensor) -> Value:
    def word(at: Position) -> Scalar:
        carries = ops.eq(at[0], _COUNT_HIGH) & ops.eq(state[(_COUNT_LOW,)], -1)
        return state[at] + ops.cast(ops.eq(at[0], _COUNT_LOW) | carries, DType.I32)

    return generate(state.shape, state.dtype, word)
