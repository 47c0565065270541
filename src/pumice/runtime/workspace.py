"""The memory that one call uses and the next overwrites: activations, and the way in and out."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from operator import methodcaller
from typing import NamedTuple

from pumice.errors import DeviceError
from pumice.plan.model import image_shape
from pumice.plan.steps import padded
from pumice.runtime.pieces import piece_flops
from pumice.vulkan.device import Device
from pumice.vulkan.images import Image, create_images
from pumice.vulkan.memory import Buffer, Memory, Range, shared_bytes
from pumice.vulkan.stream import Stream

_ALIGNMENT = 256  # No device asks for more.
_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Policy:
    """How tensors travel, by their size in bytes."""

    direct_input: int  # Up to this, the host writes where kernels read. Above it, the GPU copies from staging.
    direct_output: int  # Up to this, kernels write where the host reads. Scattered writes over a bus are slow.
    lent_output: int  # From this on, a result is the very memory that the GPU copied to.
    large_input: int  # From this on, an input is copied by several cores.
    chunk: int  # The least that is worth a thread or a submission of its own.
    piece_flops: int  # Work in one submission.

    @staticmethod
    def of(device: Device) -> "Policy":
        if device.unified:
            return Policy(_UNLIMITED, 512 << 10, 512 << 10, 2 << 20, 2 << 20, piece_flops(device))
        # Writing in place was as fast as staging on an H100 at any size. But without a resizable BAR the host reaches
        # only 256 MiB of the device, which every process shares.
        direct_input = shared_bytes(device) // 64 or -1
        return Policy(direct_input, 16 << 10, 512 << 10, 1 << 20, 2 << 20, piece_flops(device))


class Use(Enum):
    ARENA = "arena", Memory.DEVICE
    EDGE = "inputs and outputs on the device", Memory.DEVICE
    DIRECT = "inputs that the host writes in place", Memory.SHARED
    STAGED = "inputs that the device copies", Memory.HOST
    FINISHED = "outputs that the host reads", Memory.READBACK

    @property
    def memory(self) -> Memory:
        return self.value[1]


Slot = tuple[Use, int]
ImageSlot = tuple[int, int]  # The size of its texels, and its number among those alike.


class Place(NamedTuple):
    slot: Slot
    offset: int
    size: int


class Layout:
    """Packs one segment's tensors into as few buffers as the device allows."""

    def __init__(self, largest_buffer: int) -> None:
        self.extents: dict[Slot, int] = {}
        self.images: dict[ImageSlot, int] = {}
        self._largest = largest_buffer

    def place(self, use: Use, size: int) -> Place:
        size, number = padded(size), 0
        while (offset := self.extents.get((use, number), 0)) and offset + size > self._largest:
            number += 1
        self.extents[use, number] = -(-(offset + size) // _ALIGNMENT) * _ALIGNMENT
        return Place((use, number), offset, size)

    def arena(self, number: int, size: int) -> Place:
        size = self.extents[Use.ARENA, number] = padded(size)
        return Place((Use.ARENA, number), 0, size)

    def image(self, size: int, texel: int) -> ImageSlot:
        slot = (texel, sum(other == texel for other, _ in self.images))
        self.images[slot] = padded(size)
        return slot


class Workspace:
    """Buffers that every segment of a program shares, and that grow to the largest need so far."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._buffers: dict[Slot, Buffer] = {}
        self.images: dict[ImageSlot, Image] = {}

    def __getitem__(self, place: Place) -> Range:
        return Range(self._buffers[place.slot], place.offset, place.size)

    def reserve(self, layout: Layout, before_freeing: Callable[[], None]) -> None:
        for place, size in layout.images.items():
            if place in self.images and self.images[place].size < size:
                before_freeing()
                self.images.pop(place).close()
            if place not in self.images:
                # Whole rows cost nothing more, and save a size that creeps up from reallocating on every call.
                width, height = image_shape(size, place[0])
                images = create_images(self._stream.device, [(width * height * place[0], place[0])], writable=True)
                self._stream.once(methodcaller("initialise", images))
                self.images[place] = images[0]
        for slot, size in layout.extents.items():
            old = self._buffers.get(slot)
            if old is None or old.size < size:
                if old:
                    before_freeing()
                    self._buffers.pop(slot).close()
                # Room to spare, so that a size that creeps up does not reallocate on every call.
                self._buffers[slot] = self._allocate(slot[0].memory, size, padded(old.size * 3 // 2) if old else 0)

    def clear(self) -> None:
        while self.images:
            self.images.popitem()[1].close()
        while self._buffers:
            self._buffers.popitem()[1].close()

    def _allocate(self, memory: Memory, needed: int, welcome: int) -> Buffer:
        device, buffer = self._stream.device, None
        if welcome > needed:
            with contextlib.suppress(DeviceError):
                buffer = Buffer(device, welcome, memory)
        buffer = buffer or Buffer(device, needed, memory)
        if device.adapter.instance.validate:
            # Fresh memory is often zero, which would hide a kernel that reads what nothing wrote. These bits are NaN.
            self._stream.fill(Range(buffer, 0, buffer.size), 0xFFFFFFFF)
        return buffer
