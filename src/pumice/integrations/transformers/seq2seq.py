"""The model that users hold, where it has an encoder: a causal model, but for the source that each call attends to."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from transformers.generation import GenerateEncoderDecoderOutput
from transformers.modeling_outputs import Seq2SeqLMOutput

from pumice.errors import FileFormatError, InputError
from pumice.generation.attending import Attending, Form
from pumice.generation.decoder import Sequences
from pumice.generation.rules import Rule
from pumice.generation.settings import Settings
from pumice.integrations.transformers.bans import ruled, split_bans
from pumice.integrations.transformers.caches import History
from pumice.integrations.transformers.crossing import attending_of
from pumice.integrations.transformers.encoders import (
    Encoder,
    Source,
    decoder_arguments,
    encoder_output,
    typical_text,
)
from pumice.integrations.transformers.model import Generative, T, cache_field
from pumice.integrations.transformers.network import context_of
from pumice.integrations.transformers.pretrained import Pretrained
from pumice.plan.model import Overflow
from pumice.runtime import Program
from pumice.runtime.report import Report

_OF_SEQUENCES = ("decoder_input_ids", "decoder_attention_mask", "decoder_position_ids")
_NOT_FOR_ENCODERS = ("decoder_", "cross_attn", "output_", "labels", "use_cache", "logits_to_keep", "return_dict")


class EncoderDecoder(Generative):
    _RULES: ClassVar[Mapping[str, Rule]] = {}
    _counts_by_mask = False
    _decoder: Attending
    _source: Source | None = None  # Of the call that is under way.
    _is_generating = False

    def _compile(self, pretrained: Pretrained) -> None:
        """Where it cannot be told what the encoder takes, the first call compiles."""
        self.pretrained, self._encoder, self._decoders = pretrained, Encoder(pretrained), list[Attending]()
        if source := self._source or self._typical_source():
            self._choose_decoder(self._encoder.form_of(source))

    def _typical_source(self) -> Source | None:
        return typical_text(self.pretrained.model) if self.main_input_name == "input_ids" else None

    def _choose_decoder(self, form: Form, length: int | None = None) -> None:
        """For states of this form, whose length may be known by now."""
        actual = Form(length or form.length, form.width)
        if not (found := next((x for x in self._decoders if x.form.includes(actual)), None)):
            self._decoders.append(found := attending_of(self.pretrained, form, self._RULES))
        self._decoder = found

    # What Pumice adds

    @property
    def decoder(self) -> Any:
        """The library means one of the model's modules by this."""
        return self._modules.get("decoder")

    @property
    def programs(self) -> list[Program]:
        return [*self._encoder.compiled.programs, *(x.program for x in self._decoders)]

    @property
    def max_length(self) -> int:
        return context_of(self.pretrained)

    def report(self) -> Report:
        state = sum(program.report().state_bytes for program in self.programs)
        return replace(Report.together(self.programs), state_bytes=state)

    def reset(self) -> None:
        with self._lock:
            self._encoder.forget()
            for decoder in self._decoders:
                decoder.forget()

    def close(self) -> None:
        self._encoder.forget()
        super().close()

    def save(self, path: str | os.PathLike[str], **settings: Any) -> None:
        raise FileFormatError(
            f"{type(self).__name__} has an encoder, and a saved file generates only with a model that has none. To "
            "save its forward, load it with transformers, and give it to pumice.compile."
        )

    # What the library calls

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            was_generating, self._is_generating = self._is_generating, True
            try:
                return super().generate(*args, **kwargs)
            finally:
                self._is_generating = was_generating

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        return _EncoderModule(self.pretrained.model.get_encoder(*args, **kwargs), self._encode)

    def _encode(self, **given: Any) -> Any:
        self._refuse_others(given)
        source = self._source_among(given)
        with self._attending_to(source):
            states, visible = super()._soundly(lambda _: self._encoder(source)[0])
        output = encoder_output(states.torch().to(self.dtype), visible.torch().long())
        return output.to_tuple() if given.get("return_dict") is False else output

    def _prepare_text_encoder_decoder_kwargs_for_generation(
        self, inputs_tensor: Any, model_kwargs: dict[str, Any], model_input_name: str | None, *_: Any, **__: Any
    ) -> dict[str, Any]:
        given = {name: x for name, x in model_kwargs.items() if name != "input_ids"}  # Those would be the decoder's.
        given[model_input_name or self.main_input_name] = inputs_tensor
        return model_kwargs | {"encoder_outputs": self._source_among(given)}

    _prepare_encoder_decoder_kwargs_for_generation = _prepare_text_encoder_decoder_kwargs_for_generation

    def _expand_inputs_for_generation(
        self, expand_size: int = 1, is_encoder_decoder: bool = True, input_ids: Any = None, **given: Any
    ) -> Any:
        self._refuse_others({name: x for name, x in given.items() if name != self._cache_name})
        source = self._source_among(given)
        with self._attending_to(source):
            super()._soundly(lambda _: self._encoded(source))
        given.pop("encoder_outputs")
        input_ids, given = super()._expand_inputs_for_generation(expand_size=expand_size, input_ids=input_ids, **given)
        return input_ids, given | {"encoder_outputs": source.repeated(expand_size)}

    def prepare_inputs_for_generation(self, input_ids: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:
        """A family may count its decoder's positions here."""
        return super(Generative, self).prepare_inputs_for_generation(input_ids, **kwargs)

    def _forward(self, labels: Any = None, **given: Any) -> Any:
        self._refuse_others(given)
        source = self._source_among(given)
        own = {name: x for name, x in given.items() if not self._is_for_encoder(name)}
        with self._attending_to(source):
            if own.get("decoder_input_ids") is None:
                own |= self._implied(source, labels, given)
            output = super()._forward(**own | {"input_ids": own.pop("decoder_input_ids"), "return_dict": True})
            states = None if self._is_generating else self._encoder(source)[0].states.torch()[source.origins]
        logits, cache = output.logits, cache_field(Seq2SeqLMOutput)
        loss = None if labels is None else torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        output = Seq2SeqLMOutput(loss, logits, encoder_last_hidden_state=states, **{cache: output.get(cache)})
        return output.to_tuple() if given.get("return_dict") is False else output

    def _implied(self, source: Source, labels: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """The decoder's tokens, which each family makes in its own way from the labels or from the encoder's."""
        known = {"labels": labels, **{name: given.get(name) for name in ("input_ids", "decoder_attention_mask")}}
        states = torch.zeros(len(source.origins), 1, self._encoder.form_of(source).width, dtype=self.dtype)
        known = {name: x for name, x in known.items() if x is not None}
        found = decoder_arguments(self.pretrained.model, encoder_outputs=encoder_output(states), **known)
        if found.get("input_ids") is None:
            raise InputError(f"{type(self).__name__} needs decoder_input_ids or labels. To get tokens, call generate.")
        return {"decoder_input_ids": found["input_ids"], "decoder_attention_mask": found.get("attention_mask")}

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        if (positions := self._positions(input_ids, model_kwargs)) is not None:
            model_kwargs["decoder_position_ids"] = positions
        with self._attending_to(model_kwargs["encoder_outputs"]):
            return super()._sample(
                input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer, **model_kwargs
            )

    def _positions(self, ids: torch.Tensor, given: Mapping[str, Any]) -> Any:
        """As `generate` counts them, if not from zero."""
        own = {name: x for name in _OF_SEQUENCES[1:] if (x := given.get(name)) is not None}
        return self.prepare_inputs_for_generation(ids, **own).get("decoder_position_ids") if own else None

    def _settings(self, processors: Any, criteria: Any, config: Any, length: int) -> Settings | str:
        bans, rest = split_bans(processors)
        settings = super()._settings(rest, criteria, config, length)
        if isinstance(settings, str) or not bans:
            return settings
        return ruled(settings, bans, length, self._decoder.vocabulary)

    def _output(self, sequences: torch.Tensor, history: History | None) -> Any:
        cache = {cache_field(GenerateEncoderDecoderOutput): history}
        return GenerateEncoderDecoderOutput(sequences=sequences, **cache)

    # The source

    def _is_for_encoder(self, name: str) -> bool:
        return not name.startswith(_NOT_FOR_ENCODERS) and name != self._cache_name

    def _source_among(self, given: Mapping[str, Any]) -> Source:
        if isinstance(source := given.get("encoder_outputs"), Source):
            return source
        return Source.of(self.pretrained.model, {name: x for name, x in given.items() if self._is_for_encoder(name)})

    @contextlib.contextmanager
    def _attending_to(self, source: Source) -> Iterator[None]:
        """Calls nest, since a logits processor may call the model."""
        with self._lock:
            outer, self._source = self._source, source
            try:
                yield
            finally:
                self._source = outer

    def _encoded(self, source: Source) -> Any:
        """With the decoder for it chosen."""
        encoded, form = self._encoder(source)
        self._choose_decoder(form, encoded.states.shape[1])
        return encoded

    def _soundly(self, compute: Callable[[list[Overflow]], T]) -> T:
        def attending(overflows: list[Overflow]) -> T:
            assert self._source
            encoded = self._encoded(self._source)
            self._decoder.attend(encoded, self._source.origins)
            return compute(overflows)

        return super()._soundly(attending)

    def _refuse_others(self, given: Mapping[str, Any]) -> None:
        others = (name for name in given if not self._is_for_encoder(name) and name not in (*_OF_SEQUENCES, "labels"))
        super()._refuse_others({name: given[name] for name in others})

    def _sequences(self, ids: Any, given: Mapping[str, Any], past: Sequences | None) -> Sequences:
        own = {name.removeprefix("decoder_"): given.get(name) for name in _OF_SEQUENCES}
        sequences = super()._sequences(ids, own, past)
        assert self._source
        if sequences.rows != (rows := len(self._source.origins)):
            raise InputError(f"decoder_input_ids has {sequences.rows} rows, but the encoder was given {rows}.")
        return sequences


class _EncoderModule(torch.nn.Module):
    """What `get_encoder` gives. It runs on the device, and has the attributes of the library's."""

    def __init__(self, own: torch.nn.Module, encode: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_own=own, _encode=encode, training=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        names = inspect.signature(self._own.forward).parameters
        return self._encode(**dict(zip(names, args, strict=False)), **kwargs)
