"""Kernels for `Recurrence` nodes."""

from collections.abc import Iterator

from pumice.ir import ops
from pumice.ir.ranges import hint
from pumice.ir.recurrence import FED_BACK, STATE, Recurrence, Workgroup
from pumice.ir.rewrite import substitute
from pumice.kernels.builder import KernelBuilder
from pumice.kernels.launch import Launch
from pumice.plan.dtypes import DType
from pumice.plan.target import Target


def workgroups(node: Recurrence, target: Target) -> Iterator[Workgroup]:
    group = Workgroup.fitting(node.k.extent, target.limits)
    assert group, "lowering unrolls a layer that does not fit"
    yield group


def generate_recurrence(node: Recurrence, target: Target, group: Workgroup) -> Launch:
    kernel = KernelBuilder(node, target)
    sequence, time, unit = node.axes
    units, gates = hint(unit.extent), hint(node.gate.extent)
    weights = [substitute(node.weight, {node.gate: gate}) for gate in range(gates)]
    kernel.constants(UNITS=units, LANES=group.lanes, LENGTH=time.extent)
    kernel.function("weights", (sequence, unit, node.k), weights + [ops.const(0, DType.F32)] * (len(FED_BACK) - gates))
    kernel.function("first_state", (sequence, unit), [node.first_hidden, node.first_memory])
    kernel.function("next_state", (*node.axes, *FED_BACK, *STATE), [node.hidden, node.memory])
    kernel.store_function("store_state", (*node.axes, *STATE), node.stores)
    kernel.loops(time.extent * group.rounds(units) + units)
    return kernel.finish(
        "recurrence",
        groups=sequence.extent,
        invocations=group.lanes * group.splits,
        skeleton="recurrence",
        flops=2 * sequence.extent * time.extent * gates * units * units,
    )
