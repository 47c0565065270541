"""Turns whatever the user gave into exported programs, one for each method."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from pumice.errors import FileFormatError, LoweringError, PumiceWarning
from pumice.frontend.predictions import corrected_predictions
from pumice.frontend.recurrent import layers_kept_whole


def exported_programs(source: object, example_inputs: Any, dynamic_shapes: Any) -> dict[str, ExportedProgram]:
    if isinstance(source, torch.nn.Module):
        return {"forward": _export(source, example_inputs, dynamic_shapes)}
    if dynamic_shapes is not None:
        raise LoweringError("dynamic_shapes needs an nn.Module. This source is already exported, with its own shapes.")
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


def _export(module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any) -> ExportedProgram:
    name = type(module).__name__
    if example_inputs is None:
        raise LoweringError(f"compiling a module needs example inputs, as in pumice.compile({name}(), (x,)).")
    # A module that export made, as PT2E's are, has its mode traced in. It always claims training, and refuses eval().
    if module.training and not isinstance(module, torch.fx.GraphModule):
        warnings.warn(
            f"{name} is in training mode, so dropout and batch statistics are compiled in. Call .eval() first.",
            PumiceWarning,
            stacklevel=4,
        )
    # Fresh copies: export would take two arguments that share memory for one, and may mutate what it is given.
    examples = pytree.tree_map_only((torch.Tensor, np.ndarray), _fresh, example_inputs)
    if isinstance(examples, Mapping):
        args, kwargs = (), dict(examples)
    else:
        args, kwargs = tuple(examples) if isinstance(examples, tuple | list) else (examples,), {}
    try:
        with layers_kept_whole(), corrected_predictions():
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise LoweringError(f"torch.export could not capture {name}. {type(error).__name__}: {error}") from error


def _fresh(example: Any) -> torch.Tensor:
    if isinstance(example, np.ndarray):
        return torch.from_numpy(np.array(example, example.dtype.newbyteorder("="), order="C"))
    copy: torch.Tensor = example.detach().clone()
    return copy


def _read(path: Path) -> dict[str, ExportedProgram]:
    if not path.is_file():
        raise FileFormatError(f"{path} is not a file.")
    if path.suffix.lower() == ".pte":
        from pumice.frontend import pte

        return pte.load(path)
    if path.suffix.lower() != ".pt2":
        advice = "Open it with pumice.load." if path.suffix == ".pumice" else "Save it with torch.export.save."
        raise FileFormatError(f"{path} is neither a .pt2 nor a .pte file. {advice}")
    try:
        with path.open("rb") as file:
            return {"forward": torch.export.load(file)}
    except Exception as error:
        raise FileFormatError(
            f"PyTorch {torch.__version__} cannot read {path} ({error}). Write it again with torch.export.save."
        ) from error
