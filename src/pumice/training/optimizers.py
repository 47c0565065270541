"""What PyTorch's optimizers do to one element of a parameter, and the operator that does it to all of them."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from pumice.errors import LoweringError
from pumice.ir import ops
from pumice.ir.scalar import Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.registry import lowers
from pumice.lowering.core.value import Position, Value

Scalars = Mapping[str, Scalar]


class Rule:
    """An optimizer, for the switches of one parameter group. Its numbers are data, and may change with every step."""

    SWITCHES: ClassVar[tuple[str, ...]]  # The group's entries that choose the arithmetic, by being zero or not.
    NUMBERS: ClassVar[tuple[str, ...]]  # Those that it computes with. "1-beta1" is kept so, for the sake of its bits.
    FACTORS: ClassVar[tuple[str, ...]]  # The names that `factors` gives.
    COUNTS: ClassVar[bool] = True  # Whether the optimizer keeps a "step" for each parameter.

    def __init__(self, switches: Sequence[str]) -> None:
        self.switches = tuple(switches)

    @classmethod
    def switches_of(cls, group: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(name for name in ("maximize", *cls.SWITCHES) if group.get(name))

    @staticmethod
    def number(group: Mapping[str, Any], name: str) -> float:
        if name.startswith("1-beta"):
            return 1 - float(group["betas"][int(name[-1]) - 1])
        return 1 - float(group[name[2:]]) if name.startswith("1-") else float(group[name])

    @property
    def moments(self) -> tuple[str, ...]:
        """Its state for each element, under the optimizer's own names. None is worked out from a later one."""
        raise NotImplementedError

    def factors(self, numbers: Mapping[str, Tensor], step: Tensor) -> Mapping[str, Tensor]:
        """What all elements have in common in a step, of which the first is 1."""
        raise NotImplementedError

    def stepped(self, p: Scalar, g: Scalar, state: Scalars, c: Scalars) -> tuple[Scalar, Scalars]:
        """The new parameter and moments."""
        raise NotImplementedError


class SGD(Rule):
    SWITCHES = ("momentum", "nesterov")
    NUMBERS = ("lr", "weight_decay", "momentum", "1-dampening")
    FACTORS = ("lr", "weight_decay", "momentum", "share")
    COUNTS = False

    @property
    def moments(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if "momentum" in self.switches else ()

    def factors(self, numbers: Mapping[str, Tensor], step: Tensor) -> Mapping[str, Tensor]:
        return {**numbers, "share": torch.where(step > 1, numbers["1-dampening"], 1.0)}

    def stepped(self, p: Scalar, g: Scalar, state: Scalars, c: Scalars) -> tuple[Scalar, Scalars]:
        g += c["weight_decay"] * p
        if not self.moments:
            return p - c["lr"] * g, {}
        velocity = c["momentum"] * state["momentum_buffer"] + c["share"] * g
        direction = g + c["momentum"] * velocity if "nesterov" in self.switches else velocity
        return p - c["lr"] * direction, {"momentum_buffer": velocity}


class Adam(Rule):
    """And AdamW, which is Adam with one more switch."""

    SWITCHES = ("amsgrad", "decoupled_weight_decay")
    NUMBERS = ("lr", "weight_decay", "eps", "1-beta1", "1-beta2")
    FACTORS = (*NUMBERS, "stride", "unbias")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + ("amsgrad" in self.switches)]

    def factors(self, numbers: Mapping[str, Tensor], step: Tensor) -> Mapping[str, Tensor]:
        first, second = (-torch.expm1(step * torch.log1p(-numbers[name])) for name in ("1-beta1", "1-beta2"))
        return {**numbers, "stride": numbers["lr"] / first, "unbias": second.rsqrt()}

    def stepped(self, p: Scalar, g: Scalar, state: Scalars, c: Scalars) -> tuple[Scalar, Scalars]:
        if "decoupled_weight_decay" in self.switches:
            p -= c["lr"] * c["weight_decay"] * p
        else:
            g += c["weight_decay"] * p
        mean, power = _towards(state["exp_avg"], g, c["1-beta1"]), _towards(state["exp_avg_sq"], g * g, c["1-beta2"])
        peak = ops.maximum(state["max_exp_avg_sq"], power) if "amsgrad" in self.switches else power
        p -= c["stride"] * mean / (fn.sqrt(peak) * c["unbias"] + c["eps"])
        return p, {"exp_avg": mean, "exp_avg_sq": power, "max_exp_avg_sq": peak}


