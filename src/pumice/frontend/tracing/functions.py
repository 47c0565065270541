"""A plain function as a module, whose attributes are the variables that the function reads.

So modules and tensors in its closure, globals or bound arguments are weights with names, and what it assigns to them is
followed, or reported, as a module's assignments are.
"""

import contextlib
import dis
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from pumice.frontend.tracing.module_snapshot import is_plain_object

_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_DEEPEST = 4  # Containers and objects between a variable and a weight.


@dataclass(frozen=True)
class _Variable:
    name: str
    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None


def as_module(function: Callable[..., Any]) -> nn.Module:
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    module: nn.Module = type(getattr(inner, "__name__", type(inner).__name__), (nn.Module,), {})()
    variables: dict[str, _Variable] = {}
    weights: dict[int, str] = {}  # The name of each tensor that the function holds itself, by its id.
    if isinstance(function, types.MethodType) and isinstance(owner := function.__self__, nn.Module):
        # The tracer puts its own tensors into these tables, and weights keep the names that the model gives them.
        vars(module).update({table: vars(owner)[table] for table in _TABLES}, owner=owner, training=owner.training)
    else:
        module.training = False
        for variable in _variables(function, set()):
            variables[name := _vacant(module, variable.name)] = variable
            _hold(module, name, variable.read(), weights)
        if any(x.training for x in _outermost(module)):
            module.training = True

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Which finds a function's tensors by itself.
            return function(*args, **kwargs)
        traced = _StandIns({key: operator.attrgetter(path)(module) for key, path in weights.items()})
        with _assigning_to(module, variables), traced if weights else contextlib.nullcontext():
            return traced.among(function(*args, **kwargs)) if weights else function(*args, **kwargs)

    vars(call)["__signature__"] = _signature(function)
    vars(call)["__wrapped__"] = (
        inner if inspect.isroutine(inner) or isinstance(inner, nn.Module) else type(inner).__call__
    )
    module.forward = call
    return module


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # Most of PyTorch's own functions have none.
        return inspect.signature(lambda *args, **kwargs: None)


def _variables(function: Any, seen: set[object]) -> Iterator[_Variable]:
    """Also those of the functions that it closes over, or calls in its own file."""
    if id(function) in seen:
        return
    seen.add(id(function))
    for variable in _own_variables(function, seen):
        try:
            value = variable.read()
        except (KeyError, ValueError):  # A builtin, or not bound yet.
            continue
        if isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            namespace = getattr(function, "__globals__", {})
            if namespace.get(variable.name) is not value or getattr(value, "__globals__", namespace) is namespace:
                yield from _variables(value, seen)
        elif not isinstance(value, type | types.ModuleType):
            yield variable


def _own_variables(function: Any, seen: set[object]) -> Iterator[_Variable]:
    bound: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        names = [*_signature(function.func).parameters, *["argument"] * len(function.args)]
        yield from (_Variable(name, _constant(x)) for name, x in zip(names, function.args, strict=False))
        bound = {"module": function.func, **function.keywords}
    elif isinstance(function, types.MethodType):
        bound = {"self": function.__self__} | (
            {} if isinstance(function.__self__, nn.Module) else {"": function.__func__}
        )
    elif isinstance(function, types.FunctionType):
        code, namespace = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in seen:
                seen.add(id(cell))
                access = (functools.partial(how, cell, "cell_contents") for how in (getattr, setattr))
                yield _Variable(name, *access)
        for name in _global_names(code):
            if (id(namespace), name) not in seen:
                seen.add((id(namespace), name))
                yield _Variable(
                    name, *(functools.partial(x, name) for x in (namespace.__getitem__, namespace.__setitem__))
                )
        parameters = inspect.signature(function, follow_wrapped=False).parameters
        bound = {name: x.default for name, x in parameters.items()}
    elif is_plain_object(function):
        bound = {"self": function, "": type(function).__call__}
    yield from (_Variable(name, _constant(value)) for name, value in bound.items())


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"))
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            yield from _global_names(nested)


def _vacant(module: nn.Module, name: str) -> str:
    name = name.replace(".", "_") or "_"
    return _vacant(module, f"{name}_") if hasattr(module, name) else name


def _hold(module: nn.Module, name: str, value: Any, weights: dict[int, str]) -> None:
    """Modules and parameters are registered at any depth. Other tensors in containers stay loose, as in a module."""
    if isinstance(value, nn.Module | torch.Tensor):
        _register(module, [name], value, weights)
        return
    found = list(_weights_in(value, [name], set()))
    for path, weight in found:
        _register(module, path, weight, weights)
    vars(module)[_vacant(module, name)] = value


def _weights_in(value: Any, path: list[str], seen: set[int]) -> Iterator[tuple[list[str], Any]]:
    if isinstance(value, nn.Module | nn.Parameter) or (isinstance(value, torch.Tensor) and value.requires_grad):
        yield path, value
    elif len(path) <= _DEEPEST and id(value) not in seen and not isinstance(value, type | types.ModuleType):
        seen.add(id(value))
        contents = vars(value) if is_plain_object(value) and not isinstance(value, dict) else value
        if isinstance(contents, dict | list | tuple):
            for key, item in contents.items() if isinstance(contents, dict) else enumerate(contents):
                yield from _weights_in(item, [*path, str(key)], seen)


class _Container(nn.Module):
    """Stands for a list, a dict or an object that holds weights."""


def _register(module: nn.Module, path: list[str], value: Any, weights: dict[int, str]) -> None:
    names = []
    for key in path[:-1]:
        if not isinstance(getattr(module, key, None), _Container):
            module.add_module(key := _vacant(module, key), _Container())
        module = getattr(module, key)
        names.append(key)
    name = _vacant(module, path[-1])
    if isinstance(value, nn.Module | nn.Parameter):
        setattr(module, name, value)
    else:
        module.register_buffer(name, value.detach() if value.requires_grad else value)
    if isinstance(value, torch.Tensor):
        weights.setdefault(id(value), ".".join([*names, name]))


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _outermost(child) if isinstance(child, _Container) else (child,)


@contextlib.contextmanager
def _assigning_to(module: nn.Module, variables: Mapping[str, _Variable]) -> Iterator[None]:
    """What is assigned to the variables meanwhile goes to the module's attributes in their place."""
    before = {name: variable.read() for name, variable in variables.items()}
    try:
        yield
    finally:
        for name, variable in variables.items():
            if variable.write and (value := variable.read()) is not before[name]:
                variable.write(before[name])
                is_buffer = isinstance(value, torch.Tensor) and name in dict(module.named_buffers(recurse=False))
                if not is_buffer:
                    vars(module)[name] = value
                elif value is not getattr(module, name):
                    setattr(module, name, value)


class _StandIns(TorchFunctionMode):
    """The tracer replaces a module's tensors with its own, but the function still holds the real ones."""

    def __init__(self, tensors: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def among(self, values: Any) -> Any:
        return pytree.tree_map(lambda x: self._tensors.get(id(x), x), values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self.among(args), **self.among(kwargs or {}))
