"""Moving bytes to and from a device outside of calls: weights, state, and tensors that stay there."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from operator import methodcaller

import numpy as np

from pumice.plan.model import Blob
from pumice.plan.streams import Streamed, pieces_of
from pumice.runtime.copying import in_parallel
from pumice.runtime.pool import Pool
from pumice.vulkan.commands import CommandBuffer
from pumice.vulkan.device import Device
from pumice.vulkan.images import Image
from pumice.vulkan.memory import Buffer, Memory, Range
from pumice.vulkan.stream import Stream

_STAGING_BYTES = 16 << 20
_CHUNK_BYTES = 2 << 20


class Courier:
    def __init__(self, device: Device) -> None:
        self.pool = Pool(device, Memory.DEVICE)
        self._device = device
        self._stream = Stream(device)
        self._lock = threading.RLock()

    @functools.cached_property
    def _staging(self) -> Buffer:
        return Buffer(self._device, _STAGING_BYTES, Memory.HOST)

    @functools.cached_property
    def _readback(self) -> Buffer:
        return Buffer(self._device, _STAGING_BYTES, Memory.READBACK)

    def write(self, destination: Range, pieces: Sequence[tuple[int, Blob | Streamed]]) -> None:
        """Put each piece at its offset, and zeros everywhere else. The range's size is a multiple of four."""
        self._device.ensure_usable()
        contents = _Contents(pieces)
        if destination.buffer.address:
            contents.fill(destination.view())
        elif not pieces:
            with self._lock:
                self._stream.fill(destination, 0)
        else:
            with self._staging_for([blob for _, blob in pieces], destination.size) as staging:
                for start in range(0, destination.size, staging.size):
                    staged = Range(staging, 0, min(staging.size, destination.size - start))
                    contents.fill(staged.view())
                    with self._lock:
                        self._stream.copy((staged, destination.part(start, staged.size)))

    def copy(self, pairs: Sequence[tuple[Range, Range]]) -> None:
        """From each source on the device to its destination."""

        def record(commands: CommandBuffer) -> None:
            for source, destination in pairs:
                commands.copy(source, destination)

        if pairs:
            with self._lock:
                self._stream.once(record)

    def write_images(self, images: Sequence[Image], blobs: Sequence[Blob | Streamed]) -> None:
        if not images:
            return
        with self._lock:
            self._stream.once(lambda commands: commands.initialise(images))
        with self._staging_for(blobs, _STAGING_BYTES) as staging:
            for image, blob in zip(images, blobs, strict=True):
                row, contents = image.width * image.texel, _Contents([(0, blob)])
                step = staging.size // row
                for first in range(0, image.height, step):
                    staged = Range(staging, 0, min(step, image.height - first) * row)
                    contents.fill(staged.view())
                    with self._lock:
                        self._stream.once(methodcaller("copy_rows", staged, image, first))

    @contextlib.contextmanager
    def _staging_for(self, blobs: Sequence[Blob | Streamed], size: int) -> Iterator[Buffer]:
        """A stream is slow, and may itself need the courier to make its pieces. So it gets a buffer of its own."""
        if any(isinstance(blob, Streamed) for blob in blobs):
            with contextlib.closing(Buffer(self._device, min(size, _STAGING_BYTES), Memory.HOST)) as own:
                yield own
        else:
            with self._lock:
                yield self._staging

    def read(self, source: Range) -> Blob:
        self._device.ensure_usable()
        data = np.empty(source.size, np.uint8)
        with self._lock:
            for start in range(0, source.size, _STAGING_BYTES):
                staged = Range(self._readback, 0, min(_STAGING_BYTES, source.size - start))
                self._stream.copy((source.part(start, staged.size), staged))
                staged.buffer.invalidate()
                data[start : start + staged.size] = staged.view()
        return data


@functools.cache
def courier_of(device: Device) -> Courier:
    return Courier(device)


class _Contents:
    """Fills windows that follow one another."""

    def __init__(self, pieces: Sequence[tuple[int, Blob | Streamed]]) -> None:
        self._runs = _runs(pieces)
        self._unfinished: list[tuple[int, Blob, bool]] = []
        self._start = 0

    def fill(self, window: Blob) -> None:
        start, filled = self._start, 0
        runs, self._unfinished = self._unfinished, []
        copies: list[tuple[Blob, Blob]] = []
        for offset, data, is_fleeting in itertools.chain(runs, self._runs):
            low, high = max(offset - start, 0), min(offset + data.size - start, window.size)
            if low < high:
                window[filled:low] = 0
                filled = max(filled, high)
                for at in range(low, high, _CHUNK_BYTES):
                    end = min(at + _CHUNK_BYTES, high)
                    copies.append((window[at:end], data[at + start - offset : end + start - offset]))
            if is_fleeting:
                _copy_all(copies)
            if offset + data.size > start + window.size:
                self._unfinished.append((offset, data, is_fleeting))
                if is_fleeting or offset >= start + window.size:
                    break
        window[filled:] = 0
        _copy_all(copies)
        self._start += window.size


def _runs(pieces: Sequence[tuple[int, Blob | Streamed]]) -> Iterator[tuple[int, Blob, bool]]:
    """Each with its offset, and whether it is gone once the next is taken."""
    for offset, blob in sorted(pieces, key=lambda piece: piece[0]):
        position = offset
        for data in pieces_of(blob):
            yield position, data, isinstance(blob, Streamed)
            position += data.size


def _copy_all(copies: list[tuple[Blob, Blob]]) -> None:
    if sum(source.size for _, source in copies) > _CHUNK_BYTES:
        in_parallel(lambda copy: np.copyto(*copy), copies)
    else:
        for destination, source in copies:
            destination[:] = source
    copies.clear()
