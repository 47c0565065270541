"""From a name, a folder or a GGUF file to a model whose weights are still on the disk.

The library's own loader renames, converts and ties the tensors. They are deferred, so what it does becomes recipes.
"""

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
import transformers

from pumice import collecting
from pumice.errors import FileFormatError, InputError, LoweringError
from pumice.integrations import requiring
from pumice.integrations.transformers.fitting import require_room
from pumice.integrations.transformers.pretrained import Pretrained
from pumice.integrations.transformers.repositories import Repository, find_gguf
from pumice.options import Options
from pumice.vulkan import open_device
from pumice.weights.references import Reference


class Files(Protocol):
    """Where a model is kept."""

    name: str
    config: Any

    def packed_bytes(self, skeleton: Any) -> Mapping[str, int]:
        """What each parameter that is quantized already takes on a device. `skeleton` is the model, on "meta"."""

    def weights(self, skeleton: Any) -> tuple[Mapping[str, torch.Tensor], Mapping[str, Reference]]:
        """A state dict of deferred tensors, and what they are made from."""

    def finish(self, model: Any) -> None:
        """Gives it what no state dict holds, such as its settings for generating."""

    def tokenizer(self) -> Any: ...


def find(source: str | os.PathLike[str]) -> Files:
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"from_pretrained takes a model's name, a folder or a GGUF file, not a {type(source).__name__}. "
            "Give a model that is in memory to pumice.optimize."
        )
    name = os.path.expanduser(source)
    with quiet():
        if not (found := find_gguf(name)):
            return Repository(name)
        with requiring("Reading a GGUF file"):
            from pumice.integrations.gguf.files import GgufFiles
        return GgufFiles(*found)


def load(files: Files, options: Options, max_length: int | None = None) -> Pretrained:
    if max_length is not None and (type(max_length) is not int or max_length < 1):
        raise InputError(f"max_length is {max_length!r}. Give a positive number of tokens, or leave it out.")
    if options.dynamic_shapes is not None:
        raise LoweringError("from_pretrained takes no dynamic_shapes: any batch and any length up to max_length work.")
    with quiet(), collecting.seldom():
        cls, config = _class_of(files)
        skeleton = _skeleton(cls, config, files.name)
        chosen = options if options.precision else _in_halves(options, skeleton)
        if options.targets == ("local",):
            require_room(files.name, skeleton, files.packed_bytes(skeleton), chosen, open_device(options.device))
        state, references = files.weights(skeleton)
        model, outcome = cls.from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            dtype=torch.float32,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        _require_all(files.name, type(model).__name__, _without_pooler(model, outcome))
        model.name_or_path = model.config.name_or_path = files.name
        files.finish(model.requires_grad_(False))
    return Pretrained(model, chosen, max_length, references, may_widen=not options.precision)


def _class_of(files: Files) -> tuple[Any, Any]:
    config, kind = files.config, type(files.config)
    if scheme := getattr(config, "quantization_config", None):
        method = scheme.get("quant_method", "a library") if isinstance(scheme, dict) else scheme.quant_method
        raise LoweringError(
            f"{files.name} was quantized with {method}, which Pumice does not read. Use a GGUF file of the model, or "
            'its original checkpoint with quantize="int4".'
        )
    tables = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    if config.is_encoder_decoder:
        tables = [transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING]
        tables.append(transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    elif not getattr(config, "is_decoder", True) and kind in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        tables = []
    cls = next((table[kind] for table in tables if kind in table), None)
    if cls is None:
        raise LoweringError(
            f"{files.name} is a {config.model_type} model, which does not generate text. Load it with transformers, "
            "and give it to pumice.optimize."
        )
    return cls, config if isinstance(config, cls.config_class) else config.get_text_config()


def _skeleton(cls: Any, config: Any, name: str) -> Any:
    try:
        with torch.device("meta"):
            return cls(copy.deepcopy(config))
    except (ValueError, TypeError, KeyError, ArithmeticError, RuntimeError, AssertionError) as error:
        raise FileFormatError(
            f"The settings of {name} make no {cls.__name__}: {error!r}. Download it again."
        ) from error


def _in_halves(options: Options, skeleton: Any) -> Options:
    """Float16 has three more bits than bfloat16, and is never slower. Kernels report it if a value overflows."""
    named = {*(skeleton._keep_in_fp32_modules or ()), *(skeleton._keep_in_fp32_modules_strict or ())}
    return replace(options, precision="fp16", keep_fp32=(*options.keep_fp32, *sorted(named)))


def _without_pooler(model: Any, outcome: Mapping[str, Any]) -> Mapping[str, Any]:
    """An encoder that also serves classifiers has one. No decoder reads its result, so checkpoints may leave it out."""
    unused = {key for key in outcome["missing_keys"] if key.startswith("encoder.pooler.")}
    if unused:
        model.encoder.pooler = None
    return {**outcome, "missing_keys": set(outcome["missing_keys"]) - unused}


def _require_all(name: str, cls: str, outcome: Mapping[str, Any]) -> None:
    """The library would go on with random numbers in their place."""
    for key, found, wanted in sorted(outcome["mismatched_keys"]):
        raise FileFormatError(
            f"{key} has the shape {list(found)} in {name}, whose settings call for {list(wanted)}. The weights and the "
            "settings are not of one model."
        )
    if missing := sorted(outcome["missing_keys"]):
        others = f" and {len(missing) - 3} more tensors" if len(missing) > 3 else ""
        raise FileFormatError(
            f"{name} lacks {', '.join(missing[:3])}{others}, which a {cls} needs. It is incomplete, or was not trained "
            "to generate."
        )


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The library reports on weights that it has not read, and on faults that become errors here."""
    log = transformers.logging
    verbosity, hook = log.get_verbosity(), log.set_tqdm_hook(_without_bar)
    log.set_verbosity_error()
    try:
        yield
    finally:
        log.set_verbosity(verbosity)
        log.set_tqdm_hook(hook)


def _without_bar(make: Any, args: Any, kwargs: Any) -> Any:
    return make(*args, **kwargs | {"disable": True})
