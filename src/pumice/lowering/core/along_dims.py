"""What reductions, norms and scans are built from.

Reduced axes are kept, with an extent of 1, so that a result broadcasts against what it came from.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from pumice.ir import ops
from pumice.ir.algebra import flatten
from pumice.ir.index import INT32_MAX, Index, product
from pumice.ir.scalar import Placeholder, ReduceKind, Scalar
from pumice.lowering.core.builder import settle
from pumice.lowering.core.value import Position, Value, broadcast_shapes, generate, normalize_dim
from pumice.plan.dtypes import DType

Dims: TypeAlias = Sequence[int] | int | None

_ON_BOOL: dict[ReduceKind, ReduceKind] = {"add": "max", "mul": "min"}
_FLOAT_BITS = {DType.F32: (DType.I32, 0xFF << 23), DType.F64: (DType.I64, 0x7FF << 52)}  # With infinity's bits.


def mapped(function: Callable[..., Scalar], *operands: Value) -> Value:
    """A function of the operands' elements, which are broadcast together."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    dtype = function(*(Placeholder("element", x.dtype) for x in operands)).dtype
    return Value(shape, dtype, lambda at: function(*(x[at[len(at) - x.rank :]] for x in operands)))


def chosen_dims(x: Value, dims: Dims) -> list[int]:
    """The axes that a `dim` argument names. None and an empty list name them all."""
    listed = [dims] if isinstance(dims, int) else dims
    return sorted(normalize_dim(dim, x.rank) for dim in listed) if listed and x.rank else list(range(x.rank))


def count(x: Value, dims: Sequence[int]) -> Index:
    return product(x.shape[dim] for dim in dims)


def combine(kind: ReduceKind, shape: Sequence[Index], term: Callable[[Position], Scalar], dtype: DType) -> Scalar:
    """`ops.reduce`, for Booleans too."""
    if dtype is not DType.BOOL:
        return ops.reduce(kind, shape, term)
    return ops.reduce(_ON_BOOL.get(kind, kind), shape, lambda at: ops.cast(term(at), DType.I32)) > 0


def reduced(kind: ReduceKind, x: Value, dims: Sequence[int]) -> Value:
    """In the widened dtype, and not yet settled."""

    def element(at: Position) -> Scalar:
        def term(inner: Position) -> Scalar:
            moved = dict(zip(dims, inner, strict=True))
            return x[[moved.get(dim, i) for dim, i in enumerate(at)]]

        return combine(kind, [x.shape[dim] for dim in dims], term, x.dtype)

    return Value(tuple(1 if dim in dims else n for dim, n in enumerate(x.shape)), ops.computed_in(x.dtype), element)


def averaged(x: Value, dims: Sequence[int]) -> Value:
    return mapped(lambda total: total / count(x, dims), reduced("add", x, dims))


def positions(x: Value, dims: Sequence[int]) -> Value:
    """Each element's row-major offset within the given axes."""
    extents = [x.shape[dim] for dim in dims]
    return generate(x.shape, DType.I32, lambda at: flatten([at[dim] for dim in dims], extents))


def ordinal(value: Scalar, *, descending: bool = False) -> Scalar:
    """An integer that sorts as the value does. NaN is greatest, and the two zeros are equal.

    Unlike a float it equals itself, and no change of precision touches it, so two kernels always agree about it.
    """
    value = ops.cast(value, DType.I32 if value.dtype is DType.BOOL else ops.computed_in(value.dtype))
    if value.dtype.is_float:
        dtype, infinity = _FLOAT_BITS[value.dtype]
        bits = ops.bitcast(value, dtype)
        magnitude = bits & ops.integer_range(dtype)[1]
        value = ops.where(magnitude > infinity, infinity + 1, ops.where(bits < 0, -magnitude, magnitude))
    return ~value if descending else value


def short_ordinal(value: Scalar) -> Scalar:
    """As `ordinal`, and in the range of an int16, for a type that is no wider."""
    if not value.dtype.is_float:
        return ordinal(value)
    if value.dtype is DType.BF16:
        return (ordinal(value) + 0xFFFF) >> 16  # NaN, which is one above infinity, stays above it.
    wide = ops.cast(value, DType.F32)
    magnitude = ops.bitcast(wide, DType.I32) & INT32_MAX
    # A half's own bits: a normal one has its exponent rebiased, and a subnormal one counts the least steps.
    normal = ops.minimum((magnitude >> 13) - (112 << 10), 0x7C00)
    bits = ops.where(normal < 0x400, ops.cast(ops.apply("abs", wide) * 2.0**24, DType.I32), normal)
    return ops.where(ops.isnan(wide), 0x7C01, ops.where(wide < 0.0, -bits, bits))


def merit(value: Scalar, *, largest: bool) -> Scalar:
    """An integer that is greatest for the element that max, or min, would choose. Both choose NaN."""
    key = ordinal(value, descending=not largest)
    return key if largest else ops.where(ops.isnan(value), ops.identity("min", key.dtype), key)


def first_where(found: Value, dims: Sequence[int]) -> Value:
    """The offset of the first true element, or else of the last element."""
    last = count(found, dims) - 1
    return reduced("min", mapped(lambda hit, i: ops.where(hit, i, last), found, positions(found, dims)), dims)


def best_position(x: Value, dims: Sequence[int], *, largest: bool) -> Value:
    """Where the largest or smallest element is: the first NaN, or else the first of the ties."""
    merits = mapped(lambda v: merit(v, largest=largest), x)
    return first_where(mapped(ops.eq, merits, settle(reduced("max", merits, dims))), dims)
