"""Chooses the integers and scales that stand for a weight."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pumice.frontend.operators import aten
from pumice.frontend.origins import origin_of
from pumice.weights.questions import Values, question, uniform_value
from pumice.weights.recipes import Reads, Recipe, filled
from pumice.weights.steps import step

GROUP = 32
_NARROWEST = 8  # A row shorter than this would grow with its scale and padding.
_SMALL_LAYER = 0.2  # Of the largest layer.
_HALF = torch.finfo(torch.float16)

# The argument that is the weight, and whether its rows run along its first axis.
_WEIGHTS: dict[object, tuple[int, bool]] = {
    aten.embedding.default: (0, True),
    aten.linear.default: (1, True),
    aten.mm.default: (1, False),
    aten.matmul.default: (1, False),
    aten.addmm.default: (2, False),
}


@dataclass(frozen=True, eq=False)
class Quantized:
    """`(levels - zeros) * scales`. Each row of `levels` is cut into groups, of which the last may be short."""

    levels: Recipe  # uint8, [rows, ...]
    scales: Recipe  # [rows, groups]
    zeros: Recipe  # [rows, groups]
    group: int
    bits: int  # 4 or 8.
    dtype: torch.dtype


@dataclass(frozen=True)
class QuantizedUse:
    weight: Quantized
    transposed: bool = False


def adopt(q: Recipe, scales: Recipe, zero_points: Recipe | None, group: int, bits: int) -> Quantized:
    """A weight that the model brought already quantized, with its own numbers."""
    bits = 4 if bits <= 4 else 8
    bias = 2 ** (bits - 1) if q.dtype is torch.int8 else 0
    zero = 0 if zero_points is None else uniform_value(zero_points.compact)
    zeros = (
        _shifted(zero_points, bias, torch.float32) if zero is None else filled(scales.shape, bias + zero, torch.float32)
    )
    levels = _shifted(q, bias, torch.int16).to(torch.uint8)
    return Quantized(levels, _narrowest(scales), _narrowest(zeros), group, bits, scales.dtype)


@step(Reads.ELEMENTS)
def _shifted(values: torch.Tensor, bias: int, dtype: torch.dtype) -> torch.Tensor:
    return values.to(dtype) + bias


def _narrowest(values: Recipe) -> Recipe:
    if _has_subnormal_halves(values.compact):
        return values.to(torch.float32) if values.dtype is torch.float16 else values
    return values.to(torch.float16) if _are_halves(values.compact) else values


@question(safe=(True,))
def _has_subnormal_halves(values: Values) -> bool:
    """Those have few bits or none, and some devices take them for zero."""
    return any(((x != 0) & (x.abs() < _HALF.smallest_normal)).any() for x in values.pieces())


@question(safe=(False,))
def _are_halves(values: Values) -> bool:
    return all(torch.equal(x.half().to(x.dtype), x) for x in values.pieces())


@question(safe=(False,))
def _is_in_range(values: Values) -> bool:
    return all(x.amax() <= _HALF.max and x.amin() >= _HALF.min for x in values.pieces())


def quantize_layers(
    constants: Sequence[Mapping[fx.Node, Any]], bits: int
) -> tuple[dict[fx.Node, QuantizedUse], list[str]]:
    """The weights of every method's linear and embedding layers, and what the user should know of them."""
    uses: dict[Recipe, list[tuple[fx.Node, fx.Node, bool]]] = {}
    for known in constants:
        for node, user, weight, transposed in _weights(known):
            uses.setdefault(weight, []).append((node, user, transposed))
    looked_up = {x for x in uses if any(user.target is aten.embedding.default for _, user, _ in uses[x])}
    largest = max((weight.numel for weight in uses if weight not in looked_up), default=0)

    found: dict[fx.Node, QuantizedUse] = {}
    layers: dict[str, list[str]] = {}
    for weight in uses:
        origin = max((origin_of(user) for _, user, _ in uses[weight]), key=lambda x: bool(x.module))
        tied = weight in looked_up and any(user.target is not aten.embedding.default for _, user, _ in uses[weight])
        # An error in an output projection goes straight into the logits. Small layers, such as shared keys and
        # values, carry more for each weight, and cost little to spare.
        wide = bits == 8 or tied or weight.numel < _SMALL_LAYER * largest
        if weight.shape[1] < _NARROWEST or not _is_in_range(weight):
            remark = "left unquantized, being too narrow or having values beyond half precision"
        else:
            quantized = _by_channel(weight) if wide else _by_group(weight)
            found.update({node: QuantizedUse(quantized, transposed) for node, _, transposed in uses[weight]})
            padded = not wide and weight.shape[1] % GROUP
            remark = "kept in 8 bits" if wide and bits == 4 else f"padded to a multiple of {GROUP}" if padded else ""
        layers.setdefault(remark, []).append(origin.module or f"{origin.op} at {origin.source}")
    notes = [f"Weights {remark}: {_listed(names)}." for remark, names in layers.items() if remark]
    return found, notes if uses else ["quantize found no linear or embedding layer with constant weights."]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _weights(known: Mapping[fx.Node, Any]) -> Iterator[tuple[fx.Node, fx.Node, Recipe, bool]]:
    for node, data in known.items():
        if isinstance(data, Recipe) and len(data.shape) == 2 and data.dtype.is_floating_point and data.numel:
            for user in node.users:
                position, upright = _WEIGHTS.get(user.target, (None, True))
                if position is not None and user.args[position] is node and user not in known:
                    yield node, user, data if upright else data.permute((1, 0)), not upright


