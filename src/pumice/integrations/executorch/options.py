"""The partitioner's options: those of `pumice.compile`, and what `VulkanPartitioner`'s come to."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from executorch.exir.backend.compile_spec_schema import CompileSpec

from pumice import _several
from pumice.errors import LoweringError, PumiceWarning
from pumice.frontend.aten.origins import spelled
from pumice.options import Options

_OWN = ("precision", "quantize", "keep_fp32", "targets", "storage", "tune", "device")
_PORTABLE = ("android15", "android")  # Every Vulkan 1.1 device runs the second, as it does a file of ET-VK's.
_EXTERNAL = "external_constants_max_data_bytes"
_ALWAYS = ("require_dynamic_shapes", "alias_buffer_mutations")  # What these ask for is done anyway.
_LIMITS = "limits come from `targets`"
_MEANINGLESS = {
    "texture_limits": _LIMITS,
    "small_texture_limits": _LIMITS,
    "buffer_limit": _LIMITS,
    "memory_layout_override": "the compiler chooses layouts",
    "skip_tag_memory_metadata": "the compiler chooses layouts",
    "skip_memory_planning": "memory is always planned",
    "downcast_64_bit": "int64 keeps its meaning on every device",
    "skip_bool_tensors": "bool tensors run on every device",
}


@dataclass(frozen=True)
class Settings:
    options: Options
    external_bytes: int | None = None  # If given, blobs go to .ptd files of at most this size.

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Settings":
        known = (*_OWN, "force_fp16", "storage_type_override", _EXTERNAL)
        for name in given:
            if name in _MEANINGLESS:
                warnings.warn(f"{name} has no effect in Pumice: {_MEANINGLESS[name]}.", PumiceWarning, stacklevel=3)
            elif name not in (*known, *_ALWAYS):
                raise LoweringError(f"PumicePartitioner has no option {name!r}. Its options are {', '.join(known)}.")
        own = {name: given[name] for name in _OWN if given.get(name) is not None}
        for theirs, name, value in _translated(given):
            if own.setdefault(name, value) != value:
                raise LoweringError(f"{theirs} means {name}={value!r}, but {name} is {own[name]!r}. Give only one.")
        external = given.get(_EXTERNAL)
        if external is not None and (type(external) is not int or external <= 0):
            raise LoweringError(f"{_EXTERNAL} is {external!r}. Give a positive number of bytes.")
        own["keep_fp32"] = tuple(map(spelled, _several(own.get("keep_fp32", ()))))
        own["targets"] = tuple(map(str, _several(own.get("targets", _PORTABLE))))
        return Settings(Options(**own, fallback="error"), external)

    @staticmethod
    def from_specs(specs: Sequence[CompileSpec]) -> "Settings":
        return Settings.of({spec.key: json.loads(spec.value) for spec in specs})

    def specs(self) -> list[CompileSpec]:
        values = {name: getattr(self.options, name) for name in _OWN} | {_EXTERNAL: self.external_bytes}
        return [CompileSpec(name, json.dumps(value).encode()) for name, value in values.items() if value is not None]


def _translated(given: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each of ET-VK's options that stands for one of ours, with that one's name and value."""
    found = [("force_fp16", "precision", "fp16")] if given.get("force_fp16") else []
    if (storage := given.get("storage_type_override")) is not None:
        kind = getattr(storage, "name", str(storage)).lower().partition("_")[0]  # As in VkStorageType.TEXTURE_3D.
        found += [] if kind == "default" else [("storage_type_override", "storage", kind)]
    return found
