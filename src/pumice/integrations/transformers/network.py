"""A causal language model as a decoder's network. It is the library's own code, traced with a cache of ours."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pumice.compiler import decompositions
from pumice.errors import DeviceError, LoweringError, PumiceWarning, first_line
from pumice.frontend.capture import Captured
from pumice.generation.decoder import Decoder
from pumice.generation.methods import Feed, capture_methods
from pumice.integrations.transformers.caches import (
    TracedCache,
    cache_argument,
    carries_state,
    find_carried,
    usual_layers,
)
from pumice.integrations.transformers.pretrained import Pretrained

_NO_LIMIT = 1 << 20  # The context of a model that names none.


def decoder_of(pretrained: Pretrained) -> Decoder:
    model = pretrained.model
    cache_argument(model)
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
        raise LoweringError(
            f"Pumice cannot generate with {type(model).__name__}, which works out its positions from all its tokens. "
            "Its forward can still be given to pumice.compile."
        )
    turnings = [parameters["original_max_position_embeddings"] for *_, parameters in _rotations(model, "longrope")]
    program = pretrained.program("decoder", lambda: _methods(pretrained))
    decoder = Decoder(
        program, context_of(pretrained), rewinds=not carries_state(model), turning=min(turnings, default=None)
    )
    # Of the others, the library promises that they can use a cache with room to spare.
    if not getattr(model, "_can_compile_fullgraph", False):
        with contextlib.suppress(DeviceError) if pretrained.options.targets != ("local",) else contextlib.nullcontext():
            decoder.find_if_tight()
    return decoder


def _own_context(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    names = ("max_target_positions", "max_position_embeddings", "max_seq_len")
    return next((x for name in names if (x := getattr(config, name, None)) and x > 0), _NO_LIMIT)


def context_of(pretrained: Pretrained) -> int:
    own = _own_context(pretrained.model)
    if any(_rotations(pretrained.model, "dynamic")):  # Beyond that, its frequencies change with every token.
        return min(pretrained.max_length or own, own)
    return pretrained.max_length or own


def _methods(pretrained: Pretrained) -> dict[str, Captured]:
    model, table = pretrained.model, decompositions(pretrained.options)
    try:
        network, context = _Network(model), _own_context(model)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* as it runs, but the program starts", PumiceWarning)
            # A recurrence loops over its tokens in Python, and so cannot be traced for any number of them.
            if all(kind != "recurrent" for _, kind, _ in network.carried):
                with contextlib.suppress(LoweringError):
                    return capture_methods(network, table, context, in_chunks=True)
            return capture_methods(network, table, context, in_chunks=False)
    except (LoweringError, RuntimeError) as error:
        cause = first_line(error.__cause__ or error)
        raise LoweringError(
            f"Pumice cannot generate with {type(model).__name__}, which could not be traced with a cache on the "
            f"device: {cause}. Its forward can still be given to pumice.compile."
        ) from error


class _Network(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.carried = find_carried(model)
        if getattr(model, "_is_stateful", False) and not self.carried:
            raise LoweringError("it keeps a state outside its cache")
        self._usual = usual_layers(model)
        self._parameters_taken = set(inspect.signature(model.forward).parameters)
        self._long = [
            ROPE_INIT_FUNCTIONS["longrope"](module.config, seq_len=_NO_LIMIT << 8, layer_type=layer)[0].tolist()
            for module, layer, _ in _rotations(model, "longrope")
        ]

    def forward(self, feed: Feed) -> torch.Tensor:
        cache = TracedCache(feed, self._usual, self.carried)
        # Layers that carry a state take the mask's last columns for those of the tokens at hand.
        mask = torch.cat([feed.mask] * cache.attends + [feed.own_mask], 1) if self.carried else feed.mask
        offered = {"attention_mask": mask.long(), "position_ids": feed.positions, "logits_to_keep": feed.scored}
        given = {name: x for name, x in offered.items() if name in self._parameters_taken}
        with contextlib.ExitStack() as stack:
            self._settle_rotations(feed, stack)
            if "logits_to_keep" not in given:
                head = self.model.get_output_embeddings()
                stack.enter_context(head.register_forward_pre_hook(lambda _, x: (x[0][:, feed.scored], *x[1:])))
            given[cache_argument(self.model)] = cache
            logits: torch.Tensor = self.model(input_ids=feed.tokens, use_cache=True, return_dict=True, **given).logits
        cache.finish()
        return logits

    def _settle_rotations(self, feed: Feed, stack: contextlib.ExitStack) -> None:
        """Some rotary embeddings look at the length of the sequence, of which a chunk is only a part."""
        long = zip(_rotations(self.model, "longrope"), self._long, strict=True)
        for (module, layer, parameters), frequencies in [
            *long,
            *((x, None) for x in _rotations(self.model, "dynamic")),
        ]:
            kinds = {**module.rope_type, layer: "default"} if layer else "default"
            stack.enter_context(mock.patch.object(module, "rope_type", kinds))
            prefix = f"{layer}_" if layer else ""
            chosen = getattr(module, f"{prefix}original_inv_freq")
            if frequencies:
                length = torch.maximum(feed.prompt_length, feed.start + feed.sizes.length)
                is_long = length > parameters["original_max_position_embeddings"]
                chosen = torch.where(is_long, torch.tensor(frequencies), chosen)
            stack.enter_context(mock.patch.dict(module._buffers, {f"{prefix}inv_freq": chosen}))


def _rotations(model: Any, kind: str) -> Iterator[tuple[Any, str | None, Any]]:
    """Each rotary embedding of a kind, with the type of layer that it is for, if only one, and its parameters."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layer, own in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if own == kind and hasattr(module, f"{layer}_original_inv_freq" if layer else "original_inv_freq"):
                parameters = module.config.rope_parameters
                yield module, layer, parameters[layer] if layer else parameters
