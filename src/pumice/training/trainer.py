"""What `pumice.trainer` returns."""

import contextlib
import math
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, cast

from torch import nn
from torch.utils import _pytree as pytree

from pumice import collecting, progress
from pumice.compiler import build_captured, decompositions
from pumice.errors import DeviceError, InputError, LoweringError, PumiceWarning
from pumice.frontend.aten.origins import check_choices
from pumice.options import Options
from pumice.plan.container import write_bundle
from pumice.plan.model import Bundle, Method, Plan
from pumice.runtime import Program, Report
from pumice.runtime.arguments import Argument
from pumice.runtime.overflow import overflows_noted
from pumice.training.batches import Axis, Form
from pumice.training.learner import Learner
from pumice.training.recomputing import recomputing
from pumice.training.tracing import Step
from pumice.training.updating import LEAST_SCALE, SCALE, Regime
from pumice.training.variables import Variables, starting_from, with_variables
from pumice.weights.sources import Model

_MOST_FORMS = 6  # In one program, which is compiled whole for each that is new. The latest are kept, and the first.


class Trainer:
    """Call it with a batch to take one step. It returns the loss from before the update."""

    def __init__(
        self,
        model: nn.Module,
        loss_function: Callable[..., Any],
        optimizer: Any,
        example_inputs: Any,
        regime: Regime,
        options: Options,
    ) -> None:
        self._learner = learner = Learner(model, loss_function, optimizer, masters=options.half is not None)
        self._regime, self._options = regime, replace(options, trains=True)
        self._initial = learner.initial | regime.initial(learner)
        self._numbers = learner.numbers()
        self._lock = threading.RLock()
        self._varying: set[Axis] = set()
        self.grad_norm = math.nan
        """Of the last call's gradients, before clipping."""
        self.skipped = 0
        """How many batches were left out, because their loss or a gradient was not finite."""

        with collecting.seldom(), progress.task("Compiling"):
            self._steps = [self._trace(Form.of(learner.function, example_inputs, options.dynamic_shapes))]
            check_choices([self._steps[0].captured.module], options)
            self._recomputes = self._steps[0].checkpoints if regime.recompute is None else regime.recompute
            bundle = self._compile(self._steps, self._recomputes)
            self._start(Program(bundle, options.device, lazy=options.targets != ("local",)))
        if options.targets == ("local",):
            self._load()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._follow_the_host()
            self._make_room_for(args, kwargs)
            try:
                return self._step(args, kwargs)
            except DeviceError:  # Memory is taken before anything runs, so the state is as it was.
                if self._recomputes or self._regime.recompute is False or self._program.device.failure:
                    raise
            with collecting.seldom(), progress.task("Compiling to save memory"):
                self._replace(self._compile(self._steps, recomputes=True))
            self._recomputes = True
            return self(*args, **kwargs)

    def sync(self) -> None:
        """Write the weights, the buffers and the optimizer's state back to the model and the optimizer."""
        with self._lock:
            self._learner.edits()
            self._learner.write_back(self._variables)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.pumice` file, whose program goes on from the steps so far, at the present learning rates."""
        with self._lock:
            self._send_numbers()
            bundle = starting_from(self._program.bundle, self._variables)
            plans = (replace(x, methods=tuple(map(_without_norm, x.methods))) for x in bundle.plans)
            write_bundle(replace(bundle, plans=tuple(plans)), path)

    def report(self) -> Report:
        report = self._program.report()
        return replace(report, notes=report.notes + ["Activations are recomputed."] * self._recomputes)

    @property
    def program(self) -> Program:
        """The one that runs now. Its result is the pair of the loss and the gradients' norm."""
        return self._program

    def close(self) -> None:
        """Free the device's memory now. What was learned since the last `sync` or `save` is lost."""
        with self._lock:
            self._program.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A trainer cannot be pickled or copied. Call sync(), and save the model and the optimizer.")

    def __repr__(self) -> str:
        return f"<pumice trainer of {len(self._steps[0].reached)} parameters for {self._program.plan.target.name}>"

    def _step(self, args: Any, kwargs: Any) -> Any:
        with overflows_noted() as overflows:
            result, norm = self._program(*args, **kwargs)
        self._learner.note_step()
        self.grad_norm = norm.item()
        if not math.isfinite(self.grad_norm):
            self.skipped += 1
            # A scale that is too high is found by overflowing. But no scale cures the forward pass.
            may_pass = self._regime.scales_loss and math.isfinite(pytree.tree_leaves(result)[0].item())
            if not may_pass or self._variables[SCALE].item() <= LEAST_SCALE:
                cure = f" Try keep_fp32={list(overflows[0].keep_fp32)}, or precision='bf16'." if overflows else ""
                message = f"A batch was skipped, because its loss or a gradient is not finite.{cure}"
                warnings.warn(message, PumiceWarning, stacklevel=3)
        return result

    def _follow_the_host(self) -> None:
        self._load()
        self._send_numbers()
        if edits := self._learner.edits():
            warnings.warn(
                f"The trainer has its own copy of {edits[0]}, and does not see that it was changed. To go on from the "
                "model and the optimizer as they are now, make another trainer.",
                PumiceWarning,
                stacklevel=3,
            )

    def _send_numbers(self) -> None:
        for name, values in self._learner.numbers().items():
            if values != self._numbers[name]:
                if not all(map(math.isfinite, values)):
                    raise InputError(f"{name} is {values}, which is not finite. No step was taken.")
                self._load()
                self._variables.write(name, values)
                self._numbers[name] = values

    # Programs

    def _trace(self, form: Form) -> Step:
        return Step(self._learner, self._regime, self._initial, form, decompositions(self._options))

    def _compile(self, steps: Sequence[Step], recomputes: bool) -> Bundle:
        """One method, with a variant for each further form of batch. They share all their memory."""
        methods = (recomputing(x.captured) if recomputes else x.captured for x in steps)
        named = [replace(x, name=f"forward[{number}]") if number else x for number, x in enumerate(methods)]
        binding = build_captured(named, self._options)

        def finished(plan: Plan, states: Any) -> Plan:
            first, *others = plan.methods
            return with_variables(
                replace(plan, methods=(replace(first, variants=tuple(others)),)), states, self._initial
            )

        plans = map(finished, binding.bundle.plans, cast(Model, binding.source).compiled.states)
        return replace(binding.bundle, plans=tuple(plans))

    def _start(self, program: Program) -> None:
        self._program, self._variables = program, Variables(program, on_device=False)
        self._served: set[tuple[tuple[int, ...], ...]] = set()
        self._is_loaded = False

    def _load(self) -> None:
        if not self._is_loaded:
            self._program.method()
            self._variables, self._is_loaded = Variables(self._program, on_device=True), True

    def _replace(self, bundle: Bundle) -> None:
        """By way of the host, so that the device never needs room for two, and a failure to load loses nothing."""
        self._learner.check_constants(self._variables)
        program = Program(starting_from(bundle, self._variables), self._options.device, lazy=True)
        self._program.close()
        self._start(program)

    def _make_room_for(self, args: Any, kwargs: Any) -> None:
        """Compiles for a batch that differs from the example only in its sizes. The call tells of other faults."""
        runner, first = self._program.method().runner, self._steps[0].form
        leaves = runner.parameters.leaves(args, kwargs)
        shapes = tuple(tuple(getattr(x, "shape", ())) for x in leaves)
        if shapes in self._served or list(map(len, shapes)) != list(map(len, first.shapes)):
            return
        for number, leaf in zip(runner.method.inputs, leaves, strict=True):
            Argument(runner.method.values[number], runner.engine.device).accept(leaf)
        with contextlib.suppress(InputError):
            runner.sized(leaves)
            self._served.add(shapes)
            return
        if any(0 in new and 0 not in old for old, new in zip(first.shapes, shapes, strict=True)):
            raise InputError(f"The batch is empty: its shapes are {list(map(list, shapes))}. No step was taken.")
        try:
            with collecting.seldom(), progress.task("Compiling for another size"):
                self._add(shapes)
        except LoweringError as error:
            given, example = (list(map(list, x)) for x in (shapes, first.shapes))
            raise InputError(
                f"The batch has the shapes {given}, where the example had {example}, and {error}"
            ) from error
        self._load()

    def _add(self, shapes: Sequence[Sequence[int]]) -> None:
        """One other size, as of a last batch, gets kernels of its own. After that, what has varied is left open."""
        first, *others = self._steps
        varying = self._varying | first.form.varying | first.form.differences(shapes)
        forms = [first.form.resized(shapes, varying)] if others or first.form.varying else []
        for form in (*forms, first.form.resized(shapes)):
            try:
                step = self._trace(form)
                if odd := step.reached ^ first.reached:
                    raise LoweringError(f"only one of the two gives {min(odd)} a gradient.")
                steps = [first, *others[2 - _MOST_FORMS :], step]
                self._replace(self._compile(steps, self._recomputes))
            except LoweringError:
                if not form.varying:
                    raise
            else:
                self._steps, self._varying = steps, varying
                return


def _without_norm(method: Method) -> Method:
    variants = tuple(map(_without_norm, method.variants))
    return replace(method, results=method.results.children[0], outputs=method.outputs[:-1], variants=variants)
