"""A model as `save_pretrained` writes it, in a folder or on the Hugging Face Hub."""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
import transformers

from pumice.errors import FileFormatError, LoweringError
from pumice.frontend.constants.deferred import stored
from pumice.plan.foreign import FileKind, kind_of
from pumice.weights.files import read_pickled, read_safetensors
from pumice.weights.references import Reference

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TOLD = (FileKind.POINTER, FileKind.EMPTY, FileKind.PUMICE, FileKind.PT2, FileKind.PTE)
_NOT_GGUF = "not a GGUF file. Give one, or the folder that has a model's config.json and its weights."


def fetched(source: str, name: str) -> Path | None:
    """A file of a folder, or of a repository, which is downloaded once. None if it has no such file."""
    if os.path.isdir(source):
        return Path(source, name) if Path(source, name).is_file() else None
    try:
        return Path(hub.hf_hub_download(source, name))
    except hub.errors.EntryNotFoundError as error:
        is_unreachable = isinstance(error, hub.errors.LocalEntryNotFoundError)
        if not is_unreachable or hub.try_to_load_from_cache(source, "config.json"):
            return None
        reason = "the Hugging Face Hub cannot be reached"
    except hub.errors.HFValidationError:
        raise FileFormatError(f"{source} does not exist. Check the path.") from None
    except hub.errors.GatedRepoError:
        reason = "the Hugging Face Hub wants you to accept its licence, and to run `hf auth login`"
    except OSError as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        reason = "the Hugging Face Hub has no such model that you may read" if status in (401, 403, 404) else str(error)
    raise FileFormatError(f"{source} is no file or folder here, and {reason}. Check the name.")


def find_gguf(source: str) -> tuple[Path, Callable[[str], Path | None]] | None:
    """The GGUF file that a source means, if any, and a way to find those beside it."""
    path = Path(source)
    if path.is_dir():
        # Neither a vision tower nor the later parts of a split model are models.
        files = [x for x in sorted(path.glob("*.gguf")) if not re.search(r"^mmproj|-(?!00001)\d{5}-of-", x.name)]
        if len(files) != 1 or (path / "config.json").exists():
            return None
        path = files[0]
    if path.exists():
        if (kind := kind_of(path)) is not FileKind.GGUF:
            raise FileFormatError(f"{path} is {kind.value if kind in _TOLD else _NOT_GGUF}")
        return path, functools.partial(fetched, str(path.parent))
    if path.suffix.lower() != ".gguf":
        return None
    if len(path.parts) < 3 or os.path.exists(path.parts[0]):
        raise FileFormatError(f"{source} does not exist. Check the path. On the Hub, it is OWNER/MODEL/FILE.gguf.")
    repository, folders = "/".join(path.parts[:2]), path.parts[2:-1]

    def sibling(name: str) -> Path | None:
        return fetched(repository, "/".join((*folders, name)))

    if not (found := sibling(path.name)):
        raise FileFormatError(f"{source} does not exist, and {repository} on the Hub has no such file. Check the name.")
    return found, sibling


def _json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise FileFormatError(f"Cannot read {path} as JSON ({error}). Download it again.") from None
    if not isinstance(found, dict):
        raise FileFormatError(f"{path} holds a {type(found).__name__}, and no settings. Download it again.")
    return found


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        path = fetched(name, "config.json")
        if fetched(name, "adapter_config.json"):
            raise FileFormatError(
                f"{name} is a PEFT adapter. Merge it into its model with merge_and_unload and save that, or load both "
                "with transformers and give them to pumice.optimize."
            )
        if not path:
            raise FileFormatError(
                f"{name} has no config.json. Give a folder that save_pretrained wrote, or name a GGUF file in it, as "
                f"in {name.rstrip('/')}/model.gguf."
            )
        self._settings = _json(path)
        if (kind := self._settings.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise LoweringError(
                f"{name} has the architecture {kind!r}, which transformers {transformers.__version__} does not know. "
                "Upgrade that. If the model brings its own code, load it yourself, and give it to pumice.optimize."
            )
        try:
            self.config = transformers.AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
        except Exception as error:  # Its validators have classes of their own.
            raise FileFormatError(f"{path} has settings that transformers refuses: {error}") from error

    def packed_bytes(self, skeleton: Any) -> Mapping[str, int]:
        return {}

    def weights(self, skeleton: Any) -> tuple[Mapping[str, torch.Tensor], Mapping[str, Reference]]:
        names = filter(None, (self._settings.get("transformers_weights"), *_WEIGHTS))
        if not (first := next(filter(None, (fetched(self.name, name) for name in names)), None)):
            raise FileFormatError(f"{self.name} has no weights: none of {', '.join(_WEIGHTS)}. Download it again.")
        references: dict[str, Reference] = {}
        for path in self._shards(first) if first.suffix == ".json" else [first]:
            if (kind := kind_of(path)) in (FileKind.POINTER, FileKind.EMPTY):
                raise FileFormatError(f"{path} is {kind.value}")
            references |= read_safetensors(path, stamped=True) if path.suffix == ".safetensors" else read_pickled(path)
        return stored(references), references

    def _shards(self, index: Path) -> list[Path]:
        paths = []
        for name in sorted(set(_json(index).get("weight_map", {}).values())):
            if not (path := fetched(self.name, name)):
                raise FileFormatError(f"{self.name} lacks {name}, which {index.name} lists. Download it again.")
            paths.append(path)
        return paths

    def finish(self, model: Any) -> None:
        if path := fetched(self.name, "generation_config.json"):
            try:
                model.generation_config = transformers.GenerationConfig.from_dict(_json(path))
            except (ValueError, TypeError) as error:
                raise FileFormatError(f"{path} has settings that transformers refuses: {error}") from error
        else:  # Older models keep these among their other settings.
            model.generation_config = transformers.GenerationConfig.from_model_config(dict(self._settings))

    def tokenizer(self) -> Any:
        try:
            found = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise FileFormatError(f"{self.name} has no tokenizer that can be read: {error}") from error
        if len(found) <= len(found.added_tokens_decoder):  # With no files, the library makes an empty one.
            raise FileFormatError(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
        return found
