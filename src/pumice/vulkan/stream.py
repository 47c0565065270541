"""Submitting work and waiting for it."""

import contextlib
import ctypes
import functools
import itertools
import time
from collections.abc import Callable, Sequence

from pumice.errors import DeviceError
from pumice.vulkan import bindings as vk
from pumice.vulkan.commands import HOST, TRANSFER, CommandBuffer, CommandPool
from pumice.vulkan.device import Device, Resource
from pumice.vulkan.ffi import chain
from pumice.vulkan.memory import Range

_KEPT_COPIES = 16
_POLL_SECONDS = 0.005  # Waking from a blocking wait takes some 25 µs, which is nothing beside this much work.
_SIGNAL_SECONDS = 0.05  # Where fences interrupt it is more: 370 µs on an H100 in a virtual machine.


class _Signal:
    """An event, and a submission of any one batch followed by the commands that set it."""

    def __init__(self, pool: CommandPool) -> None:
        device, api = pool.device, pool.device.api
        self.event = device.create(pool, "event", api.vkCreateEvent, api.vkDestroyEvent, chain(vk.EventCreateInfo()))
        with CommandBuffer(pool, overlapping=True) as commands:
            commands.signal(self.event)
        self.batches = (ctypes.c_void_p * 2)(None, commands.handle)
        self.submission = chain(vk.SubmitInfo(commandBufferCount=2, pCommandBuffers=self.batches))


def _poll(status: Callable[[object, object], int], device: object, watched: object, pending: int, most: float) -> int:
    now, deadline = time.perf_counter, time.perf_counter() + most
    while (result := status(device, watched)) == pending and now() < deadline:
        pass
    return result


def _settle(device: Device) -> None:
    with contextlib.suppress(DeviceError):
        device.wait_idle()


