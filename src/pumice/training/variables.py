"""A program's state by name: reading it, changing it, and making a bundle that starts from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from pumice.lowering.core.value import dtype_of, torch_dtype
from pumice.plan.model import Blob, Bundle, Placement, Plan, Space, Variable, blob_name
from pumice.plan.steps import padded
from pumice.plan.streams import gathered
from pumice.runtime import Program
from pumice.runtime.courier import courier_of
from pumice.runtime.engine import Engine
from pumice.vulkan.memory import Range
from pumice.weights.binding import State
from pumice.weights.boxes import as_bytes, from_bytes


def with_variables(plan: Plan, states: Sequence[State], like: Mapping[str, torch.Tensor]) -> Plan:
    """State that the compiler added, such as the random generator, is flat."""

    def variable(state: State) -> Variable:
        known = like.get(state.name)
        shape = state.recipe.shape if known is None else (*known.shape, *[2] * known.is_complex())
        return Variable(state.name, dtype_of(state.recipe.dtype), tuple(shape), state.block, state.offset)

    return replace(plan, variables=tuple(map(variable, states)))


class Variables(Mapping[str, torch.Tensor]):
    """Each is read when it is asked for. A program that is not `on_device` yet still has its first values."""

    def __init__(self, program: Program, *, on_device: bool) -> None:
        self._program, self._on_device = program, on_device
        self._known = {x.name: x for x in (program.plan if on_device else program.bundle.plans[0]).variables}

    def __len__(self) -> int:
        return len(self._known)

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __contains__(self, name: object) -> bool:
        return name in self._known

    def __getitem__(self, name: str) -> torch.Tensor:
        variable = self._known[name]
        data = self._read(variable) if self._on_device else self._first(variable)
        return from_bytes(data[: variable.size], variable.shape, torch_dtype(variable.dtype))

    def write(self, name: str, values: Sequence[float]) -> None:
        assert self._on_device
        variable, engine = self._known[name], self._engine
        data = as_bytes(torch.tensor(values, dtype=torch_dtype(variable.dtype), device="cpu"))
        with engine.lock:
            courier_of(engine.device).write(_place(engine, variable), [(0, data)])

    @property
    def _engine(self) -> Engine:
        return self._program.method().runner.engine

    def _read(self, variable: Variable) -> Blob:
        engine = self._engine
        with engine.lock:
            return courier_of(engine.device).read(_place(engine, variable))

    def _first(self, variable: Variable) -> Blob:
        bundle = self._program.bundle
        for placement in bundle.plans[0].state[variable.block].contents:
            if placement.offset == variable.offset:
                return gathered(bundle.blobs[placement.blob]).copy()
        return np.zeros(variable.size, np.uint8)


def _place(engine: Engine, variable: Variable) -> Range:
    engine.ensure_open()
    return engine.lasting[Space.STATE][variable.block].part(variable.offset, padded(variable.size))


def starting_from(bundle: Bundle, values: Mapping[str, torch.Tensor]) -> Bundle:
    """Zeros take no room. A variable that is not among the values keeps its own."""
    blobs, names = dict(bundle.blobs), dict[str, str | None]()
    for name, tensor in values.items():
        names[name] = key = blob_name(data) if (data := as_bytes(tensor)).any() else None
        blobs |= {key: data} if key else {}

    def started(plan: Plan) -> Plan:
        contents = [{x.offset: x.blob for x in block.contents} for block in plan.state]
        for variable in (x for x in plan.variables if x.name in names):
            contents[variable.block][variable.offset] = names[variable.name] or ""
        placements = (tuple(Placement(blob, at) for at, blob in sorted(x.items()) if blob) for x in contents)
        return replace(plan, state=tuple(replace(x, contents=y) for x, y in zip(plan.state, placements, strict=True)))

    plans = tuple(map(started, bundle.plans))
    spare = {x.blob for plan in bundle.plans for block in plan.state for x in block.contents} - set(_data_of(plans))
    return Bundle(plans, {name: blob for name, blob in blobs.items() if name not in spare})


def _data_of(plans: Iterable[Plan]) -> Iterator[str | None]:
    for plan in plans:
        yield from (x.blob for block in plan.weights + plan.state for x in block.contents)
        yield from (x.blob for x in plan.images)
        yield from (x.blob for method in plan.all_methods for x in method.values)
