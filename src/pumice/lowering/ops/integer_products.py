"""Layers whose activations and weights are both quantized, as products of the integers themselves.

The sum of (x - zero) * scale * w * w_scale is (the sum of x * w, less zero times the sum of w) * scale * w_scale.
A weight's scale moves inside the sum where it is by group. It must have no zero point, and as a rule has none.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pumice.ir import ops
from pumice.ir.index import Index, product, variables
from pumice.ir.index_ranges import known_le
from pumice.ir.rewrite import substitute
from pumice.ir.scalar import Apply, Const, Load, Scalar
from pumice.lowering.core.builder import current
from pumice.lowering.core.provenance import definition
from pumice.lowering.core.value import Position, Value
from pumice.lowering.ops.packed_weights import Integral
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature

_DEEPEST = 1 << 16  # A sum of more products could pass 32 bits.


@dataclass(frozen=True)
class IntegerLayer:
    x: Value  # Its int8 levels.
    zero: Value  # This and the scale have the shape of x.
    scale: Value
    weight: Integral

    @property
    def padding(self) -> Scalar | None:
        """The level that stands for 0.0 everywhere, if there is one."""
        zero = self.zero[variables(self.zero.shape)]
        level = ops.cast(zero, DType.I8)
        return level if isinstance(zero, Const) and ops.cast(level, DType.F32) is zero else None

    def rescaled(self, total: Scalar, at: Position, column: Index) -> Scalar:
        """The layer's result, from the sum of the products of a row of the weight with the levels at a position."""
        weight = self.weight
        scale = self.scale[at] if weight.grouped else self.scale[at] * weight.scales[column, *[0] * (weight.rank - 1)]
        return (total - self.zero[at] * weight.sums()[column,]) * scale


def integer_layer(x: Value, weight: Value, summed: Sequence[int]) -> IntegerLayer | None:
    """If `x` was dequantized from bytes, with one scale along the `summed` axes, and the device gains by it."""
    builder = current()
    half = None if builder.keep_fp32 else builder.options.half
    halves = half is DType.F16 or (half is DType.BF16 and builder.target.has(Feature.MATRIX_BFLOAT16))
    if not isinstance(weight, Integral) or not builder.target.multiplies_bytes(half=halves, grouped=weight.grouped):
        return None
    axes = variables(x.shape)
    if not known_le(product(weight.shape[1:]), _DEEPEST) or x.dtype is not DType.F32:
        return None
    if (parts := _dequantized(x[axes])) is None:
        return None
    if any(axes[dim] in part.free for dim in summed for part in parts[1:]):
        return None

    def value(part: Scalar) -> Value:
        return Value(x.shape, part.dtype, lambda at: substitute(part, dict(zip(axes, at, strict=True))))

    return IntegerLayer(value(parts[0]), value(parts[1]), value(parts[2]), weight)


def _dequantized(x: Scalar) -> tuple[Scalar, Scalar, Scalar] | None:
    """The level, zero and scale in (level - zero) * scale."""
    zero: Scalar = ops.const(0, DType.F32)
    match _defined(x):
        case Apply("mul", (level, scale)):
            level = _defined(level)
        case _:
            return None
    if isinstance(level, Apply) and level.op == "sub":
        level, zero = level.arguments
        level = _defined(level)
    match level:
        case Apply("cast", (Load(dtype=DType.I8) as load,)):
            return load, zero, scale
        case Apply("cast", (Load(dtype=DType.U8) as load,)):
            return ops.signed_byte(load), zero - 128.0, scale
    return None


def _defined(value: Scalar) -> Scalar:
    while isinstance(value, Load) and (body := definition(value)) is not None:
        value = body
    return value
