"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


class Precisions(StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"


class Quantizations(StrEnum):
    int8 = "int8"
    int4 = "int4"


class Fallbacks(StrEnum):
    host = "host"
    error = "error"


class Storages(StrEnum):
    buffer = "buffer"
    texture = "texture"


Model = Annotated[Path, Argument(help="A .pumice, .pt2 or .pte file.")]
Source = Annotated[Path, Argument(help="A .pt2 file from torch.export.save, or an ExecuTorch .pte file.")]
Inputs = Annotated[list[str] | None, Argument(help=".npy, .npz or safetensors files, in order or as NAME=FILE.")]
MethodName = Annotated[str | None, Option("--method", "-m", help="Which method, if there are several.")]
Device = Annotated[str | None, Option(help="An index or part of a name from `pumice devices`.")]
Sizes = Annotated[list[str] | None, Option("--size", metavar="NAME=N", help="The value of a dynamic size.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

_COMPILING = "Compiling a .pt2 or .pte file"
Precision = Annotated[Precisions | None, Option(help="By default, the model's own.", rich_help_panel=_COMPILING)]
Quantize = Annotated[Quantizations | None, Option(help="Weights of linear layers.", rich_help_panel=_COMPILING)]
Tune = Annotated[bool, Option("--tune", help="Time candidate kernels on the device.", rich_help_panel=_COMPILING)]
Storage = Annotated[Storages | None, Option(help="By default, buffer.", rich_help_panel=_COMPILING)]
Fallback = Annotated[Fallbacks | None, Option(help="For what the GPU cannot run.", rich_help_panel=_COMPILING)]
KeepFp32 = Annotated[
    list[str] | None, Option("--keep-fp32", help="A module or operator that stays fp32.", rich_help_panel=_COMPILING)
]
HostOps = Annotated[
    list[str] | None, Option("--host-op", help="An operator to run in PyTorch.", rich_help_panel=_COMPILING)
]
Targets = Annotated[
    list[str] | None,
    Option("--target", help="local, desktop, android, android15 or a device's JSON file.", rich_help_panel=_COMPILING),
]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set, as `pumice.compile` takes them."""
    plain = {name: str(value) if isinstance(value, StrEnum) else value for name, value in options.items() if value}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in plain.items()}
