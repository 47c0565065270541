"""Two stand-ins for the library's cache: the one that a model is traced with, and the one that users hold."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from transformers import cache_utils

from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.generation.decoder import Sequences
from pumice.generation.methods import Feed

Carried: TypeAlias = Mapping[tuple[int, str, int], tuple[tuple[int, ...], torch.dtype]]
"""The shape, for one sequence, and the dtype of each convolution's or recurrence's state, by layer, kind and number."""

_KINDS = ("conv", "recurrent")
_UNDERSTOOD = (
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
    "DummyLayer",
)


def cache_argument(model: Any) -> str:
    """Releases differ in what they call it."""
    parameters = inspect.signature(model.forward).parameters
    name = next((name for name in ("cache", "past_key_values", "cache_params") if name in parameters), None)
    if name is None:
        raise LoweringError(
            f"{type(model).__name__} does not use the library's cache, so Pumice cannot generate with it. Its forward "
            "can still be given to pumice.compile."
        )
    return name


def usual_layers(model: Any) -> list[Any]:
    layers: list[Any] = cache_utils.DynamicCache(config=model.config.get_text_config(decoder=True)).layers
    if other := next((type(x).__name__ for x in layers if type(x).__name__ not in _UNDERSTOOD), None):
        raise LoweringError(
            f"{type(model).__name__} caches with a {other}, which Pumice cannot keep on the device. It can keep keys "
            "and values, and the states of convolutions and recurrences."
        )
    return layers


def carries_state(model: Any) -> bool:
    return any(isinstance(layer, cache_utils.LinearAttentionLayer) for layer in usual_layers(model))


def find_carried(model: Any) -> Carried:
    """Only a run shows their shapes. This one computes nothing."""
    if not carries_state(model):
        return {}
    cache = cache_utils.Cache(layers=usual_layers(model))
    with private.FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        named = (*model.named_parameters(), *model.named_buffers())
        empty = {name: torch.empty(x.shape, dtype=x.dtype) for name, x in named}
        given = {"input_ids": torch.zeros(1, 2, dtype=torch.int64), cache_argument(model): cache, "use_cache": True}
        torch.func.functional_call(model, empty, (), given)
    return {
        (number, kind, index): (tuple(state.shape[1:]), state.dtype)
        for number, layer in enumerate(cache.layers)
        for kind in _KINDS
        for index, state in getattr(layer, f"{kind}_states", {}).items()
        if state is not None
    }


class _Attention(cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """As a static layer, it gives all the positions that there is room for. A sliding window is only a mask."""

    is_compileable = True
    keys: torch.Tensor | None

    def __init__(self, feed: Feed, number: int, usual: Any) -> None:
        cache_utils.CacheLayerMixin.__init__(self)
        self.is_initialized, self.is_sliding = True, usual.is_sliding
        self._feed, self._number = feed, number

    def lazy_initialization(self, *_: object, **__: object) -> None:
        """There is nothing to allocate."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> tuple[Any, Any]:
        if self.keys is not None:
            raise LoweringError("it writes one layer of its cache twice in a step")
        self.keys = self._feed.append(f"keys {self._number}", keys)
        self.values = self._feed.append(f"values {self._number}", values)
        return self.keys, self.values

    def get_mask_sizes(self, *_: object) -> tuple[int, int]:
        return self._feed.sizes.capacity, 0

    def get_seq_length(self) -> torch.Tensor:
        return self._feed.start

    def get_max_length(self) -> Any:
        return self._feed.sizes.capacity

    get_max_cache_shape = get_max_length


class _Carrying(cache_utils.LinearAttentionLayer):  # type: ignore[misc]
    """The library's own layer, which finds its states there already, and changes them in place."""

    def __init__(self, feed: Feed, number: int, usual: Any) -> None:
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states=usual.number_of_states)
        self.cumulative_length_linear = feed.start.clone()


class _Both(_Attention, _Carrying):
    def __init__(self, feed: Feed, number: int, usual: Any) -> None:
        _Carrying.__init__(self, feed, number, usual)
        _Attention.__init__(self, feed, number, usual)


class TracedCache(cache_utils.Cache):  # type: ignore[misc]
    def __init__(self, feed: Feed, usual: list[Any], carried: Carried) -> None:
        super().__init__(layers=[_layer_like(layer, feed, number) for number, layer in enumerate(usual)])
        self._feed, self._carried = feed, carried
        self.attends = any(isinstance(layer, _Attention) for layer in self.layers)
        for (number, kind, index), (shape, dtype) in carried.items():
            layer, state = self.layers[number], feed.recall(f"{kind} {number} {index}", shape, dtype)
            getattr(layer, f"{kind}_states")[index] = torch.where(feed.has_begun.view(-1, *[1] * len(shape)), state, 0)
            getattr(layer, f"is_{kind}_states_initialized")[index] = layer.has_previous_state[index] = True
            if kind == "conv":
                layer.conv_kernel_size[index] = shape[-1]

    def finish(self) -> None:
        """Once the model has run."""
        if not self._carried and all(getattr(layer, "keys", None) is None for layer in self.layers):
            raise LoweringError("it leaves its cache empty")
        for number, kind, index in self._carried:
            self._feed.retain(f"{kind} {number} {index}", getattr(self.layers[number], f"{kind}_states")[index])


def _layer_like(usual: Any, feed: Feed, number: int) -> Any:
    attends, carries = (isinstance(usual, x) for x in (cache_utils.CacheLayerMixin, cache_utils.LinearAttentionLayer))
    kind = _Both if attends and carries else _Attention if attends else _Carrying if carries else None
    return kind(feed, number, usual) if kind else usual


class History(cache_utils.Cache):  # type: ignore[misc]
    """What callers get for a cache: only the tokens so far. The decoder finds their keys and values by those.

    So any number of them can be alive, copied and cropped. The one that was used last costs least to go on from.
    """

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.sequences: Sequences | None = None

    def __repr__(self) -> str:
        return f"<pumice cache of {self.get_seq_length()} tokens>"

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.sequences.length if self.sequences else 0

    def reset(self) -> None:
        self.sequences = None

    def crop(self, tokens_to_remove: int) -> None:
        """A positive number is the length to keep, as in earlier releases."""
        if self.sequences and tokens_to_remove:
            self.sequences = self.sequences[:, : int(tokens_to_remove)]

    def batch_select_indices(self, indices: Any) -> None:
        if self.sequences:
            self.sequences = self.sequences[np.asarray(indices)]

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.sequences:
            self.batch_select_indices(np.arange(self.sequences.rows).repeat(repeats))
