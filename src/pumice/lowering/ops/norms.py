"""Normalisation layers. Statistics are taken in float32 or wider."""

from collections.abc import Sequence

import torch

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.scalar import Operand
from pumice.lowering.core import functions as fn
from pumice.lowering.core.along_dims import averaged, count, mapped
from pumice.lowering.core.builder import current, result, settle
from pumice.lowering.core.moments import in_parts, moments
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Value, broadcast_shapes, constant, generate, torch_dtype
from pumice.weights.recipes import Reads
from pumice.weights.steps import step


def _inverse_deviation(variance: Value, eps: Operand) -> Value:
    return settle(mapped(lambda v: fn.rsqrt(v + ops.scalar(eps, v.dtype)), variance))


def _normalized(
    x: Value, dims: Sequence[int], found: tuple[Value, Value], weight: Value | None, bias: Value | None, eps: Operand
) -> tuple[Value, Value, Value]:
    """By the moments that were found. With the mean and the inverse of the deviation."""
    mean, squares = found
    inverse = _inverse_deviation(mapped(lambda total: total / count(x, dims), squares), eps)
    scale = inverse
    if weight is not None and in_parts(x, dims) and broadcast_shapes(weight.shape, scale.shape) == scale.shape:
        scale, weight = settle(_affine(scale, weight, None)), None
    return _affine(mapped(lambda v, m, s: (v - m) * s, x.widened(), mean, scale), weight, bias), mean, inverse


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is not None:
        x = mapped(lambda v, w: v * w, x, weight.to(x.dtype))
    return x if bias is None else mapped(lambda v, b: v + b, x, bias.to(x.dtype))


def _by_channel(values: Value, x: Value) -> Value:
    return values.reshape((x.shape[1], *[1] * (x.rank - 2)))


def _channel_affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    return _affine(x, weight and _by_channel(weight, x), bias and _by_channel(bias, x))


@lowers(aten.native_layer_norm.default)
def layer_norm(
    x: Value, shape: Sequence[Index], weight: Value | None, bias: Value | None, eps: Operand
) -> tuple[Value, Value, Value]:
    dims = range(x.rank - len(shape), x.rank)
    y, mean, scale = _normalized(x, dims, moments(x, dims), weight, bias, eps)
    # PyTorch gives the mean of nothing as zero here.
    return y, mapped(lambda m: ops.const(0, m.dtype), mean) if 0 in shape else mean, scale


@lowers(aten.rms_norm.default)
def rms_norm(x: Value, shape: Sequence[Index], weight: Value | None, eps: Operand | None) -> Value:
    x = x.widened()
    power = averaged(mapped(lambda v: v * v, x), range(x.rank - len(shape), x.rank))
    scale = _inverse_deviation(power, torch.finfo(torch_dtype(x.dtype)).eps if eps is None else eps)
    return _affine(mapped(lambda v, s: v * s, x, scale), weight, None)


@lowers(aten.native_group_norm.default)
def group_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    _batch: Index,
    _channels: Index,
    _area: Index,
    groups: int,
    eps: Operand,
) -> tuple[Value, Value, Value]:
    grouped = x.reshape((x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    dims, channels = range(2, grouped.rank), (*grouped.shape[1:3], *[1] * (x.rank - 2))
    weight, bias = (v and v.reshape(channels) for v in (weight, bias))
    # With statistics for each channel, whatever applies them need not know of groups, and loads vectors.
    found = moments(grouped, dims, repeated=[2])
    y, *statistics = _normalized(grouped, dims, found, weight, bias, eps)
    # Short groups are a kernel's rows, which must keep the group as an axis.
    y = y if in_parts(grouped, dims) else settle(y, pinned=True)
    mean, scale = (v.reindex(result(1).shape, lambda at: (*at, *[0] * len(dims))) for v in statistics)
    return y.reshape(x.shape), mean, scale


def _with_running_statistics(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, eps: Operand
) -> Value:
    x = x.widened()
    known = all(given is None or given.data is not None for given in (weight, bias))
    if known and mean.data is not None and variance.data is not None and isinstance(eps, float):
        scale = _folded_scale(variance.data, weight and weight.data, eps)
        shift = _folded_shift(mean.data, bias and bias.data, scale)
        return _channel_affine(x, *(constant(folded.to(torch_dtype(x.dtype))) for folded in (scale, shift)))
    centre, spread = _by_channel(mean.to(x.dtype), x), _by_channel(_inverse_deviation(variance.to(x.dtype), eps), x)
    return _channel_affine(mapped(lambda v, m, s: (v - m) * s, x, centre, spread), weight, bias)


@step(Reads.ELEMENTS)
def _folded_scale(variance: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    return (variance.double() + eps).rsqrt() * (1 if weight is None else weight.double())


@step(Reads.ELEMENTS)
def _folded_shift(mean: torch.Tensor, bias: torch.Tensor | None, scale: torch.Tensor) -> torch.Tensor:
    return (0 if bias is None else bias.double()) - mean.double() * scale


def _zeros(number: int) -> Value:
    return generate(result(number).shape, result(number).dtype, lambda _: 0)


def _with_saved(y: Value, *saved: Value) -> list[Value]:
    """A batch norm's results. What it saves for the backward pass is empty unless it is training."""
    rest = map(_zeros, range(1 + len(saved), len(current().results)))
    return [y, *(x.reshape((y.shape[1],)) for x in saved), *rest]


def _beside_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


@lowers(aten._native_batch_norm_legit_no_training.default, aten._batch_norm_no_update.default)
def batch_norm_in_eval(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, _momentum: object, eps: Operand
) -> list[Value]:
    return _with_saved(_with_running_statistics(x, weight, bias, mean, variance, eps))


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_of_batch(
    x: Value, weight: Value | None, bias: Value | None, _training: bool, _momentum: object, eps: Operand
) -> list[Value]:
    return _of_batch(x, moments(x, _beside_channels(x)), weight, bias, eps)


def _of_batch(
    x: Value, found: tuple[Value, Value], weight: Value | None, bias: Value | None, eps: Operand
) -> list[Value]:
    weight, bias = (v and _by_channel(v, x) for v in (weight, bias))
    return _with_saved(*_normalized(x, _beside_channels(x), found, weight, bias, eps))


@lowers(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: float,
    eps: Operand,
) -> list[Value]:
    """The last two results are the new running statistics."""
    if not training:
        return [*batch_norm_in_eval(x, weight, bias, mean, variance, momentum, eps)[:3], mean, variance]
    dims = _beside_channels(x)
    centre, squares = map(settle, moments(x, dims))
    unbiased = mapped(lambda total: total / (count(x, dims) - 1), squares)

    def blended(old: Value, new: Value) -> Value:
        return mapped(lambda a, b: a * (1 - momentum) + b * momentum, old.to(new.dtype), new.reshape(old.shape))

    normalized = _of_batch(x, (centre, squares), weight, bias, eps)
    return [*normalized[:3], blended(mean, centre), blended(variance, unbiased)]


@lowers(aten._batch_norm_with_update_functional.default)
def batch_norm_with_update(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, momentum: float, eps: Operand
) -> list[Value]:
    results = batch_norm(x, weight, bias, mean, variance, True, momentum, eps)
    return [*results[:3], _zeros(3), *results[3:]]
