"""Matrix products, and attention said in terms of them."""

from collections.abc import Callable

from pumice.ir import ops
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.builder import contract, result, settle, softmax
from pumice.lowering.core.random_bits import noise
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, broadcast_shapes, generate, replaced
from pumice.lowering.ops.integer_products import IntegerLayer, integer_layer
from pumice.lowering.ops.packed_weights import Integral
from pumice.plan.dtypes import DType


def times_transposed(x: Value, weight: Value) -> Value:
    """x @ weight.mT, for operands of two or more axes. Weights are stored this way round, each row contiguous."""
    depth, columns = weight.shape[-1:], weight.shape[-2:-1]
    # A single row only waits for its weights, and gains nothing from cheaper arithmetic.
    if weight.rank == 2 and x.numel not in (0, *depth) and (layer := integer_layer(x, weight, [x.rank - 1])):
        return _in_integers(layer)
    if weight.rank == 2:
        scale = None
        if isinstance(weight, Integral) and not weight.grouped:
            scale, weight = _scale_of(weight), weight.unscaled  # Each is then one load, and exact even as a half.
        sizes = x.shape[:-1], columns, depth
        return contract((), *sizes, lambda _, m, k: x[m + k], lambda _, n, k: weight[n + k], scale=scale)
    batch = broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    a, b = x.expand(batch + x.shape[-2:]), weight.expand(batch + weight.shape[-2:])
    return contract(batch, x.shape[-2:-1], columns, depth, lambda i, m, k: a[i + m + k], lambda i, n, k: b[i + n + k])


def _scale_of(weight: Integral) -> Callable[[Position, Position], Scalar]:
    return lambda n, k: weight.scales[n + k]


def _in_integers(layer: IntegerLayer) -> Value:
    x, weight = layer.x, layer.weight.levels
    sizes = x.shape[:-1], weight.shape[:1], weight.shape[1:]
    scale = _scale_of(layer.weight) if layer.weight.grouped else None
    y = contract((), *sizes, lambda _, m, k: x[m + k], lambda _, n, k: weight[n + k], integers=True, scale=scale)
    return Value(y.shape, y.dtype, lambda at: layer.rescaled(y[at], (*at[:-1], 0), at[-1]))


def transposed(x: Value) -> Value:
    return x.permute([*range(x.rank - 2), -1, -2])


@lowers(aten.linear.default)
def linear(x: Value, weight: Value, bias: Value | None) -> Value:
    rows = weight if weight.rank == 2 else weight.reshape((1, *weight.shape))
    y = times_transposed(x, rows).reshape(result().shape)
    if bias is None:
        return y
    shift = bias.to(y.dtype).expand(y.shape)
    return Value(y.shape, y.dtype, lambda at: y[at] + shift[at])


@lowers(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(a: Value, b: Value) -> Value:
    a = a if a.rank > 1 else a.reshape((1, *a.shape))
    weight = transposed(b) if b.rank > 1 else b.reshape((1, *b.shape))
    return times_transposed(a, weight).reshape(result().shape)


@lowers(aten.addmm.default, aten.baddbmm.default)
def addmm(shift: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand) -> Value:
    y = matmul(a, b)
    shift = shift.to(y.dtype).expand(y.shape)

    def element(at: Position) -> Scalar:
        scaled = y[at] * ops.scalar(alpha, y.dtype)
        # With a beta of zero, PyTorch does not let NaN through from the shift.
        return scaled if beta == 0 else scaled + shift[at] * ops.scalar(beta, y.dtype)

    return Value(y.shape, y.dtype, element)


@lowers(aten._softmax.default)
def plain_softmax(x: Value, dim: int, _half_to_float: bool) -> Value:
    return softmax(x, dim)


@lowers(aten._safe_softmax.default)
def safe_softmax(x: Value, dim: int, _dtype: object) -> Value:
    return softmax(x.to(result().dtype), dim, safe=True)


@lowers(aten.scaled_dot_product_attention.default)
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: Operand | None,
    enable_gqa: bool,
) -> Value:
    """Written out as product, softmax and product. The pass that recognises attention in any model fuses it."""
    if enable_gqa:
        key, value = for_each_head(key, query), for_each_head(value, query)
    scores = times_transposed(query, key)
    dtype = scores.dtype
    if scale is None:
        depth = query.shape[-1]
        scale = max(depth, 1) ** -0.5 if isinstance(depth, int) else ops.apply("rsqrt", ops.scalar(depth, dtype))
    factor = ops.scalar(scale, dtype)
    shape = broadcast_shapes(scores.shape, mask.shape if mask else ())
    scores, mask = scores.expand(shape), mask and mask.expand(shape)

    def logit(at: Position) -> Scalar:
        score = scores[at] * factor
        if mask and mask.dtype is DType.BOOL:
            score = ops.where(mask[at], score, -float("inf"))
        elif mask:
            score += ops.cast(mask[at], dtype)
        return ops.where(ops.less(at[-2], at[-1]), -float("inf"), score) if is_causal else score

    weights = softmax(settle(generate(shape, dtype, logit)), -1, safe=True)
    return times_transposed(settle(_dropped(weights, dropout)) if dropout else weights, transposed(value))


def _dropped(x: Value, p: float) -> Value:
    streams, scale = noise(x.shape), 1 / (1 - p) if p < 1 else 0.0
    return generate(x.shape, x.dtype, lambda at: ops.where(streams[at].uniform(DType.F32) >= p, x[at] * scale, 0))


def for_each_head(x: Value, query: Value) -> Value:
    """Keys or values that groups of query heads share."""
    dim, heads = x.rank - 3, query.shape[-3]
    group = heads // x.shape[dim]
    return x.reindex(replaced(x.shape, dim, heads), lambda at: replaced(at, dim, at[dim] // group))
