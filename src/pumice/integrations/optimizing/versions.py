"""One program of a part: which calls it serves, and keeping its weights those of the module."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pumice import collecting, progress
from pumice.errors import InputError, OutOfMemoryError, PumiceWarning
from pumice.frontend import private
from pumice.frontend.aten.origins import names_operator
from pumice.frontend.capture import Captured
from pumice.integrations import lora
from pumice.integrations.optimizing.calls import Call
from pumice.integrations.optimizing.forms import Outcome
from pumice.integrations.optimizing.precision import has_halves
from pumice.integrations.optimizing.remembered import prepared
from pumice.integrations.optimizing.survey import Survey
from pumice.integrations.optimizing.tracing import PREFIX, Findings, Request, Tracing
from pumice.integrations.optimizing.turns import in_turn
from pumice.options import Options
from pumice.plan.model import Method
from pumice.runtime import DeviceTensor, Program, Report, upload
from pumice.runtime.binding import Binder
from pumice.runtime.handover import Binding
from pumice.vulkan import open_device

_KNOWN_SIZES = 4096
_SHOWN = 4


@contextlib.contextmanager
def undisturbed(*, grad: bool = False) -> Iterator[None]:
    """For our own work on tensors, which the modes that the caller is in must not reach."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        torch.autocast("cpu", enabled=False),
        private.disable_current_modes(),
    ):
        yield


class Version:
    def __init__(self, call: Call, survey: Survey, request: Request, options: Options) -> None:
        """Raises a `LoweringError` if the call cannot be compiled."""
        self.kind, self.shapes, self.facts = call.kind, call.shapes, survey.facts
        self.request, self.options = request, options
        self.fixed = {at: x for at, x in call.numbers.items() if at not in request.lifted}
        self.device = open_device(options.device)
        self._takes: dict[object, bool] = {}
        self._marks = survey.marks  # Of the weights that the binding has.
        self._adapters: tuple[object, DeviceTensor, torch.Tensor] | None = None
        self.program: Program | None = None

        grad = torch.is_grad_enabled()

        def capture() -> tuple[list[Captured], Findings]:
            with undisturbed(grad=grad):
                factors = lora.packed({}, request.slots) if request.slots else ()
                return Tracing(call, survey, request).capture([*request.inputs(call.leaves), *factors], options)

        with progress.task(f"Compiling {type(survey.module).__name__}"), collecting.seldom():
            with undisturbed(grad=grad):
                build, self.findings = prepared(call, survey, request, options, capture)
            with undisturbed(), warnings.catch_warnings(action="ignore", category=PumiceWarning):
                binding = in_turn(self, build)  # The part tells of host operators.
                in_turn(self, lambda: self._load(binding))
        (method,) = self.plan.methods
        self.written = {x.inputs.index(each.input) for x in (method, *method.variants) for each in x.write_backs}
        self._methods = method, *method.variants
        self.has_halves = has_halves([*call.tensors, *survey.tensors])
        unasked = (x for x in self.report.host_ops if not any(names_operator(y, x.op) for y in options.host_ops))
        self.unasked_host_op = next(unasked, None)

    @property
    def report(self) -> Report:
        return Report.of(self.plan)

    @property
    def inputs(self) -> str:
        """Their shapes, with a star for each size that may vary."""
        method = self._methods[0]
        specs = [method.values[index] for index in method.inputs[: len(self.shapes) + len(self.request.lifted)]]
        shapes = [f"[{', '.join(str(n) if isinstance(n, int) else '*' for n in x.shape)}]" for x in specs]
        return " ".join(shapes[:_SHOWN]) + (f" and {len(shapes) - _SHOWN} more" if len(shapes) > _SHOWN else "")

    def serves(self, call: Call, survey: Survey) -> bool:
        return (
            self.facts is survey.facts
            and self.kind == call.kind
            and all(repr(call.numbers[at]) == repr(x) for at, x in self.fixed.items())
            and self.takes(call.leaves)
            and survey.fits(self.request.slots)
        )

    def takes(self, leaves: Sequence[Any]) -> bool:
        """Whether their sizes, and the integers that are inputs, are within what was traced."""
        if (key := self._sizes(leaves)) not in self._takes:
            if len(self._takes) >= _KNOWN_SIZES:
                self._takes = {sizes: False for sizes, taken in self._takes.items() if not taken}
            inputs = self.request.inputs(leaves)
            self._takes[key] = any(self._binds(method, inputs) for method in self._methods)
        return self._takes[key]

    def refuse(self, leaves: Sequence[Any]) -> None:
        self._takes[self._sizes(leaves)] = False

    def _sizes(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        integers = (leaves[at] for at in self.request.lifted if type(leaves[at]) is int)
        return *(x.shape for x in leaves if isinstance(x, torch.Tensor)), *integers

    def _binds(self, method: Method, inputs: Sequence[Any]) -> bool:
        own = method.inputs[: len(inputs)]
        try:
            Binder(method, own, None, "Input").bind(dict(zip(own, inputs, strict=True)), {})
        except InputError:
            return False
        return True

    def run(self, leaves: Sequence[Any], survey: Survey, strength: float) -> tuple[Outcome, list[Any]]:
        """`strength` scales the adapters."""
        number, *results = in_turn(self, lambda: self._run(leaves, survey, strength))
        return self.findings.outcomes[number], results

    def _run(self, leaves: Sequence[Any], survey: Survey, strength: float) -> Sequence[Any]:
        if self.program is None or self._marks is not survey.marks:
            with undisturbed():
                self._update(survey)
        assert self.program
        inputs = self.request.inputs(leaves)
        if not self.request.slots:
            return self.program(*inputs)  # type: ignore[no-any-return]
        if self._adapters is None or self._adapters[0] is not survey.adapters:
            with undisturbed():
                self._adapters, (factors, gains) = None, lora.packed(survey.adapters, self.request.slots)
            self._adapters = survey.adapters, upload(factors, self.device), gains
        _, resident, gains = self._adapters
        return [
            x.torch() if isinstance(x, DeviceTensor) else x for x in self.program(*inputs, resident, gains * strength)
        ]

    def is_behind(self, survey: Survey) -> bool:
        return any(survey.marks.get(name) is not mark for name, mark in self._marks.items())

    def _update(self, survey: Survey) -> None:
        changed = [name for name, mark in survey.marks.items() if self._marks[name] is not mark]
        if changed or self.program is None:
            try:
                self._take(survey, changed)
            except InputError:  # A weight that had to be read again has changed unnoticed.
                self._take(survey, list(survey.weights))
        self._marks = survey.marks

    def _take(self, survey: Survey, names: Sequence[str]) -> None:
        state = {PREFIX + name: survey.weights[name] for name in names}
        with progress.task("Loading weights"):
            binding = self._source.updated(state, strict=False)[0]
            with contextlib.suppress(OutOfMemoryError):  # Beside the old program, it need make only what has changed.
                return self._load(binding)
            self.leave()
            return self._load(binding)

    def _load(self, binding: Binding) -> None:
        program = Program(binding.bundle, self.device)
        self.leave()
        self.program, self._source, self.plan = program, binding.source, program.plan

    def leave(self) -> bool:
        program, self.program, self._adapters = self.program, None, None
        if program:
            program.close()
        return program is not None
