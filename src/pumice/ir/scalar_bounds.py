"""The least and the greatest that a scalar's finite values can be, as far as its expression alone shows."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from pumice.ir import ops
from pumice.ir.contents import LARGEST_HALF, peak_of
from pumice.ir.graph import Role, Tensor
from pumice.ir.packed import is_level
from pumice.ir.scalar import Apply, Const, Load, Reduce, Scalar, walk
from pumice.plan.dtypes import DType

LARGEST_LEVEL = 255
"""Of a quantized weight, less its zero point."""

_noted: ContextVar[dict[Scalar, bool] | None] = ContextVar("noted", default=None)


class Bounds(NamedTuple):
    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def fits_half(self) -> bool:
        return self.peak <= LARGEST_HALF


ANY, HALF = Bounds(-math.inf, math.inf), Bounds(-LARGEST_HALF, LARGEST_HALF)

_WHATEVER_THE_ARGUMENT = {
    **dict.fromkeys(("sin", "cos", "tanh", "erf", "normal_cdf"), Bounds(-1, 1)),
    **dict.fromkeys(("log", "log1p", "log2", "log10"), Bounds(-1075, 1024)),
    **dict.fromkeys(("exp", "fast_exp", "sqrt", "rsqrt"), Bounds(0, math.inf)),
    "atan2": Bounds(-math.pi, math.pi),
}


def bounds(value: Scalar, loaded: Callable[[Tensor], Bounds] = lambda _: ANY) -> dict[Scalar, Bounds]:
    """Of the value and each of its parts, given those of the float tensors that it loads."""
    found: dict[Scalar, Bounds] = {}
    for step in walk(value):
        own = loaded(step.tensor) if isinstance(step, Load) and step.dtype.is_float else _of_step(step, found)
        whole = _of_dtype(step.dtype)
        found[step] = own if whole.low <= own.low <= own.high <= whole.high else whole
    return found


def may_overflow(value: Scalar, instead: Mapping[Tensor, Tensor] | None = None) -> bool:
    """Whether only a run can tell that it fits a half, perhaps with some other tensors `instead` of its own."""
    if isinstance(value, Apply) and value.op == "narrow":
        (value,) = value.arguments
    # Most operands are plain halves, whose constants need not be read through.
    if bounds(value)[value].fits_half:
        return False
    found = bounds(value, lambda tensor: _of_contents((instead or {}).get(tensor, tensor)))
    noted = _noted.get()
    floats = (x.tensor for x in found if isinstance(x, Load) and x.dtype.is_float)
    if noted is not None and any(x.role is Role.CONSTANT for x in floats):
        noted[value] = not found[value].fits_half
    return not found[value].fits_half


@contextmanager
def noting_contents() -> Iterator[Mapping[Scalar, bool]]:
    """Collects the answers of `may_overflow` that rest on what constants hold. A kernel knows nothing else of that."""
    noted: dict[Scalar, bool] = {}
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def _of_contents(tensor: Tensor) -> Bounds:
    return Bounds(-peak_of(tensor), peak_of(tensor)) if tensor.role is Role.CONSTANT else ANY


def as_extremum(step: Apply) -> tuple[str, Sequence[Scalar]]:
    """The step's name and arguments, with a clamp that is spelled as a choice given as a minimum or a maximum."""
    match step:
        case Apply("select", (Apply("lt" | "le", (a, b)), chosen, otherwise)) if {a, b} == {chosen, otherwise}:
            return "min" if chosen is a else "max", (a, b)
    return step.op, step.arguments


def _of_dtype(dtype: DType) -> Bounds:
    if dtype.is_float:
        return HALF if dtype is DType.F16 else ANY
    return Bounds(*ops.integer_range(dtype))


def _of_step(step: Scalar, found: dict[Scalar, Bounds]) -> Bounds:
    if isinstance(step, Const):
        return Bounds(step.value, step.value)
    if isinstance(step, Reduce) and step.kind in ("min", "max"):
        return found[step.body]
    if not isinstance(step, Apply):
        return ANY
    if is_level(step):
        return Bounds(-LARGEST_LEVEL, LARGEST_LEVEL)
    op, arguments = as_extremum(step)
    match op, [found[x] for x in arguments]:
        case "cast", [x]:
            return x
        case "select", [_, a, b]:
            return Bounds(min(a.low, b.low), max(a.high, b.high))
        case "min", [a, b]:
            return Bounds(*map(min, a, b))
        case "max", [a, b]:
            return Bounds(*map(max, a, b))
        case "neg", [x]:
            return Bounds(-x.high, -x.low)
        case "abs", [x]:
            return Bounds(0, x.peak)
        case "add", [a, b]:
            return Bounds(*map(operator.add, a, b))
        case "sub", [a, b]:
            return Bounds(a.low - b.high, a.high - b.low)
        case "mul", [a, b]:
            return _product(a, b)
        case "mad", [a, b, c]:
            return Bounds(*map(operator.add, _product(a, b), c))
        case "div" | "fast_div", [a, b] if b.low > 0 and step.dtype.is_float:
            return _product(a, Bounds(1 / b.high, 1 / b.low))
    return _WHATEVER_THE_ARGUMENT.get(op, ANY)


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0.0 for x in a for y in b]
    return Bounds(min(corners), max(corners))
