"""From a path on the command line to a bundle or a program, compiling only what is not compiled yet."""

import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pumice import progress
from pumice.errors import InputError, LoweringError, PumiceError
from pumice.plan.container import read_bundle
from pumice.plan.files import write_atomically
from pumice.plan.foreign import FileKind, require_kind
from pumice.plan.model import Bundle, Method, Plan

_TYPICAL_SIZE = 64


def require_torch(task: str) -> None:
    if not importlib.util.find_spec("torch"):
        raise LoweringError(f"{task} needs PyTorch and Slang. Run `pip install torch slangpy flatbuffers`.")


def bundle_of(path: Path, device: str | None, options: Mapping[str, Any]) -> Bundle:
    """`options` are those of `pumice.compile` that the user gave."""
    if require_kind(path, FileKind.PUMICE, FileKind.PT2, FileKind.PTE) is FileKind.PUMICE:
        bundle = read_bundle(path)
        if options:
            raise InputError(
                f"{path} is already compiled, so {' and '.join(options)} cannot change. Give its .pt2 or .pte instead."
            )
        return bundle
    require_torch(f"Compiling {path}")
    with progress.task("Compiling"):
        from pumice.compiler import build_captured, capture_source
        from pumice.options import Options

        chosen = Options(device=device, **options)
        return build_captured(capture_source(path, None, chosen), chosen).bundle


def method_of(plan: Plan, name: str | None) -> Method:
    methods = {method.name: method for method in plan.methods}
    chosen = name or (plan.methods[0].name if len(methods) == 1 else "forward")
    if chosen not in methods:
        raise InputError(f"The program has no method {chosen!r}. Give --method with one of: {', '.join(methods)}.")
    return methods[chosen]


def sizes_for(methods: Sequence[Method], words: Iterable[str]) -> list[dict[str, int]]:
    """Each method's dynamic sizes, from `NAME=VALUE` words, or else modest ones within their bounds."""
    names, given = {symbol.name for method in methods for symbol in method.symbols}, {}
    for word in words:
        name, _, value = word.partition("=")
        if name not in names or not value.isdecimal():
            known = ", ".join(sorted(names)) or "none"
            raise InputError(f"--size {word} is not NAME=NUMBER for a dynamic size. The program's are: {known}.")
        given[name] = int(value)
    return [
        {s.name: given.get(s.name, max(s.low, min(s.high or _TYPICAL_SIZE, _TYPICAL_SIZE))) for s in method.symbols}
        for method in methods
    ]


def check_output(path: Path | None, sources: Iterable[str | Path] = ()) -> None:
    """Before any long work, so that none is lost to a typing slip."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise PumiceError(f"Cannot write {path}: {'it is a folder' if path.is_dir() else 'its folder does not exist'}.")
    files = (file for source in map(str, sources) for file in (source, source.partition("=")[2]))
    if path.exists() and any(os.path.exists(file) and path.samefile(file) for file in files):
        raise PumiceError(f"{path} is also an input, and would be lost. Name another file to write.")


def write(path: Path, data: str | memoryview) -> None:
    content = data.encode(errors="replace") if isinstance(data, str) else data
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
            path.write_bytes(content)
        else:
            write_atomically(path.resolve(), [content])
    except OSError as error:
        raise PumiceError(f"Cannot write {path}: {error.strerror or error}.") from None
