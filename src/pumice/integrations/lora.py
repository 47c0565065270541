"""The LoRA layers of `peft`, which `diffusers` and `transformers` use too, as arguments of a program.

A model is traced with its base layers alone, and a branch of some rank beside each. The factors of all branches are one
input. So whichever adapters are active, under whatever names and at whatever strength, the program is the same.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import nn

_NOTES = frozenset({"peft_config", "_hf_peft_config_loaded", "_weight_conversions"})
_FUSING_NOTES = _NOTES | {"lora_scale", "_safe_fusing"}

_RANK_STEP = 16  # The matrix units multiply no less.
_MOST_SPARE = 32  # Room for a second adapter beside the first, where that is cheap.
_WINDOW = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")


def notes_on(module: nn.Module) -> frozenset[str]:
    """The attributes that loading or fusing an adapter sets for its own books."""
    return _FUSING_NOTES if type(module).__module__.startswith("diffusers.") else _NOTES


def is_wrapper(module: nn.Module) -> bool:
    """Such a module only chooses adapters, and hands the call on."""
    return type(module).__module__.startswith("peft.")


@dataclass(frozen=True, eq=False)
class Layer:
    """It adds to its base layer's result `scale * up(down(x))`, for each of its terms."""

    base: Any
    terms: tuple[tuple[torch.Tensor, torch.Tensor, float], ...]

    @staticmethod
    def of(module: Any) -> "Layer | None":
        """None for any other module, and for DoRA and the like, which are traced as they are."""
        kind = type(module)
        if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in ("Linear", "Conv2d"):
            return None
        base = module.base_layer
        if is_wrapper(base) or (module.disable_adapters and module.merged):
            return None
        names = () if module.disable_adapters or module.merged else module.active_adapters
        terms = []
        for name in (name for name in names if name in module.lora_A):
            down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
            drops = dropout.training and not isinstance(dropout, nn.Identity)
            if drops or name in getattr(module, "lora_variant", ()) or not _are_plain(base, down, up):
                return None
            terms.append((down.weight, up.weight, float(module.scaling[name])))
        return Layer(base, tuple(terms))

    @property
    def rank(self) -> int:
        return sum(len(down) for down, _, _ in self.terms)

    def merged(self) -> torch.Tensor:
        """The weight with which the base layer would do all that alone."""
        weight: torch.Tensor = self.base.weight.detach()
        if not self.terms:
            return weight
        change = sum(
            up.detach().flatten(1).float() @ down.detach().flatten(1).float() * x for down, up, x in self.terms
        )
        assert isinstance(change, torch.Tensor)
        is_transposed = not isinstance(self.base, nn.Linear | nn.Conv2d)  # As GPT-2's layers are.
        return (weight + (change.T if is_transposed else change.view(weight.shape))).to(weight.dtype)


def _are_plain(base: Any, down: Any, up: Any) -> bool:
    if type(down) is not type(up) or down.bias is not None or up.bias is not None:
        return False
    if type(down) is nn.Conv2d:
        alike = all(getattr(down, name) == getattr(base, name) for name in _WINDOW)
        return alike and (base.groups, base.padding_mode) == (1, "zeros")
    return type(down) is nn.Linear


@dataclass(frozen=True)
class Slot:
    """Room for the factors of one layer."""

    rank: int
    inputs: tuple[int, ...]  # The shape of a row of the first factor.
    outputs: int
    dtype: torch.dtype

    @property
    def sizes(self) -> tuple[int, int]:
        return self.rank * math.prod(self.inputs), self.outputs * self.rank


Slots: TypeAlias = Mapping[str, Slot]
"""By the layer's name."""


def fit(layers: Mapping[str, Layer], slots: Slots) -> bool:
    return all(not x.terms or (name in slots and x.rank <= slots[name].rank) for name, x in layers.items())


