"""Exports one call of a module as a function of flat tensors, or says why a program could not stand for it."""

import contextlib
import logging
import os
import random
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import fx, nn
from torch.export import Dim

from pumice.compiler import capture_source
from pumice.errors import LoweringError, PumiceWarning, first_line
from pumice.frontend import private
from pumice.frontend.aten.effects import draws
from pumice.frontend.aten.origins import origin_of
from pumice.frontend.capture import Captured
from pumice.frontend.tracing.module_snapshot import Snapshot
from pumice.integrations import lora
from pumice.integrations.optimizing.calls import Call, left_to_pytorch
from pumice.integrations.optimizing.forms import Joiner, Opaque, Outcome, Splitter
from pumice.integrations.optimizing.survey import HOOKS, Survey, computed_by_hook
from pumice.integrations.transformers import recording
from pumice.options import Options

PREFIX = "model."
"""Of the module's names in a program."""

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))
_TRACERS = ("torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.recording", "torch._subclasses.fake_tensor")
# A recurrent layer lists its weights afresh when it finds the tracer's in their place.
_UNIMPORTANT = recording.IGNORED | {"_flat_weights", "_flat_weight_refs"}


@dataclass(frozen=True)
class Request:
    """Which calls a program is to serve beside the one at hand, and how."""

    dynamic: bool = False
    lifted: frozenset[int] = frozenset()  # The leaves that are numbers, and yet inputs.
    slots: lora.Slots = field(default_factory=dict)
    widened: tuple[torch.dtype | None, ...] | None = None  # To run halves as floats: the dtypes of the results.

    def inputs(self, leaves: Sequence[Any]) -> list[Any]:
        """A float is a tensor without dimensions, which takes part in promotion no more than a number does."""
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if not self.lifted:
            return tensors
        dtype = torch.float64 if any(x.dtype is torch.float64 for x in tensors) else torch.float32
        numbers = (leaves[at] for at in sorted(self.lifted))
        return [*tensors, *(torch.tensor(x, dtype=dtype) if type(x) is float else x for x in numbers)]


@dataclass(frozen=True)
class Findings:
    """What a trace tells that its program does not. That gives the number of an outcome, and then its leaves."""

    outcomes: tuple[Outcome, ...]
    constant: tuple[int, ...]  # The leaves that have no gradient, though every parameter has.


