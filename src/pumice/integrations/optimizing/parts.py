"""One entry point of one module: a call of it runs whole on the device, or else in Python, which calls its children."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from pumice.errors import InputError, LoweringError, first_line
from pumice.frontend import private
from pumice.integrations import lora
from pumice.integrations.optimizing import gradients, telling, turns
from pumice.integrations.optimizing.calls import Call, left_to_pytorch
from pumice.integrations.optimizing.forms import Joiner, Opaque
from pumice.integrations.optimizing.programs import Programs, Ran
from pumice.integrations.optimizing.survey import Survey, has_global_hooks
from pumice.integrations.optimizing.training import Training
from pumice.integrations.optimizing.versions import Version, undisturbed
from pumice.integrations.transformers import recording
from pumice.options import Options
from pumice.runtime import report


@dataclass(frozen=True)
class Obstacle:
    """Why a call does not run as one program."""

    reason: str
    is_ordinary: bool = False  # It is worth a warning only if products are left on the CPU.
    holds_children: bool = False  # They stay in PyTorch too.
    lasts_for: object = None  # The calls for which it need not be found out again.


def title(path: str, module: nn.Module, method: str = "forward") -> str:
    return (path or type(module).__name__) + ("" if method == "forward" else f".{method}")


class Part:
    def __init__(
        self,
        module: nn.Module,
        method: str,
        function: Callable[..., Any],
        path: str,
        options: Options,
        adopt_children: Callable[[], None],
    ) -> None:
        """`function` is the method as it was. `adopt_children` gives entries to those that have been added."""
        self._module, self._method, self._function = module, method, function
        self._name = title(path, module, method) + (f" ({type(module).__name__})" if path else "")
        self._options, self._adopt_children = options, adopt_children
        self._scaling = lora.strength_argument(getattr(module, method))
        self._survey: Survey | None = None
        self._obstacles: dict[object, Obstacle] = {}
        self._watched: set[str] = set()  # The reasons under which it has been seen to run in Python.
        self._has_told = False
        # Such a method tiles, loops over frames or samples, around the child that does the work.
        self._delegates = isinstance(getattr(module, f"{method}r", None), nn.Module) and method != "forward"
        self.programs = Programs(options)
        self._training = Training(module, method, options)
        self.last: Version | Training | Obstacle | None = None
        self.multiplies_on_cpu = False

    def refresh(self) -> None:
        """Forgets what it knew of the module. The next call reads all the weights again."""
        self._survey = None
        self._obstacles.clear()
        self._training.forget()

    @property
    def has_run(self) -> bool:
        return self.last is not None

    @property
    def in_use(self) -> list[report.Planned]:
        """The programs that are on the device, or wait for their turn."""
        return [*(x for x in self.programs.versions if x.program or x is self.last), *self._training.programs]

    def described(self, path: str, *, has_pieces: bool) -> report.Part:
        """`has_pieces` says whether any module within it has a program."""
        name, kind = title(path, self._module, self._method), type(self._module).__name__
        compilations = *self.programs.compilations, *self._training.compilations
        row = report.Part(name, kind, "device", "", compilations=compilations)
        if isinstance(self.last, Training):
            place = "cpu" if not self.last.programs else "split" if self.multiplies_on_cpu else "device"
            return replace(row, place=place, reason=self.last.description, precision=self.last.precision)
        if isinstance(self.last, Version):
            host_ops = len(self.last.report.host_ops)
            notes = (
                f"it is one program, with {host_ops} of its operators on the host" if host_ops else "it is one program",
                self.programs.overflow and f"widened, since {self.programs.overflow}",
                self.last.program is None and "it has left the device to make room",
            )
            return replace(row, reason="; ".join(x for x in notes if x), precision=self.last.plan.precision)
        assert self.last
        is_split = has_pieces and not self.last.holds_children
        products = "; its own products are on the CPU" if is_split and self.multiplies_on_cpu else ""
        return replace(row, place="split" if is_split else "cpu", reason=self.last.reason + products)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if get_proxy_mode() is not None or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return self._function(*args, **kwargs)
        try:
            call = Call(self._method, self._function, args, kwargs, self._scaling)
        except Opaque as error:
            found: Ran | Obstacle = Obstacle(f"it is given {error}", is_ordinary=True)
        else:
            if any(type(x) is not torch.Tensor and private.is_fake(x) for x in call.tensors):
                return self._function(*args, **kwargs)
            if self._is_trained(call) and not self._obstacle_in(call, known=False):
                return self._train(args, kwargs, key=(call.kind, "training"))
            with turns.lock:
                found = self._obstacle_in(call) or self._on_device(call)
        if isinstance(found, Obstacle):
            return self._in_python(found, args, kwargs)
        self.last = found.version
        return Joiner(found.results, call.objects).result(found.outcome)

    def _is_trained(self, call: Call) -> bool:
        """Whether a backward pass can be expected."""
        expected = torch.is_grad_enabled() and (self._module.training or self._training.has_run)
        return expected and any(x.requires_grad for x in itertools.chain(call.tensors, self._module.parameters()))

    def _train(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: object) -> Any:
        if (obstacle := self._obstacles.get(key)) is None:
            try:
                on_product = None if self._training.has_run else self._on_product
                with left_to_pytorch(), telling.watching_for_products(on_product):
                    result = self._training(*args, **kwargs)
            except (LoweringError, private.DynamoError) as error:
                reason = first_line(error)
                if self._options.fallback == "error" and isinstance(error, LoweringError):
                    raise LoweringError(f"{self._name} cannot be compiled: {reason}.") from error
                obstacle = Obstacle(
                    f"it cannot be compiled for training ({reason})", holds_children=True, lasts_for=key
                )
            except InputError as error:  # PyTorch then raises the error that the user's code expects.
                obstacle = Obstacle(str(error).rstrip("."), holds_children=True)
            else:
                self.last = self._training
                if not self._has_told and self.multiplies_on_cpu:
                    self._tell(f"{self._name} trains partly on the CPU, since torch.compile leaves out some of it.")
                return result
        return self._in_python(obstacle, args, kwargs)

    def _obstacle_in(self, call: Call, *, known: bool = True) -> Obstacle | None:
        """What can be told without looking through the module, with what is `known` from compiling for inference."""
        if lora.is_wrapper(self._module):
            return Obstacle("it only chooses adapters", is_ordinary=True)
        if self._delegates and not self.multiplies_on_cpu:
            return Obstacle(f"it calls the {self._method}r", is_ordinary=True)
        if not call.tensors:
            return Obstacle("it is given no tensor", is_ordinary=True)
        for x in call.tensors:
            if not x.is_cpu:
                return _elsewhere(x)
            if x.layout is not torch.strided:
                return Obstacle("it is given a sparse tensor", is_ordinary=True)
        if private.transforms_are_active() or private.in_dual_level():
            return Obstacle("it is called under a transform of torch.func", holds_children=True)
        return None if self.programs.versions or not known else self._obstacles.get((call.kind, self._module.training))

    def _on_device(self, call: Call) -> Ran | Obstacle:
        earlier, survey = self._survey, self._current_survey(call.indices)
        if obstacle := self._obstacle_of(survey):
            return obstacle
        sources, key = gradients.sources_of(call, survey), (call.kind, self._module.training)
        version = self.programs.serving(call, survey)
        if version is None and key in self._obstacles:
            return self._obstacles[key]
        try:
            version = version or self.programs.compile(call, survey)
            if sources and version.written:
                return Obstacle("it changes an argument in place while gradients are on. Use torch.no_grad()")
            ran = self.programs.run(version, call, survey)
        except LoweringError as error:
            if self._options.fallback == "error":
                raise LoweringError(f"{self._name} cannot be compiled: {str(error).rstrip('.')}.") from error
            return self._refusal(str(error).rstrip("."), survey, key)
        except InputError as error:  # PyTorch then raises the error that the user's code expects, or finds a way.
            return Obstacle(str(error).rstrip("."), holds_children=True)
        if survey is not earlier:
            self.programs.tidy(survey)
        if not self._has_told and (host_op := ran.version.unasked_host_op):
            self._tell(f"{host_op.op} at {host_op.source} {host_op.reason}, so it runs on the host.")
        if not sources:
            return ran

        def train(*args: Any, **kwargs: Any) -> Any:
            return self._train(args, kwargs, key=(call.kind, "training"))

        results = gradients.with_history(ran.results, ran.version.findings.constant, call, survey, train)
        return replace(ran, results=results)

    def _current_survey(self, indices: Sequence[torch.Tensor]) -> Survey:
        if self._survey is None or not self._survey.holds(indices):
            with undisturbed():
                survey = Survey(self._module, own_hooks=self._method != "forward")
                if self._survey:
                    survey.follow(self._survey)
            known = (x.facts for x in self.programs.versions if x.facts == survey.facts)
            survey.facts, self._survey = next(known, survey.facts), survey
        return self._survey

    def _obstacle_of(self, survey: Survey) -> Obstacle | None:
        if survey.stray is not None:
            return _elsewhere(survey.stray)
        if survey.hooked:
            return Obstacle(f"{survey.hooked} has a hook, which must see its tensors")
        if len(survey.modules) > 1 and has_global_hooks():
            return Obstacle("there is a hook on all modules, which must see their tensors")
        if survey.has_recorders and recording.is_recording():
            return Obstacle("its caller is collecting what its layers return", is_ordinary=True)
        return None

    def _refusal(self, reason: str, survey: Survey, key: object) -> Obstacle:
        """Dropout is in every layer, and a program for each product between would be slower than none."""
        is_training = self._module.training and any(
            x.training and (x.p if isinstance(x, nn.Dropout) else getattr(x, "track_running_stats", False))
            for x in survey.modules
        )
        advice = ". It is in training mode: call .eval() on it" if is_training else ""
        return Obstacle(reason + advice, holds_children=is_training, lasts_for=key)

    def _in_python(self, obstacle: Obstacle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._options.fallback == "error" and not obstacle.is_ordinary and not obstacle.holds_children:
            raise LoweringError(f"{self._name} cannot be compiled: {obstacle.reason}.")
        self._adopt_children()
        is_new = obstacle.reason not in self._watched and not obstacle.holds_children
        with telling.as_one():
            with (
                left_to_pytorch() if obstacle.holds_children else contextlib.nullcontext(),
                telling.watching_for_products(self._on_product if is_new else None),
            ):
                result = self._function(*args, **kwargs)
            # Only now is it known that the arguments were not at fault.
            self.last = obstacle
            self._watched.add(obstacle.reason)
            if obstacle.lasts_for:
                self._obstacles[obstacle.lasts_for] = obstacle
            if not self._has_told and (not obstacle.is_ordinary or (self.multiplies_on_cpu and not self._delegates)):
                is_whole = obstacle.holds_children or self.multiplies_on_cpu or not any(self._module.children())
                place = "on the CPU" if is_whole else "in pieces, which is slower"
                self._tell(f"{self._name} runs {place}, since {obstacle.reason}.")
        return result

    def _on_product(self) -> None:
        self.multiplies_on_cpu = True

    def _tell(self, message: str) -> None:
        self._has_told = True
        telling.tell(message)


def _elsewhere(tensor: torch.Tensor) -> Obstacle:
    reason = (
        f"it has tensors on {tensor.device}. Pumice does its own transfers: keep the model and its inputs on the CPU"
    )
    return Obstacle(reason, holds_children=True)