class RMSprop(Rule):
    SWITCHES = ("momentum", "centered")
    NUMBERS = FACTORS = ("lr", "weight_decay", "eps", "momentum", "1-alpha")

    @property
    def moments(self) -> tuple[str, ...]:
        optional = {"centered": "grad_avg", "momentum": "momentum_buffer"}
        return ("square_avg", *(name for switch, name in optional.items() if switch in self.switches))

    def factors(self, numbers: Mapping[str, Tensor], step: Tensor) -> Mapping[str, Tensor]:
        return numbers

    def stepped(self, p: Scalar, g: Scalar, state: Scalars, c: Scalars) -> tuple[Scalar, Scalars]:
        g += c["weight_decay"] * p
        new = {"square_avg": (spread := _towards(state["square_avg"], g * g, c["1-alpha"]))}
        if "centered" in self.switches:
            new["grad_avg"] = mean = _towards(state["grad_avg"], g, c["1-alpha"])
            spread -= mean * mean
        direction = g / (fn.sqrt(spread) + c["eps"])
        if "momentum" in self.switches:
            new["momentum_buffer"] = direction = c["momentum"] * state["momentum_buffer"] + direction
        return p - c["lr"] * direction, new


def _towards(old: Scalar, new: Scalar, share: Scalar) -> Scalar:
    return old + share * (new - old)


_RULES: dict[str, type[Rule]] = {rule.__name__: rule for rule in (SGD, Adam, RMSprop)}


def rule_for(optimizer: object) -> type[Rule]:
    """A subclass may only choose other defaults. One with a step of its own does what no rule knows."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise LoweringError(f"the optimizer is a {type(optimizer).__name__}. Give one from torch.optim.")
    steps = (vars(cls)["step"] for cls in type(optimizer).__mro__ if "step" in vars(cls))
    own = _innermost(next(steps))
    for name, rule in _RULES.items():
        if own is _innermost(getattr(torch.optim, name).step):
            return rule
    raise LoweringError(
        f"the step of the optimizer {type(optimizer).__name__} cannot be traced into a program. pumice.trainer takes "
        "SGD, Adam, AdamW and RMSprop. Any other works with loss.backward(), after pumice.optimize(model)."
    )


def _innermost(function: Any) -> Any:
    """PyTorch wraps the step of each class when it first makes an optimizer of it."""
    return _innermost(function.__wrapped__) if hasattr(function, "__wrapped__") else function


def update(rule: Rule, p: Tensor, gradient: Tensor, moments: Sequence[Tensor], factors: Tensor) -> list[Tensor]:
    """The new parameter, and then its moments. `factors` are from `shared_factors`."""
    found: list[Tensor] = _update(p, gradient, moments, factors, type(rule).__name__, " ".join(rule.switches))
    return found


def shared_factors(rule: Rule, numbers: Mapping[str, Tensor], step: Tensor, gain: Tensor, taken: Tensor) -> Tensor:
    """Gradients are multiplied by `gain`, and nothing changes unless the step is `taken`."""
    own = rule.factors(numbers, step)
    gain = -gain if "maximize" in rule.switches else gain
    return torch.stack([taken.to(gain.dtype), gain, *(own[name] for name in rule.FACTORS)])


@torch.library.custom_op("pumice::update", mutates_args=())
def _update(p: Tensor, g: Tensor, moments: Sequence[Tensor], factors: Tensor, rule: str, switches: str) -> list[Tensor]:
    """One operator for each parameter, where its arithmetic would be twenty to trace and to fuse again."""
    raise LoweringError(f"the optimizer's step runs only on the device, which does not have {p.dtype}.")


@_update.register_fake
def _(p: Tensor, g: Tensor, moments: Sequence[Tensor], factors: Tensor, rule: str, switches: str) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (p, *moments)]


@lowers("pumice.update.default")
def _lowered(p: Value, g: Value, moments: Sequence[Value], factors: Value, name: str, switches: str) -> list[Value]:
    """Each result is worked out from the old values alone, so each is written straight over its own."""
    rule, wide = _RULES[name](switches.split()), ops.computed_in(p.dtype)
    taken, gain, *rest = (ops.cast(factors[(number,)], wide) for number in range(2 + len(rule.FACTORS)))
    shared = dict(zip(rule.FACTORS, rest, strict=True))

    def result(number: int) -> Value:
        def element(at: Position) -> Scalar:
            old = [ops.cast(x[at], wide) for x in (p, *moments)]
            state = dict(zip(rule.moments, old[1:], strict=True))
            new, state_after = rule.stepped(old[0], ops.cast(g[at], wide) * gain, state, shared)
            return ops.where(taken > 0, state_after[rule.moments[number - 1]] if number else new, old[number])

        return Value(p.shape, wide, element)

    return [result(number) for number in range(1 + len(moments))]
