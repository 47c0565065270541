"""How long the code of an expression is. A driver's time to build a kernel grows faster than that, so it is bounded."""

from pumice.ir.scalar import Apply, Fold, Scalar, walk
from pumice.plan.dtypes import DType

LONGEST = 2000
"""Of a kernel at one position. Fusion stops here, though a single operator may be longer."""

LONGEST_UNROLLED = 5000
"""Of all the copies of an expression that one thread writes out for its several positions."""

LONGEST_IN_TEMPLATE = 250
"""Of an operand or the stores of a product or an attention, which has a copy for each element of a thread's tile."""

FUNCTIONS = {
    "min": (4, 4),
    "max": (4, 4),
    "copysign": (3, 3),
    "floor": (1, 25),
    "ceil": (1, 25),
    "trunc": (1, 30),
    "round": (4, 8),
    "div": (14, 1),
    "sqrt": (14, 1),
    "fmod": (50, 45),
    "exp": (12, 70),
    "fast_exp": (2, 70),
    "expm1": (35, 90),
    "log": (35, 90),
    "log1p": (45, 100),
    "log2": (55, 90),
    "log10": (55, 90),
    "pow": (120, 220),
    "tanh": (20, 100),
    "erf": (25, 25),
    "normal_cdf": (12, 12),
    "sin": (90, 370),
    "cos": (90, 370),
    "atan2": (50, 100),
    "philox": (100, 100),
}
"""The instructions of the functions in `kernels/library/math.slang`, for 32 bits and for 64. The others have a few."""

_LONG_DIVISION = 100  # Of int64, which few GPUs have an instruction for.
_LOOP = 120  # A short sequential loop takes a driver as long to build as this many instructions.
_ROUNDING = {DType.F16: 20, DType.BF16: 10}


def length(*roots: Scalar) -> int:
    """About how many instructions these take together, with the body of each loop counted once."""
    return sum(map(own_length, walk(*roots)))


def own_length(step: Scalar) -> int:
    """Without its operands."""
    if not isinstance(step, Apply):
        return _LOOP if isinstance(step, Fold) else 1
    if step.op == "cast":
        return _ROUNDING.get(step.dtype, 1)
    if not step.dtype.is_float and step.op != "philox":
        return _LONG_DIVISION if (step.op, step.dtype) == ("div", DType.I64) else 1
    return FUNCTIONS.get(step.op, (1, 1))[step.dtype is DType.F64] + _LOOP * (step.op == "fmod")
