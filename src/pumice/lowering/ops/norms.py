"""Normalisation layers. Statistics are taken in two passes, in float32 or wider."""

from collections.abc import Sequence

import torch

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.scalar import Operand
from pumice.lowering.core import functions as fn
from pumice.lowering.core.along_dims import averaged, count, mapped, moments
from pumice.lowering.core.builder import current, result, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Value, constant, generate, torch_dtype
from pumice.weights.recipes import Reads
from pumice.weights.steps import step


def _inverse_deviation(variance: Value, eps: Operand) -> Value:
    return settle(mapped(lambda v: fn.rsqrt(v + ops.scalar(eps, v.dtype)), variance))


def _standardized(x: Value, dims: Sequence[int], eps: Operand) -> tuple[Value, Value, Value]:
    """With the mean and the inverse of the deviation."""
    mean, squares = moments(x, dims)
    scale = _inverse_deviation(mapped(lambda total: total / count(x, dims), squares), eps)
    return mapped(lambda v, m, s: (v - m) * s, x.widened(), mean, scale), mean, scale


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
    y, mean, scale = _standardized(x, range(x.rank - len(shape), x.rank), eps)
    # PyTorch gives the mean of nothing as zero here.
    return _affine(y, weight, bias), mapped(lambda m: ops.const(0, m.dtype), mean) if 0 in shape else mean, scale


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
    y, mean, scale = _standardized(grouped, range(2, grouped.rank), eps)
    statistics = result(1).shape
    return _channel_affine(y.reshape(x.shape), weight, bias), mean.reshape(statistics), scale.reshape(statistics)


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
    y, mean, scale = _standardized(x, _beside_channels(x), eps)
    return _with_saved(_channel_affine(y, weight, bias), mean, scale)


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
    centre, squares = moments(x, dims)
    unbiased = mapped(lambda total: total / (count(x, dims) - 1), squares)

    def blended(old: Value, new: Value) -> Value:
        return mapped(lambda a, b: a * (1 - momentum) + b * momentum, old.to(new.dtype), new.reshape(old.shape))

    normalized = batch_norm_of_batch(x, weight, bias, training, momentum, eps)
    return [*normalized[:3], blended(mean, centre), blended(variance, unbiased)]


@lowers(aten._batch_norm_with_update_functional.default)
def batch_norm_with_update(
    x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, momentum: float, eps: Operand
) -> list[Value]:
    results = batch_norm(x, weight, bias, mean, variance, True, momentum, eps)
    return [*results[:3], _zeros(3), *results[3:]]
