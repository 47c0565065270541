"""Puts Pumice in place of the entry points of modules.

Every module that could be worth a program gets an entry, since only calls show which are used from outside. The
outermost that is called tries first, and those within it are then traced as if they had none.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from pumice.integrations.optimizing import precision, turns
from pumice.integrations.optimizing.calls import in_pytorch
from pumice.integrations.optimizing.parts import Part
from pumice.integrations.optimizing.survey import Interposed
from pumice.options import Options

_METHODS = ("forward", "encode", "decode")


class Entry(Interposed):
    """An attribute of a module, which looks like the method that it hides. A copy of the module gets its own."""

    __slots__ = ("method", "module", "options", "part", "path")

    def __init__(
        self, module: nn.Module, method: str, replaced: Callable[..., Any] | None, path: str, options: Options
    ) -> None:
        self.module, self.method, self.replaced, self.path, self.options = module, method, replaced, path, options
        self.part: Part | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or in_pytorch.get():
            return self.hidden(*args, **kwargs)
        return self.own_part(args, kwargs)

    def hidden(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    @property
    def own_part(self) -> Part:
        if self.part is None:
            kind: type[Part] = Part
            if _generates(self.module) and self.method in ("forward", "generate"):
                from pumice.integrations.transformers import generating

                kind = generating.Generate if self.method == "generate" else generating.Forward
            options = precision.within(self.options, self.path)
            adopt = functools.partial(_adopt_children, self.module, self.path, self.options)
            with turns.lock:
                self.part = self.part or kind(self.module, self.method, self.hidden, self.path, options, adopt)
        return self.part

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.replaced or types.MethodType(getattr(type(self.module), self.method), self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__func__", "__self__", "__annotations__"):
            raise AttributeError(f"'method' object has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return type(self), (self.module, self.method, self.replaced, self.path, self.options)

    def __repr__(self) -> str:
        return f"<{type(self.module).__name__}.{self.method}, optimized by Pumice>"


def entries_of(module: nn.Module) -> Iterator[Entry]:
    return (x for x in list(vars(module).values()) if isinstance(x, Entry))


def install(top: nn.Module, path: str, options: Options) -> None:
    """On a module and those within it. An entry that is there already reads its module afresh."""
    heavy = _heavy(top) | {id(top)}
    for name, module in top.named_modules(prefix=path):
        for entry in entries_of(module):
            if entry.module is not module or entry.options != options:
                vars(module)[entry.method] = Entry(module, entry.method, entry.replaced, name, options)
            elif entry.part:
                entry.part.refresh()
        if id(module) in heavy:
            _add_entries(module, name, options)


def _add_entries(module: nn.Module, path: str, options: Options) -> None:
    for method in (*_METHODS, *("generate",) * _generates(module)):
        if not isinstance(old := vars(module).get(method), Entry) and _has_method(module, method):
            vars(module)[method] = Entry(module, method, old, path, options)


def _generates(module: nn.Module) -> bool:
    bases = {(x.__module__.partition(".")[0], x.__name__) for x in type(module).__mro__}
    return bases >= {("transformers", "PreTrainedModel"), ("transformers", "GenerationMixin")}


def _has_method(module: nn.Module, name: str) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    found = inspect.getattr_static(type(module), name, None)
    return callable(vars(module).get(name)) or (inspect.isfunction(found) and found is not nn.Module.forward)


def _heavy(root: nn.Module) -> set[int]:
    """The modules that have a matrix to multiply by. Looking up a row, or a norm, is not worth the trip."""

    @functools.cache
    def is_heavy(key: int) -> bool:
        module = modules[key]
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        matrices = (x for x in own if torch.nn.parameter.is_lazy(x) or (x.dim() > 1 and x.is_floating_point()))
        multiplies = not isinstance(module, nn.Embedding) and next(matrices, None) is not None
        return multiplies or any(is_heavy(id(child)) for child in module.children())

    modules = {id(module): module for module in root.modules()}
    return set(filter(is_heavy, modules))


def _adopt_children(module: nn.Module, path: str, options: Options) -> None:
    """Those that were added since, such as a new head or an adapter."""
    for name, child in module.named_children():
        inner = f"{path}.{name}" if path else name
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            _adopt_children(child, inner, options)
        elif "forward" not in vars(child) and (heavy := _heavy(child)):
            for each, below in child.named_modules(prefix=inner):
                if id(below) in heavy:
                    _add_entries(below, each, options)
