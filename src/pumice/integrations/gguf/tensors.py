"""A GGUF file's tensors under a model's own names, and in its own layouts. Rows of blocks stay whole."""

import re
from typing import Any

import gguf
import torch
from transformers.pytorch_utils import Conv1D

from pumice.integrations.gguf.architectures import Architecture
from pumice.integrations.gguf.reading import Contents
from pumice.weights.recipes import Reads, Recipe, join, squeezed
from pumice.weights.steps import step

_EXPERTS = re.compile(r".*\.(\d+)\.\w+\.experts\.(gate_up|down)_proj(_bias)?")
_PROJECTION = re.compile(r"(blk\.\d+\.attn_)(q|k|v|qkv)(\.weight|\.bias)")


class Translation:
    def __init__(self, contents: Contents, architecture: Architecture, skeleton: Any) -> None:
        self._tensors, self._architecture, self._skeleton = contents.tensors, architecture, skeleton
        self._config = config = skeleton.config
        kind = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == contents.metadata["general.architecture"])
        self._names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
        self.unused = {name for name in contents.tensors if not name.startswith("rope_")}
        found = {key: self._recipe(key, tuple(x.shape)) for key, x in skeleton.state_dict().items()}
        self.recipes = {key: x for key, x in found.items() if x}

    def _take(self, name: str) -> Recipe | None:
        self.unused.discard(name)
        return self._tensors.get(name)

    def _recipe(self, key: str, shape: tuple[int, ...]) -> Recipe | None:
        """One of another shape is left for the caller to refuse."""
        owner = self._skeleton.get_submodule(key.rpartition(".")[0])
        if match := _EXPERTS.fullmatch(key):
            return self._experts(match[1], match[2], match[3], owner)
        spellings = key, key.removeprefix(f"{self._skeleton.base_model_prefix}.")
        if not (name := next(filter(None, (self._names.get_name(x, (".weight", ".bias")) for x in spellings)), None)):
            return None
        match = _PROJECTION.fullmatch(name)
        if not (
            found := self._projection(*match.groups()) if match else self._take(name) or self._take(f"{name}.weight")
        ):
            return None
        if self._architecture.shifted_norms and name.endswith("norm.weight"):
            found = _less_one(found)
        if isinstance(owner, Conv1D) and len(found.shape) == 2:
            found = found.permute((1, 0))
        return found.reshape(shape) if squeezed(found.shape) == squeezed(shape) else found

    def _projection(self, layer: str, part: str, suffix: str) -> Recipe | None:
        """A file may have queries, keys and values apart where the model has them together, or the other way round."""
        heads = self._config.num_attention_heads
        counts = dict(zip("qkv", (heads, *[getattr(self._config, "num_key_value_heads", heads)] * 2), strict=True))
        found = self._take(f"{layer}{part}{suffix}")
        if not found and part == "qkv":
            parts = [x for each in "qkv" if (x := self._take(f"{layer}{each}{suffix}"))]
            found = join([x.to(torch.float32) for x in parts]) if len(parts) == 3 else None
        elif not found and (whole := self._take(f"{layer}qkv{suffix}")):
            size = whole.shape[0] // sum(counts.values())
            start = size * sum(counts[each] for each in "qkv"[: "qkv".index(part)])
            found = whole.slice(0, start, start + size * counts[part])
        if found and self._architecture.paired_rotation and part in ("q", "k"):
            return _swapped_rows(found, (counts[part], found.shape[0] // counts[part] // 2, 2), (0, 2, 1))
        if found and self._architecture.grouped_heads and part == "qkv":
            return _swapped_rows(found, (3, heads, found.shape[0] // heads // 3), (1, 0, 2))
        return found

    def _experts(self, layer: str, part: str, bias: str | None, owner: Any) -> Recipe | None:
        """A file has a stack of matrices for each projection, with a row for each output."""
        suffix = "bias" if bias else "weight"
        if not (found := self._take(f"blk.{layer}.ffn_{part}_exps.{suffix}")):
            parts = [x for each in part.split("_") if (x := self._stack(layer, each, suffix))]
            if len(parts) != len(part.split("_")) or len({x.shape for x in parts}) > 1:
                return None
            count, rows, *rest = parts[0].shape
            axis = 1 if getattr(owner, "is_concatenated", True) else 2  # Otherwise gates and values alternate.
            apart = (count, 1, rows, *rest) if axis == 1 else (count, rows, 1, *rest)
            found = join([x.to(torch.float32).reshape(apart) for x in parts], axis)
            found = found.reshape((count, len(parts) * rows, *rest))
        return found.permute((0, 2, 1)) if getattr(owner, "is_transposed", False) and not bias else found

    def _stack(self, layer: str, part: str, suffix: str) -> Recipe | None:
        """Early files have each expert apart."""
        if found := self._take(f"blk.{layer}.ffn_{part}_exps.{suffix}"):
            return found
        each: list[Recipe] = []
        while found := self._take(f"blk.{layer}.ffn_{part}.{len(each)}.{suffix}"):
            each.append(found.to(torch.float32).reshape((1, *found.shape)))
        return join(each) if len({x.shape for x in each}) == 1 else None


def _swapped_rows(x: Recipe, counts: tuple[int, int, int], order: tuple[int, int, int]) -> Recipe:
    if counts[0] * counts[1] * counts[2] != x.shape[0]:
        return x
    return x.reshape((*counts, *x.shape[1:])).permute((*order, *range(3, len(x.shape) + 2))).reshape(x.shape)


@step(Reads.ELEMENTS)
def _less_one(scale: torch.Tensor) -> torch.Tensor:
    return scale.float() - 1
