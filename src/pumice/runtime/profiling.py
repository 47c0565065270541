"""Where a call's time goes."""

import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pumice.plan.model import Dispatch, Kernel, Origin, Segment, Space, leaves
from pumice.plan.steps import Step, written_state
from pumice.plan.streams import gathered
from pumice.runtime.engine import Engine
from pumice.runtime.program import Program
from pumice.runtime.recording import Recording
from pumice.runtime.snapshot import Snapshot
from pumice.runtime.timing import Stopwatch
from pumice.vulkan.pipelines import kernel_statistics
from pumice.vulkan.statistics import Statistics

_WARM_UP_SECONDS = 0.2  # An idle GPU lowers its clock.


@dataclass(frozen=True)
class DispatchTime:
    """One dispatch, timed by itself between two barriers."""

    segment: int  # Counting the segments as they run.
    dispatch: Dispatch
    kernel: Kernel
    start: float  # When it would start if the dispatches ran one after another.
    seconds: float
    bytes: int  # Those of its windows, which is more than it moves if it touches only part of one.
    flops: int
    groups: tuple[int, ...] | None  # None if the device decides.

    @property
    def origins(self) -> tuple[Origin, ...]:
        return self.dispatch.origins


@dataclass(frozen=True)
class Profile:
    """All times are medians, in seconds."""

    dispatches: tuple[DispatchTime, ...]
    gpu_seconds: float  # The dispatches as a call runs them, where independent ones overlap.
    call_seconds: float  # From arguments to results.
    sizes: Mapping[str, int]
    compiled: Mapping[Kernel, Statistics] = field(default_factory=dict)  # If the driver says how its kernels came out.

    @property
    def host_seconds(self) -> float:
        """What is not kernels: checking, copying to and from the device, submitting, and host operators."""
        return max(self.call_seconds - self.gpu_seconds, 0.0)


def profile(
    program: Program,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str | None = None,
    repeats: int | None = None,
    warm_up_seconds: float = _WARM_UP_SECONDS,
) -> Profile:
    """Time a call, with every repeat starting from the same state. The state and the arguments are left unchanged."""
    runner = program.method(method).runner
    engine = runner.engine
    given = runner.parameters.leaves(tuple(args), kwargs or {})
    software = engine.device.target.software
    repeats = repeats or (3 if software else 21)
    segments = [stage for stage in leaves(runner.method.stages) if isinstance(stage, Segment)]
    written = frozenset().union(*map(written_state, segments))

    engine.ensure_open()
    with engine.lock:
        before = Snapshot(engine.stream, engine.lasting[Space.STATE])
        before.save(written)

        def call(observer: Callable[[Recording, list[Any]], object] = Recording.replay) -> float:
            start = time.perf_counter()
            try:
                runner.build(iter(runner.run(given, observer)))
                return time.perf_counter() - start
            finally:
                before.restore(written)

        spent = call()
        while not software and spent < warm_up_seconds:
            spent += call()
        call_seconds = statistics.median(call() for _ in range(repeats))
        timer = _SegmentTimer(engine, program.plan.kernels, written, repeats)
        call(timer)
        engine.status_words[:] = 0  # An overflow in the timed runs must not be charged to the next call.
    kernels, blobs = [each.kernel for each in timer.dispatches], program.bundle.blobs
    compiled = kernel_statistics(engine.device, kernels, {x.spirv: gathered(blobs[x.spirv]) for x in kernels})
    return Profile(tuple(timer.dispatches), sum(timer.totals), call_seconds, timer.sizes, compiled)


class _SegmentTimer:
    """Runs each segment as usual, which puts its inputs in place, and then again with timestamps."""

    def __init__(self, engine: Engine, kernels: Sequence[Kernel], written: Collection[int], repeats: int) -> None:
        self.dispatches: list[DispatchTime] = []
        self.totals: list[float] = []
        self.sizes: Mapping[str, int] = {}
        self._stream, self._kernels, self._written, self._repeats = engine.stream, kernels, written, repeats
        self._before = Snapshot(engine.stream, engine.lasting[Space.STATE])

    def __call__(self, recording: Recording, values: list[Any]) -> None:
        self._before.save(self._written)
        recording.replay(values)
        each = self._medians(Stopwatch(self._stream, recording.launches, each=True))
        for step, seconds in zip(recording.steps, each, strict=True):
            self._add(step, seconds)
        self.totals += self._medians(Stopwatch(self._stream, recording.launches))
        self.sizes = recording.sizes

    def _medians(self, stopwatch: Stopwatch) -> list[float]:
        samples = []
        for _ in range(self._repeats):
            self._before.restore(self._written)
            samples.append(stopwatch.run())
        return [statistics.median(column) for column in zip(*samples, strict=True)]

    def _add(self, step: Step, seconds: float) -> None:
        last = self.dispatches[-1] if self.dispatches else None
        timed = DispatchTime(
            segment=len(self.totals),
            dispatch=step.dispatch,
            kernel=self._kernels[step.dispatch.kernel],
            start=last.start + last.seconds if last else 0.0,
            seconds=seconds,
            bytes=sum(span.size for span in set(step.spans) if span.space is not Space.STATUS),
            flops=step.flops,
            groups=tuple(step.groups) if isinstance(step.groups, list) else None,
        )
        self.dispatches.append(timed)
