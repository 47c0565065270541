"""Running one method of a program, from its arguments to its results."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pumice.errors import InputError
from pumice.plan.dtypes import DType
from pumice.plan.model import Blob, HostCall, HostValue, Method, Overflow, Segment
from pumice.plan.sizes import evaluate
from pumice.plan.steps import shape_of, steps, written_state
from pumice.plan.streams import Streamed, gathered
from pumice.runtime.arguments import Argument
from pumice.runtime.arrays import STORAGE, to_numpy, to_torch
from pumice.runtime.binding import Binder
from pumice.runtime.engine import Engine
from pumice.runtime.host import HostStage
from pumice.runtime.nesting import Parameters, builder
from pumice.runtime.overflow import warn_of_overflow
from pumice.runtime.recording import Recording
from pumice.runtime.tensors import DeviceTensor, on_device, on_host

Observer: TypeAlias = Callable[[Recording, list[Any]], object]
"""Runs each segment for a caller who looks after the state itself, and wants no argument written back."""

_KNOWN_SHAPES = 256


class _Stage(NamedTuple):
    plan: Segment | HostCall
    host: HostStage | None
    derived: Sequence[int]  # Inputs that are computed from the sizes.
    binder: Binder | None


class Runner:
    """Runs a method's stages. Its values are a list that follows `Method.values`."""

    def __init__(self, method: Method, blobs: Mapping[str, Blob | Streamed], engine: Engine) -> None:
        self.method = method
        self.engine = engine
        specs = method.values
        self.parameters = Parameters(method.arguments, "The program" if method.name == "forward" else method.name)
        self.build = builder(method.results)
        self._arguments = [Argument(specs[index], engine.device) for index in method.inputs]
        self._constants = [None if spec.blob is None else _constant(spec, blobs[spec.blob]) for spec in specs]
        self._binder = Binder(method, method.inputs, None, "Input")
        self._variants = [Runner(variant, blobs, engine) for variant in method.variants]
        self._known_shapes: dict[tuple[Any, ...], tuple[Runner | None, dict[str, int]]] = {}
        self._strided = [at for at, argument in enumerate(self._arguments) if argument.spec.strides is not None]

        made = {index for stage in method.stages for index in stage.outputs}
        given = made.union(method.inputs)
        derived = {index for index, spec in enumerate(specs) if index not in given and spec.size is not None}
        self._derived_results = sorted(derived.intersection(method.outputs))
        self._stages, bound = [], self._binder.bound
        for stage in method.stages:
            host = HostStage(stage, specs) if isinstance(stage, HostCall) else None
            binder = Binder(method, stage.outputs, bound, "The intermediate value")
            bound = binder.bound
            needed = binder if host or binder.symbols else None
            self._stages.append(_Stage(stage, host, sorted(derived.intersection(stage.inputs)), needed))
        # A result must not share memory with an argument, a constant or another result.
        self._results = []
        for index in method.outputs:
            self._results.append((index, specs[index], index in made))
            made.discard(index)
        self._at_risk = self._state_at_risk()

    def _state_at_risk(self) -> frozenset[int]:
        """The state that is written while the call can still fail. What grows is too large to keep a copy of."""
        blocks: set[int] = set()
        for stage in self._stages:
            if isinstance(stage.plan, Segment) and (
                stage is not self._stages[-1] or stage.plan.late_checks or stage.binder
            ):
                blocks |= written_state(stage.plan)
        return frozenset(blocks) - self.engine.growing

    def run(self, leaves: Sequence[Any], observer: Observer | None = None) -> list[Any]:
        method, engine = self.method, self.engine
        if engine.device.failure:  # Before the lock, which a fork may have copied while it was held.
            engine.ensure_open()
        values: list[Any] = self._constants.copy()
        signature = []
        for index, argument, leaf in zip(method.inputs, self._arguments, leaves, strict=True):
            value = values[index] = argument.accept(leaf)
            if not argument.spec.number:
                signature.append(value.shape)
            elif argument.spec.size is not None:
                signature.append(value)
        known = self._known_shapes.get(key := tuple(signature))
        if known is None:
            known = self._bind(values)
            if len(self._known_shapes) >= _KNOWN_SHAPES:
                self._known_shapes.clear()
            self._known_shapes[key] = known
        variant, sizes = known
        if variant:
            return variant.run(leaves, observer)
        for at in self._strided:
            self._arguments[at].check_strides(leaves[at], sizes)
        if method.write_backs:
            self._check_writable(leaves)
        types = set(map(type, leaves))
        resident = DeviceTensor in types
        overflows: list[Overflow] = []

        with engine.lock:
            if engine.closed:
                engine.ensure_open()
            if self._at_risk and not observer:
                engine.undo.save(self._at_risk)
                try:
                    sizes = self._run_stages(values, sizes, resident, observer, overflows)
                except BaseException:
                    engine.undo.restore(self._at_risk)
                    raise
            else:
                sizes = self._run_stages(values, sizes, resident, observer, overflows)

        for index in self._derived_results:
            values[index] = _derive(method.values[index], sizes)
        results = self._present(values, resident, types)
        if method.write_backs and not observer:
            self._write_back(leaves, values)
        if overflows:
            warn_of_overflow(overflows[0])
        return results

    def chosen(self, leaves: Sequence[Any]) -> "Runner":
        """The variant that runs on these arguments, or else this method itself."""
        return self.sized(leaves)[0]

    def sized(self, leaves: Sequence[Any]) -> tuple["Runner", dict[str, int]]:
        """What `chosen` gives, and its sizes."""
        accepted = (argument.accept(leaf) for argument, leaf in zip(self._arguments, leaves, strict=True))
        variant, sizes = self._bind(dict(zip(self.method.inputs, accepted, strict=True)))
        return variant or self, sizes

    def reserve(self, leaves: Sequence[Any]) -> None:
        """Makes the state that grows as large as a call with these arguments would, if memory is plentiful."""
        runner, sizes = self.sized(leaves)
        self.engine.ensure_open()
        with self.engine.lock:
            self.engine.ensure_open()
            for stage in runner.method.stages:
                if isinstance(stage, Segment) and len(sizes) == len(runner.method.symbols):
                    spans = (span for step in steps(stage.dispatches, sizes) for span in step.spans)
                    self.engine.grow(spans, if_easy=True)

    def _bind(self, values: Any) -> tuple["Runner | None", dict[str, int]]:
        """The sizes of the arguments, or the variant that takes them."""
        try:
            return None, self._binder.bind(values, {})
        except InputError:
            for variant in self._variants:
                pairs = zip(variant.method.inputs, self.method.inputs, strict=True)
                with contextlib.suppress(InputError):
                    return variant, variant._bind({theirs: values[ours] for theirs, ours in pairs})[1]
            raise

    def _run_stages(
        self,
        values: list[Any],
        sizes: dict[str, int],
        resident: bool,
        observer: Observer | None,
        overflows: list[Overflow],
    ) -> dict[str, int]:
        for number, (plan, host, derived, binder) in enumerate(self._stages):
            for index in derived:
                values[index] = _derive(self.method.values[index], sizes)
            if host:
                host.run(values)
            else:
                there = self._resident_values(plan, values) if resident else ()
                key = (self.method.name, number, there, *sizes.values())
                recording = self._recording(key, plan, sizes, there)
                if observer:
                    observer(recording, values)
                elif overflow := recording.replay(values):
                    overflows.append(overflow)
            if binder:
                sizes = binder.bind(values, sizes)
        return sizes

    def _recording(self, key: Any, plan: Segment | HostCall, sizes: dict[str, int], there: Sequence[int]) -> Recording:
        assert isinstance(plan, Segment)
        return self.engine.recorded(key, lambda: Recording(self.engine, self.method.values, plan, sizes, there))

    def _resident_values(self, plan: Segment | HostCall, values: list[Any]) -> tuple[int, ...]:
        inputs = (index for index in plan.inputs if type(values[index]) is DeviceTensor)
        return (*inputs, *(index for index in plan.outputs if not self.method.values[index].number))

    def _present(self, values: list[Any], resident: bool, types: set[type]) -> list[Any]:
        """The results, as the kind of tensor that the caller gave."""
        convert = to_torch if _wants_torch(types) else to_numpy
        results = []
        for index, spec, is_fresh in self._results:
            value = values[index]
            if spec.number:
                results.append(value)
            elif resident:
                results.append(on_device(value, spec.dtype, self.engine.device))
            else:
                value = value if is_fresh else np.array(on_host(value, spec.dtype), STORAGE[spec.dtype], order="C")
                results.append(convert(value, spec.dtype))
        return results

    def _check_writable(self, leaves: Sequence[Any]) -> None:
        pairs = list(zip(self._arguments, leaves, strict=True))
        for write_back in self.method.write_backs:
            at = self.method.inputs.index(write_back.input)
            self._arguments[at].check_writable(leaves[at], pairs[:at] + pairs[at + 1 :])

    def _write_back(self, leaves: Sequence[Any], values: list[Any]) -> None:
        method, finals = self.method, []
        for write_back in method.write_backs:
            value, dtype = values[write_back.value], method.values[write_back.value].dtype
            if write_back.value in method.inputs:  # As in a swap: it may itself be about to change.
                resident = isinstance(value, DeviceTensor)
                value = on_device(value, dtype, self.engine.device) if resident else on_host(value, dtype).copy()
            finals.append((method.inputs.index(write_back.input), value))
        for at, value in finals:
            self._arguments[at].write_back(leaves[at], value)


def _wants_torch(types: set[type]) -> bool:
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.Tensor in types or any(issubclass(each, torch.Tensor) for each in types):
        return True
    return types <= {bool, int, float}  # With no tensor to go by, a caller who has PyTorch gets its tensors.


def _constant(spec: HostValue, data: Blob | Streamed) -> Any:
    array = gathered(data).view(STORAGE[spec.dtype])
    shape = shape_of(spec, {})
    array = array[: np.prod(shape, dtype=int)].reshape(shape)
    return array.item() if spec.number else array


def _derive(spec: HostValue, sizes: Mapping[str, int]) -> int | bool:
    assert spec.size is not None
    value = evaluate(spec.size, sizes)
    return bool(value) if spec.dtype is DType.BOOL else value
