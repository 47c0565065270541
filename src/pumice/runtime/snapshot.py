"""A copy of a program's state, on the device."""

from collections.abc import Collection, Sequence

from pumice.vulkan.memory import Buffer, Memory, Range
from pumice.vulkan.stream import Stream


class Snapshot:
    """Blocks are given by number, and one that is never saved takes no memory."""

    def __init__(self, stream: Stream, state: Sequence[Range]) -> None:
        self._stream = stream
        self._state = state
        self._copies: dict[int, Range] = {}

    def save(self, blocks: Collection[int]) -> None:
        for number in blocks:
            if number not in self._copies:
                size = self._state[number].size
                self._copies[number] = Range(Buffer(self._stream.device, size, Memory.DEVICE), 0, size)
        self._copy([(self._state[number], self._copies[number]) for number in blocks])

    def restore(self, blocks: Collection[int]) -> None:
        if not self._stream.device.failure:
            self._copy([(self._copies[number], self._state[number]) for number in blocks])

    def close(self) -> None:
        while self._copies:
            self._copies.popitem()[1].buffer.close()

    def _copy(self, pairs: Sequence[tuple[Range, Range]]) -> None:
        if pairs:
            self._stream.copy(*pairs)
