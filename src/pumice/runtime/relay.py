"""Repeats two calls that feed each other through the state, so that the device never waits for the host.

Each lap is in the queue before the one before it has been read. A command buffer cannot be submitted while it runs,
so there are two of everything that a lap has, and they take turns.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from pumice.plan.model import Method, Segment, Space
from pumice.plan.steps import bytes_of, padded, shape_of
from pumice.runtime.arrays import STORAGE, Array
from pumice.runtime.engine import Engine
from pumice.runtime.method import Runner
from pumice.runtime.overflow import warn_of_overflow
from pumice.runtime.pieces import cut
from pumice.runtime.segments import ALL_CLEAR, Scratch, launches_of, prepared_steps, take_status
from pumice.runtime.workspace import Layout
from pumice.vulkan.commands import HOST, CommandBuffer, CommandPool, Launch, kernel_access
from pumice.vulkan.memory import Buffer, Memory, Range
from pumice.vulkan.stream import Ticket

Receiver: TypeAlias = Callable[[Array], bool]
"""Takes a lap's result, which lasts only until it returns, and says whether to go on."""


def repeat(work: Runner, report: Runner, arguments: Sequence[Any], laps: int, receive: Receiver) -> int:
    """In each lap `work` runs, and then `report`, which has one result. Their `arguments` only give sizes.

    Returns how many laps ran, which may be one more than were received. Nothing is running by then, even if it raises.
    """
    engine, calls = work.engine, [_Call.of(runner, arguments) for runner in (work, report)]
    engine.ensure_open()
    with engine.lock:
        engine.ensure_open()
        if all(len(call.method.stages) == 1 and isinstance(call.method.stages[0], Segment) for call in calls):
            key = tuple((call.method.name, *call.sizes.values()) for call in calls)
            return engine.recorded(key, lambda: _Relay(engine, *calls)).run(laps, receive)
        for lap in range(laps):  # With host operators in between, nothing can be queued ahead.
            work.run(arguments)
            if not receive(report.run(arguments)[0]):
                return lap + 1
        return laps


class _Call(NamedTuple):
    method: Method
    sizes: Mapping[str, int]

    @staticmethod
    def of(runner: Runner, arguments: Sequence[Any]) -> "_Call":
        chosen, sizes = runner.sized(arguments)
        return _Call(chosen.method, sizes)

    @property
    def segment(self) -> Segment:
        (stage,) = self.method.stages
        assert isinstance(stage, Segment)
        return stage


class _Lap(NamedTuple):
    pieces: Sequence[CommandBuffer]
    ticket: Ticket
    result: Buffer


class _Relay:
    def __init__(self, engine: Engine, work: _Call, report: _Call) -> None:
        assert not (work.segment.outputs or report.segment.checks or report.segment.overflows)
        self._stream, self._status, self._work = engine.stream, engine.status_words, work
        device, calls = engine.device, (work, report)
        steps = [prepared_steps(engine, call.segment, call.sizes) for call in calls]
        assert not any(span.space is Space.INPUT for each in steps for step in each for span in step.spans)
        scratch = []
        for call in calls:
            layout = Layout(device.target.limits.allocation)
            scratch.append(Scratch.of(call.segment, call.sizes, layout))
            engine.reserve(layout)
        (spec,) = (report.method.values[index] for index in report.segment.outputs)
        size = bytes_of(spec, report.sizes)
        results = [Buffer(device, padded(size), Memory.READBACK) for _ in range(2)]
        self._views = [x.view(0, size).view(STORAGE[spec.dtype]).reshape(shape_of(spec, report.sizes)) for x in results]
        self._pool, self._laps = CommandPool(device), list[_Lap]()
        working = _behind_a_barrier(launches_of(engine, steps[0], scratch[0], (), ()))
        for result in results:
            reporting = launches_of(engine, steps[1], scratch[1], (), [Range(result, 0, result.size)])
            pieces = self._record(working + _behind_a_barrier(reporting), engine.policy.piece_flops)
            self._laps.append(_Lap(pieces, Ticket(device), result))

    def _record(self, launches: Sequence[Launch], piece_flops: int) -> list[CommandBuffer]:
        access, pieces = kernel_access(launches), cut(launches, piece_flops, self._stream.device.target.cores)
        buffers = [CommandBuffer(self._pool) for _ in pieces]
        for commands, piece in zip(buffers, pieces, strict=True):
            with commands:
                commands.launch([part.launch for part in piece], access)
                if piece is pieces[-1]:
                    commands.barrier(access, HOST)
        return buffers

    def run(self, laps: int, receive: Receiver) -> int:
        started, status = 0, self._status
        try:
            for number in range(laps):
                while started < min(number + 2, laps):
                    lap = self._laps[started % 2]
                    lap.ticket.start(lap.pieces)
                    started += 1
                lap = self._laps[number % 2]
                lap.ticket.wait()
                lap.result.invalidate()
                if status.tobytes() != ALL_CLEAR:
                    self._stream.drain()
                    if overflow := take_status(status, self._work.segment, self._work.sizes):
                        warn_of_overflow(overflow)
                if not receive(self._views[number % 2]):
                    break
        finally:
            self._stream.drain()
            if not self._stream.device.failure:
                status[:] = 0  # Of a lap that nobody wanted.
        return started

    def close(self) -> None:
        self._views.clear()
        self._pool.close()
        for lap in self._laps:
            lap.ticket.close()
            lap.result.close()


def _behind_a_barrier(launches: Sequence[Launch]) -> list[Launch]:
    """A segment expects all earlier work to have ended."""
    return [launches[0]._replace(barrier=True), *launches[1:]]
