"""A transformers model, and the programs that are made from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
import transformers
from torch.export import ExportedProgram

from pumice import collecting, progress
from pumice.compilations.modules import key_of_objects
from pumice.compiler import build_captured, build_described, decompositions
from pumice.frontend.capture import Captured
from pumice.frontend.export import traces
from pumice.frontend.variants import capture_with_variants
from pumice.options import Options
from pumice.runtime import Program
from pumice.weights.references import Reference

# Where a model came from, how it was loaded and how it samples are no part of its graphs.
_IGNORED = {"name_or_path", "_name_or_path", "_commit_hash", "_weight_conversions", "generation_config", "__doc__"}
_PLUMBING = ("transformers.utils", "huggingface_hub")  # Their globals differ from process to process.


class Traced(NamedTuple):
    """A method that is still to be exported, with the arguments of `pumice.compile`."""

    module: torch.nn.Module
    inputs: Any
    dynamic_shapes: Any = None


Method: TypeAlias = Traced | ExportedProgram | Captured


@dataclass(frozen=True, eq=False)
class Pretrained:
    model: Any  # A `PreTrainedModel` in evaluation mode.
    options: Options
    max_length: int | None = None
    references: Mapping[str, Reference] | None = None  # The files' tensors, if the model's weights are deferred.
    may_widen: bool = False  # The user left the precision to us.

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def generation_config(self) -> Any:
        return self.model.generation_config

    def widened(self) -> "Pretrained | None":
        """What to use once float16 has overflowed, unless the user asked for that."""
        if not self.may_widen or self.options.precision != "fp16":
            return None
        return replace(self, options=replace(self.options, precision="bf16"))

    def program(self, description: object, build: Callable[[], Mapping[str, Method]], **overrides: Any) -> Program:
        """`build` gives the methods by name. It is not called if the cache has the program.

        So what it makes must follow from the model and the `description`, which is plain data. `overrides` are options.
        """
        options = replace(self.options, **overrides)

        def capture() -> list[Captured]:
            with progress.task("Exporting"):
                table = decompositions(options)
                return [_captured(name, method, table) for name, method in build().items()]

        with progress.task("Compiling"), collecting.seldom():
            if self.references is None:
                binding = build_captured(capture(), options)
            else:
                binding = build_described(lambda: self._key(description), self.references, capture, options)
        with progress.task("Loading weights"):
            return Program(binding.bundle, options.device, lazy=options.targets != ("local",), source=binding.source)

    def _key(self, description: object) -> str:
        # A model finds these by name as it runs.
        tables = transformers.AttentionInterface(), transformers.AttentionMaskInterface()
        attention = [table.get(self.config._attn_implementation) for table in tables]
        objects = transformers.__version__, description, self.model, attention
        return key_of_objects(*objects, ignored=_IGNORED, versioned=_PLUMBING)


def _captured(name: str, method: Method, table: Mapping[Any, Callable[..., Any]]) -> Captured:
    if isinstance(method, Captured):
        return method
    (trace,) = (traces(*method) if isinstance(method, Traced) else traces(method, None, None)).values()
    return capture_with_variants(name, trace, table)
