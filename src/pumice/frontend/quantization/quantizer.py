"""Chooses the integers and scales that stand for a weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pumice.frontend.aten.origins import origin_of
from pumice.frontend.quantization.layers import Layer, find_layers
from pumice.weights.blocks import GROUP, packed_levels, search
from pumice.weights.formats import Blocks, as_blocks
from pumice.weights.questions import Values, question, uniform_value
from pumice.weights.recipes import Reads, Recipe, filled
from pumice.weights.steps import step

_NARROWEST = 8  # A row shorter than this would grow with its scale and padding.
_FEW_ROWS = 16  # Columns for each row, from which on a layer is taken for a router.
_WORTH_A_DEVICE = 1 << 27  # Weights in four bits. Fewer take the CPU less time than compiling the search does.
_HALF = torch.finfo(torch.float16)


@dataclass(frozen=True, eq=False)
class Quantized:
    """`(levels - zeros) * scales`. Each row of `levels` is cut into groups, of which the last may be short."""

    levels: Recipe  # uint8 of this shape, or else uint32 that holds them packed already.
    shape: tuple[int, ...]  # [rows, ...]
    scales: Recipe  # [rows, groups]
    zeros: Recipe  # [rows, groups]
    group: int
    bits: int  # 4 or 8.
    dtype: torch.dtype


@dataclass(frozen=True)
class QuantizedUse:
    weight: Quantized | Blocks
    transposed: bool = False  # In its last two axes.
    experts: int | None = None  # If it is a stack of so many matrices, whose rows follow each other.


def block_layers(known: Mapping[fx.Node, Any]) -> dict[fx.Node, QuantizedUse]:
    """The layers' weights that come from a file's blocks, and can stay in them."""
    found = ((layer, as_blocks(layer.rows)) for layer in find_layers(known))
    return {x.node: QuantizedUse(blocks, x.transposed, x.experts) for x, blocks in found if blocks}


def adopt(q: Recipe, scales: Recipe, zero_points: Recipe | None, group: int, bits: int) -> Quantized:
    """A weight that the model brought already quantized, with its own numbers."""
    bits = 4 if bits <= 4 and _fits_four_bits(q) else 8
    bias = 2 ** (bits - 1) if q.dtype is torch.int8 else 0
    zero = 0 if zero_points is None else uniform_value(zero_points.compact)
    zeros = (
        _shifted(zero_points, bias, torch.float32) if zero is None else filled(scales.shape, bias + zero, torch.float32)
    )
    levels = _shifted(q, bias, torch.int16).to(torch.uint8)
    return Quantized(levels, levels.shape, _narrowest(scales), _narrowest(zeros), group, bits, scales.dtype)


@question(safe=(False,))
def _fits_four_bits(values: Values) -> bool:
    """The graph only says so, and PyTorch does not clamp."""
    low = -8 if values.dtype is torch.int8 else 0
    return all(low <= x.amin() and x.amax() < low + 16 for x in values.pieces())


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
    constants: Sequence[Mapping[fx.Node, Any]], bits: int, *, has_device: bool = False
) -> tuple[dict[fx.Node, QuantizedUse], list[str]]:
    """The weights of every method's linear, embedding and expert layers, and what the user should know of them."""
    every = [layer for known in constants for layer in find_layers(known)]
    uses: dict[Recipe, list[Layer]] = {}
    for layer in every:
        uses.setdefault(layer.rows, []).append(layer)
    wide = set(uses) if bits == 8 else _sensitive(every)
    on_device = has_device and sum(weight.numel for weight in uses if weight not in wide) >= _WORTH_A_DEVICE

    found: dict[fx.Node, QuantizedUse] = {}
    names: dict[str, list[str]] = {}
    for weight, layers in uses.items():
        origin = max((origin_of(layer.user) for layer in layers), key=lambda x: bool(x.module))
        if weight.shape[1] < _NARROWEST or not _is_in_range(weight):
            remark = "left unquantized, being too narrow or having values beyond half precision"
        else:
            if weight in wide:
                quantized, remark = _by_channel(weight), "kept in 8 bits" if bits == 4 else ""
            else:
                quantized = _by_group(weight, on_device)
                remark = f"padded to a multiple of {GROUP}" if weight.shape[1] % GROUP else ""
            found.update({x.node: QuantizedUse(quantized, x.transposed, x.experts) for x in layers})
        names.setdefault(remark, []).append(origin.module or str(origin))
    notes = [f"Weights {remark}: {_listed(named)}." for remark, named in names.items() if remark]
    return found, notes if uses else ["quantize found no linear or embedding layer with constant weights."]


def _sensitive(layers: Sequence[Layer]) -> set[Recipe]:
    """The weights that four bits would harm most, told by their role and so the same for every checkpoint."""
    products = [x for x in layers if x.source is not None and x.experts is None]
    tallest: dict[fx.Node | None, int] = {}
    for layer in products:
        tallest[layer.source] = max(tallest.get(layer.source, 0), layer.rows.shape[0])
    # An error in a table that is also the output projection goes straight into the logits.
    tied = {x.rows for x in products} & {x.rows for x in layers if x.source is None}
    # Keys and values that several heads share are shorter than the queries beside them, and cost little to spare.
    shared = {x.rows for x in products if 2 * x.rows.shape[0] <= min(tallest[x.source], x.rows.shape[1])}
    # A router, or the like, decides much with few weights.
    negligible = sum(rows.numel for rows in {x.rows for x in layers}) // 100
    flat = (x.rows for x in products if _FEW_ROWS * x.rows.shape[0] <= x.rows.shape[1])
    return tied | shared | {rows for rows in flat if rows.numel <= negligible}


def _listed(names: list[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _by_channel(weight: Recipe) -> Quantized:
    scales = _stored_scales(_channel_scales(weight))
    zeros = filled(scales.shape, 128, scales.dtype)
    return Quantized(_channel_levels(weight, scales), weight.shape, scales, zeros, weight.shape[1], 8, weight.dtype)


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


def _by_group(weight: Recipe, on_device: bool) -> Quantized:
    found = search(weight, on_device)
    scales = _stored_scales(found.select(2, 0))
    zeros = _zero_points(found.select(2, 1), scales)
    words = packed_levels(weight, scales, zeros, on_device)
    return Quantized(words, weight.shape, scales, zeros, GROUP, 4, weight.dtype)


@step(Reads.ELEMENTS)
def _zero_points(offsets: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (offsets / scales).half()
