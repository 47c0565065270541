"""The primitives of scalar expressions, and constructors that simplify as they build.

Operands share one dtype; Python numbers and indices take that of the scalars beside them. Arithmetic on a narrow
type is done in 32 bits and converted back, so it wraps or rounds as in PyTorch.

    add sub mul neg abs min max   min and max give NaN if either operand is; on bool, add and max are "or"
    div                           floats: correctly rounded; integers: truncated, and unspecified for a zero divisor
    accumulate                    an add that a driver may regroup with the adds around it
    and or xor not shl shr        logical on bool; shifts count from 0 to the width - 1, and shr keeps the sign
    eq lt le isnan                give bool
    select cast bitcast
    level                         a byte of a word, less a whole number, as a float
    from_words                    an int64 from its low and its high word

Any other name is a function of that name in `kernels/library/math.slang`, whose result has its operands' dtype.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from pumice.ir.algebra import unflatten
from pumice.ir.index import INT32_MAX, Atom, Div, Expr, Index, Lookup, Mod, Var, counts, product, terms
from pumice.ir.index_ranges import clamp, interval, known_le, known_within
from pumice.ir.scalar import Apply, Const, Fold, IndexValue, Number, Operand, Placeholder, Reduce, ReduceKind, Scalar
from pumice.plan.dtypes import DType

_WIDE = {DType.U8: DType.I32, DType.I8: DType.I32, DType.I16: DType.I32, DType.F16: DType.F32, DType.BF16: DType.F32}
_PREDICATES = ("eq", "lt", "le", "isnan")
_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_FOLDED: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
    "eq": operator.eq,
    "lt": operator.lt,
    "le": operator.le,
}
_UNROLLED = 4  # A reduction this short is written out, and then fuses like any other arithmetic.


def computed_in(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return _WIDE.get(dtype, dtype)


@functools.cache
def integer_range(dtype: DType) -> tuple[int, int]:
    if dtype is DType.BOOL:
        return 0, 1
    limits = np.iinfo(dtype.value)
    return int(limits.min), int(limits.max)


def const(value: Number, dtype: DType) -> Const:
    """A number, rounded or wrapped into a dtype."""
    if dtype is DType.BOOL:
        return Const(repr(bool(value)), dtype)
    if dtype.is_integer:
        low, high = integer_range(dtype)
        whole = int(value) if math.isfinite(value) else low
        return Const(repr((whole - low) % (high - low + 1) + low), dtype)
    with np.errstate(over="ignore"):
        rounded = np.array(float(value)).astype("float32" if dtype is DType.BF16 else dtype.value)
        if dtype is DType.BF16 and math.isfinite(rounded):
            bits = int(rounded.view(np.uint32))
            rounded = np.array((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000, np.uint32).view(np.float32)
    return Const(repr(float(rounded)), dtype)


TRUE, FALSE = const(True, DType.BOOL), const(False, DType.BOOL)


def scalar(value: Operand, dtype: DType) -> Scalar:
    """A number, an index or another scalar as a scalar of the given dtype."""
    if isinstance(value, Scalar):
        return cast(value, dtype)
    if not isinstance(value, Expr):
        return const(value, dtype)
    # A position that moves with a loop lies in some tensor, so it fits whatever its range says.
    narrow = value.free or dtype is DType.I32 or _fits(value)
    return cast(IndexValue(value, DType.I32) if narrow else _wide(value), dtype)


def _wide(index: Expr) -> Scalar:
    """An index as an int64. The host works out a size, and sends it as two words."""
    if not index.is_size or (counts(index) and not isinstance(index, Atom)):
        factors = ([*(scalar(x, DType.I64) for x in atoms), const(factor, DType.I64)] for atoms, factor in terms(index))
        return functools.reduce(operator.add, (functools.reduce(operator.mul, x) for x in factors))
    # Nothing is simplified, since it is each atom that a kernel is sent.
    low = Div(Mod(Mod(index, 2**32) + 2**31, 2**32) - 2**31, 1)
    return Apply("from_words", (IndexValue(low, DType.I32), IndexValue(Div(index, 2**32), DType.I32)), DType.I64)


def as_index(value: Scalar) -> Index | None:
    """The index that an integer scalar is known to equal, if there is one."""
    if isinstance(value, IndexValue):
        return value.index
    if isinstance(value, Const) and value.dtype in (DType.I32, DType.I64) and abs(value.value) <= INT32_MAX:
        return int(value.value)
    return None


def to_index(value: Scalar, extent: Index) -> Index:
    """A number, truncated and clamped into 0 .. extent - 1, as an index."""
    if (known := as_index(value)) is not None:
        return clamp(known, 0, extent - 1)
    if computed_in(value.dtype) is not DType.I32:
        # Clamped before it is narrowed, or a huge value could wrap into range. 2**31 - 128 is exact as a float.
        wide = cast(value, computed_in(value.dtype))
        value = minimum(maximum(wide, 0), 2**31 - 128) if value.dtype is not DType.BOOL else value
    return Lookup(maximum(minimum(cast(value, DType.I32), extent - 1), 0), 0, extent - 1)


def cast(value: Scalar, dtype: DType) -> Scalar:
    """Converts as PyTorch does: floats truncate, integers wrap, and anything but zero is true."""
    if value.dtype is dtype:
        return value
    if isinstance(value, Const):
        return const(value.value, dtype)
    if isinstance(value, IndexValue):
        if dtype in (DType.I32, DType.I64):
            return IndexValue(value.index, dtype)
        value = IndexValue(value.index, DType.I32)
    elif isinstance(value, Apply) and _converts_as_its_operand(value, dtype):
        return cast(value.arguments[0], dtype)
    return Apply("cast", (value,), dtype)


def _converts_as_its_operand(value: Apply, dtype: DType) -> bool:
    if value.op == "from_words":
        return computed_in(dtype) is DType.I32
    return value.op == "cast" and _holds(value.dtype, value.arguments[0].dtype)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if narrow is DType.BOOL:
        return True
    if wide.is_integer and narrow.is_integer:
        (a, b), (c, d) = integer_range(wide), integer_range(narrow)
        return a <= c and d <= b
    return wide.is_float and narrow.is_float and wide.itemsize > narrow.itemsize


def narrow(value: Scalar, dtype: DType = DType.F16) -> Scalar:
    """A float on its way to half-precision memory: rounded to nearest even there, and reported if it is too large.

    Nothing is too large for a bfloat16.
    """
    return Apply("narrow", (value,), dtype) if dtype is DType.F16 else cast(value, dtype)


def signed_byte(value: Scalar) -> Scalar:
    """The low byte of an integer, less 128, as an int8. Kernels do this to the four bytes of a word at once."""
    return Apply("signed_byte", (value,), DType.I8)


def level(word: Scalar, place: Operand, zero: Operand, top: Operand) -> Scalar:
    """A quantized weight before its scale: byte number `place` of a word, less `zero`. No byte is above `top`."""
    return Apply("level", (word, *(scalar(x, DType.U32) for x in (place, zero, top))), DType.F32)


def bitcast(value: Scalar, dtype: DType) -> Scalar:
    """The same bits as another type of the same width, which is 32 or 64 bits. Or an int32's low bits as a float16."""
    if isinstance(value, Const) and (value.dtype, dtype) == (DType.U32, DType.F32) and value.value < 0x7F800000:
        return const(float(np.uint32(value.value).view(np.float32)), dtype)
    return value if value.dtype is dtype else Apply("bitcast", (value,), dtype)