def _by_channel(weight: Recipe) -> Quantized:
    scales = _stored_scales(_channel_scales(weight))
    zeros = filled(scales.shape, 128, scales.dtype)
    return Quantized(_channel_levels(weight, scales), scales, zeros, weight.shape[1], 8, weight.dtype)


@step(Reads.ROWS, costly=True)
def _channel_scales(weight: torch.Tensor) -> torch.Tensor:
    return weight.abs().amax(1, keepdim=True).float() / 127


@step(Reads.ELEMENTS)
def _channel_levels(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (weight.float() / scales).round_().clamp_(-127, 127).add_(128).to(torch.uint8)


def _stored_scales(scales: Recipe) -> Recipe:
    """Halves, if they can hold them all."""
    return _divisors(scales, torch.float32 if _has_subnormal_halves(scales) else torch.float16)


@step(Reads.ELEMENTS)
def _divisors(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Any scale serves weights that are all zero, as long as it can divide."""
    return scales.to(dtype).clamp(min=torch.finfo(dtype).smallest_normal)


def _by_group(weight: Recipe) -> Quantized:
    found = _search(weight)
    scales = _stored_scales(found.select(2, 0))
    zeros = _zero_points(found.select(2, 1), scales)
    return Quantized(_group_levels(weight, scales, zeros), scales, zeros, GROUP, 4, weight.dtype)


@step(Reads.ELEMENTS)
def _zero_points(offsets: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (offsets / scales).half()


@step(Reads.ROWS)
def _group_levels(weight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    levels = (_in_groups(weight) / scales[..., None] + zeros[..., None]).round_().clamp_(0, 15).to(torch.uint8)
    return levels.flatten(1)[:, : weight.shape[1]]


def _in_groups(weight: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % GROUP))
    return padded.reshape(weight.shape[0], -1, GROUP)


@step(Reads.ROWS, costly=True)
def _search(weight: torch.Tensor) -> torch.Tensor:
    """Each group's scale and offset: the best of the lines fitted through the levels that a few spacings give."""
    x = _in_groups(weight)
    low, high = x.amin(2, keepdim=True).clamp(max=0), x.amax(2, keepdim=True).clamp(min=0)
    # Large weights matter more than their share of the squared error says.
    care = x.square().mean(2, keepdim=True).sqrt() + x.abs() + 1e-30
    care /= care.sum(2, keepdim=True)

    def mean(values: torch.Tensor) -> torch.Tensor:
        return torch.sum(care * values, 2, keepdim=True)

    centre = mean(x)
    centred = x - centre
    scale = ((high - low) / 15).clamp(min=1e-30)
    zero, explained = -low / scale, torch.zeros_like(scale)
    for steps in (15.0, 14.5, 14.0, 15.4, 15.8, 16.3):
        spacing = ((high - low) / steps).clamp(min=1e-30)
        levels = ((x - (low + high) / 2) / spacing + 7.5).round_().clamp_(0, 15)
        average = mean(levels)
        covariance, variance = mean(levels * centred), mean((levels - average).square_())
        fitted = covariance / variance
        # No line runs through a group whose weights all take one level, whatever rounding makes of its variance.
        better = (covariance * fitted > explained) & (variance > 0.01) & ((centre / fitted).abs() < 64)
        scale, zero = torch.where(better, fitted, scale), torch.where(better, average - centre / fitted, zero)
        explained = torch.where(better, covariance * fitted, explained)
    return torch.cat([torch.where(high > low, scale, 0), zero * scale], 2)
