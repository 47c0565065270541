"""Exports a module, and leaves it as it was."""

import io
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from pumice.errors import LoweringError, PumiceWarning
from pumice.frontend.aten.detection import batched_nms_kept_whole
from pumice.frontend.aten.predictions import corrected_predictions
from pumice.frontend.aten.recurrent import layers_kept_whole
from pumice.frontend.aten.shapes import Shapes, recorded_guards
from pumice.frontend.aten.writes import Writes
from pumice.frontend.tracing.assignments import ADOPTED, Assignments
from pumice.frontend.tracing.decisions import Decision, choosing_symbolically, is_model_code, watching
from pumice.frontend.tracing.examples import Example
from pumice.frontend.tracing.growth import Growth
from pumice.frontend.tracing.module_snapshot import Contents, Snapshot, hooks_kept, surroundings
from pumice.frontend.tracing.node_metadata import annotating_once
from pumice.frontend.tracing.repeats import predicting_once
from pumice.frontend.tracing.small_sizes import SmallSizes


@dataclass(frozen=True)
class Trace:
    program: ExportedProgram
    tracer: "Tracer | None" = None  # What made it, unless it came exported.
    decisions: tuple[Decision, ...] = ()

    def sizes(self, least: Iterable[int | None] = ()) -> SmallSizes:
        return SmallSizes(Shapes.of(self.program, recorded_guards(self.program), least), self.decisions)


@dataclass
class _Attempt:
    trace: Trace | None = None
    error: Exception | None = None
    missed: list[str] = field(default_factory=list)  # What `forward` changes, though the program does not.
    followed: list[str] = field(default_factory=list)  # What it assigns, and only a trace that is not strict follows.
    adoptable: list[tuple[str, torch.Tensor]] = field(default_factory=list)  # Loose tensors that were missed.
    warned: list[warnings.WarningMessage] = field(default_factory=list)


