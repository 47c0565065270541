"""Running one method of a program, from its arguments to its results."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pumice.errors import InputError, OutOfMemoryError
from pumice.plan import model
from pumice.plan.model import Blob, HostValue, Method, Segment
from pumice.plan.steps import shape_of, steps
from pumice.plan.streams import Streamed, gathered
from pumice.runtime.arguments import Argument
from pumice.runtime.arrays import STORAGE, to_numpy, to_torch
from pumice.runtime.binding import Binder
from pumice.runtime.engine import Engine
from pumice.runtime.nesting import Parameters, builder
from pumice.runtime.overflow import warn_of_overflow
from pumice.runtime.stages import STATE_KEPT, Call, Observer, Stages, derive, derived_among, state_at_risk
from pumice.runtime.tensors import DeviceTensor, on_device, on_host

_KNOWN_SHAPES = 256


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

        self._derived_results = derived_among(method.outputs, method)
        self._stages = Stages(method.stages, method, engine, self._binder.bound)
        # Whether a call can fail for what it found on the way, and so leave its caller wondering about the state.
        self._fails_late = len(list(model.leaves(method.stages))) > 1 or len(self._binder.symbols) < len(method.symbols)
        made = {index for stage in model.leaves(method.stages) for index in stage.outputs}
        # A result must not share memory with an argument, a constant or another result.
        self._results = []
        for index in method.outputs:
            self._results.append((index, specs[index], index in made))
            made.discard(index)
        self._at_risk = state_at_risk(method) - engine.growing  # What grows is too large to keep a copy of.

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
        call = Call(values, resident, observer, [])

        with engine.lock:
            if engine.closed:
                engine.ensure_open()
            if at_risk := not observer and self._at_risk:
                engine.undo.save(at_risk)
            try:
                sizes = self._stages.run(call, sizes)
            except BaseException as error:
                if at_risk:
                    engine.undo.restore(at_risk)
                if self._fails_late and isinstance(error, InputError | OutOfMemoryError):
                    error.args = (f"{str(error).rstrip('.')}. {STATE_KEPT}",)
                raise

        for index in self._derived_results:
            values[index] = derive(method.values[index], sizes)
        results = self._present(values, resident, types)
        if method.write_backs and not observer:
            self._write_back(leaves, values)
        if call.overflows:
            warn_of_overflow(call.overflows[0])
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
