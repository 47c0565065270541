"""What runs where."""

import math
from dataclasses import dataclass

from pumice.plan.model import Dispatch, HostCall, Plan, Segment
from pumice.plan.sizes import evaluate
from pumice.plan.steps import largest_sizes, loop_starts


@dataclass(frozen=True)
class HostOp:
    op: str
    reason: str
    source: str  # "file.py:line"


@dataclass(frozen=True)
class Report:
    """Covers all of a program's methods. Printed, it is a table."""

    target: str
    precision: str
    segments: int
    dispatches: int  # Where sizes choose among variants of a kernel, those of the largest sizes.
    kernels: int
    weight_bytes: int
    state_bytes: int
    host_ops: list[HostOp]
    notes: list[str]

    @staticmethod
    def of(plan: Plan) -> "Report":
        segments = dispatches = 0
        host_ops = []
        for method in plan.methods:
            sizes = largest_sizes(method)
            for stage in method.stages:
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

    def __str__(self) -> str:
        summary = [
            ("Target", self.target),
            ("Precision", self.precision),
            ("GPU segments", str(self.segments)),
            ("Dispatches", f"{self.dispatches} (of {self.kernels} distinct kernels)"),
            ("Weights", _amount(self.weight_bytes)),
            *([("State", _amount(self.state_bytes))] if self.state_bytes else []),
            ("Host operators", str(len(self.host_ops) or "none")),
        ]
        parts = [_table(summary)]
        if self.host_ops:
            parts.append(
                _table([("Operator", "Source", "Reason"), *((h.op, h.source, h.reason) for h in self.host_ops)])
            )
        if self.notes:
            parts.append("\n".join(f"Note: {note}" for note in self.notes))
        return "\n\n".join(parts)


def _rounds(dispatch: Dispatch) -> int:
    """A loop whose length varies counts once."""
    fixed = tuple(loop for loop in dispatch.loops if isinstance(loop.end, int) and isinstance(loop.step, int))
    return math.prod(map(len, loop_starts(fixed, {})))


def _table(rows: "list[tuple[str, str]] | list[tuple[str, str, str]]") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _amount(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size:,} bytes"