def apply(op: str, *operands: Operand) -> Scalar:
    arguments = _unify(op, operands)
    dtype = arguments[0].dtype
    if dtype in _WIDE or (dtype is DType.BOOL and op in ("lt", "le")):
        result = apply(op, *(cast(x, _WIDE.get(dtype, DType.I32)) for x in arguments))
        return result if op in _PREDICATES else cast(result, dtype)
    if dtype is DType.BOOL:
        op = _ON_BOOL.get(op, op)
    result_dtype = DType.BOOL if op in _PREDICATES else dtype
    if op in _FOLDED and all(isinstance(x, Const) for x in arguments):
        return const(_FOLDED[op](*(x.value for x in arguments if isinstance(x, Const))), result_dtype)
    simpler = _simplify(op, arguments, dtype)
    return Apply(op, arguments, result_dtype) if simpler is None else simpler


def _unify(op: str, operands: Sequence[Operand]) -> tuple[Scalar, ...]:
    given = [x for x in operands if isinstance(x, Scalar)]
    dtypes = {x.dtype for x in given} or {DType.I32}
    if len(dtypes) > 1:
        raise TypeError(f"{op} of mixed dtypes {sorted(map(str, dtypes))}")
    if len(given) == len(operands):
        return tuple(given)
    (dtype,) = dtypes
    if not dtype.is_float and any(isinstance(x, float) for x in operands):
        raise TypeError(f"{op} of {dtype} and a Python float")
    return tuple(scalar(x, dtype) for x in operands)


