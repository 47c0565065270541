"""The model that users hold: the library's own class, with `forward` and the sampling loop on the device.

So `generate` reads its arguments as it always does, and any way of decoding that is not replaced here drives `forward`.
"""

import copy
import functools
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from pumice.errors import FileFormatError, PumiceError, PumiceWarning
from pumice.generation.decoder import Decoder, Sequences
from pumice.generation.saving import save
from pumice.generation.settings import Settings
from pumice.integrations.transformers.caches import History, cache_argument
from pumice.integrations.transformers.inputs import UnsupportedArgument, check_ids, refuse_others, sequences_of
from pumice.integrations.transformers.network import decoder_of
from pumice.integrations.transformers.pretrained import Pretrained
from pumice.integrations.transformers.processors import left_to_host, on_device
from pumice.integrations.transformers.transcript import Transcript
from pumice.plan.model import Overflow
from pumice.runtime import Program
from pumice.runtime.overflow import overflows_noted
from pumice.runtime.report import Report

T = TypeVar("T")


def generative(pretrained: Pretrained) -> Any:
    """Compiles now. The source is left as it is, and shares its configuration with the result."""
    if not pretrained.config.is_encoder_decoder:
        return Generative.of(pretrained)
    from pumice.integrations.transformers.seq2seq import EncoderDecoder
    from pumice.integrations.transformers.whisper import Whisper, is_whisper

    return (Whisper if is_whisper(pretrained.model) else EncoderDecoder).of(pretrained)


