"""Turns whatever the user gave into exported programs, one for each method."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from pumice.errors import FileFormatError, LoweringError, PumiceWarning
from pumice.frontend.tracing.functions import as_module
from pumice.frontend.tracing.tracer import Trace, Tracer
from pumice.plan.foreign import FileKind, require_kind


def traces(source: object, example_inputs: Any, dynamic_shapes: Any) -> dict[str, Trace]:
    if callable(source) and not isinstance(source, ExportedProgram | type):
        return {"forward": _trace(source, example_inputs, dynamic_shapes)}
    if dynamic_shapes not in (None, False):
        raise LoweringError(
            "dynamic_shapes needs an nn.Module or a function. This source is already exported, with its own shapes."
        )
    return {name: Trace(program) for name, program in _already_exported(source).items()}


def _already_exported(source: object) -> dict[str, ExportedProgram]:
    if isinstance(source, ExportedProgram):
        return {"forward": source}
    if isinstance(source, str | os.PathLike):
        return _read(Path(source))
    if isinstance(source, Mapping) and source:
        for name, program in source.items():
            if not isinstance(name, str) or not isinstance(program, ExportedProgram):
                raise LoweringError(
                    f"method {name!r} is a {type(program).__name__}. Methods are named by strings, and made with "
                    "torch.export.export."
                )
        return dict(source)
    raise LoweringError(
        f"cannot compile a {type(source).__name__}. Give an nn.Module, a function, an ExportedProgram, a non-empty "
        "dict of those by method name, or the path of a .pt2 or .pte file."
    )


def _trace(source: Callable[..., Any], example_inputs: Any, dynamic_shapes: Any) -> Trace:
    module = source if isinstance(source, torch.nn.Module) else as_module(source)
    name = type(module).__name__
    if example_inputs is None:
        kind, spelled = ("module", f"{name}()") if module is source else ("function", name)
        raise LoweringError(f"compiling a {kind} needs example inputs, as in pumice.compile({spelled}, (x,)).")
    # A module that export made, as PT2E's are, has its mode traced in. It always claims training, and refuses eval().
    if module.training and not isinstance(module, torch.fx.GraphModule):
        subject = name if module is source else f"A module that {name} uses"
        warnings.warn(
            f"{subject} is in training mode, so dropout and batch statistics are compiled in. Call .eval() first.",
            PumiceWarning,
            stacklevel=5,
        )
    return Tracer(module).first(example_inputs, dynamic_shapes)


def _read(path: Path) -> dict[str, ExportedProgram]:
    if require_kind(path, FileKind.PT2, FileKind.PTE) is FileKind.PTE:
        from pumice.frontend import pte

        return pte.load(path)
    try:
        with path.open("rb") as file:
            return {"forward": torch.export.load(file)}
    except Exception as error:
        raise FileFormatError(
            f"PyTorch {torch.__version__} cannot read {path} ({error}). Write it again with torch.export.save."
        ) from error