class Ticket(Resource):
    """Work that is started at one time and waited for at another, while later work stands in the queue."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        api, info = device.api, chain(vk.FenceCreateInfo())
        self._fence = ctypes.c_uint64(device.create(self, "fence", api.vkCreateFence, api.vkDestroyFence, info))
        self._fences = ctypes.byref(self._fence)

    def start(self, batches: Sequence[CommandBuffer]) -> None:
        """What it last started must have ended."""
        device, api = self.device, self.device.api
        submissions, fences = [batch.submission for batch in batches], [0] * (len(batches) - 1) + [self._fence]
        with device.queue_lock:
            device.ensure_usable()
            results = [api.vkResetFences(device.handle, 1, self._fences)]
            results += map(api.vkQueueSubmit, itertools.repeat(device.queue), itertools.repeat(1), submissions, fences)
        device.check(min(results), "submit work")

    def wait(self) -> None:
        device, result = self.device, vk.TIMEOUT
        while result == vk.TIMEOUT:
            result = device.api.vkWaitForFences(device.handle, 1, self._fences, True, 10**8)
        device.check(result, "run the program")


class Stream(Resource):
    """One caller's line to the device's queue. Its owner keeps threads from waiting on it at the same time."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        api = device.api
        # Two fences take turns, as two signals do, so that one is reset while the device works towards the other.
        self._fence, self._spare = (
            ctypes.c_uint64(device.create(self, "fence", api.vkCreateFence, api.vkDestroyFence, chain(info)))
            for info in (vk.FenceCreateInfo(), vk.FenceCreateInfo())
        )
        self._polls = not device.target.software  # A software driver needs the core that polling would take.
        self._validated = device.adapter.instance.validate  # The layer learns that work has ended only from a fence.
        self._pool = CommandPool(device)
        self.on_close(self._pool.close)
        self._signals: tuple[_Signal, ...] = ()
        if device.prefers_events:
            self._signals = _Signal(self._pool), _Signal(self._pool)
            self.on_close(functools.partial(_settle, device))
        self._once = CommandBuffer(self._pool)
        self._copies: dict[object, CommandBuffer] = {}  # The least recently used comes first.

    def submit(self, *batches: CommandBuffer) -> None:
        """Start work, from any thread. The caller must follow with `run`, or with `drain` if it fails first."""
        device = self.device
        submissions = [batch.submission for batch in batches]
        queue, one, no_fence = itertools.repeat(device.queue), itertools.repeat(1), itertools.repeat(0)
        with device.queue_lock:
            device.ensure_usable()
            # No bytecode runs inside this `map`, so Ctrl-C cannot come between the batches.
            results = list(map(device.api.vkQueueSubmit, queue, one, submissions, no_fence))
        device.check(min(results, default=0), "submit work")

    def run(self, batch: CommandBuffer) -> None:
        """Submit, and wait for this and everything before it. Even if this raises, nothing is left in flight."""
        try:
            if not self._signals:
                result = self._wait_for_fence(batch)
            elif (result := self._poll_for_signal(batch)) == vk.NOT_READY or (self._validated and not result):
                result = self._wait_for_fence(None)
            if result != vk.SUCCESS:
                self.device.check(result, "run the program")
        except BaseException:
            self.drain()
            raise

    def _submit(self, submission: object | None, fence: object) -> int:
        device = self.device
        with device.queue_lock:
            if device.failure:
                device.ensure_usable()
            result: int = device.api.vkQueueSubmit(device.queue, submission is not None, submission, fence)
        return result

    def _poll_for_signal(self, batch: CommandBuffer) -> int:
        device, (signal, spare) = self.device, self._signals
        api, handle = device.api, device.handle
        signal.batches[0] = batch.handle
        if (result := self._submit(signal.submission, 0)) != vk.SUCCESS:
            return result
        api.vkResetEvent(handle, spare.event)
        self._signals = spare, signal
        result = _poll(api.vkGetEventStatus, handle, signal.event, vk.EVENT_RESET, _SIGNAL_SECONDS)
        return vk.SUCCESS if result == vk.EVENT_SET else vk.NOT_READY if result == vk.EVENT_RESET else result

    def _wait_for_fence(self, batch: CommandBuffer | None) -> int:
        """With no batch, for what has been polled for long enough."""
        device, fence, spare = self.device, self._fence, self._spare
        api, handle = device.api, device.handle
        if (result := self._submit(batch and batch.submission, fence)) != vk.SUCCESS:
            return result
        api.vkResetFences(handle, 1, ctypes.byref(spare))
        self._fence, self._spare = spare, fence
        polls = batch and self._polls
        result = _poll(api.vkGetFenceStatus, handle, fence, vk.NOT_READY, _POLL_SECONDS) if polls else vk.NOT_READY
        while result in (vk.NOT_READY, vk.TIMEOUT):
            result = api.vkWaitForFences(handle, 1, ctypes.byref(fence), True, 10**9)
        return result

    def drain(self) -> None:
        """After an error or an interrupt: wait for whatever was submitted, and be ready for more."""
        with contextlib.suppress(DeviceError):
            try:
                self.device.wait_idle()
            finally:
                if not self.device.failure:
                    fences = (ctypes.c_uint64 * 2)(self._fence, self._spare)
                    self.device.api.vkResetFences(self.device.handle, 2, fences)
                    for signal in self._signals:
                        self.device.api.vkResetEvent(self.device.handle, signal.event)

    def copies(self, pairs: Sequence[tuple[Range, Range]]) -> CommandBuffer:
        """Commands that copy each source to its destination. Calls repeat their copies, so the latest are kept."""
        key = tuple([(a.buffer.serial, a.offset, b.buffer.serial, b.offset, a.size) for a, b in pairs])
        commands = self._copies.pop(key, None)
        if commands is None:
            self.device.ensure_usable()
            full = len(self._copies) >= _KEPT_COPIES
            with self._copies.pop(next(iter(self._copies))) if full else CommandBuffer(self._pool) as commands:
                for source, destination in pairs:
                    commands.copy(source, destination)
                commands.barrier(TRANSFER, HOST)
        self._copies[key] = commands
        return commands

    def copy(self, *pairs: tuple[Range, Range]) -> None:
        """Copy after all that was submitted, and wait."""
        self.run(self.copies(pairs))

    def once(self, record: Callable[[CommandBuffer], object]) -> None:
        """Run transfers that will not be repeated, and wait."""
        self.device.ensure_usable()
        with self._once as commands:
            record(commands)
            commands.barrier(TRANSFER, HOST)
        self.run(commands)

    def fill(self, destination: Range, word: int) -> None:
        self.once(lambda commands: commands.fill(destination, word))
