"""Chooses the integers and scales that stand for a weight."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pumice.frontend.operators import aten
from pumice.frontend.origins import origin_of

GROUP = 32
_NARROWEST = 8  # A row shorter than this would grow with its scale and padding.
_SMALL_LAYER = 0.2  # Of the largest layer.
_ROWS_AT_ONCE = 1 << 20  # Elements, so that the search stays in the processor's cache.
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

    levels: torch.Tensor  # uint8, [rows, ...]
    scales: torch.Tensor  # [rows, groups]
    zeros: torch.Tensor  # [rows, groups]
    group: int
    bits: int  # 4 or 8.
    dtype: torch.dtype


@dataclass(frozen=True)
class QuantizedUse:
    weight: Quantized
    transposed: bool = False


def adopt(q: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None, group: int, bits: int) -> Quantized:
    """A weight that the model brought already quantized, with its own numbers."""
    bits = 4 if bits <= 4 else 8
    bias = 2 ** (bits - 1) if q.dtype is torch.int8 else 0
    zeros = torch.full_like(scales, bias, dtype=torch.float32) + (0 if zero_points is None else zero_points.float())
    levels = (q.to(torch.int16) + bias).to(torch.uint8)
    return Quantized(levels, _narrowest(scales), _narrowest(zeros), group, bits, scales.dtype)


def _narrowest(values: torch.Tensor) -> torch.Tensor:
    if _has_subnormal_halves(values):
        return values.float() if values.dtype is torch.float16 else values
    return values.half() if torch.equal(values.half().to(values.dtype), values) else values


def _has_subnormal_halves(values: torch.Tensor) -> bool:
    """Those have few bits or none, and some devices take them for zero."""
    return bool(((values != 0) & (values.abs() < _HALF.smallest_normal)).any())


def quantize_layers(
    constants: Sequence[Mapping[fx.Node, Any]], bits: int
) -> tuple[dict[fx.Node, QuantizedUse], list[str]]:
    """The weights of every method's linear and embedding layers, and what the user should know of them."""
    rows: dict[object, torch.Tensor] = {}
    uses: dict[object, list[tuple[fx.Node, fx.Node, bool]]] = {}
    for known in constants:
        for node, user, weight, transposed in _weights(known):
            key: object = (weight.data_ptr(), weight.shape, weight.stride())
            rows[key] = weight
            uses.setdefault(key, []).append((node, user, transposed))
    looked_up = {key for key in rows if any(user.target is aten.embedding.default for _, user, _ in uses[key])}
    largest = max((weight.numel() for key, weight in rows.items() if key not in looked_up), default=0)

    found: dict[fx.Node, QuantizedUse] = {}
    layers: dict[str, list[str]] = {}
    for key, weight in rows.items():
        origin = max((origin_of(user) for _, user, _ in uses[key]), key=lambda x: bool(x.module))
        tied = key in looked_up and any(user.target is not aten.embedding.default for _, user, _ in uses[key])
        # An error in an output projection goes straight into the logits. Small layers, such as shared keys and
        # values, carry more for each weight, and cost little to spare.
        wide = bits == 8 or tied or weight.numel() < _SMALL_LAYER * largest
        if weight.shape[1] < _NARROWEST or not bool(weight.abs().max() <= _HALF.max):
            remark = "left unquantized, being too narrow or having values beyond half precision"
        else:
            quantized = _by_channel(weight) if wide else _by_group(weight)
            found.update({node: QuantizedUse(quantized, transposed) for node, _, transposed in uses[key]})
            padded = not wide and weight.shape[1] % GROUP
            remark = "kept in 8 bits" if wide and bits == 4 else f"padded to a multiple of {GROUP}" if padded else ""
        layers.setdefault(remark, []).append(origin.module or f"{origin.op} at {origin.source}")
    notes = [f"Weights {remark}: {_listed(names)}." for remark, names in layers.items() if remark]
    return found, notes if rows else ["quantize found no linear or embedding layer with constant weights."]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _weights(known: Mapping[fx.Node, Any]) -> Iterator[tuple[fx.Node, fx.Node, torch.Tensor, bool]]:
    for node, data in known.items():
        if isinstance(data, torch.Tensor) and data.dim() == 2 and data.is_floating_point() and data.numel():
            for user in node.users:
                position, upright = _WEIGHTS.get(user.target, (None, True))
                if position is not None and user.args[position] is node and user not in known:
                    yield node, user, data if upright else data.T, not upright


def _by_channel(weight: torch.Tensor) -> Quantized:
    scales = _stored_scales(weight.abs().amax(1, keepdim=True).float() / 127)
    parts = zip(weight.split(_rows_at_once(weight)), scales.split(_rows_at_once(weight)), strict=True)
    levels = torch.cat([(x.float() / scale).round_().clamp_(-127, 127).add_(128).to(torch.uint8) for x, scale in parts])
    return Quantized(levels, scales, torch.full_like(scales, 128), weight.shape[1], 8, weight.dtype)


def _stored_scales(scales: torch.Tensor) -> torch.Tensor:
    """Halves, if they can hold them all. Any scale serves weights that are all zero, as long as it can divide."""
    if _has_subnormal_halves(scales):
        return scales.clamp(min=torch.finfo(torch.float32).smallest_normal)
    return scales.half().clamp(min=_HALF.smallest_normal)


def _rows_at_once(weight: torch.Tensor) -> int:
    return max(_ROWS_AT_ONCE // weight.shape[1], 1)


def _by_group(weight: torch.Tensor) -> Quantized:
    columns, rows = weight.shape[1], _rows_at_once(weight)
    found = [_search(_in_groups(x)) for x in weight.split(rows)]
    scales, offsets = (torch.cat(pieces) for pieces in zip(*found, strict=True))
    scales = _stored_scales(scales)
    zeros = (offsets / scales).half()
    parts = zip(weight.split(rows), scales.split(rows), zeros.split(rows), strict=True)
    levels = torch.cat([(_in_groups(x) / s + zero).round_().clamp_(0, 15).to(torch.uint8) for x, s, zero in parts])
    return Quantized(levels.flatten(1)[:, :columns], scales.squeeze(2), zeros.squeeze(2), GROUP, 4, weight.dtype)


def _in_groups(weight: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % GROUP))
    return padded.reshape(weight.shape[0], -1, GROUP)


def _search(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's scale and offset: the best of the lines fitted through the levels that a few spacings give."""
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
    return torch.where(high > low, scale, 0), zero * scale
