"""All that a module's trace depends on beside its arguments, and whether that is still so."""

import contextlib
import dataclasses
import dis
import functools
import inspect
import operator
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from pumice.frontend import private
from pumice.frontend.aten.custom import RULES
from pumice.frontend.weight_watch import WeightWatch
from pumice.integrations import lora
from pumice.integrations.optimizing.forms import CONSTANTS, is_plain_object
from pumice.integrations.transformers import recording
from pumice.weights.references import in_memory

HOOKS = ("_forward_hooks", "_forward_pre_hooks")

_TABLES = ("_parameters", "_buffers", "_modules")
_SKIPPED = frozenset(vars(nn.Module())) - {"training"} | recording.IGNORED | {"_is_torch_compile"}
_VALUES = (int, float, *CONSTANTS)
_SETTINGS = (int, float, str, types.NoneType, torch.Tensor, np.ndarray, nn.Module, types.SimpleNamespace)


class Interposed:
    """Something of ours in a module's attributes. It stands for what it `replaced`, if anything."""

    __slots__ = ("replaced",)
    replaced: Callable[..., Any] | None


class Itself:
    """Equal only for the same object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def computed_by_hook(hook: object) -> str | None:
    """The attribute that PyTorch's own weight norm, spectral norm or pruning sets before each call."""
    if not type(hook).__module__.startswith("torch.nn.utils."):
        return None
    return getattr(hook, "name", None) or getattr(hook, "_tensor_name", None)