def _simplify(op: str, arguments: tuple[Scalar, ...], dtype: DType) -> Scalar | None:
    if len(arguments) == 1:
        (x,) = arguments
        if op == "isnan" and (not dtype.is_float or isinstance(x, Const)):
            return const(isinstance(x, Const) and math.isnan(x.value), DType.BOOL)
        if op == "not" and isinstance(x, Const):
            return const(not x.value if dtype is DType.BOOL else ~x.value, dtype)
        return x.arguments[0] if op == "not" and isinstance(x, Apply) and x.op == "not" else None
    if len(arguments) != 2:
        return None
    a, b = arguments
    i, j = as_index(a), as_index(b)
    if i is not None and j is not None and (folded := _on_indices(op, i, j, dtype)) is not None:
        return folded
    if dtype is DType.I64 and op in ("eq", "lt", "le") and (narrower := _compared_in_32_bits(op, a, b)) is not None:
        return narrower
    for x, y in ((a, b), (b, a)) if op in ("add", "mul", "and", "or") else ((a, b),):
        if not isinstance(y, Const):
            continue
        if dtype is DType.BOOL and op in ("and", "or"):
            return x if y.value == (op == "and") else y
        # Adding 0.0 is kept, since it turns -0.0 into 0.0.
        if (op in ("mul", "div") and y.value == 1) or (op in ("add", "sub", "shl", "shr") and y.text == "0"):
            return x
    return None


def _compared_in_32_bits(op: str, a: Scalar, b: Scalar) -> Scalar | None:
    """For int64 values that were widened."""

    def widened(x: Scalar) -> bool:
        converted = isinstance(x, Apply) and x.op == "cast" and _holds(DType.I32, x.arguments[0].dtype)
        return converted or isinstance(x, IndexValue)

    if not all(widened(x) or isinstance(x, Const) for x in (a, b)):
        return None
    known = [x.value if isinstance(x, Const) else 0 for x in (a, b)]
    if all(-INT32_MAX - 1 <= number <= INT32_MAX for number in known):
        return Apply(op, (cast(a, DType.I32), cast(b, DType.I32)), DType.BOOL)
    return const(_FOLDED[op](*known), DType.BOOL)  # Beyond the range of one side, any of its values compares alike.


def _on_indices(op: str, a: Index, b: Index, dtype: DType) -> Scalar | None:
    """Keeps arithmetic on positions symbolic, where ranges can decide it and 32 bits are enough."""
    if op in ("add", "sub", "mul"):
        result = a + b if op == "add" else a - b if op == "sub" else a * b
        return scalar(result, dtype) if _fits(result) else None
    if op in ("min", "max") and (known_le(a, b) or known_le(b, a)):
        return scalar(a if known_le(a, b) == (op == "min") else b, dtype)
    if op not in ("lt", "le", "eq") or not _fits(a - b):
        return None
    if op == "eq":
        if a == b or known_le(a + 1, b) or known_le(b + 1, a):
            return const(a == b, DType.BOOL)
        return Apply("eq", (scalar(a, DType.I32), scalar(b, DType.I32)), DType.BOOL)
    return less(a, b + 1 if op == "le" else b)


