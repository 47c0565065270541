"""Traced tensors in place of a model's own, and what a step does to them."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode

from pumice.errors import LoweringError, PumiceWarning
from pumice.frontend import private
from pumice.frontend.tracing.module_snapshot import ABSENT, Snapshot, hooks_kept
from pumice.training.learner import Learner


def functional(x: Tensor) -> Tensor:
    wrapped: Tensor = private.FunctionalTensor.to_functional(x)
    return wrapped


def plain(x: Tensor) -> Tensor:
    """Its value by now, which is the very tensor that it was made from if nothing has written to it."""
    inner: Tensor = x.from_functional() if isinstance(x, private.FunctionalTensor) else x
    return inner


class StandIns:
    """The model sees each in its own dtype, which for a master weight is a narrower copy."""

    def __init__(self, learner: Learner, before: Mapping[str, Tensor]) -> None:
        self._learner, self._before = learner, before
        self._leaves = {name: functional(before[name]).requires_grad_() for name in learner.trained}
        for name, leaf in self._leaves.items():
            for hook in private.gradient_hooks(learner.tensors[name]):
                leaf.register_hook(hook)
        self._seen = {
            name: self._leaves[name].to(x.dtype) if name in self._leaves else functional(before[name])
            for name, x in learner.tensors.items()
        }
        self._first = {name: plain(x) for name, x in self._seen.items()}
        self._assigned: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Wherever the model holds the real ones. Afterwards it is as it was."""
        snapshot, names = Snapshot(self._learner.function), {id(x): name for name, x in self._learner.tensors.items()}
        try:
            for slot in (x for x in snapshot.slots if id(x.value) in names):
                slot.container[slot.key] = self._seen[names[id(slot.value)]]
            with hooks_kept(self._learner.function), _DataAssignments():
                yield
            missed = [
                x.path for x in snapshot.changes() if not self._follow(names.get(id(x.value)), x.value, x.current)
            ]
        finally:
            snapshot.restore()
        if missed:
            warnings.warn(
                f"The step changes {missed[0].removeprefix('self.')}, but each starts from what was there when it was "
                "compiled. To carry state along, keep it in a tensor whose shape and dtype do not change.",
                PumiceWarning,
                stacklevel=2,
            )

    def gradients(self) -> dict[str, Tensor]:
        found = {name: x.grad for name, x in self._leaves.items() if x.grad is not None}
        if sparse := [name for name, x in found.items() if x.layout is not torch.strided]:
            raise LoweringError(f"{sparse[0]} gets a sparse gradient. Make its layer with sparse=False.")
        return {name: plain(x) for name, x in found.items()}

    def changes(self) -> dict[str, Tensor]:
        finals = {name: plain(x) for name, x in (self._seen | self._assigned).items()}
        changed = (name for name, x in finals.items() if x is not self._first[name])
        return {name: plain(functional(finals[name]).to(self._before[name].dtype)) for name in changed}

    def _follow(self, name: str | None, old: Any, new: Any) -> bool:
        """Whether the next step can do without this assignment, or will see it."""
        if name is None:
            return type(old) not in (int, float) or new is ABSENT or bool(old == new)
        if new is self._seen[name] or not (id(old) in self._learner.registered or _is_read(self._before[name])):
            return True
        if fits := isinstance(new, Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype):
            self._assigned[name] = new
        return fits


def _is_read(x: Tensor) -> bool:
    tracer = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    return bool(proxy_tensor.get_proxy_slot(x, tracer).proxy.node.users)


class _DataAssignments(TorchFunctionMode):
    """A functional tensor takes no notice of `x.data = y`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func != Tensor.data.__set__:  # type: ignore[attr-defined]
            return func(*args, **kwargs or {})
        target, value = args
        if not isinstance(target, private.FunctionalTensor) or (target.shape, target.dtype) != (
            value.shape,
            value.dtype,
        ):
            raise LoweringError(
                "the step assigns to .data of a tensor that is not the model's, or changes its form so."
            )
        with torch.no_grad():
            target.elem = target.new_empty_strided(target.shape, target.stride()).copy_(value).elem
        return None
