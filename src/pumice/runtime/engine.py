"""Everything that a program holds on its device."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar, cast

import numpy as np

from pumice.errors import DeviceError, PumiceError
from pumice.plan.model import STATUS_BYTES, Blob, Block, Kernel, Plan, Space, leaves
from pumice.plan.spool import Spooled
from pumice.plan.steps import Span, padded
from pumice.plan.streams import Streamed, gathered
from pumice.runtime.courier import courier_of
from pumice.runtime.pool import Pool
from pumice.runtime.residents import PIECE_BYTES, Weights
from pumice.runtime.snapshot import Snapshot
from pumice.runtime.workspace import Layout, Policy, Workspace
from pumice.vulkan.commands import CommandBuffer
from pumice.vulkan.device import Device
from pumice.vulkan.memory import Buffer, Memory, Range
from pumice.vulkan.pipelines import Pipeline, build_pipelines
from pumice.vulkan.stream import Stream

CLOSED = "This program is closed. Load or compile it again."
RECORDINGS = 128
"""How many sets of sizes keep their command buffers."""

_LEAST_GROWTH = 1 << 20  # So that state that creeps up does not move on every call.


class Commands(Protocol):
    def close(self) -> None: ...


Closing = TypeVar("Closing", bound=Commands)


def _lasting(blob: Blob | Streamed) -> Blob | Streamed:
    return blob if isinstance(blob, Spooled) else gathered(blob)


def _extend(old: Range, new: Range, commands: CommandBuffer) -> None:
    commands.copy(old, new)
    commands.fill(new.part(old.size, new.size - old.size), 0)


class Engine:
    """Calls take turns under `lock`: they share the state and the workspace, and one of them fills a GPU anyway."""

    def __init__(self, plan: Plan, blobs: Mapping[str, Blob | Streamed], device: Device) -> None:
        device.ensure_usable()
        self.device = device
        self.lock = threading.RLock()
        self.closed = False
        self.policy = Policy.of(device)
        self.stream = Stream(device)
        self.workspace = Workspace(self.stream)
        self.pools = {memory: Pool(device, memory) for memory in (Memory.READBACK, Memory.DEVICE)}
        self.recordings: collections.OrderedDict[Hashable, Commands] = collections.OrderedDict()
        # For each segment, by its identity: the arguments' sizes that have no upper bound.
        self.unbounded = {
            id(stage): [
                symbol.name for symbol in method.symbols if symbol.high is None and symbol.value in method.inputs
            ]
            for method in plan.all_methods
            for stage in leaves(method.stages)
        }
        # Kernels that only the very largest sizes need, and so few calls ever do, are built when they first are.
        usual = sorted(
            {x.kernel for segment in plan.segments for x in segment.dispatches if not x.loops or x.guard == 1}
        )
        self._kernels = plan.kernels
        spirv = {x.spirv: gathered(blobs[x.spirv]) for x in plan.kernels}
        with ThreadPoolExecutor(1, "pumice-pipelines") as meanwhile:
            built = meanwhile.submit(build_pipelines, device, [plan.kernels[n] for n in usual], spirv)
            self.weights = Weights(device, plan, blobs, self)
            self._pipelines = dict(zip(usual, built.result(), strict=True))
        self._spirv = {x.spirv: spirv[x.spirv] for n, x in enumerate(plan.kernels) if n not in self._pipelines}

        # The error word is zero between calls, so a call neither clears it nor copies it back.
        status = Range(Buffer(device, STATUS_BYTES, Memory.SHARED), 0, STATUS_BYTES)
        self.status_words = status.view().view(np.uint32)
        self.status_words[:] = 0
        self.lasting = {
            Space.STATE: [self._allocate(block) for block in plan.state],
            Space.STATUS: [status],
        }
        self.growing = frozenset(number for number, block in enumerate(plan.state) if block.grows)
        self.scratch = frozenset(number for number, block in enumerate(plan.state) if block.scratch)
        # Copies, because the file that these blobs come from may be overwritten before the next reset.
        self._initial = [[(each.offset, _lasting(blobs[each.blob])) for each in block.contents] for block in plan.state]
        self.undo = Snapshot(self.stream, self.lasting[Space.STATE])
        self.reset()

    def ensure_open(self) -> None:
        self.device.ensure_usable()
        if self.closed:
            raise PumiceError(CLOSED)

    def read_back(self, block: int, offset: int, size: int) -> Streamed:
        """Bytes of the weights, for as long as it is open."""
        return Streamed(size, functools.partial(self._pieces, block, offset, size))

    def _pieces(self, block: int, offset: int, size: int) -> Iterator[Blob]:
        for done in range(0, size, PIECE_BYTES):
            self.device.ensure_usable()
            with self.lock:
                self.ensure_open()
                part = self.weights.around(block, offset).part(offset + done, min(PIECE_BYTES, size - done))
                piece = courier_of(self.device).read(part)
            yield piece

    def kernel(self, number: int) -> tuple[Kernel, Pipeline]:
        if number not in self._pipelines:
            (self._pipelines[number],) = build_pipelines(self.device, [self._kernels[number]], self._spirv)
        return self._kernels[number], self._pipelines[number]

    def reset(self) -> None:
        self.device.ensure_usable()  # Before the lock, which a fork may have copied while it was held.
        with self.lock:
            self.ensure_open()
            for place, pieces in zip(self.lasting[Space.STATE], self._initial, strict=True):
                courier_of(self.device).write(place, pieces)

    def recorded(self, key: Hashable, make: Callable[[], Closing]) -> Closing:
        """Commands are kept until memory moves, or too many others have been used since."""
        if key in self.recordings:
            self.recordings.move_to_end(key)
        else:
            if len(self.recordings) >= RECORDINGS:
                self.recordings.popitem(last=False)[1].close()
            self.recordings[key] = make()
        return cast(Closing, self.recordings[key])

    def grow(self, spans: Iterable[Span], *, if_easy: bool = False) -> None:
        """Makes room for these in the state that grows, and keeps what it holds. It is easy if memory is plentiful."""
        state, ends = self.lasting[Space.STATE], collections.defaultdict[int, int](int)
        for span in spans:
            if span.space is Space.STATE and span.buffer in self.growing:
                ends[span.buffer] = max(ends[span.buffer], span.offset + span.size)
        if if_easy and 2 * sum(max(end - state[n].size, 0) for n, end in ends.items()) > self.device.free_bytes:
            return
        for number, end in ends.items():
            if end > (old := state[number]).size:
                self.forget_recordings()
                new = self._allocate(Block(max(end, old.size + min(old.size, _LEAST_GROWTH)), ()))
                self.stream.once(functools.partial(_extend, old, new))
                state[number] = new
                old.buffer.close()

    def reserve(self, layout: Layout) -> None:
        try:
            self.workspace.reserve(layout, self.forget_recordings)
        except DeviceError:  # Give back what the failed call took, and what earlier and larger calls left.
            self.forget_recordings()
            self.workspace.clear()
            self.workspace.reserve(layout, self.forget_recordings)

    def close(self) -> None:
        with contextlib.nullcontext() if self.device.failure else self.lock:
            self.closed = True
            self.forget_recordings()
            self.workspace.clear()
            self.status_words = self.status_words[:0].copy()
            for pool in self.pools.values():
                pool.close()
            self.undo.close()
            for places in self.lasting.values():
                for place in places:
                    place.buffer.close()
            self.lasting.clear()
            self.stream.close()
            self._pipelines, self._initial = {}, []  # Other programs may share the pipelines.
        self.weights.release()

    def _allocate(self, block: Block) -> Range:
        return Range(Buffer(self.device, padded(block.size), Memory.DEVICE), 0, padded(block.size))

    def forget_recordings(self) -> None:
        while self.recordings:
            self.recordings.popitem()[1].close()