class _Root(nn.Module):
    def __init__(self, model: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.run, self.training = model, run, False

    def forward(self, *inputs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            raise LoweringError("The module's children are tried before a strict export is.")
        return self.run(*inputs)


class Tracing:
    def __init__(self, call: Call, survey: Survey, request: Request) -> None:
        self._module, self._function, self._survey, self._request = survey.module, call.function, survey, request
        self._form, self._numbers, self._autocast = call.form, call.numbers, call.autocast
        self._tensors = len(call.tensors)
        self._failure: str | None = None
        self._outcomes: list[Outcome] = []
        self._constant: tuple[int, ...] = ()

    def capture(self, inputs: Sequence[Any], options: Options) -> tuple[list[Captured], Findings]:
        """`inputs` are the request's, and then the factors and gains of its slots. Raises a `LoweringError`."""
        own = len(inputs) - 2 * bool(self._request.slots)
        shapes = tuple(self._sizes(x) if at < own else None for at, x in enumerate(inputs))
        options = replace(options, dynamic_shapes=(shapes,) if any(shapes) else None)
        with (
            left_to_pytorch(),
            _unlogged(),
            self._survey.without_adapters(),
            warnings.catch_warnings(record=True, action="always", category=PumiceWarning) as warned,
        ):
            try:
                methods = capture_source(_Root(self._module, self._run), tuple(inputs), options, checked=False)
            except LoweringError as error:
                raise LoweringError(self._failure or first_line(error)) from error
        if any(issubclass(x.category, PumiceWarning) for x in warned):
            raise LoweringError("it changes a variable, or an array of its own, as it runs")
        for x in warned:
            warnings.warn_explicit(x.message, x.category, x.filename, x.lineno)
        for method in (each for general in methods for each in (general, *general.variants)):
            _check_effects(method)
        return methods, Findings(tuple(self._outcomes), self._constant)

    def _sizes(self, given: Any) -> Any:
        if not isinstance(given, torch.Tensor):
            return Dim.AUTO
        return {axis: Dim.AUTO for axis, size in enumerate(given.shape) if size and self._request.dynamic} or None

    def _run(self, *inputs: Any) -> tuple[Any, ...]:
        try:
            return self._traced(list(inputs))
        except Exception as error:
            self._failure = _explained(error)
            raise LoweringError(self._failure) from error  # For some errors, export would print its graph.

    def _traced(self, inputs: list[Any]) -> tuple[Any, ...]:
        request, given = self._request, list(inputs)
        with contextlib.ExitStack() as stack:
            if request.widened:
                stack.callback(Snapshot(self._module).restore)
                _widen(self._module)
                inputs = list(map(_wide, inputs))
            if request.slots:
                stack.enter_context(lora.branching(self._module, request.slots, *inputs[-2:]))
            if self._autocast:
                stack.enter_context(torch.autocast("cpu", self._autocast))
            tensors, lifted = iter(inputs), dict(zip(sorted(request.lifted), inputs[self._tensors :], strict=False))
            numbers = self._numbers | lifted
            joiner = Joiner(
                numbers[at] if at in numbers else next(tensors) for at in range(self._tensors + len(numbers))
            )
            args, kwargs = joiner.value(self._form)
            splitter, versions = Splitter(joiner.objects), [private.version(x) for x in inputs[: self._tensors]]
            with self._unchanged():
                outcome = splitter.outcome(self._function(*args, **kwargs))
            can_tell = torch.is_grad_enabled() and all(x.requires_grad for x in self._module.parameters())
        leaves = splitter.leaves
        self._constant = tuple(n for n, x in enumerate(leaves) if can_tell and not getattr(x, "requires_grad", False))
        if request.widened:
            leaves = [x.to(dtype) if dtype else x for x, dtype in zip(leaves, request.widened, strict=True)]
            for narrow, wide, version in zip(given, inputs, versions, strict=False):
                if wide is not narrow and private.version(wide) != version:
                    narrow.copy_(wide)
        if outcome not in self._outcomes:
            self._outcomes.append(outcome)
        return self._outcomes.index(outcome), *leaves

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        """A module that keeps something from call to call must go on doing so, where the user can see it."""
        snapshot = Snapshot(self._module)
        tables = [(x, name) for x in self._module.modules() for name in HOOKS]
        hooks = [dict(getattr(x, name)) for x, name in tables]
        computed = {
            (id(vars(module)), computed_by_hook(hook))
            for (module, _), table in zip(tables, hooks, strict=True)
            for hook in table.values()
        }
        generators = _generator_states()
        try:
            yield
            if _generator_states() != generators:
                random.setstate(generators[0])
                np.random.set_state(tuple(generators[1]))
                raise LoweringError("it draws random numbers from Python's or NumPy's generator")
            for slot in snapshot.changes():
                is_same = isinstance(slot.value, int | float | str) and repr(slot.value) == repr(slot.current)
                is_ours = slot.key in _UNIMPORTANT or (id(slot.container), slot.key) in computed
                if not (is_same or is_ours):
                    raise LoweringError(f"it changes {slot.path} as it runs")
        finally:
            snapshot.restore()
            for (module, name), table in zip(tables, hooks, strict=True):
                getattr(module, name).clear()
                getattr(module, name).update(table)


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """PyTorch logs tracebacks where a trace fails, though here that is only an answer."""
    with contextlib.ExitStack() as stack:
        for name in _TRACERS:
            stack.enter_context(mock.patch.object(logging.getLogger(name), "disabled", True))
        yield


def _generator_states() -> tuple[Any, Any]:
    return random.getstate(), [x.tolist() if isinstance(x, np.ndarray) else x for x in np.random.get_state()]


def _wide(x: Any) -> Any:
    return x.float() if isinstance(x, torch.Tensor) and x.dtype is torch.float16 else x


def _widen(root: nn.Module) -> None:
    """The casts are folded into the weights' recipes."""
    for module in root.modules():
        for table in (vars(module)["_parameters"], vars(module)["_buffers"], vars(module)):
            table.update({name: _wide(x) for name, x in table.items()})


def _check_effects(method: Captured) -> None:
    for node in method.mutated_buffers:
        raise LoweringError(f"it changes {method.stored[node][0].removeprefix(PREFIX)} as it runs")
    needed: set[fx.Node] = set()
    for node in reversed(method.module.graph.nodes):
        if node.op == "output" or node in needed:
            needed.update(node.all_input_nodes)
            if draws(node):
                raise LoweringError(f"it draws random numbers at {origin_of(node).source}, which must be PyTorch's")


def _explained(error: Exception) -> str:
    if isinstance(error, LoweringError):
        return str(error)
    if isinstance(error, Opaque):
        return f"it returns {error}"
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_LIBRARIES)]
    where = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    if "DataDependent" in type(error).__name__ or "numpy()" in str(error):
        return f"its Python reads the values of a tensor{where}"
    return f"it cannot be traced{where} ({type(error).__name__}: {first_line(error)})"
