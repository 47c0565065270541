"""A model and its optimizer as named tensors: those that a step starts from, and where each goes back to."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pumice.errors import InputError, LoweringError
from pumice.frontend import private
from pumice.frontend.constants import deferred
from pumice.frontend.tracing.functions import as_module
from pumice.frontend.tracing.module_snapshot import Snapshot
from pumice.training.optimizers import Rule, rule_for

_ANEW = "Call sync(), and make another trainer."


@dataclass(frozen=True)
class Cohort:
    """Parameters of one group that have had equally many steps, and so share a count and the factors that follow."""

    rule: Rule
    group: int
    count: str
    members: tuple[str, ...]


def number_name(number: str) -> str:
    """Of the tensor that has this entry of each parameter group."""
    return f"optimizer.{number}"


def moment_name(parameter: str, moment: str) -> str:
    return f"optimizer.state.{parameter}.{moment}"


class Learner:
    """With `masters`, 16-bit parameters are trained as float32."""

    def __init__(self, model: nn.Module, loss_function: Callable[..., Any], optimizer: Any, *, masters: bool) -> None:
        if not isinstance(model, nn.Module):
            raise LoweringError(f"the model is a {type(model).__name__}. pumice.trainer takes an nn.Module.")
        if not callable(loss_function):
            raise LoweringError("loss_function must be a function of the model and a batch, which gives the loss.")
        self._rule, self._optimizer = rule_for(optimizer), optimizer
        if private.step_hooks(optimizer):
            raise LoweringError("the optimizer has hooks around its step, which a program cannot call. Remove them.")
        self.function = as_module(functools.partial(loss_function, model))
        self.tensors = _named_tensors(model, self.function)  # The user's own, each under one name.
        self.registered = {id(x) for x in (*self.function.parameters(), *self.function.buffers())}
        self.modules = {id(x): name for owner in (self.function, model) for name, x in owner.named_modules()}
        self._modes = [(x, x.training) for x in self.function.modules()]
        self._structure = self._optimizer_structure()
        self.cohorts = self._cohorts()
        self.trained = {name: cohort for cohort in self.cohorts for name in cohort.members}
        if not self.trained:
            raise LoweringError("none of the optimizer's parameters is one of the model's that requires a gradient.")

        self.initial = {name: x.detach() for name, x in self.tensors.items()}  # With the optimizer's tensors.
        for name in self.trained:
            if masters and self.initial[name].dtype.itemsize < 4:
                self.initial[name] = self.initial[name].float()
        self.precision = max((self.initial[x].dtype for x in self.trained), key=lambda dtype: dtype.itemsize)
        self.precision = torch.promote_types(self.precision, torch.float32)  # Of the optimizer's numbers.
        self.initial |= {name: torch.tensor(x, dtype=self.precision) for name, x in self.numbers().items()}
        for cohort in self.cohorts:
            self.initial[cohort.count] = torch.tensor(self._steps_of(self.tensors[cohort.members[0]], cohort.rule))
            for name in cohort.members:
                self.initial |= dict(self._moments_of(name, cohort.rule))
        self._stamps = self._current_stamps()
        self._overwritten: set[str] = set()

    def numbers(self) -> dict[str, list[float]]:
        """The learning rates and the like, as the optimizer has them now."""
        if self._optimizer_structure() != self._structure:
            raise InputError(f"The optimizer has other parameters or switches than it was compiled with. {_ANEW}")
        groups = self._optimizer.param_groups
        return {number_name(name): [self._rule.number(x, name) for x in groups] for name in self._rule.NUMBERS}

    def note_step(self) -> None:
        private.mark_stepped(self._optimizer)

    def edits(self) -> list[str]:
        """The tensors that the user has changed since the last call of this, or of `write_back`."""
        if (stamps := self._current_stamps()) == self._stamps:
            return []
        names = (*self.tensors, "the optimizer's state")
        found = [name for name, old, new in zip(names, self._stamps, stamps, strict=True) if old != new]
        self._stamps = stamps
        self._overwritten.update(found)
        return found

    def check_constants(self, state: Mapping[str, object]) -> None:
        """Compiling again reads them again."""
        if changed := sorted(self._overwritten.intersection(self.tensors).difference(state)):
            raise InputError(f"{changed[0]} has changed since the trainer was made, and it must compile again. {_ANEW}")

    @contextlib.contextmanager
    def as_compiled(self) -> Iterator[None]:
        """Each module in the mode that it had when the trainer was made."""
        now = [x.training for x, _ in self._modes]
        for module, mode in self._modes:
            module.training = mode
        try:
            yield
        finally:
            for (module, _), mode in zip(self._modes, now, strict=True):
                module.training = mode

    @torch.inference_mode(False)
    @torch.no_grad()
    def write_back(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors.items():
            if name in state:
                tensor.copy_(state[name])
        for cohort in (x for x in self.cohorts if x.count in state):
            steps = int(state[cohort.count])
            for name in (x for x in cohort.members if steps and x in state and cohort.rule.moments):
                own, parameter = self._optimizer.state[self.tensors[name]], self.tensors[name]
                if cohort.rule.COUNTS:
                    own["step"] = torch.tensor(float(steps))
                for moment in cohort.rule.moments:
                    own[moment] = torch.empty_like(parameter).copy_(state[moment_name(name, moment)])
        self._stamps = self._current_stamps()

    def _current_stamps(self) -> list[object]:
        """Loading an optimizer's state replaces its table."""
        own = [(x.is_inference() or private.version(x), x.requires_grad) for x in self.tensors.values()]
        return [*own, id(self._optimizer.state)]

    def _optimizer_structure(self) -> list[object]:
        return [(self._rule.switches_of(x), [*map(id, x["params"])]) for x in self._optimizer.param_groups]

    def _cohorts(self) -> list[Cohort]:
        names, cohorts = {id(x): name for name, x in self.tensors.items()}, list[Cohort]()
        for number, group in enumerate(self._optimizer.param_groups):
            if group.get("differentiable"):
                raise LoweringError("a differentiable optimizer needs second derivatives, which Pumice does not take.")
            rule, alike = self._rule(self._rule.switches_of(group)), dict[int, dict[str, None]]()
            for parameter in (x for x in group["params"] if x.requires_grad and id(x) in names):
                if parameter.is_complex():
                    raise LoweringError(f"{names[id(parameter)]} is complex. Train it as torch.view_as_real gives it.")
                if private.accumulation_hooks(parameter):
                    raise LoweringError(f"{names[id(parameter)]} has a hook on its summed gradient. Remove that.")
                alike.setdefault(self._steps_of(parameter, rule), {})[names[id(parameter)]] = None
            for members in alike.values():
                cohorts.append(Cohort(rule, number, f"optimizer.step.{len(cohorts)}", tuple(members)))
        return cohorts

    def _steps_of(self, parameter: Tensor, rule: Rule) -> int:
        """One that keeps no count only tells its first step from the others."""
        own = self._optimizer.state.get(parameter, {})
        return int(own.get("step", 0)) if rule.COUNTS else int(any(own.get(x) is not None for x in rule.moments))

    def _moments_of(self, name: str, rule: Rule) -> Iterator[tuple[str, Tensor]]:
        own, like = self._optimizer.state.get(self.tensors[name], {}), self.initial[name]
        for moment in rule.moments:
            known = own.get(moment)
            if known is not None and known.shape != like.shape:
                raise LoweringError(f"the optimizer's {moment} for {name} is of another shape. Is it another model's?")
            start = deferred.zeros(like.shape, like.dtype) if known is None else known.detach().to(like.dtype)
            yield moment_name(name, moment), start


def _named_tensors(model: nn.Module, function: nn.Module) -> dict[str, Tensor]:
    """All that the loss function can reach. The model's own have the names that its state dict gives them."""
    loose = ((x.path.removeprefix("self."), x.value) for x in Snapshot(function).slots)
    found: dict[int, tuple[str, Tensor]] = {}
    taken: set[str] = set()
    for name, tensor in (*model.named_parameters(), *model.named_buffers(), *loose):
        if isinstance(tensor, Tensor) and id(tensor) not in found:
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise LoweringError(f"{name} has no values yet. Load the model's weights, or run a lazy model once.")
            if not tensor.is_cpu:
                raise LoweringError(f"{name} is on {tensor.device}. Pumice does its own transfers: call model.cpu().")
            if private.is_wrapper(tensor) or tensor.is_quantized:
                raise LoweringError(f'{name} is quantized already. Give the model in floats, with quantize="int4".')
            if tensor.layout is torch.strided:
                while name in taken or name.startswith(("optimizer.", "trainer.")):
                    name = f"_{name}"
                found[id(tensor)] = name, tensor
                taken.add(name)
    return dict(found.values())
