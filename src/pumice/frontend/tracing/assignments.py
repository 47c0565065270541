"""Makes assignments to a module's tensors part of its trace.

Export records changes in place. Of `self.total = ...` it records only some, not always rightly, and of `.data`
nothing. Here each becomes a `copy_` into the old tensor at the end of `forward`, or else is reported as missed.
"""

import collections
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.operators import aten
from pumice.frontend.tracing.decisions import is_model_code, overriding
from pumice.frontend.tracing.module_snapshot import Snapshot

ADOPTED = "_state"
"""Ends the name of a buffer that stands for a loose tensor."""

_DATA: Any = torch.Tensor.data


class Assignments:
    """Watches one trace of a module."""

    def __init__(self, module: nn.Module, adopted: Mapping[int, str]) -> None:
        """`adopted` names the buffer that stands for each of some loose tensors, by the tensor's id."""
        self._module, self._adopted = module, adopted
        self._owner = threading.get_ident()
        self._weights = set(map(id, module.parameters()))
        self._replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # By `.data =`: the tensor, and its old data.
        self._depth = 0  # Of calls of the module, which may call itself.
        self.followed: list[str] = []
        self.missed: list[str] = []
        self.loose: list[tuple[str, torch.Tensor, bool]] = []  # Assigned, and whether a buffer could follow that.

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True))
            stack.enter_context(self._module.register_forward_hook(self._after, always_call=True))
            stack.enter_context(overriding(torch.Tensor, {"data": self._data_property()}))
            stack.enter_context(overriding(private.FakeTensor, {"contiguous": self._contiguous_method()}))
            yield

    def _is_traced(self) -> bool:
        """Whether the caller's caller is the model, in this trace."""
        return threading.get_ident() == self._owner and self._depth > 0 and is_model_code(sys._getframe(2))

    def _data_property(self) -> property:
        def read(tensor: torch.Tensor) -> Any:
            return tensor.detach() if self._is_traced() else _DATA.__get__(tensor)

        def write(tensor: torch.Tensor, value: torch.Tensor) -> None:
            if not self._is_traced():
                _DATA.__set__(tensor, value)
            elif private.is_fake(tensor):
                self._replaced.setdefault(id(tensor), (tensor, tensor.detach()))
                _become(tensor, value)
            else:
                path = next((path for path, x in self._snapshot.loose if x is tensor), "the data of a tensor")
                self.loose.append((path, tensor, _fits(tensor, value)))

        return property(read, write)

    def _contiguous_method(self) -> Any:
        def contiguous(tensor: torch.Tensor, memory_format: Any = torch.contiguous_format) -> Any:
            # Where it copies nothing it would leave no trace, though it might copy a tensor with other strides.
            result = torch.Tensor.contiguous(tensor, memory_format=memory_format)
            unrecorded = result is tensor and self._is_traced()
            return (
                aten.contiguous.default(aten.alias.default(tensor), memory_format=memory_format)
                if unrecorded
                else result
            )

        return contiguous

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        hooks = private.buffer_registration_hooks
        for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("torch._")]:
            del hooks[key]  # Export's own, which would repeat what `_after` does.
        fakes = {key: module.get_buffer(name) for key, name in self._adopted.items()}
        self._untouched = Snapshot(module)
        for slot in self._untouched.slots if fakes else ():
            leaves, nesting = _untupled(slot.value)
            if any(id(leaf) in fakes for leaf in leaves):
                slot.container[slot.key] = nesting.unflatten([fakes.get(id(leaf), leaf) for leaf in leaves])
        self._snapshot = Snapshot(module) if fakes else self._untouched
        self._inputs = pytree.tree_leaves((args, kwargs))

    def _after(self, module: nn.Module, _args: Any, results: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return results
        writes = [*self._assigned(), *self._given_new_data()]
        self._untouched.restore()
        if not writes:
            return results
        # All is read before anything is written, as a swap needs.
        results = pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, results)
        for old, new in [(old, new.detach().clone()) for old, new in writes]:
            old.detach().copy_(new)
        return results

    def _assigned(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        assigned: dict[int, list[tuple[str, torch.Tensor, torch.Tensor]]] = {}
        for slot in self._snapshot.changes():
            (olds, before), (news, after) = pytree.tree_flatten(slot.value), pytree.tree_flatten(slot.current)
            if before != after:
                self.missed.append(slot.path)
                continue
            for old, new in zip(olds, news, strict=True):
                # A recurrent layer lists its weights afresh when it finds the tracer's in their place.
                if old is new or id(old) in self._weights or isinstance(old, weakref.ref):
                    continue
                if not isinstance(old, torch.Tensor):
                    same = type(old) is type(new) and isinstance(old, int | float | str | torch.dtype | torch.device)
                    self.missed += [] if same and old == new else [slot.path]
                elif private.is_fake(old):
                    assigned.setdefault(id(old), []).append((slot.path, old, new))
                else:
                    self.loose.append((slot.path, old, _fits(old, new)))
        holders = collections.Counter(id(x) for _, x in self._held()) if assigned else {}
        for key, ((path, old, new), *others) in assigned.items():
            # One tensor under two names stays one only if both are given the same.
            together = holders[key] <= 1 + len(others) and all(other is new for _, _, other in others)
            if together and _fits(old, new):
                self.followed.append(path)
                yield self._replaced.pop(key, (old, old))[1], new
            else:
                self.missed.append(path)

    def _given_new_data(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        held = self._held() if self._replaced else []
        paths = {id(x): "an argument's data" for x in self._inputs} | {id(x): path for path, x in held}
        for key, (tensor, old) in self._replaced.items():
            if key in paths and _fits(old, tensor):
                self.followed.append(paths[key])
                yield old, tensor
            elif key in paths:
                self.missed.append(paths[key])

    def _held(self) -> list[tuple[str, Any]]:
        own = {f"self.{name}" for name in self._adopted.values() if name.endswith(ADOPTED)}
        slots = (slot for slot in self._snapshot.slots if slot.path not in own)
        return [(slot.path, leaf) for slot in slots for leaf in _untupled(slot.value)[0]]


def _untupled(value: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """Other containers have slots of their own."""
    return pytree.tree_flatten(value, is_leaf=lambda x: not isinstance(x, tuple))


def _fits(old: torch.Tensor, new: Any) -> bool:
    alike = isinstance(new, torch.Tensor) and (old.dtype, old.dim()) == (new.dtype, new.dim())
    return alike and statically_known_true(sym_eq(tuple(old.shape), tuple(new.shape)))


def _become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """From here on, the tracer takes one tensor for the other."""
    value, mode = value.detach(), proxy_tensor.get_proxy_mode()
    _DATA.__set__(tensor, value)
    if mode is not None:
        proxy_tensor.set_proxy_slot(tensor, mode.tracer, proxy_tensor.get_proxy_slot(value, mode.tracer))
