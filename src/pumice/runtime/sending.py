"""Copying large inputs into mapped memory with several cores."""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice.runtime import copying
from pumice.runtime.arrays import Array
from pumice.vulkan.commands import CommandBuffer, CommandPool
from pumice.vulkan.memory import Range
from pumice.vulkan.stream import Stream

_PAGE = 4096


class LargeInput(NamedTuple):
    value: int  # In the method's values.
    view: Array
    mapped: Range
    bound: Range  # Where the device copies it on to, unless that is `mapped` itself.


class _Chunk(NamedTuple):
    value: int
    start: int
    size: int
    address: int
    onward: CommandBuffer | None


class Sender:
    """A staged input goes in chunks, so that the bus carries one while the host copies the next."""

    def __init__(self, inputs: Sequence[LargeInput], least_chunk: int, stream: Stream, pool: CommandPool) -> None:
        self._inputs: list[tuple[LargeInput, Array, list[_Chunk]]] = [(each, each.mapped.view(), []) for each in inputs]
        self._stream = stream
        chunk = max(least_chunk, sum(each.mapped.size for each in inputs) // copying.THREADS)
        for each, data, chunks in self._inputs:
            step = math.ceil(data.size / max(round(data.size / chunk), 1) / _PAGE) * _PAGE
            for start in range(0, data.size, step):
                size, onward = min(step, data.size - start), None
                if each.mapped != each.bound:
                    with CommandBuffer(pool) as onward:
                        onward.copy(each.mapped.part(start, size), each.bound.part(start, size))
                chunks.append(_Chunk(each.value, start, size, data.ctypes.data + start, onward))

    def send(self, values: Sequence[Any]) -> None:
        addresses, waiting = {}, []
        for each, data, chunks in self._inputs:
            value = values[each.value]
            if type(value) is not np.ndarray:
                if sys.modules["torch"].get_num_threads() > 1:
                    self._send_with_torch(value, data, chunks)
                    continue
                addresses[each.value] = value.data_ptr()
            elif value.flags.c_contiguous and value.dtype.isnative:
                addresses[each.value] = value.ctypes.data
            else:
                each.view[...] = value
            waiting += chunks

        def send_chunk(chunk: _Chunk) -> None:
            if chunk.value in addresses:
                ctypes.memmove(chunk.address, addresses[chunk.value] + chunk.start, chunk.size)
            if chunk.onward:
                self._stream.submit(chunk.onward)

        if waiting:
            copying.in_parallel(send_chunk, waiting)

    def _send_with_torch(self, tensor: Any, data: Array, chunks: Sequence[_Chunk]) -> None:
        """PyTorch's threads start sooner than ours, since they spin and need no interpreter lock."""
        torch = sys.modules["torch"]
        source, destination = (
            tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8),
            torch.from_numpy(data),
        )
        if chunks[0].onward is None:
            destination.copy_(source)
            return
        for _, start, size, _, onward in chunks:
            destination[start : start + size].copy_(source[start : start + size])
            assert onward
            self._stream.submit(onward)