def _fits(index: Index) -> bool:
    low, high = interval(index)
    return low >= -INT32_MAX - 1 and high <= INT32_MAX


def less(a: Index, b: Index) -> Scalar:
    """a < b, for indices."""
    if known_le(a + 1, b) or known_le(b, a):
        return const(known_le(a + 1, b), DType.BOOL)
    # Without the common factor, the lanes of an aligned vector ask one and the same question.
    difference = (a - b) // math.gcd(*(coefficient for atoms, coefficient in terms(a - b) if atoms))
    return Apply("lt", (scalar(difference, DType.I32), const(0, DType.I32)), DType.BOOL)


def within(index: Index, extent: Index) -> Scalar:
    """0 <= index < extent."""
    return TRUE if known_within(index, extent) else less(-1, index) & less(index, extent)


def all_of(conditions: Sequence[Scalar]) -> Scalar:
    return functools.reduce(operator.and_, conditions, TRUE)


def where(condition: Scalar, chosen: Operand, otherwise: Operand) -> Scalar:
    a, b = _unify("select", (chosen, otherwise))
    if isinstance(condition, Const):
        return a if condition.value else b
    return a if a is b else Apply("select", (condition, a, b), a.dtype)


def eq(a: Operand, b: Operand) -> Scalar:
    return apply("eq", a, b)


def minimum(a: Operand, b: Operand) -> Scalar:
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Scalar:
    return apply("max", a, b)


def isnan(value: Scalar) -> Scalar:
    return apply("isnan", value)


def identity(kind: ReduceKind, dtype: DType) -> Const:
    """The result of reducing nothing."""
    if kind in ("add", "mul"):
        return const(kind == "mul", dtype)
    low, high = (-math.inf, math.inf) if dtype.is_float else integer_range(dtype)
    return const(low if kind == "max" else high, dtype)


def joined(kind: ReduceKind, total: Scalar, term: Scalar) -> Scalar:
    """One step of a reduction. A product joins a sum in one instruction."""
    if kind == "add" and term.dtype is DType.F32 and isinstance(term, Apply) and term.op == "mul":
        return apply("mad", *term.arguments, total)
    return apply(kind, total, term)


def reduce(kind: ReduceKind, shape: Sequence[Index], body: Callable[[tuple[Index, ...]], Scalar]) -> Scalar:
    """Combines `body` over every position of a shape. Narrow types accumulate, and come back, in 32 bits."""
    var = Var(product(shape), "r")

    def term(offset: Index) -> Scalar:
        value = body(unflatten(offset, shape))
        return cast(value, computed_in(value.dtype))

    if var.extent == 0:
        return identity(kind, term(0).dtype)
    if isinstance(var.extent, int) and var.extent <= _UNROLLED:
        return functools.reduce(functools.partial(apply, kind), map(term, range(var.extent)))
    return Reduce(kind, var, term(var))


def fold(
    limit: Index,
    initial: Sequence[Scalar],
    update: Callable[[Index, tuple[Scalar, ...]], Sequence[Scalar]],
    count: Index | None = None,
    average: Index | None = None,
) -> tuple[Scalar, ...]:
    """A sequential loop, `state = update(i, state)`, of `count` rounds. That may be data; `limit` is its bound."""
    var = Var(limit, "k")
    var.rounds = limit if average is None else average
    carried = tuple(Placeholder("carried", value.dtype) for value in initial)
    updated = tuple(cast(new, old.dtype) for new, old in zip(update(var, carried), carried, strict=True))
    rounds = limit if count is None else count
    return tuple(Fold(var, rounds, carried, tuple(initial), updated, result) for result in range(len(carried)))
