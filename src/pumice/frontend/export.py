"""Turns whatever the user gave into exported programs, one for each method."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from pumice.errors import FileFormatError, LoweringError, PumiceWarning
from pumice.frontend.tracing.tracer import Trace, Tracer
from pumice.plan.foreign import FileKind, require_kind


def traces(source: object, example_inputs: Any, dynamic_shapes: Any) -> dict[str, Trace]:
    if isinstance(source, torch.nn.Module):
        return {"forward": _trace(source, example_inputs, dynamic_shapes)}
    if dynamic_shapes is not None:
        raise LoweringError("dynamic_shapes needs an nn.Module. This source is already exported, with its own shapes.")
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
        f"cannot compile a {type(source).__name__}. Give an nn.Module, an ExportedProgram, a non-empty dict of them "
        "by method name, or the path of a .pt2 or .pte file."
    )


def _trace(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any) -> Trace:
    name = type(module).__name__
    if example_inputs is None:
        raise LoweringError(f"compiling a module needs example inputs, as in pumice.compile({name}(), (x,)).")
    # A module that export made, as PT2E's are, has its mode traced in. It always claims training, and refuses eval().
    if module.training and not isinstance(module, torch.fx.GraphModule):
        warnings.warn(
            f"{name} is in training mode, so dropout and batch statistics are compiled in. Call .eval() first.",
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
