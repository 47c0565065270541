"""The memory that lasts as long as a program: its weights and its state."""

import itertools
from collections.abc import Sequence

import numpy as np

from pumice.ir.graph import Tensor
from pumice.ir.ranges import typical
from pumice.plan.model import PADDING, Blob, Block, Image, Placement, blob_name
from pumice.plan.target import Limits

_ALIGNMENT = 256  # Whole cache lines, on any device.
_BLOCK_BYTES = 1 << 28  # Smaller blocks upload in smaller pieces, and still find room in a fragmented heap.


def add_blob(blobs: dict[str, Blob], data: Blob) -> str:
    name = blob_name(data)
    if name not in blobs:
        blobs[name] = data.copy()  # It may be the model's own memory, which the user is free to change.
    return name


def bytes_of(tensor: Tensor) -> Blob:
    assert tensor.data is not None
    return np.ascontiguousarray(tensor.data).reshape(-1).view(np.uint8)


class WeightImages:
    """Each constant is an image of its own, with the same bytes that it would have in a buffer."""

    def __init__(self, blobs: dict[str, Blob]) -> None:
        self._blobs = blobs
        self._numbers: dict[Image, int] = {}
        self._known: dict[Tensor, int] = {}

    def place(self, tensor: Tensor) -> int:
        if tensor not in self._known:
            data = np.concatenate([bytes_of(piece) for piece in tensor.pieces or (tensor,)])
            image = Image(data.size, PADDING, add_blob(self._blobs, data))
            self._known[tensor] = self._numbers.setdefault(image, len(self._numbers))
        return self._known[tensor]

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(self._numbers)


class Blocks:
    """Lays tensors end to end in buffers, in the order in which kernels first use them."""

    def __init__(self, limits: Limits, blobs: dict[str, Blob], *, shared: bool) -> None:
        """With `shared`, tensors of equal content take one place."""
        self._limits, self._blobs, self._shared = limits, blobs, shared
        self._blocks: list[Block] = []
        self._places: dict[Tensor | str, tuple[int, int]] = {}

    def place(self, tensor: Tensor) -> tuple[int, int]:
        """The tensor's block and offset."""
        if tensor.pieces:
            return self._place_in_a_row(tensor.pieces)
        if tensor not in self._places:
            data = bytes_of(tensor)
            # State starts as zeros anyway, so an empty cache takes no room in the file.
            blob = add_blob(self._blobs, data) if self._shared or data.any() else None
            key = blob if self._shared and blob else tensor
            if key not in self._places:
                self._places[key] = self._append(blob, data.size)
            self._places[tensor] = self._places[key]
        return self._places[tensor]

    def place_together(self, tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
        """Places that one window can span. Constants that already lie too far apart are laid down again."""
        places = [self.place(tensor) for tensor in tensors]
        if len(tensors) == 1:
            return places
        sizes = [self._aligned(typical(tensor.numel) * tensor.dtype.itemsize) for tensor in tensors]
        span = max(offset + size for (_, offset), size in zip(places, sizes, strict=True)) - min(x for _, x in places)
        if len({block for block, _ in places}) > 1 or span > self._limits.buffer_range:
            self._make_room(sum(sizes))
            self._lay_down([piece for tensor in tensors for piece in tensor.pieces or (tensor,)])
        return [self.place(tensor) for tensor in tensors]

    def _place_in_a_row(self, pieces: Sequence[Tensor]) -> tuple[int, int]:
        """Each piece fills whole lines. Those that are new fall into a row by themselves."""
        sizes = [bytes_of(piece).size for piece in pieces]
        places = [self.place(piece) for piece in pieces]
        block, start = places[0]
        if places != [(block, start + offset) for offset in itertools.accumulate(sizes[:-1], initial=0)]:
            self._make_room(sum(sizes))
            self._lay_down(pieces)
        return self._places[pieces[0]]

    def _lay_down(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            data = bytes_of(tensor)
            self._places[tensor] = self._append(add_blob(self._blobs, data), data.size)

    def _aligned(self, size: int) -> int:
        alignment = max(self._limits.offset_alignment, _ALIGNMENT)
        return -(-max(size, 1) // alignment) * alignment

    def _make_room(self, size: int) -> None:
        if not self._blocks or self._blocks[-1].size + size > min(self._limits.allocation, _BLOCK_BYTES):
            self._blocks += [] if self._blocks and not self._blocks[-1].size else [Block(0, ())]

    def _append(self, blob: str | None, size: int) -> tuple[int, int]:
        size = self._aligned(size)
        self._make_room(size)
        last = self._blocks[-1]
        self._blocks[-1] = Block(last.size + size, last.contents + ((Placement(blob, last.size),) if blob else ()))
        return len(self._blocks) - 1, last.size

    @property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(self._blocks)
