"""Going through a method's stages: segments, host operators, branches and loops."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from pumice.plan.dtypes import DType
from pumice.plan.model import HostCall, HostValue, If, Method, Overflow, Segment, Stage, While, leaves
from pumice.plan.sizes import evaluate
from pumice.plan.steps import symbols_used, written_state
from pumice.runtime.binding import Binder
from pumice.runtime.engine import Engine
from pumice.runtime.host import HostStage
from pumice.runtime.recording import Recording
from pumice.runtime.tensors import DeviceTensor

Observer: TypeAlias = Callable[[Recording, list[Any]], object]
"""Runs each segment for a caller who looks after the state itself, and wants no argument written back."""

Sizes: TypeAlias = dict[str, int]

STATE_KEPT = "The program is still usable, and its state is as it was before the call."


class Call(NamedTuple):
    values: list[Any]  # They follow `Method.values`.
    resident: bool  # Whether results are to be DeviceTensors.
    observer: Observer | None
    overflows: list[Overflow]


class _Runnable(Protocol):
    bound: frozenset[str]  # The symbols that are known afterwards.

    def run(self, call: Call, sizes: Sizes) -> Sizes: ...


class Stages:
    """Some that run one after another."""

    def __init__(self, stages: Sequence[Stage], method: Method, engine: Engine, bound: frozenset[str]) -> None:
        self.each: list[_Runnable] = []
        for stage in stages:
            self.each.append(_KINDS[type(stage)](stage, method, engine, bound))
            bound = self.each[-1].bound
        self.bound = bound

    def run(self, call: Call, sizes: Sizes) -> Sizes:
        for stage in self.each:
            sizes = stage.run(call, sizes)
        return sizes


def state_at_risk(method: Method) -> frozenset[int]:
    """The blocks that are written while the call can still fail."""
    segments = (x for x in leaves(method.stages) if isinstance(x, Segment) and not _is_final(x, method))
    return frozenset().union(*map(written_state, segments))


def _is_final(segment: Segment, method: Method) -> bool:
    binds = any(symbol.value in segment.outputs for symbol in method.symbols)
    return _ends(segment, method.stages) and not segment.late_checks and not binds


def _ends(segment: Segment, stages: Sequence[Stage]) -> bool:
    last = stages[-1] if stages else None
    return _ends(segment, last.then) or _ends(segment, last.otherwise) if isinstance(last, If) else segment is last


def derived_among(indices: Collection[int], method: Method) -> list[int]:
    """The numbers that nothing gives, and that are computed from the sizes."""
    numbers = {index for index in indices if method.values[index].size is not None}.difference(method.inputs)
    return sorted(numbers.difference(*(stage.outputs for stage in leaves(method.stages))) if numbers else ())


def derive(spec: HostValue, sizes: Mapping[str, int]) -> int | bool:
    assert spec.size is not None
    value = evaluate(spec.size, sizes)
    return bool(value) if spec.dtype is DType.BOOL else value


class _OnHost:
    def __init__(self, plan: HostCall, method: Method, _: Engine, bound: frozenset[str]) -> None:
        self._specs, self._derived = method.values, derived_among(plan.inputs, method)
        self._host = HostStage(plan, method.values)
        self._binder = Binder(method, plan.outputs, bound, "The intermediate value")
        self.bound = self._binder.bound

    def run(self, call: Call, sizes: Sizes) -> Sizes:
        for index in self._derived:
            call.values[index] = derive(self._specs[index], sizes)
        self._host.run(call.values)
        return self._binder.bind(call.values, sizes)


class _OnDevice:
    def __init__(self, plan: Segment, method: Method, engine: Engine, bound: frozenset[str]) -> None:
        self._plan, self._specs, self._engine = plan, method.values, engine
        self._derived = derived_among(plan.inputs, method)
        binder = Binder(method, plan.outputs, bound, "The intermediate value")
        self._binder, self.bound = binder if binder.symbols else None, binder.bound
        self._is_final, self._is_alone = _is_final(plan, method), len(method.stages) == 1 and plan is method.stages[0]

    @functools.cached_property
    def _symbols(self) -> Sequence[str]:
        """A size that changes from call to call must not have the segments that ignore it recorded again."""
        return sorted(symbols_used(self._plan, self._specs))

    def run(self, call: Call, sizes: Sizes, turns: int = 1) -> Sizes:
        values, resident, observer, overflows = call
        for index in self._derived:
            values[index] = derive(self._specs[index], sizes)
        there = self._resident_values(values) if resident else ()
        key = (id(self._plan), there, turns, *(sizes.values() if self._is_alone else map(sizes.get, self._symbols)))
        recording = self._engine.recorded(
            key, lambda: Recording(self._engine, self._specs, self._plan, sizes, there, turns, final=self._is_final)
        )
        if observer:
            observer(recording, values)
        elif overflow := recording.replay(values):
            overflows[1:] = [overflow]  # Only the first is told of, and a loop may have any number.
        return self._binder.bind(values, sizes) if self._binder else sizes

    def _resident_values(self, values: list[Any]) -> tuple[int, ...]:
        inputs = (index for index in self._plan.inputs if type(values[index]) is DeviceTensor)
        return (*inputs, *(index for index in self._plan.outputs if not self._specs[index].number))


class _Choice:
    def __init__(self, plan: If, method: Method, engine: Engine, bound: frozenset[str]) -> None:
        self._condition = plan.condition
        self._then, self._otherwise = (Stages(x, method, engine, bound) for x in (plan.then, plan.otherwise))
        self.bound = self._then.bound & self._otherwise.bound

    def run(self, call: Call, sizes: Sizes) -> Sizes:
        return (self._then if evaluate(self._condition, sizes) else self._otherwise).run(call, sizes)


class _Loop:
    def __init__(self, plan: While, method: Method, engine: Engine, bound: frozenset[str]) -> None:
        self._plan, self._body, self.bound = plan, Stages(plan.body, method, engine, bound), bound
        first, *others = self._body.each
        self._segment = first if isinstance(first, _OnDevice) and not others else None

    def run(self, call: Call, sizes: Sizes) -> Sizes:
        plan = self._plan
        left, at_once = evaluate(plan.turns, sizes), plan.most_at_once(sizes)
        try:
            while left > 0:
                if self._segment:
                    self._segment.run(call, sizes, min(left, at_once))
                else:
                    self._body.run(call, sizes)
                left = int(call.values[plan.more])
        except KeyboardInterrupt as interrupt:
            interrupt.args = (f"The call was stopped in the loop {plan.origin}. {STATE_KEPT}",)
            raise
        return sizes


_KINDS: dict[type, Callable[[Any, Method, Engine, frozenset[str]], _Runnable]] = {
    Segment: _OnDevice,
    HostCall: _OnHost,
    If: _Choice,
    While: _Loop,
}