class Generative(transformers.GenerationMixin):  # type: ignore[misc]
    """Comes before the model's own class."""

    pretrained: Pretrained
    _decoder: Decoder

    @classmethod
    def of(cls, pretrained: Pretrained) -> Any:
        model = copy.copy(pretrained.model)
        for name in ("forward", "generate"):
            vars(model).pop(name, None)
        bases: Any = cls, type(model)
        model.__class__ = _mixed(*bases)
        vars(model).update(_lock=threading.RLock(), _cache_name=cache_argument(pretrained.model))
        model._compile(pretrained)
        return model

    def _compile(self, pretrained: Pretrained) -> None:
        self.pretrained, self._decoder = pretrained, decoder_of(pretrained)

    # What Pumice adds

    @property
    def decoder(self) -> Any:
        return self._decoder

    @property
    def programs(self) -> list[Program]:
        return [self._decoder.program]

    @property
    def max_length(self) -> int:
        """The most tokens that a sequence can have."""
        return self._decoder.context

    def report(self) -> Report:
        return self._decoder.program.report()

    def reset(self) -> None:
        """Forgets what the cache holds, so that the next call reuses none of it."""
        self._decoder.forget()

    def close(self) -> None:
        """Frees the device's memory now, as collection would later."""
        for program in self.programs:
            program.close()

    def save(self, path: str | os.PathLike[str], **settings: Any) -> None:
        """Writes a file from which `pumice-run` generates, by `generation_config` and these arguments of `generate`."""

        def write(
            _: Any, ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **__: Any
        ) -> Any:
            found = on_device(logits_processor, stopping_criteria, generation_config, ids.shape[1])
            if (generation_config.num_beams or 1) > 1 or isinstance(found, str):
                raise FileFormatError(
                    f"A saved file cannot generate with {found if isinstance(found, str) else 'num_beams'}, which runs "
                    "on the host. Turn it off in generation_config, or by an argument of save."
                )
            if left := ", ".join(type(x).__name__ for x in left_to_host(stopping_criteria)[0]):
                warnings.warn(f"The saved file leaves out {left}, which needs Python.", PumiceWarning, stacklevel=2)
            found = replace(found, least_length=0) if generation_config.min_new_tokens else found
            pad = generation_config._pad_token_tensor
            save(self._decoder, found, 0 if pad is None else int(pad), path)
            return ids

        prompt = torch.zeros(1, 1, dtype=torch.int64)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using the model-agnostic default|Unfeasible length")
            self.generate(prompt, attention_mask=torch.ones_like(prompt), custom_generate=write, **settings)

    # What the library calls

    def load_state_dict(self, *_: Any, **__: Any) -> Any:
        raise PumiceError("The weights are on the device already. Save the others, and give them to from_pretrained.")

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], *_: Any, **__: Any) -> Any:
        """For `to`, `half` and the like."""
        if convert(probe := torch.empty(0)) is not probe:
            message = "The model stays as it is, on its Vulkan device. from_pretrained takes `device` and `precision`."
            warnings.warn(message, PumiceWarning, stacklevel=4)
        return self

    @property
    def device(self) -> torch.device:
        """Where its arguments and results are."""
        return torch.device("cpu")

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._is_cut = False
            result = super().generate(*args, **kwargs)
            if (
                self._is_cut
                and (result["sequences"] if isinstance(result, dict) else result).shape[-1] >= self.max_length
            ):
                message = f"Generation stopped at {self.max_length:,} tokens, which is all the model's context."
                warnings.warn(message, PumiceWarning, stacklevel=2)
            return result

    def generate_batch(self, *_: Any, **__: Any) -> Any:
        raise UnsupportedArgument("Pumice has no paged cache. Give generate a padded batch.")

    def _prepare_model_inputs(self, *given: Any) -> Any:
        inputs, name, model_kwargs = super()._prepare_model_inputs(*given)
        if name == "input_ids":
            check_ids(inputs)
        return inputs, name, model_kwargs

    def _validate_generated_length(self, generation_config: Any, input_ids_length: int, *others: Any) -> None:
        self._decoder.require_room(input_ids_length + 1)
        super()._validate_generated_length(generation_config, input_ids_length, *others)
        self._is_cut = generation_config.max_length > self.max_length
        generation_config.max_length = min(generation_config.max_length, self.max_length)

    def _prepare_cache_for_generation(self, generation_config: Any, model_kwargs: dict[str, Any], *_: Any) -> None:
        if (kind := generation_config.cache_implementation) not in (None, "dynamic", "static", "hybrid"):
            warnings.warn(
                f"cache_implementation={kind!r} has no effect: Pumice keeps its own cache.", PumiceWarning, stacklevel=5
            )
        given = model_kwargs.get(self._cache_name)
        if given is None or not (isinstance(given, History) or given.get_seq_length()):
            model_kwargs.pop(self._cache_name, None)  # Beams would try to reorder even None.
            model_kwargs.update({self._cache_name: History()} if generation_config.use_cache else {})
        self._refuse_others(model_kwargs)

    def prepare_inputs_for_generation(self, input_ids: Any, inputs_embeds: Any = None, **kwargs: Any) -> Any:
        """What a family adds to this is about its own cache."""
        return transformers.GenerationMixin.prepare_inputs_for_generation(self, input_ids, **kwargs)

    def _forward(self, labels: Any = None, **given: Any) -> Any:
        self._refuse_others(given)
        history, scored = given.get(self._cache_name), given.get("logits_to_keep", 0)
        sequences = self._sequences(given.get("input_ids"), given, None if history is None else history.sequences)
        new = given["input_ids"].shape[1]
        last = min(scored, new) if isinstance(scored, int) and scored else new
        compute = lambda _: self._decoder.logits(sequences, last, continues=sequences.length > new)  # noqa: E731
        logits = torch.from_numpy(self._soundly(compute))
        logits = logits if isinstance(scored, int) else logits[:, scored]
        if history is None and given.get("use_cache") is not False:
            history = History()
        if history is not None:
            history.sequences = sequences
        loss = None if labels is None else self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1])
        output = CausalLMOutputWithPast(loss=loss, logits=logits, **{cache_field(CausalLMOutputWithPast): history})
        return output.to_tuple() if given.get("return_dict") is False else output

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
        config, history = generation_config, model_kwargs.get(self._cache_name)
        settings = self._settings(logits_processor, stopping_criteria, config, input_ids.shape[1])
        wants_logits = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        if isinstance(settings, str) or wants_logits or synced_gpus or not _begins_with(input_ids, history):
            return super()._sample(
                input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **model_kwargs
            )
        if settings.draws:
            settings = replace(settings, seed=int(torch.randint(1 << 62, (), device="cpu")))
        prompt = self._sequences(input_ids, model_kwargs, None)
        transcript = Transcript(prompt, logits_processor, stopping_criteria, config, streamer, self.max_length)
        while not transcript.has_ended:
            self._soundly(functools.partial(self._go_on, transcript, settings))
        if streamer is not None:
            streamer.end()
        if history is not None:
            history.sequences = transcript.sequences[:, :-1]
        if not config.return_dict_in_generate:
            return transcript.ids.contiguous()
        return self._output(transcript.ids.contiguous(), history)

    def _settings(self, processors: Any, criteria: Any, config: Any, length: int) -> Settings | str:
        return on_device(processors, criteria, config, length)

    def _output(self, sequences: torch.Tensor, history: History | None) -> Any:
        return GenerateDecoderOnlyOutput(sequences=sequences, **{cache_field(GenerateDecoderOnlyOutput): history})

    def _go_on(self, transcript: Transcript, settings: Settings, overflows: list[Overflow]) -> None:
        transcript.run(self._decoder, settings, lambda: not overflows)

    def _soundly(self, compute: Callable[[list[Overflow]], T]) -> T:
        """If float16 overflows, and the user did not ask for it, this is done again in bfloat16."""
        with self._lock:
            if wider := self.pretrained.widened():
                with overflows_noted() as overflows:
                    result = compute(overflows)
                if not overflows:
                    return result
                message = f"{overflows[0].origin} overflows float16, so the model goes on in bfloat16."
                warnings.warn(f'{message} To start so, pass precision="bf16".', PumiceWarning, stacklevel=2)
                self.close()
                self._compile(wider)
            return compute([])

    def _refuse_others(self, given: Mapping[str, Any]) -> None:
        refuse_others(given, self._cache_name)

    def _sequences(self, ids: Any, given: Mapping[str, Any], past: Sequences | None) -> Sequences:
        return sequences_of(ids, given, past, counts_by_mask=self._counts_by_mask)

    @functools.cached_property
    def _counts_by_mask(self) -> bool:
        """Whether the model's own positions skip padding, where it is given none."""
        tables = (x for x in self.modules() if isinstance(x, torch.nn.Embedding))
        return any("attention_mask" in inspect.signature(x.forward).parameters for x in tables)


@functools.cache
def _mixed(mixin: type, own: Any) -> type:
    """The library decides much by the name of a model's class, and by the signature of its `forward`."""
    signature = inspect.signature(own.forward)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "past_key_values" in kwargs:
            kwargs[self._cache_name] = kwargs.pop("past_key_values")
        return self._forward(**dict(zip(list(signature.parameters)[1:], args, strict=False)), **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return type(own.__name__, (mixin, own), {"forward": forward, "__module__": own.__module__})


def cache_field(output: Any) -> str:
    return "cache" if "cache" in output.__dataclass_fields__ else "past_key_values"


def _begins_with(ids: torch.Tensor, history: History | None) -> bool:
    past = history.sequences if history is not None else None
    return past is None or np.array_equal(ids[:, : past.length].cpu().numpy(), past.tokens)
