"""Buffers on loan to results. Allocating one takes longer than most calls, so they come back for reuse."""

import collections
import threading
import weakref

from pumice.errors import DeviceError
from pumice.vulkan.device import Device
from pumice.vulkan.memory import Buffer, Memory

_IDLE_BYTES = 256 << 20
_IDLE_BUFFERS = 128
# Host memory that a GPU can reach cannot be swapped, and a driver may allow only 4096 allocations.
_LENT_BYTES = 1 << 30
_LENT_BUFFERS = 256


class Lease:
    """Holds a buffer until it is itself collected. Once filled, the buffer is not written again by Pumice."""

    _pool: "weakref.ref[Pool] | None" = None

    def __init__(self, buffer: Buffer, pool: "weakref.ref[Pool]") -> None:
        self.buffer = buffer
        self._pool = pool

    def __del__(self) -> None:
        # This can run in any thread at any moment, so it takes no lock.
        if self._pool and (pool := self._pool()) and not pool.closed:
            pool.returned.append(self.buffer)


class Pool:
    def __init__(self, device: Device, memory: Memory) -> None:
        self.returned: collections.deque[Buffer] = collections.deque()
        self.closed = False
        self._device = device
        self._memory = memory
        self._lock = threading.Lock()
        self._idle: list[Buffer] = []  # Oldest first.
        # A lease may die in a cycle. The collector would first destroy whatever it alone held, so these are held here.
        self._lent: set[Buffer] = set()
        self._itself = weakref.ref(self)
        self._lent_bytes = 0

    @property
    def overdrawn(self) -> bool:
        """Whether the caller keeps so many results that the next should be copied out instead."""
        return len(self._lent) > _LENT_BUFFERS or (self._lent_bytes > _LENT_BYTES and len(self._lent) > 2)

    def lease(self, size: int) -> Lease:
        step = 1 << max(size.bit_length() - 3, 8)  # Four sizes to each power of two, so that near sizes share.
        size = max(min(-(-size // step) * step, self._device.target.limits.allocation), size, step)
        with self._lock:
            self._collect()
            buffer = next((buffer for buffer in reversed(self._idle) if buffer.size == size), None)
            if buffer:
                self._idle.remove(buffer)
                buffer.flush()  # Its last holder may have written to it.
            else:
                buffer = self._allocate(size)
            self._lent_bytes += size
            self._lent.add(buffer)
            return Lease(buffer, self._itself)

    def close(self) -> None:
        """Buffers that are on loan stay valid."""
        self.closed = True
        self.returned.clear()
        self._lent.clear()
        self._idle.clear()

    def _collect(self) -> None:
        while self.returned:
            self._idle.append(buffer := self.returned.popleft())
            self._lent_bytes -= buffer.size
            self._lent.discard(buffer)
        while len(self._idle) > _IDLE_BUFFERS or (
            len(self._idle) > 2 and sum(buffer.size for buffer in self._idle) > _IDLE_BYTES
        ):
            del self._idle[0]

    def _allocate(self, size: int) -> Buffer:
        try:
            return Buffer(self._device, size, self._memory)
        except DeviceError:
            if not self._idle:
                raise
        self._idle.clear()
        return Buffer(self._device, size, self._memory)