class Tracer:
    """Traces one module, as often as needed, in the way that first worked."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.least: list[int | None] = []  # As declared for the first trace.
        self.given: Example | None = None  # The first trace's arguments, before any was made larger.
        self.explores = False  # Whether sizes that take other paths through the model are wanted too.
        self._strict = False
        self._inferring = False  # Only without gradients may a branch or a loop change a tensor in place.
        self._adopted: dict[str, torch.Tensor] = {}  # Loose tensors that are traced as buffers, by the buffer's name.
        self._told: set[str] = set()

    def first(self, example_inputs: Any, dynamic_shapes: Any) -> Trace:
        name = type(self.module).__name__
        try:
            given = Example.of(self.module, example_inputs, dynamic_shapes)
            self.least = given.least(self.module)
            growth = Growth(given, self.module)
        except Exception as error:
            raise _refusal(name, error) from error
        self.given, self.explores = given, dynamic_shapes is True
        errors: list[Exception] = []
        assigned: list[str] = []

        def attempted(example: Example) -> tuple[_Attempt, ExportedProgram] | None:
            with nullcontext() if example is given and not growth.has_choices and not self._strict else _quiet():
                attempt = self._attempt(example)
            if attempt.trace and (example is given or self._stands_for(attempt.trace, given)):
                return attempt, attempt.trace.program
            assigned.extend(attempt.missed + attempt.followed)
            errors.extend([attempt.error] if attempt.error else [])
            return None

        for strict in (False, True):
            self._strict = strict
            if attempt := growth.widest(attempted, thorough=not strict):
                attempt.missed += assigned if strict else []  # Dynamo drops them, and names only their module.
                return self._accept(attempt)
            # What is wrong at the user's own sizes says most, unless that is only that they are too small.
            errors[:] = errors[:1] if growth.is_required or strict else errors[-1:]
        raise _refusal(name, errors[0]) from errors[0]

    def _stands_for(self, trace: Trace, given: Example) -> bool:
        """Where other paths are traced anyway, the given example may be one of them."""
        sizes = trace.sizes(self.least)
        return sizes.shapes.solve(given.leaves) is not None if self.explores else sizes.allows(given.leaves)

    def again(self, example: Example) -> Trace | None:
        """None if the module fails on such arguments."""
        with _quiet():
            attempt = self._attempt(example)
        attempt.warned.clear()
        return attempt.trace and self._accept(attempt)

    def _accept(self, attempt: _Attempt) -> Trace:
        for warning in attempt.warned:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        if missed := [path for path in dict.fromkeys(attempt.missed) if path not in self._told]:
            self._told.update(missed)
            listed = ", ".join(missed[:6]) + (f" and {len(missed) - 6} more" if len(missed) > 6 else "")
            warnings.warn(
                f"{type(self.module).__name__} changes {listed} as it runs, but the program starts every call from "
                "what was there when it was compiled. To carry state from call to call, keep it in a tensor whose "
                "shape and dtype do not change.",
                PumiceWarning,
                stacklevel=7,
            )
        assert attempt.trace
        return attempt.trace

    def _attempt(self, example: Example) -> _Attempt:
        """Which loose tensors are state shows only in a trace, so a module that has some is traced twice."""
        attempt, before = self._export(example), dict(self._adopted)
        if "input mutation" in str(attempt.error) and torch.is_grad_enabled() and not self._inferring:
            self._inferring = True
            attempt = self._export(example)
        while self._adopt(attempt.adoptable):
            with _quiet():
                better = self._export(example)
            if not better.trace and not better.adoptable:
                self._adopted = before
                return attempt
            attempt = better
        return attempt

    def _adopt(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> bool:
        """Says whether any is new. One may be a buffer already, under another name."""
        count, names = len(self._adopted), {id(buffer): name for name, buffer in self.module.named_buffers()}
        for path, tensor in tensors:
            if not any(tensor is other for other in self._adopted.values()):
                own = "_".join([*re.findall(r"\w+", path)[1:], str(len(self._adopted))]) + ADOPTED
                self._adopted[names.get(id(tensor), own)] = tensor
        return len(self._adopted) > count

    def _export(self, example: Example) -> _Attempt:
        attempt = _Attempt()
        assignments = Assignments(self.module, {id(tensor): name for name, tensor in self._adopted.items()})
        with (
            self._left_unchanged(attempt) as snapshot,
            hooks_kept(self.module),
            warnings.catch_warnings(record=True, action="always") as attempt.warned,
            layers_kept_whole(),
            batched_nms_kept_whole(),
            corrected_predictions(),
            nullcontext() if self._strict else annotating_once(self.module.forward),
            watching(is_model_code) as decisions,
            nullcontext() if self._strict else predicting_once(),
            choosing_symbolically(),
            torch.no_grad() if self._inferring else nullcontext(),
            nullcontext() if self._strict else assignments.installed(),  # Dynamo would trace these hooks too.
        ):
            try:
                program = example.exported(self.module, strict=self._strict)
                _refuse_wrapped_constants(program)
                attempt.trace = Trace(program, self, tuple(decisions))
            except Exception as error:
                attempt.error = error
        attempt.missed += assignments.missed
        attempt.followed += assignments.followed
        read, written = _constants(attempt.trace.program) if attempt.trace else (None, set())
        changed = [*assignments.loose, *((path, x, True) for path, x in snapshot.loose if _memory(x) in written)]
        for path, tensor, fits in changed:
            # What is never read only keeps a result. But the tracer can read a single number and leave no sign.
            if read is None or _memory(tensor) in read or tensor.numel() == 1:
                attempt.missed.append(path)
                attempt.adoptable += [(path, tensor)] if fits else []
        return attempt

    @contextmanager
    def _left_unchanged(self, attempt: _Attempt) -> Iterator[Snapshot]:
        snapshot, around = Snapshot(self.module), surroundings(self.module)
        kept = [(path, x, Contents(x)) for path, x in snapshot.loose if Contents.can_be_kept(x)]
        try:
            for name in (name for name in self._adopted if name.endswith(ADOPTED) and "." not in name):
                self.module.register_buffer(name, self._adopted[name])
            yield snapshot
        finally:
            snapshot.restore()
            attempt.missed += (key[1] for key, mark in surroundings(self.module).items() if around.get(key) != mark)
            for path, held, contents in kept:
                if contents.restore():
                    attempt.missed.append(path)
                    attempt.adoptable += [(path, held)] if isinstance(held, torch.Tensor) else []


def _refusal(name: str, error: Exception) -> LoweringError:
    return LoweringError(f"torch.export could not capture {name}. {type(error).__name__}: {error}")


@contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs a traceback for much that fails, which would mislead where failure is only an answer."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _refuse_wrapped_constants(program: ExportedProgram) -> None:
    """Export loses track of what `torch.func` differentiates by, and takes it for a constant."""
    if any(isinstance(x, torch.Tensor) and torch.func.debug_unwrap(x) is not x for x in program.constants.values()):
        raise NotImplementedError(
            "It takes derivatives with torch.func. Trace it with make_fx, and compile that graph."
        )


def _memory(tensor: Any) -> int | None:
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() or None if plain else None


def _constants(program: ExportedProgram) -> tuple[set[int | None], set[int | None]]:
    """The memory of the constants that a graph reads, and of those that are written, by whatever name."""
    signature, written = program.graph_signature, Writes(program.graph_module).written
    held = {**program.state_dict, **program.constants}
    used = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    constants = {name: _memory(held[target]) for name, target in signature.inputs_to_lifted_tensor_constants.items()}
    changed = {_memory(held[x.target]) for x in signature.input_specs if x.arg.name in written and x.target in held}
    read = {memory for name, memory in constants.items() if name in used}
    return read - {None}, (read & changed) - {None}
