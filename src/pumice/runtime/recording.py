"""A segment at one set of sizes, recorded once and replayed for every call."""

import ctypes
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.plan.model import HostValue, Overflow, Segment
from pumice.plan.steps import bytes_of, shape_of, written_state
from pumice.runtime.arrays import STORAGE, Array
from pumice.runtime.engine import Engine
from pumice.runtime.pieces import cut
from pumice.runtime.pool import Lease
from pumice.runtime.segments import ALL_CLEAR, Scratch, launches_of, prepared_steps, take_status
from pumice.runtime.sending import LargeInput, Sender
from pumice.runtime.tensors import DeviceTensor
from pumice.runtime.workspace import Layout, Place, Policy, Use
from pumice.vulkan.commands import HOST, TRANSFER, CommandBuffer, CommandPool, either, kernel_access
from pumice.vulkan.memory import Memory, Range

_IN_FLIGHT = 4  # Pieces between waits. Each wait leaves the device idle for a moment, and lets Ctrl-C in.
_BUILT_IN = frozenset([np.ndarray, int, float, bool])  # What NumPy can assign from. The rest are torch tensors.


@dataclass(frozen=True)
class _Route:
    """How an input or an output travels."""

    index: int  # In the method's values.
    spec: HostValue
    shape: tuple[int, ...]
    size: int
    bound: Place  # What kernels see.
    mapped: Place | None  # What the host sees: `bound`, a place copied to or from it, or None for a buffer of its own.


