"""The gradients of norms and of the likelihood loss.

PyTorch's decompositions name tensors such as `x - mean`, which several kernels then read from memory. Here each kernel
works them out again, and only sums are stored.
"""

from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.along_dims import count, mapped, reduced
from pumice.lowering.core.builder import checked_index, result, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Position, Value, generate
from pumice.plan.dtypes import DType

_NO_REDUCTION, _MEAN = 0, 1


def _times(a: Value, b: Value | None) -> Value:
    return a if b is None else mapped(lambda x, y: x * y, a, b.to(a.dtype))


def _standardized(x: Value, mean: Value, scale: Value) -> Value:
    x = x.widened()
    return mapped(lambda v, m, s: (v - m) * s, x, mean.to(x.dtype), scale.to(x.dtype))


def _sum(x: Value, dims: Sequence[int]) -> Value:
    return settle(reduced("add", x, dims))


def _projected(gradient: Value, y: Value, total: Value, along: Value, dims: Sequence[int]) -> Value:
    """Without the parts that would only move the mean, or the deviation, of what was standardized to `y`."""
    share = 1.0 / ops.scalar(count(y, dims), y.dtype)
    return mapped(lambda g, v, a, b: g - (a + v * b) * share, gradient, y, total, along)


@lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    gradient: Value,
    x: Value,
    shape: Sequence[Index],
    mean: Value,
    scale: Value,
    weight: Value | None,
    _bias: Value | None,
    wanted: Sequence[bool],
) -> list[Value | None]:
    rank = x.rank - len(shape)
    across, within, rows = range(rank), range(rank, x.rank), (*x.shape[:rank], *[1] * len(shape))
    y = _standardized(x, mean.reshape(rows), scale.reshape(rows))
    gradient = gradient.to(y.dtype)
    weighted = _times(gradient, weight)
    of_input = _projected(weighted, y, _sum(weighted, within), _sum(_times(weighted, y), within), within)
    of_weight, of_bias = (reduced("add", each, across).reshape(shape) for each in (_times(gradient, y), gradient))
    found = _times(of_input, scale.reshape(rows)), of_weight, of_bias
    return [value if is_wanted else None for value, is_wanted in zip(found, wanted, strict=True)]


@lowers(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    gradient: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    mean: Value | None,
    scale: Value | None,
    training: bool,
    eps: Operand,
    wanted: Sequence[bool],
) -> list[Value | None]:
    dims, channels = [0, *range(2, x.rank)], (x.shape[1], *[1] * (x.rank - 2))
    if not training:
        assert running_variance
        mean, variance = running_mean, running_variance.to(ops.computed_in(x.dtype))
        scale = settle(mapped(lambda v: fn.rsqrt(v + ops.scalar(eps, v.dtype)), variance))
    assert mean and scale
    y = _standardized(x, mean.reshape(channels), scale.reshape(channels))
    gradient = gradient.to(y.dtype)
    of_bias, of_weight = _sum(gradient, dims), _sum(_times(gradient, y), dims)
    of_input = _projected(gradient, y, of_bias, of_weight, dims) if training else gradient
    factor = _times(scale.to(y.dtype), weight).reshape(channels)
    found = _times(of_input, factor), of_weight.reshape(channels[:1]), of_bias.reshape(channels[:1])
    return [value if is_wanted else None for value, is_wanted in zip(found, wanted, strict=True)]


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def likelihood_backward(
    gradient: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Index, total: Value
) -> Value:
    """One element of each row is not zero. It is found by comparing, so that nothing is scattered into zeros."""
    dim, dtype = min(x.rank - 1, 1), ops.computed_in(result().dtype)
    rows = (*x.shape[:dim], *x.shape[dim + 1 :])
    target = target.reshape(rows)
    gradient = gradient.reshape(rows if reduction == _NO_REDUCTION else ()).to(dtype).expand(rows)
    counts = mapped(lambda label: ~ops.eq(ops.cast(label, DType.I64), ignored), target)
    chosen = checked_index(mapped(lambda c, label: ops.where(c, label, 0), counts, target), x.shape[dim], wrap=False)

    def slope(at: Position) -> Scalar:
        value = gradient[at] / total.reshape(()).to(dtype)[()] if reduction == _MEAN else gradient[at]
        return ops.where(counts[at], -(value if weight is None else value * weight.to(dtype)[(chosen(at),)]), 0)

    slopes = settle(generate(rows, dtype, slope))

    def element(at: Position) -> Scalar:
        row = (*at[:dim], *at[dim + 1 :])
        return ops.where(ops.eq(ops.cast(target[row], DType.I32), at[dim]), slopes[row], 0)

    return generate(x.shape, dtype, element)
