"""A model that is kept in a GGUF file, or in several."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from pumice.errors import FileFormatError, LoweringError
from pumice.frontend.constants.deferred import Deferred
from pumice.integrations.gguf import reading
from pumice.integrations.gguf.architectures import ARCHITECTURES
from pumice.integrations.gguf.configuration import configuration
from pumice.integrations.gguf.tensors import Translation
from pumice.weights.recipes import Source, ancestry
from pumice.weights.references import Reference


class GgufFiles:
    def __init__(self, path: Path, sibling: Callable[[str], Path | None]) -> None:
        """`sibling` finds another file of the same folder."""
        self.name, self._sibling = str(path), sibling
        self._contents = contents = reading.read(path, sibling)
        if (kind := contents.metadata.get("general.type", "model")) != "model":
            raise FileFormatError(
                f"{path} holds no language model, but is of the type {kind!r}. Name the model's file."
            )
        if not isinstance(kind := contents.metadata.get("general.architecture"), str) or kind not in ARCHITECTURES:
            raise LoweringError(
                f"{path} has the architecture {kind!r}, which Pumice does not read from GGUF files. It reads "
                f"{', '.join(ARCHITECTURES)}. For others, give the model's name or folder, with quantize= if need be."
            )
        architecture = ARCHITECTURES[kind]
        self._translation = functools.cache(functools.partial(Translation, contents, architecture))
        try:
            self.config = configuration(self.name, contents, architecture)
        except KeyError as error:
            raise FileFormatError(f"{path} lacks {error}, which a {kind} model has. Convert it again.") from error
        except Exception as error:  # The library's validators have classes of their own.
            if isinstance(error, Warning):
                raise
            raise FileFormatError(f"{path} has settings that make no {kind} model: {error}") from error

    def packed_bytes(self, skeleton: Any) -> Mapping[str, int]:
        found = {}
        for key, recipe in self._translation(skeleton).recipes.items():
            if blocks := [x for x in ancestry([recipe]) if isinstance(x, Source) and x.dtype is torch.uint8]:
                stored, whole = sum(x.nbytes for x in blocks), sum(self._contents.tensors[x.name].numel for x in blocks)
                found[key] = stored * recipe.numel // max(whole, 1)
        return found

    def weights(self, skeleton: Any) -> tuple[Mapping[str, torch.Tensor], Mapping[str, Reference]]:
        translation, references = self._translation(skeleton), self._contents.references
        if unused := sorted(translation.unused):
            others = f" and {len(unused) - 3} more tensors" if len(unused) > 3 else ""
            raise LoweringError(
                f"{self.name} has {', '.join(unused[:3])}{others}, for which a {type(skeleton).__name__} with its "
                "settings has no place. Give the model's name or folder instead."
            )
        return {key: Deferred(x, references) for key, x in translation.recipes.items()}, references

    def finish(self, model: Any) -> None:
        metadata, settings = self._contents.metadata, model.generation_config
        ends = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
        if len(found := list(dict.fromkeys(x for x in ends if x is not None))) > 1:
            settings.eos_token_id = found
        if factors := self._contents.tensors.get("rope_freqs.weight"):  # Llama 3's scaling, worked out already.
            divisors = Deferred(factors, self._contents.references).read()
            for name, frequencies in model.named_buffers():
                if name.endswith("inv_freq"):
                    if divisors.shape != frequencies.shape:
                        raise FileFormatError(f"rope_freqs.weight in {self.name} does not suit the size of its heads.")
                    frequencies.div_(divisors)

    def tokenizer(self) -> Any:
        if self._contents.metadata.get("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
            raise FileFormatError(
                f"{self.name} has no tokenizer, so it can only be given token ids: use pumice.from_pretrained."
            )
        path = Path(self.name)
        if match := reading.PART.fullmatch(path.name):
            path = self._sibling(f"{match[1]}-00001-of-{match[3]}.gguf") or path
        try:
            return transformers.PreTrainedTokenizerFast(name_or_path=str(path.parent), gguf_file=path.name)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise FileFormatError(f"transformers cannot build the tokenizer of {self.name}: {error!r}") from error
