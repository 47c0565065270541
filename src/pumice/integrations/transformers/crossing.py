"""The decoder of a model that has an encoder, as a decoder's network. It is the library's own code, traced twice.

One trace keeps the keys and values that each layer makes of the encoder's states, and the other is given those. What
else they compute is never used, so the compiler drops it.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils

from pumice.compiler import decompositions
from pumice.errors import LoweringError, PumiceWarning, first_line
from pumice.frontend.capture import Captured
from pumice.generation import operators
from pumice.generation.attending import Attending, Encoded, Form, capture_attend
from pumice.generation.methods import Feed, capture_methods
from pumice.generation.named import keep, kept
from pumice.generation.rules import Rule, capture_rules
from pumice.integrations.transformers.caches import TracedCache, cache_argument, usual_layers
from pumice.integrations.transformers.encoders import encoder_output
from pumice.integrations.transformers.network import context_of
from pumice.integrations.transformers.offsets import Offsets
from pumice.integrations.transformers.pretrained import Pretrained


def attending_of(pretrained: Pretrained, form: Form, rules: Mapping[str, Rule]) -> Attending:
    program = pretrained.program(("attending", *form, *rules), lambda: _methods(pretrained, form, rules))
    decoder = Attending(program, context_of(pretrained), form)
    if not getattr(pretrained.model, "_can_compile_fullgraph", False) and pretrained.options.targets == ("local",):
        states = np.random.default_rng(0).standard_normal((1, form.length or 4, form.width), np.float32)
        decoder.attend(Encoded(states, np.ones(states.shape[:2], np.bool_)), np.zeros(1, np.int32))
        decoder.find_if_tight()
    return decoder


def _methods(pretrained: Pretrained, form: Form, rules: Mapping[str, Rule]) -> dict[str, Captured]:
    model, table = pretrained.model, decompositions(pretrained.options)
    context = context_of(replace(pretrained, max_length=None))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* as it runs, but the program starts", PumiceWarning)
            attend = capture_attend(_Projection(model), form, table)
            methods = capture_methods(_Network(model, form), table, context, in_chunks=True)
    except (LoweringError, RuntimeError) as error:
        cause = first_line(error.__cause__ or error)
        raise LoweringError(
            f"Pumice cannot generate with {type(model).__name__}, whose decoder could not be traced with a cache on "
            f"the device: {cause}. Its forward can still be given to pumice.compile."
        ) from error
    (finish,) = methods["prompt"].module.graph.find_nodes(op="call_function", target=operators.finish)
    ruled = capture_rules(finish.args[1].meta["val"].shape[-1], rules, table)
    return {method.name: method for method in (attend, *methods.values(), *ruled)}


def _layers(model: Any) -> list[Any]:
    """Some configurations give the encoder's depth for the decoder's."""
    usual, numbers = usual_layers(model), (getattr(x, "layer_idx", None) or 0 for x in model.get_decoder().modules())
    return [*usual, *(cache_utils.DynamicLayer() for _ in range(len(usual), max(numbers) + 1))]


class _Crossing(cache_utils.DynamicLayer):  # type: ignore[misc]
    """A layer's cache of the source. It always seems empty, so the layer offers it keys and values to `exchange`."""

    def __init__(self, number: int, exchange: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()
        self._number, self._exchange = number, exchange

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.keys = self._exchange(f"source keys {self._number}", keys)
        self.values = self._exchange(f"source values {self._number}", values)
        return self.keys, self.values


class _Half(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False

    def decode(
        self, states: Tensor, visible: Tensor, past: Any, exchange: Callable[[str, Tensor], Tensor], **given: Tensor
    ) -> Tensor:
        """Each family works out the mask of the states in its own way. The encoder's program has done that."""

        def masked(_module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            name = "encoder_attention_mask"
            return args, kwargs | {name: visible.long()} if name in kwargs else kwargs

        model = self.model
        crossing = cache_utils.Cache(layers=[_Crossing(number, exchange) for number in range(len(past.layers))])
        cache = {cache_argument(model): cache_utils.EncoderDecoderCache(past, crossing)}
        taken = {name: x for name, x in given.items() if name in inspect.signature(type(model).forward).parameters}
        with model.get_decoder().register_forward_pre_hook(masked, with_kwargs=True):
            outputs = encoder_output(states.to(model.dtype))
            logits: Tensor = model(encoder_outputs=outputs, use_cache=True, return_dict=True, **cache, **taken).logits
        return logits


class _Projection(_Half):
    def forward(self, states: Tensor, visible: Tensor) -> None:
        def exchange(name: str, x: Tensor) -> Tensor:
            keep(name, x, True)
            return x

        keep("source states", states, False)  # For a layer that caches nothing.
        keep("source mask", visible.int(), False)
        start = torch.zeros(states.shape[0], 1, dtype=torch.int64)
        past = cache_utils.Cache(layers=_layers(self.model))
        self.decode(states, visible, past, exchange, decoder_input_ids=start, decoder_attention_mask=start + 1)


class _Network(_Half):
    def __init__(self, model: Any, form: Form) -> None:
        super().__init__(model)
        self.length, self.width = form

    def forward(self, feed: Feed) -> Tensor:
        read = functools.partial(kept, feed.tokens)
        shape = feed.sizes.rows, self.length or feed.sizes.source
        past = TracedCache(feed, _layers(self.model), {})
        with contextlib.ExitStack() as stack:
            head = self.model.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(lambda _, x: (x[0][:, feed.scored], *x[1:])))
            stack.enter_context(Offsets(feed.start))
            logits = self.decode(
                read("source states", (*shape, self.width), torch.float32),
                read("source mask", shape, torch.int32) != 0,
                past,
                lambda name, x: read(name, x.shape, x.dtype),
                decoder_input_ids=feed.tokens,
                decoder_attention_mask=feed.mask.long(),
                decoder_position_ids=feed.positions,
            )
        past.finish()
        return logits
