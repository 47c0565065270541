"""Finds the modules in whatever the user has, and reports on them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pumice.errors import LoweringError, PumiceError
from pumice.frontend.aten.origins import check_choices
from pumice.integrations.optimizing import entries, turns
from pumice.integrations.optimizing.forms import is_plain_object
from pumice.integrations.optimizing.parts import title
from pumice.options import Options
from pumice.runtime import Report
from pumice.runtime.report import Part, with_memory
from pumice.vulkan import open_device

_DEPTH = 3  # A pipeline may hold pipelines, which hold lists of models.


def optimize(thing: object, options: Options) -> None:
    if not (tops := _modules_in(thing)):
        raise LoweringError(
            f"optimize takes a module, or a pipeline that holds some, and a {type(thing).__name__} has none. "
            "For a function or an exported program, use pumice.compile."
        )
    for name, module in tops.items():
        if isinstance(module, torch.jit.ScriptModule):
            raise LoweringError(f"{name or 'The module'} is TorchScript. Optimize the module that it was made from.")
    paths = [f".{path}." for name, module in tops.items() for path, _ in module.named_modules(prefix=name)]
    unknown = tuple(x for x in options.keep_fp32 if not any(f".{x}." in path for path in paths))
    check_choices((), replace(options, keep_fp32=unknown))
    open_device(options.device)
    with turns.lock:
        for name, module in tops.items():
            if not is_compiled(module):
                entries.install(module, name, options)


def is_compiled(thing: object) -> bool:
    """A program, or what `from_pretrained` gives. That has the library's class, with one of ours among its bases."""
    return any(x.__module__.startswith("pumice.") and "report" in vars(x) for x in type(thing).__mro__)


def _modules_in(thing: object) -> dict[str, nn.Module]:
    """The outermost, by name. The nearest of several names is taken."""
    found: dict[str, nn.Module] = {}
    level, seen = [("", thing)], set[int]()
    for _ in range(_DEPTH + 1):
        below = []
        for path, value in level:
            if id(value) in seen:
                continue
            if isinstance(value, nn.Module):
                found[path] = value
                seen.update(map(id, value.modules()))
            else:
                seen.add(id(value))
                below += [(f"{path}.{name}" if path else str(name), x) for name, x in _members(value)]
        level = below
    inner = {id(x) for module in found.values() for x in module.modules() if x is not module}
    return {path: module for path, module in found.items() if id(module) not in inner}


def _members(value: Any) -> list[tuple[object, object]]:
    items: Iterable[tuple[object, object]]
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
    else:
        items = getattr(value, "__dict__", {}).items() if is_plain_object(value) else ()
    return [(name, x) for name, x in items if not isinstance(x, int | float | str)]


def report(thing: object) -> Report:
    tops = _modules_in(thing)
    compiled: dict[str, Any] = {name: x for name, x in tops.items() if is_compiled(x)}
    found = [x for name in tops.keys() - compiled for y in tops[name].modules() for x in entries.entries_of(y)]
    if not (found or compiled):
        raise PumiceError(
            f"This {type(thing).__name__} has not been optimized. report takes a program, or what pumice.optimize or "
            "pumice.from_pretrained returns."
        )
    device = open_device((found[0] if found else next(iter(compiled.values())).pretrained).options.device)
    with turns.lock:
        programs = [program for x in found if x.part for program in x.part.in_use]
        programs += [program for x in compiled.values() for program in x.programs]
        whole = compiled[""].report() if "" in compiled else Report.together(programs)
        rows = [row for name, top in tops.items() for row in _rows(name, top)]
    return with_memory(replace(whole, target=device.target.name, parts=rows), device)


def _rows(name: str, top: nn.Module) -> Iterator[Part]:
    """Each entry point that has been called, and the module at the top in any case."""
    named = list(top.named_modules(prefix=name))
    found = [(path, module, x.part) for path, module in named for x in entries.entries_of(module)]
    called = [(path, module, part) for path, module, part in found if part and part.has_run]
    kind = type(top).__name__
    if is_compiled(top):
        yield Part(title(name, top), kind, "device", "it came from from_pretrained", top.report().precision)  # type: ignore[operator]
    elif not found:
        yield Part(title(name, top), kind, "cpu", "it was added after optimize: call that again")
    elif not any(module is top for _, module, _ in called):
        yield Part(title(name, top), kind, *(("split", "its children are called") if called else ("not called", "")))
    compiled = {id(module) for _, module, part in called if part.in_use}
    for path, module, part in called:
        yield part.described(path, has_pieces=any(id(x) in compiled for x in module.modules() if x is not module))