def slots_for(layers: Mapping[str, Layer], earlier: Slots) -> Slots:
    """With room for what the `earlier` ones held too, so that taking turns with two adapters soon compiles nothing."""
    if not any(layer.terms for layer in layers.values()):
        return {}
    slots = dict(earlier)
    for name, layer in layers.items():
        if not fit({name: layer}, slots):
            (down, up, _), rank = layer.terms[0], layer.rank + min(layer.rank, _MOST_SPARE)
            dtype = layer.base.weight.dtype if layer.base.weight.is_floating_point() else down.dtype
            slots[name] = Slot(-(-rank // _RANK_STEP) * _RANK_STEP, tuple(down.shape[1:]), len(up), dtype)
    return slots


def packed(layers: Mapping[str, Layer], slots: Slots) -> tuple[torch.Tensor, torch.Tensor]:
    """All factors end to end, and a gain for each slot. The gains take their sizes, so that halves hold any of them."""
    dtype = functools.reduce(torch.promote_types, (slot.dtype for slot in slots.values()))
    factors = torch.zeros(sum(sum(slot.sizes) for slot in slots.values()), dtype=dtype)
    gains = torch.zeros(len(slots), dtype=torch.promote_types(dtype, torch.float32))
    for number, (name, (down_place, up_place)) in enumerate(zip(slots, _places(factors, slots), strict=True)):
        if not (terms := layers[name].terms if name in layers else ()):
            continue
        downs = [_normalised(down.detach().flatten(1).to(gains.dtype)) for down, _, _ in terms]
        scales = [scale * size for (_, _, scale), (_, size) in zip(terms, downs, strict=True)]
        ups = [up.detach().flatten(1).to(gains.dtype) * scale for (_, up, _), scale in zip(terms, scales, strict=True)]
        up, gains[number] = _normalised(torch.cat(ups, 1))
        down_place.flatten(1)[: up.shape[1]] = torch.cat([down for down, _ in downs])
        up_place[:, : up.shape[1]] = up
    return factors, gains


def _normalised(factor: torch.Tensor) -> tuple[torch.Tensor, float]:
    size = float(factor.norm(dim=1).max()) or 1.0
    return factor / size, size


def _places(factors: torch.Tensor, slots: Slots) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    start = 0
    for slot in slots.values():
        middle, stop = start + slot.sizes[0], start + sum(slot.sizes)
        yield factors[start:middle].view(slot.rank, *slot.inputs), factors[middle:stop].view(slot.outputs, slot.rank)
        start = stop


@contextlib.contextmanager
def branching(root: nn.Module, slots: Slots, factors: torch.Tensor, gains: torch.Tensor) -> Iterator[None]:
    """While a model that has only its base layers is traced."""
    with contextlib.ExitStack() as stack:
        for number, (name, (down, up)) in enumerate(zip(slots, _places(factors, slots), strict=True)):
            base, scaling = root.get_submodule(name), _scaling_class()()
            base.add_module("_scaling", scaling)
            stack.callback(delattr, base, "_scaling")
            branch = functools.partial(_branch, down, up, gains[number], scaling)
            stack.enter_context(base.register_forward_hook(branch))
        yield


def _branch(down: Any, up: Any, gain: Any, scaling: Any, base: Any, args: Sequence[Any], result: Any) -> Any:
    x = args[0]
    down, up = down.to(x.dtype), up.to(x.dtype)
    if down.dim() == 2:
        change = F.linear(F.linear(x, down), up)
    else:
        change = F.conv2d(F.conv2d(x, down, None, base.stride, base.padding, base.dilation), up[..., None, None])
    return result + (change * (gain * scaling.scale)).to(result.dtype)


@functools.cache
def _scaling_class() -> Any:
    from peft.tuners.tuners_utils import BaseTunerLayer

    class Scaling(nn.Module, BaseTunerLayer):  # type: ignore[misc]
        """It takes the part of the adapter where a model scales its own, as those of `diffusers` do."""

        def __init__(self) -> None:
            super().__init__()
            self.scale = 1.0
            self._before: list[float] = []

        def scale_layer(self, scale: float) -> None:
            self._before.append(self.scale)
            self.scale *= scale

        def unscale_layer(self, *_: object) -> None:
            self.scale = self._before.pop() if self._before else self.scale

        set_scale = unscale_layer  # That is how a scale of zero is undone.

    return Scaling


def strength_argument(function: Callable[..., Any]) -> str | None:
    """The dict, such as `cross_attention_kwargs`, whose "scale" a model of `diffusers` gives to all its adapters."""

    def scales(each: Any) -> bool:
        return "scale_lora_layers" in getattr(getattr(each, "__code__", None), "co_names", ())

    if not scales(inspect.unwrap(function, stop=scales)):
        return None
    names = [name for name in inspect.signature(function).parameters if name.endswith("attention_kwargs")]
    return names[0] if len(names) == 1 else None


def without_strength(kwargs: dict[str, Any], name: str) -> tuple[dict[str, Any], float]:
    """The arguments as they would be at full strength, and the strength."""
    given = kwargs.get(name) or {}
    if not isinstance(given, dict) or type(strength := given.get("scale", 1.0)) not in (int, float):
        return kwargs, 1.0
    rest = {key: value for key, value in given.items() if key != "scale"}
    return {key: value for key, value in kwargs.items() if key != name} | ({name: rest} if rest else {}), strength