def _joined(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


class Survey:
    """A module as it is now. Its LoRA layers count as their base layers."""

    def __init__(self, module: nn.Module, *, own_hooks: bool) -> None:
        """`own_hooks` says whether the module's own hooks could run within what is traced."""
        self.module = module
        self.facts: dict[str, object] = {}  # A program serves while these are equal.
        self.weights: dict[str, torch.Tensor] = {}  # It can take other values for these.
        self.modules: list[nn.Module] = []
        self.adapters: dict[str, lora.Layer] = {}
        self.hooked: str | None = None  # A module with a hook that must see real tensors.
        self.has_recorders = False
        self._root = None if own_hooks else module
        self._seen: dict[object, str] = {}
        self._kept: list[object] = []  # So that no id is used twice.
        self._noting = True
        self._wrapped: list[tuple[dict[str, Any], str, nn.Module, nn.Module]] = []
        self._live: list[Any] = []
        self._copies: list[Any] = []
        self._empty: list[Any] = []
        self._getters: list[Callable[[], object]] = []
        self._got: list[object] = []
        self.tensors: list[torch.Tensor] = []
        self._tables: set[int] = set()
        self.shared: set[str] = set()  # The paths of what has another path too.
        self._fitting: dict[int, tuple[lora.Slots, bool]] = {}
        self._visit("", module, registered=True)
        self._hold(RULES)
        self.facts.update({f"the registration of {op}": Itself(rule) for op, rule in RULES.items()})

        self.stray = next((x for x in self.tensors if not x.is_cpu), None)
        numbers = {id(x): number for number, x in enumerate(self.tensors)}
        tables = {numbers[key] for key in self._tables if key in numbers}
        looked_up = tables - {numbers[id(self.weights[name])] for name in self.shared if name in self.weights}
        self._watch = WeightWatch(self.tensors, tables=tables, looked_up=looked_up)
        self.marks = {name: object() for name in self.weights}  # Each is kept while its weight stays the same.

    def holds(self, indices: Sequence[torch.Tensor] = ()) -> bool:
        """Comparing containers asks first whether two items are one object, so this takes no step in Python."""
        try:
            same = self._live == self._copies and list(map(operator.call, self._getters)) == self._got
        except Exception:  # A tensor or an array has been compared with another.
            return False
        return same and not any(self._empty) and not self._watch.changed(self.tensors, indices)

    def fits(self, slots: lora.Slots) -> bool:
        """Whether they have room for the adapters that are active."""
        if id(slots) not in self._fitting:
            self._fitting[id(slots)] = slots, lora.fit(self.adapters, slots)
        return self._fitting[id(slots)][1]

    def follow(self, earlier: "Survey") -> None:
        changed = {id(earlier.tensors[number]) for number in earlier._watch.changed(earlier.tensors)}
        for name, weight in earlier.weights.items():
            if self.weights.get(name) is weight and id(weight) not in changed:
                self.marks[name] = earlier.marks[name]

    @contextlib.contextmanager
    def without_adapters(self) -> Iterator[None]:
        try:
            for table, name, _, base in self._wrapped:
                table[name] = base
            yield
        finally:
            for table, name, layer, _ in self._wrapped:
                table[name] = layer

    def _note(self, path: str, fact: object) -> None:
        if self._noting:
            self.facts[path] = fact

    def _hold(self, container: Any) -> None:
        if not container:
            self._empty.append(container)
            return
        self._live.append(container)
        kind = dict if isinstance(container, dict) else set if isinstance(container, set) else list
        self._copies.append(kind(container))

    def _is_new(self, path: str, value: object, key: object) -> bool:
        """Which things are one and the same is a fact too."""
        if key in self._seen:
            self._note(path, ("the same as", self._seen[key]))
            self.shared.add(self._seen[key])
            return False
        self._seen[key] = path
        self._kept.append(value)
        return True

    def _visit(self, path: str, value: Any, *, registered: bool = False) -> None:
        if isinstance(value, _VALUES):
            self._note(path, value if type(value) is int or isinstance(value, type) else repr(value))
        elif isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
            self._tensor(path, value, registered)
        elif isinstance(value, tuple):
            self._items(path, value, enumerate(value))
        elif isinstance(value, types.MethodType):
            self._note(path, (value.__func__, Itself(value.__self__)))
        elif not self._is_new(path, value, id(value)):
            return
        elif isinstance(value, nn.Module):
            self._module(path, value, registered)
        elif isinstance(value, set):
            self._hold(value)
            self._note(path, frozenset(value))
        elif isinstance(value, dict | list) or is_plain_object(value):
            self._object(path, value)
        else:
            self._note(path, Itself(value))
            if isinstance(value, types.FunctionType):
                self._surroundings(path, value)
            elif isinstance(value, np.ndarray) and value.flags.writeable:
                with contextlib.suppress(TypeError, ValueError):  # PyTorch could not take it either.
                    self._tensor(path, torch.from_numpy(value), registered=False)

    def _items(self, path: str, owner: object, items: Any) -> None:
        items = list(items)
        self._note(path, (type(owner), len(items)))
        for key, item in items:
            self._visit(f"{path}[{key!r}]", item)

    def _object(self, path: str, value: Any) -> None:
        self._note(path, type(value))
        if isinstance(value, dict | list):
            self._hold(value)
            self._items(path, value, value.items() if isinstance(value, dict) else enumerate(value))
        if hasattr(value, "__dict__"):
            self._attributes(path, value, ())
        elif dataclasses.is_dataclass(value):
            for field in dataclasses.fields(value):
                self._setting(f"{path}.{field.name}", functools.partial(getattr, value, field.name), always=True)

    def _attributes(self, path: str, owner: object, skipped: Collection[object]) -> None:
        self._hold(vars(owner))
        for name, value in vars(owner).items():
            if isinstance(value, Interposed) and (value := value.replaced) is None:
                continue
            if name not in skipped:
                self._visit(_joined(path, name), value)

    def _tensor(self, path: str, tensor: torch.Tensor, registered: bool) -> None:
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
        has_memory = is_plain and tensor.data_ptr()
        place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if has_memory else id(tensor)
        is_new = self._is_new(path, tensor, place)
        if is_new or self._seen.setdefault(id(tensor), path) == path:  # Either of two aliases may be given other data.
            self._seen[id(tensor)] = path
            self.tensors.append(tensor)
        if not (is_new and self._noting):
            return
        self.facts[path] = (tensor.dtype, tuple(tensor.shape), tensor.device, is_plain or Itself(tensor))
        if registered:
            self.weights[path] = tensor
        elif has_memory:  # No state dict has it, so its values are part of the program.
            self.facts[path] = (self.facts[path], in_memory(tensor).digest)

    def _module(self, path: str, module: nn.Module, registered: bool) -> None:
        attributes = vars(module)
        self.modules.append(module)
        self._code(type(module))
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            self._tables.update(map(id, attributes["_parameters"].values()))
        for table in (attributes[name] for name in _TABLES):
            self._hold(table)
            for name, value in table.items():
                is_listed = registered and name not in attributes["_non_persistent_buffers_set"]
                if is_listed and (layer := lora.Layer.of(value)):
                    self._adapted(_joined(path, name), table, name, layer)
                else:
                    self._visit(_joined(path, name), value, registered=is_listed)
        self._note(path, (type(module), tuple(attributes["_modules"])))
        computed = set()
        for hooks in (attributes[name] for name in HOOKS if module is not self._root):
            self._hold(hooks)
            for hook in hooks.values():
                if output := computed_by_hook(hook):
                    computed.add(output)
                    self._note(_joined(path, output), Itself(hook))
                elif recording.is_recorder(hook):
                    self.has_recorders = True
                else:
                    self.hooked = self.hooked or path or type(module).__name__
        self._attributes(path, module, _SKIPPED | computed | lora.notes_on(module))

    def _adapted(self, path: str, table: dict[str, Any], name: str, layer: lora.Layer) -> None:
        self._wrapped.append((table, name, table[name], layer.base))
        if id(layer.base) not in self._seen:
            self.adapters[path] = layer
        self._visit(path, layer.base, registered=True)
        shared, self._noting = set(self.shared), False  # The adapter is only watched.
        self._visit(path, table[name])
        self.shared, self._noting = shared, True

    def _code(self, kind: type) -> None:
        if not self._noting or kind in self._seen:
            return
        path = self._seen[kind] = f"class {kind.__qualname__} of {kind.__module__}"
        self._setting(f"{path}.forward", functools.partial(getattr, kind, "forward"), always=True)
        if isinstance(function := inspect.unwrap(kind.forward), types.FunctionType):  # type: ignore[attr-defined]
            for name in function.__code__.co_names:
                if hasattr(kind, name):
                    self._setting(f"{path}.{name}", functools.partial(getattr, kind, name, None))

    def _surroundings(self, path: str, wrapped: Callable[..., Any]) -> None:
        """The globals and closed-over variables that a function itself names."""
        if not isinstance(function := inspect.unwrap(wrapped), types.FunctionType):
            return
        for name in _globals_of(function.__code__):
            if name in function.__globals__:
                self._setting(f"{path}: {name}", functools.partial(function.__globals__.get, name))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not bound yet.
                self._setting(f"{path}: {name}", functools.partial(getattr, cell, "cell_contents"))

    def _setting(self, path: str, get: Callable[[], object], *, always: bool = False) -> None:
        """Other objects in such places are registries, loggers and the like."""
        value = get()
        if always or isinstance(value, _SETTINGS) or type(value) in (tuple, list, dict):
            self._getters.append(get)
            self._got.append(value)
            self._visit(path, value)


@functools.lru_cache(1024)
def _globals_of(code: types.CodeType) -> tuple[str, ...]:
    own = (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    inner = (name for x in code.co_consts if isinstance(x, types.CodeType) for name in _globals_of(x))
    return tuple(dict.fromkeys((*own, *inner)))


def has_global_hooks() -> bool:
    return bool(private.global_forward_hooks or private.global_forward_pre_hooks)


def difference(old: Mapping[str, object], new: Mapping[str, object]) -> str:
    """Names the first fact that differs."""
    paths = [path for path in {**new, **old} if old.get(path, ...) != new.get(path, ...)]
    more = f", and {len(paths) - 1} more" if len(paths) > 1 else ""
    return f"{paths[0] or 'its list of children'} changed{more}"
