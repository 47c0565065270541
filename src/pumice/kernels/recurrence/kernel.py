"""Kernels for `Recurrence` nodes that give each sequence one workgroup."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pumice.ir import ops
from pumice.ir.graph import Store
from pumice.ir.index import INT32_MAX, Symbol
from pumice.ir.index_ranges import hint
from pumice.ir.recurrence import FED_BACK, STATE, Recurrence, Workgroup
from pumice.ir.rewrite import substitute
from pumice.kernels.codegen.builder import KernelBuilder
from pumice.kernels.launch import Launch
from pumice.kernels.work import work_of_step
from pumice.plan.dtypes import DType
from pumice.plan.target import SOFTWARE_LOOP_LIMIT, Target

_RUN_WORK = 250_000_000  # For one sequence in one dispatch: by estimate, 0.5 ms on an H100 and 20 on a slow phone.
FIRST, COUNT = (Symbol(name, 0, INT32_MAX, 0) for name in ("#first", "#count"))  # The steps of one dispatch.


def workgroups(node: Recurrence, target: Target) -> Iterator[Workgroup]:
    group = Workgroup.fitting(node.k.extent, target.limits)
    assert group, "lowering unrolls a layer that does not fit"
    yield group


def generate_recurrence(node: Recurrence, target: Target, group: Workgroup) -> Launch:
    kernel = KernelBuilder(node, target)
    sequence, time, unit = node.axes
    units, gates = hint(unit.extent), hint(node.gate.extent)
    weights = [substitute(node.weight, {node.gate: gate}) for gate in range(gates)]
    places = [((sequence * len(STATE) + part) * units + unit,) for part in range(len(STATE))]
    kernel.constants(UNITS=units, LANES=group.lanes, FIRST=FIRST, COUNT=COUNT)
    kernel.function("weights", (sequence, unit, node.k), weights + [ops.const(0, DType.F32)] * (len(FED_BACK) - gates))
    kernel.function("first_state", (sequence, unit), [node.first_hidden, node.first_memory])
    kernel.function("carried_state", (sequence, unit), [node.carry[place] for place in places])
    kernel.function("next_state", (*node.axes, *FED_BACK, *STATE), [node.hidden, node.memory])
    kernel.store_function("store_state", (*node.axes, *STATE), node.stores)
    kernel.store_function("carry_state", (sequence, unit, *STATE), [*map(partial(Store, node.carry), places, STATE)])
    steps = _steps_at_once(group, units, gates)
    kernel.loops(group.rounds(units, steps))
    launch = kernel.finish(
        "recurrence",
        groups=sequence.extent,
        invocations=group.lanes * group.splits,
        skeleton="recurrence",
        flops=2 * sequence.extent * time.extent * gates * units * units,
    )
    assert launch.constants[:2] == (FIRST, COUNT)
    return replace(
        launch,
        constants=(0, time.extent, *launch.constants[2:]),
        steps_at_once=steps,
        narrowest_stores=(*launch.narrowest_stores, (node.carry, 0)),  # It is also read, so it must not be an image.
    )


def _steps_at_once(group: Workgroup, units: int, gates: int) -> int:
    """Also few enough for a software driver's limit on loops, whatever the target."""
    before, each = group.rounds(units, 0), group.rounds(units, 1) - group.rounds(units, 0)
    return max(min(_RUN_WORK // work_of_step(units, gates), (SOFTWARE_LOOP_LIMIT - before) // each), 1)
