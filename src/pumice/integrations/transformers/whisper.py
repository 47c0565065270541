"""Whisper generates in a way of its own, which the library has: languages, prompts, windows and fallbacks.

That runs as it is. Here is what it needs beyond other models, and its rule for timestamps as the device applies it.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from unittest import mock

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateEncoderDecoderOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from pumice.generation.rules import Rule, Situation
from pumice.generation.settings import Settings
from pumice.integrations.transformers.bans import ruled, split_bans
from pumice.integrations.transformers.encoders import Source
from pumice.integrations.transformers.model import Generative
from pumice.integrations.transformers.processors import on_device
from pumice.integrations.transformers.seq2seq import EncoderDecoder

_TAKE_TIMED = "take_timed"


def is_whisper(model: Any) -> bool:
    return isinstance(model, WhisperGenerationMixin)


def timed(logits: Tensor, situation: Situation) -> Tensor:
    """Text lies between two timestamps, which never go back. One comes as soon as any is likelier than each word."""
    tokens, length, (begin, first, end_of_text, last_initial) = situation
    ids, position = torch.arange(logits.shape[1], dtype=torch.int32), torch.arange(tokens.shape[1], dtype=torch.int32)
    stamped = (tokens >= first) & (position >= begin) & (position < length)
    last, before = ((stamped & (position == length - back)).any(1, keepdim=True) for back in (1, 2))
    opens = last & (before | (length - begin < 2))
    closes = last & ~opens
    earliest = torch.where(stamped, tokens, 0).amax(1, keepdim=True) + (~closes).int()
    is_stamp, is_initial = ids >= first, length == begin
    no_stamp = opens | (ids < earliest) | (is_initial & (ids > last_initial))
    no_word = is_initial | (closes & (ids < end_of_text)) | (ids == first - 1)
    logits = logits.masked_fill(torch.where(is_stamp, no_stamp, no_word), -math.inf)
    # A row is cut into blocks, so that many threads share its sums.
    stamps, words = (
        torch.nn.functional.pad(logits.masked_fill(others, -math.inf), (0, -len(ids) % 512), value=-math.inf)
        for others in (~is_stamp, is_stamp)
    )
    any_stamp = stamps.unflatten(1, (-1, 512)).logsumexp(2).logsumexp(1, keepdim=True)
    best_word = words.unflatten(1, (-1, 512)).amax(2).amax(1, keepdim=True)
    return logits.masked_fill((any_stamp > best_word) & ~is_stamp, -math.inf)


class Whisper(EncoderDecoder):
    _RULES: ClassVar[Mapping[str, Rule]] = {_TAKE_TIMED: timed}
    _window: Mapping[str, Any]  # The arguments with which the latest piece of audio was decoded.

    def _typical_source(self) -> Source:
        encoder = self.pretrained.model.get_encoder()
        frames = self.config.max_source_positions * encoder.conv1.stride[0] * encoder.conv2.stride[0]
        return self._source_among({"input_features": torch.zeros(1, self.config.num_mel_bins, frames)})

    def _source_among(self, given: Mapping[str, Any]) -> Source:
        """The mask is that of whole recordings, and only says where they end."""
        return super()._source_among({name: x for name, x in given.items() if name != "attention_mask"})

    def _settings(self, processors: Any, criteria: Any, config: Any, length: int) -> Settings | str:
        bans, rest = split_bans(processors)
        if [type(x) for x in rest] != [transformers.WhisperTimeStampLogitsProcessor] or rest[0] is not processors[-1]:
            return super()._settings(processors, criteria, config, length)
        (stamps,), settings = rest, on_device((), criteria, config, length)
        if isinstance(settings, str) or not stamps._detect_timestamp_from_logprob or stamps.begin_index != length:
            return type(stamps).__name__
        first, initial, vocabulary = (
            stamps.timestamp_begin,
            stamps.max_initial_timestamp_index,
            self._decoder.vocabulary,
        )
        if not isinstance(stamps.eos_token_id, int):
            return "eos_token_id"
        parameters = length, first, stamps.eos_token_id, vocabulary if initial is None else first + initial
        return ruled(settings, bans, length, vocabulary, _TAKE_TIMED, parameters)

    def _postprocess_outputs(self, seek_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The library would cut the cache into its rows."""
        if not isinstance(seek_outputs, Tensor):
            seek_outputs = type(seek_outputs)(
                **{name: x for name, x in seek_outputs.items() if name != self._cache_name}
            )
        return super()._postprocess_outputs(seek_outputs, *args, **kwargs)

    # The time of each token. The library finds it in where some heads attend, which it collects at every step. Here
    # one more pass over the finished sequences gives that.

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._attention = self.config._attn_implementation
            return super().generate(*args, **kwargs)

    def _retrieve_logit_processors(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        """This follows the library's preparations for collecting, which are undone."""
        if generation_config.return_token_timestamps:
            generation_config.output_attentions = False
            self.config._attn_implementation = self._attention
        return super()._retrieve_logit_processors(generation_config, *args, **kwargs)

    def _expand_inputs_for_generation(self, *args: Any, **given: Any) -> Any:
        self._window = given
        return super()._expand_inputs_for_generation(*args, **given)

    def _extract_token_timestamps(self, generate_outputs: Any, alignment_heads: Any, *args: Any, **kwargs: Any) -> Any:
        ids, source = generate_outputs.sequences[:, :-1], self._source_among(self._window)
        mask, prompt_mask = torch.ones_like(ids), self._window.get("decoder_attention_mask")
        if prompt_mask is not None:
            mask[:, : prompt_mask.shape[1]] = prompt_mask
        positions = self._positions(ids, {"decoder_attention_mask": mask})
        positions = torch.arange(ids.shape[1]).expand_as(ids) if positions is None else positions
        heads = tuple(map(tuple, alignment_heads))

        def attention(_: object) -> Tensor:
            inputs = {"states": self._encoder(source)[0].states, "ids": ids, "mask": mask, "positions": positions}
            make = functools.partial(_Alignment, self.pretrained.model, heads)
            found: Tensor = self._encoder.compiled.serving(("alignment", heads), make, inputs)(inputs).torch()
            return found

        with self._attending_to(source):
            weights = Generative._soundly(self, attention)
        layers = (weights, *[weights[:, :0]] * (self.config.decoder_layers - 1))
        outputs = GenerateEncoderDecoderOutput(sequences=generate_outputs.sequences, cross_attentions=(layers,))
        return super()._extract_token_timestamps(outputs, [(0, i) for i in range(len(heads))], *args, **kwargs)


class _Alignment(torch.nn.Module):
    """How much each token attends to each frame, in some heads: (rows, heads, tokens, frames)."""

    def __init__(self, model: Any, heads: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.model, self.heads, self.training = model, heads, False

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        decoder, weights = self.model.get_decoder(), []
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(decoder.config, "_attn_implementation_internal", "eager"))
            for layer in decoder.layers:
                stack.enter_context(layer.encoder_attn.register_forward_hook(lambda *call: weights.append(call[2][1])))
            decoder(
                input_ids=inputs["ids"],
                attention_mask=inputs["mask"],
                position_ids=inputs["positions"],
                encoder_hidden_states=inputs["states"].to(self.model.dtype),
                use_cache=False,
            )
        return torch.stack([weights[layer][:, head] for layer, head in self.heads], 1).float()
