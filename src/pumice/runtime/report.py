"""What runs where."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from pumice.plan.model import Dispatch, HostCall, Plan, Segment, leaves
from pumice.plan.sizes import evaluate
from pumice.plan.steps import largest_sizes, loop_starts
from pumice.vulkan import Device

_PLACES = {"device": "the device", "split": "the device, in pieces", "cpu": "the CPU", "not called": "not called yet"}


class Planned(Protocol):
    @property
    def plan(self) -> Plan: ...


@dataclass(frozen=True)
class HostOp:
    op: str
    reason: str
    source: str  # "file.py:line"


@dataclass(frozen=True)
class Compilation:
    reason: str  # Why no earlier program served.
    inputs: str
    seconds: float


@dataclass(frozen=True)
class Part:
    """A module of what was optimized, or another of its entry points."""

    name: str
    kind: str  # Its class.
    place: str  # "device", "split" (its children are on the device), "cpu" or "not called".
    reason: str
    precision: str = ""
    compilations: tuple[Compilation, ...] = ()


@dataclass(frozen=True)
class DeviceMemory:
    """In bytes."""

    held: int  # By all of Pumice's programs in this process.
    free: int
    total: int


@dataclass(frozen=True)
class Report:
    """Covers all the methods of a program, or of several. Printed, it is a table."""

    target: str
    precision: str
    segments: int
    dispatches: int  # Where sizes choose among variants of a kernel, those of the largest sizes.
    kernels: int
    weight_bytes: int
    state_bytes: int
    host_ops: list[HostOp]
    notes: list[str]
    parts: list[Part] = field(default_factory=list)
    memory: DeviceMemory | None = field(default=None, compare=False)

    @staticmethod
    def of(plan: Plan) -> "Report":
        segments = dispatches = 0
        host_ops = []
        for method in plan.methods:
            sizes = largest_sizes(method)
            for stage in leaves(method.stages):
                if isinstance(stage, Segment):
                    segments += 1
                    dispatches += sum(_rounds(each) for each in stage.dispatches if evaluate(each.guard, sizes))
                elif isinstance(stage, HostCall):
                    host_ops.append(HostOp(stage.origin.op, stage.reason, stage.origin.source))
        return Report(
            target=plan.target.name,
            precision=plan.precision,
            segments=segments,
            dispatches=dispatches,
            kernels=len(plan.kernels),
            weight_bytes=sum(block.size for block in plan.weights) + sum(evaluate(x.size, {}) for x in plan.images),
            state_bytes=sum(block.size for block in plan.state),
            host_ops=host_ops,
            notes=list(plan.notes),
        )

    @staticmethod
    def together(programs: Sequence[Planned]) -> "Report":
        """Weights that several of them use are counted once."""
        plans = [program.plan for program in programs]
        reports = list(map(Report.of, plans))
        return Report(
            target=", ".join(dict.fromkeys(x.target for x in reports)),
            precision=", ".join(dict.fromkeys(x.precision for x in reports)),
            segments=sum(x.segments for x in reports),
            dispatches=sum(x.dispatches for x in reports),
            kernels=len({kernel.spirv for plan in plans for kernel in plan.kernels}),
            weight_bytes=_distinct_bytes(plans),
            state_bytes=sum(x.state_bytes for x in reports),
            host_ops=list(dict.fromkeys(op for x in reports for op in x.host_ops)),
            notes=list(dict.fromkeys(note for x in reports for note in x.notes)),
        )

    def __str__(self) -> str:
        summary = [
            ("Target", self.target),
            ("Precision", self.precision or "none yet"),
            ("GPU segments", str(self.segments)),
            ("Dispatches", f"{self.dispatches} (of {self.kernels} distinct kernels)"),
            ("Weights", _amount(self.weight_bytes)),
            *([("State", _amount(self.state_bytes))] if self.state_bytes else []),
            ("Host operators", str(len(self.host_ops) or "none")),
        ]
        if self.memory:
            held, free, total = map(_amount, (self.memory.held, self.memory.free, self.memory.total))
            summary.append(("Device memory", f"Pumice holds {held}; {free} of {total} are free"))
        parts = [_table(summary)]
        if self.parts:
            rows = [(x.name, x.kind, _PLACES[x.place], x.precision, x.reason) for x in self.parts]
            parts.append(_table([("Part", "Class", "Runs on", "Precision", "Why"), *rows]))
        if compiled := [(x.name, f"{y.seconds:.1f}", y.inputs, y.reason) for x in self.parts for y in x.compilations]:
            parts.append(_table([("Compiled", "Seconds", "Inputs", "Why"), *compiled]))
        if self.host_ops:
            parts.append(
                _table([("Operator", "Source", "Reason"), *((h.op, h.source, h.reason) for h in self.host_ops)])
            )
        if self.notes:
            parts.append("\n".join(f"Note: {note}" for note in self.notes))
        return "\n\n".join(parts)


def with_memory(report: Report, device: Device) -> Report:
    return replace(report, memory=DeviceMemory(device.allocated_bytes, device.free_bytes, device.adapter.memory))


def _distinct_bytes(plans: Sequence[Plan]) -> int:
    """A blob is named by its values. It reaches to the next one, or with padding less far in some plan."""
    sizes: dict[object, int] = {x: evaluate(x.size, {}) for plan in plans for x in plan.images}
    for block in (block for plan in plans for block in plan.weights):
        starts = sorted((x.offset, x.blob) for x in block.contents)
        for (start, blob), (stop, _) in itertools.pairwise([*starts, (block.size, "")]):
            sizes[blob] = min(stop - start, sizes.get(blob, stop))
    return sum(sizes.values())


def _rounds(dispatch: Dispatch) -> int:
    """A loop whose length varies counts once."""
    fixed = tuple(loop for loop in dispatch.loops if isinstance(loop.end, int) and isinstance(loop.step, int))
    return math.prod(map(len, loop_starts(fixed, {})))


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _amount(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size:,} bytes"
