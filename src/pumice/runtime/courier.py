"""Moving bytes to and from a device outside of calls: weights, state, and tensors that stay there."""

import functools
import threading
from collections.abc import Sequence
from operator import methodcaller

import numpy as np

from pumice.plan.model import Blob
from pumice.runtime.copying import in_parallel
from pumice.runtime.pool import Pool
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
        self._lock = threading.Lock()

    @functools.cached_property
    def _staging(self) -> Buffer:
        return Buffer(self._device, _STAGING_BYTES, Memory.HOST)

    @functools.cached_property
    def _readback(self) -> Buffer:
        return Buffer(self._device, _STAGING_BYTES, Memory.READBACK)

    def write(self, destination: Range, pieces: Sequence[tuple[int, Blob]]) -> None:
        """Put each piece at its offset, and zeros everywhere else. The range's size is a multiple of four."""
        self._device.ensure_usable()
        if destination.buffer.address:
            _assemble(destination.view(), 0, pieces)
            return
        with self._lock:
            if not pieces:
                self._stream.fill(destination, 0)
                return
            for start in range(0, destination.size, _STAGING_BYTES):
                staged = Range(self._staging, 0, min(_STAGING_BYTES, destination.size - start))
                _assemble(staged.view(), start, pieces)
                self._stream.copy((staged, destination.part(start, staged.size)))

    def write_images(self, images: Sequence[Image], contents: Sequence[Blob]) -> None:
        if not images:
            return
        with self._lock:
            self._stream.once(lambda commands: commands.initialise(images))
            for image, data in zip(images, contents, strict=True):
                row = image.width * image.texel
                step = self._staging.size // row
                for first in range(0, image.height, step):
                    staged = Range(self._staging, 0, min(step, image.height - first) * row)
                    _assemble(staged.view(), first * row, [(0, data)])
                    self._stream.once(methodcaller("copy_rows", staged, image, first))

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


def _assemble(window: Blob, start: int, pieces: Sequence[tuple[int, Blob]]) -> None:
    """Fill `window`, which shows the bytes from `start` on."""
    copies, filled = [], 0
    for offset, data in sorted(pieces, key=lambda piece: piece[0]):
        low, high = max(offset - start, 0), min(offset + data.size - start, window.size)
        if low < high:
            window[filled:low] = 0
            filled = max(filled, high)
            for at in range(low, high, _CHUNK_BYTES):
                end = min(at + _CHUNK_BYTES, high)
                copies.append((window[at:end], data[at + start - offset : end + start - offset]))
    window[filled:] = 0
    if window.size > _CHUNK_BYTES:
        in_parallel(lambda copy: np.copyto(*copy), copies)
    else:
        for destination, source in copies:
            destination[:] = source
