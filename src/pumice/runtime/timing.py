"""Timing dispatches by the device's own clock."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Self, TypeAlias

from pumice.plan.model import Blob, Dispatch, Kernel, Space
from pumice.plan.steps import padded, steps
from pumice.runtime.courier import courier_of
from pumice.runtime.launches import check_limits, launch_of
from pumice.runtime.pieces import cut
from pumice.runtime.workspace import Policy
from pumice.vulkan.commands import HOST, CommandBuffer, CommandPool, Launch, Timestamps, kernel_access
from pumice.vulkan.device import Device
from pumice.vulkan.memory import Buffer, Memory, Range
from pumice.vulkan.pipelines import Pipeline, build_pipelines
from pumice.vulkan.stream import Stream

BufferName: TypeAlias = tuple[Space, int]


class Stopwatch:
    """Launches recorded with timestamps: one at the end, or one after each, which makes them run one at a time."""

    def __init__(self, stream: Stream, launches: Sequence[Launch], *, each: bool = False) -> None:
        self._stream = stream
        self._pool = CommandPool(stream.device)
        launches = [launch._replace(barrier=True) for launch in launches] if each else launches
        pieces = cut(launches, Policy.of(stream.device).piece_flops, stream.device.target.cores)
        self._owners = [part.number for piece in pieces for part in piece] if each else [0]  # Of each interval.
        self._timestamps = Timestamps(stream.device, 1 + len(self._owners))
        self._pieces = [CommandBuffer(self._pool) for _ in pieces]
        access, numbers = kernel_access(launches), itertools.count()

        def stamp(commands: CommandBuffer) -> None:
            commands.timestamp(self._timestamps, next(numbers))

        for commands, piece in zip(self._pieces, pieces, strict=True):
            with commands:
                if piece is pieces[0]:
                    stamp(commands)
                commands.launch([part.launch for part in piece], access, stamp if each else None)
                if piece is pieces[-1]:
                    if not each:
                        stamp(commands)
                    commands.barrier(access, HOST)

    def run(self) -> list[float]:
        """The seconds that each launch took, or that all took."""
        try:
            self._stream.submit(*self._pieces[:-1])
            self._stream.run(self._pieces[-1])
        except BaseException:
            self._stream.drain()
            raise
        seconds = dict.fromkeys(self._owners, 0.0)
        for owner, interval in zip(self._owners, self._timestamps.intervals(), strict=True):
            seconds[owner] += interval
        return list(seconds.values())


class Scratch:
    """Buffers on which to run and time dispatches outside of any program, as the tuner does."""

    def __init__(self, device: Device, buffers: Mapping[BufferName, int | Blob]) -> None:
        """Each buffer is given by its bytes, or by how many zeros it holds."""
        self._device = device
        self._stream = Stream(device)
        self._kernels: Sequence[Kernel] = ()
        self._pipelines: list[Pipeline] = []
        self._ranges = {}
        for name, contents in buffers.items():
            size = padded(contents if isinstance(contents, int) else contents.size)
            self._ranges[name] = Range(Buffer(device, size, Memory.DEVICE), 0, size)
            self.write(name, None if isinstance(contents, int) else contents)

    def write(self, name: BufferName, data: Blob | None) -> None:
        courier_of(self._device).write(self._ranges[name], [] if data is None else [(0, data)])

    def read(self, name: BufferName) -> Blob:
        return courier_of(self._device).read(self._ranges[name])

    def load(self, kernels: Sequence[Kernel], blobs: Mapping[str, Blob]) -> None:
        """Build the kernels that later dispatches number. Give all candidates at once: they are built in threads."""
        self._kernels = kernels
        self._pipelines = build_pipelines(self._device, kernels, blobs, save=False)

    def run(self, dispatches: Sequence[Dispatch], sizes: Mapping[str, int]) -> float:
        """Run once. Returns the seconds it took, a rough figure since caches are cold."""
        return Stopwatch(self._stream, self._launches(dispatches, sizes)).run()[0]

    def stopwatch(self, dispatches: Sequence[Dispatch], sizes: Mapping[str, int]) -> Stopwatch:
        """The dispatches, recorded to be timed again and again."""
        return Stopwatch(self._stream, self._launches(dispatches, sizes))

    def close(self) -> None:
        self._pipelines = []
        while self._ranges:
            self._ranges.popitem()[1].buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _launches(self, dispatches: Sequence[Dispatch], sizes: Mapping[str, int]) -> list[Launch]:
        launches = []
        for step in steps(dispatches, sizes):
            check_limits(step, self._device, sizes)
            code = self._kernels[step.dispatch.kernel], self._pipelines[step.dispatch.kernel]
            launches.append(launch_of(step, *code, lambda span: self._ranges[span.space, span.buffer]))
        return launches