class Recording:
    def __init__(
        self,
        engine: Engine,
        specs: Sequence[HostValue],
        segment: Segment,
        sizes: Mapping[str, int],
        resident: Collection[int],
        turns: int = 1,
        *,
        final: bool = True,
    ) -> None:
        """`resident` are those of the segment's inputs and outputs that are DeviceTensors.

        Its dispatches run `turns` times over. What a `final` one writes to the state is never taken back.
        """
        self.steps = once = prepared_steps(engine, segment, sizes)
        if turns > 1 and once:
            self.steps = [once[0]._replace(barrier=True), *once[1:]] * turns
        self._segment, self.sizes = segment, sizes
        self._stream, self._workspace, self._status = engine.stream, engine.workspace, engine.status_words
        self._pools = engine.pools
        self._has_status = bool(segment.checks or segment.overflows)
        self._interruptible = not (final and written_state(segment))

        layout = Layout(engine.device.target.limits.allocation)
        inputs = [_route_input(engine, layout, i, specs[i], sizes, i in resident) for i in segment.inputs]
        outputs = [_route_output(engine, layout, i, specs[i], sizes, i in resident) for i in segment.outputs]
        scratch = Scratch.of(segment, sizes, layout)
        engine.reserve(layout)
        edges = ([self._workspace[route.bound] for route in routes] for routes in (inputs, outputs))
        self.launches = launches_of(engine, self.steps, scratch, *edges)
        self._pool = CommandPool(engine.device)
        self._prepare_inputs(inputs, engine.policy)
        self._reads = [(route.index, self._view(route), route.spec.number) for route in outputs if route.mapped]
        finished = {self._workspace[route.mapped].buffer for route in outputs if route.mapped}
        self._incoherent = [buffer for buffer in finished if not buffer.coherent]
        self._loans = [
            (route, Memory.DEVICE if route.index in resident else Memory.READBACK)
            for route in outputs
            if not route.mapped
        ]
        self._record(inputs, outputs, engine.policy.piece_flops)

    def close(self) -> None:
        self._pool.close()

    def replay(self, values: list[Any]) -> Overflow | None:
        """Run on the segment's inputs among `values`, and store its outputs there. Returns what overflowed first."""
        overflow = None
        for index, view, address, size in self._writes:
            value = values[index]
            if type(value) in _BUILT_IN:
                view[...] = value
            else:
                ctypes.memmove(address, value.data_ptr(), size)
        try:
            if self._is_plain:
                self._stream.run(self._pieces[0])
            else:
                self._run_in_parts(values)
            # One read, since each may cross the bus.
            if self._has_status and self._status.tobytes() != ALL_CLEAR:
                overflow = take_status(self._status, self._segment, self.sizes)
        except BaseException:
            self._stream.drain()
            if not self._stream.device.failure:
                self._status[:] = 0
            raise
        for buffer in self._incoherent:
            buffer.invalidate()
        for index, view, number in self._reads:
            values[index] = view.item() if number else view.copy()
        return overflow

    def _run_in_parts(self, values: list[Any]) -> None:
        stream = self._stream
        # Whatever can fail comes before any work, which may change the state.
        leases = [self._pools[memory].lease(route.bound.size) for route, memory in self._loans]
        if self._sender:
            self._sender.send(values)
        if self._arrivals:
            sources = [Range(values[route.index].lease.buffer, 0, route.size) for route in self._arrivals]
            stream.submit(stream.copies(list(zip(sources, map(self._bound, self._arrivals), strict=True))))
        *early, last = self._pieces
        while len(early) >= _IN_FLIGHT and self._interruptible:  # There is no state to leave half written.
            stream.submit(*early[: _IN_FLIGHT - 1])
            stream.run(early[_IN_FLIGHT - 1])
            del early[:_IN_FLIGHT]
        if early or leases:
            stream.submit(*early, last)
            loans = zip(self._loans, leases, strict=True)
            stream.copy(*[(self._bound(route), Range(lease.buffer, 0, route.size)) for (route, _), lease in loans])
        else:
            stream.run(last)
        for (route, memory), lease in zip(self._loans, leases, strict=True):
            values[route.index] = self._result(route, memory, lease)

    def _result(self, route: _Route, memory: Memory, lease: Lease) -> Any:
        if memory is Memory.DEVICE:
            return DeviceTensor(lease, route.shape, route.spec.dtype)
        lease.buffer.invalidate()
        array = lease.buffer.view(0, route.size, lease).view(STORAGE[route.spec.dtype]).reshape(route.shape)
        # Every later use of uncached memory would be slow.
        return array if lease.buffer.cached and not self._pools[memory].overdrawn else array.copy()

    def _bound(self, route: _Route) -> Range:
        return self._workspace[route.bound].part(0, route.size)

    def _view(self, route: _Route) -> Array:
        assert route.mapped
        data = self._workspace[route.mapped].part(0, route.size).view()
        return data.view(STORAGE[route.spec.dtype]).reshape(route.shape)

    def _prepare_inputs(self, inputs: Sequence[_Route], policy: Policy) -> None:
        self._arrivals = [route for route in inputs if not route.mapped]
        self._writes, large = [], []
        for route in inputs:
            if route.mapped and route.size >= policy.large_input:
                mapped = self._workspace[route.mapped].part(0, route.size)
                large.append(LargeInput(route.index, self._view(route), mapped, self._bound(route)))
            elif route.mapped and route.size:
                view = self._view(route)
                self._writes.append((route.index, view, view.ctypes.data, route.size))
        self._sender = Sender(large, policy.chunk, self._stream, self._pool) if large else None

    def _record(self, inputs: Sequence[_Route], outputs: Sequence[_Route], piece_flops: int) -> None:
        workspace, access = self._workspace, kernel_access(self.launches)
        small = {write[0] for write in self._writes}
        pieces = cut(self.launches, piece_flops, self._stream.device.target.cores)
        self._pieces = [CommandBuffer(self._pool) for _ in pieces]
        for commands, piece in zip(self._pieces, pieces, strict=True):
            with commands:
                if piece is pieces[0] and any(route.mapped != route.bound for route in inputs):
                    for route in inputs:
                        if route.mapped and route.mapped != route.bound and route.index in small:
                            commands.copy(workspace[route.mapped], workspace[route.bound])
                    commands.barrier(TRANSFER, access)
                commands.launch([part.launch for part in piece], access)
                if piece is pieces[-1]:
                    copied = [(route.bound, route.mapped) for route in outputs if route.mapped != route.bound]
                    commands.barrier(access, either(HOST, TRANSFER) if copied else HOST)
                    for bound, mapped in copied:
                        if mapped:
                            commands.copy(workspace[bound], workspace[mapped])
                    if any(mapped for _, mapped in copied):
                        commands.barrier(TRANSFER, HOST)
        self._is_plain = len(pieces) == 1 and not (self._sender or self._arrivals or self._loans)


def _route_input(
    engine: Engine, layout: Layout, index: int, spec: HostValue, sizes: Mapping[str, int], resident: bool
) -> _Route:
    shape, size = shape_of(spec, sizes), bytes_of(spec, sizes)
    if resident:
        return _Route(index, spec, shape, size, layout.place(Use.EDGE, size), None)
    if size <= engine.policy.direct_input:
        place = layout.place(Use.DIRECT, size)
        return _Route(index, spec, shape, size, place, place)
    return _Route(index, spec, shape, size, layout.place(Use.EDGE, size), layout.place(Use.STAGED, size))


def _route_output(
    engine: Engine, layout: Layout, index: int, spec: HostValue, sizes: Mapping[str, int], resident: bool
) -> _Route:
    shape, size = shape_of(spec, sizes), bytes_of(spec, sizes)
    if resident or size >= engine.policy.lent_output:
        return _Route(index, spec, shape, size, layout.place(Use.EDGE, size), None)
    place = layout.place(Use.FINISHED, size)
    bound = place if size <= engine.policy.direct_output else layout.place(Use.EDGE, size)
    return _Route(index, spec, shape, size, bound, place)
