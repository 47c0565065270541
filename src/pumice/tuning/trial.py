"""One node on made-up data, so that its candidate kernels can be timed and compared."""

import functools
import math
import time
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pumice.ir.graph import STATUS, Node, Role, Tensor
from pumice.ir.index_ranges import at_typical_sizes, with_sizes
from pumice.ir.recurrence import Recurrence
from pumice.kernels.launch import Launch
from pumice.plan.dtypes import DType
from pumice.plan.model import Blob, Dispatch, Kernel, Space, Window
from pumice.plan.steps import padded
from pumice.runtime.timing import Scratch
from pumice.vulkan import Device
from pumice.weights.boxes import as_bytes
from pumice.weights.questions import peek

_CACHE_BYTES = 80 << 20  # More than the last-level cache of nearly any GPU.
_LARGE_BYTES = 1 << 16  # A constant this large is a matrix, even where no template reads it.
_MOST_COPIES = 128
_WARM_UP_SECONDS = 0.2
_SAMPLES = 4
_SAMPLE_SECONDS = 3e-4
_MOST_REPEATS = 32
_TOLERANCES = {DType.F16: 1e-2, DType.BF16: 3e-2}  # As shares of the largest result.


class Trial:
    """`weights` is the size in bytes of all the model's constants.

    A model's layers push each other's weights out of the device's cache. So that a kernel waits for memory here as
    it will there, its runs go through copies of its constants that take as much room.
    """

    def __init__(self, node: Node, device: Device, weights: int = 0) -> None:
        self._node = node
        bases = {store.tensor: store.base for store in node.stores if store.base}
        self._results = {tensor: bases.get(tensor, tensor) for tensor in node.writes}
        self._data = {x: _contents(x) for x in dict.fromkeys((*node.reads, *self._results.values(), STATUS))}
        self._names = {tensor: (Space.ARENA, i) for i, tensor in enumerate(self._data)}
        alignment = device.target.limits.offset_alignment
        self._strides = {
            x: math.ceil(padded(data.size) / alignment) * alignment
            for x, data in self._data.items()
            if x.role is Role.CONSTANT
        }
        copies = min(weights, _CACHE_BYTES) // max(sum(self._strides.values()), 1)
        streamed = (bool(node.operands) or max(self._strides.values(), default=0) >= _LARGE_BYTES) and not (
            device.target.software or _is_one_step(node)
        )
        self._copies = max(min(copies, _MOST_COPIES), 1) if streamed else 1
        buffers = {self._names[x]: data for x, data in self._data.items()}
        for tensor, stride in self._strides.items():
            buffers[self._names[tensor]] = np.tile(np.resize(self._data[tensor], stride), self._copies)
        self._scratch = Scratch(device, buffers)
        self._launches: Sequence[Launch] = ()

    def load(self, launches: Sequence[Launch], kernels: Sequence[Kernel], blobs: dict[str, Blob]) -> None:
        """Builds the candidates, which the other methods take by number."""
        self._scratch.load(kernels, blobs)
        self._launches = launches

    def warm_up(self) -> None:
        """Keeps the device busy until it has raised its clock."""
        watch = self._scratch.stopwatch([self._dispatch(0, 0)] * _MOST_REPEATS, {})
        end = time.monotonic() + _WARM_UP_SECONDS
        while time.monotonic() < end:
            watch.run()

    def seconds(self) -> list[float]:
        """Each candidate's best time for a run and a barrier. They take turns, so all meet the same clock speeds."""
        once = self._scratch.stopwatch([self._dispatch(0, 0)], {})
        estimate = max(min(once.run() + once.run()), _SAMPLE_SECONDS / _MOST_REPEATS)
        repeats = max(int(_SAMPLE_SECONDS / estimate), self._copies)
        watches = [
            self._scratch.stopwatch([self._dispatch(number, i % self._copies) for i in range(repeats)], {})
            for number in range(len(self._launches))
        ]
        samples = [[watch.run()[0] / repeats for watch in watches] for _ in range(_SAMPLES)]
        return [min(times) for times in zip(*samples, strict=True)]

    def results(self, number: int) -> list[NDArray[np.generic]]:
        for tensor in self._results.values():
            self._scratch.write(self._names[tensor], self._data[tensor])
        self._scratch.run([self._dispatch(number, 0)], {})
        read = ((x, self._scratch.read(self._names[x])[: self._data[x].size]) for x in self._results.values())
        return [_numbers(data, tensor.dtype) for tensor, data in read]

    def agree(self, got: Sequence[NDArray[np.generic]], want: Sequence[NDArray[np.generic]]) -> bool:
        """Whether two kernels' results differ by no more than another order of summation explains."""
        precision = getattr(self._node, "precision", DType.F32)
        for tensor, a, b in zip(self._results, got, want, strict=True):
            if np.array_equal(a, b):
                continue
            if not tensor.dtype.is_float:
                return False
            share = max(_TOLERANCES.get(dtype, 1e-4) for dtype in (tensor.dtype, precision))
            largest = np.abs(b, where=np.isfinite(b), out=np.zeros_like(b)).max()
            if not np.allclose(a, b, rtol=0, atol=share * largest, equal_nan=True):
                return False
        return True

    def _dispatch(self, number: int, copy: int) -> Dispatch:
        launch = self._launches[number]
        windows = tuple(
            Window(*self._names[x.tensor], copy * self._strides.get(x.tensor, 0), padded(self._data[x.tensor].size))
            for x in launch.bindings
        )
        sizes = (with_sizes(x, dict(self._node.offsets)) for x in launch.constants if not isinstance(x, Tensor))
        constants = [*map(at_typical_sizes, sizes)]
        if _is_one_step(self._node):
            constants[0] = 1  # The dispatch before it only puts the first state in place.
        x, y, z = map(at_typical_sizes, launch.groups)
        return Dispatch(
            number, windows, tuple(constants), (x, y, z), barrier=True, flops=at_typical_sizes(launch.flops)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._scratch.close()


def _is_one_step(node: Node) -> bool:
    """Of many, which find the same weights in the cache."""
    return isinstance(node, Recurrence) and node.wide


def _contents(tensor: Tensor) -> Blob:
    """A constant's own bytes. Other floats are random; integers are one, which as a mask hides nothing."""
    count = at_typical_sizes(tensor.numel)
    if tensor.pieces:
        return np.concatenate([_contents(piece) for piece in tensor.pieces])
    if tensor.role is Role.CONSTANT and tensor.whole.data is not None:
        start = at_typical_sizes(tensor.start)
        return as_bytes(peek(tensor.whole.data.flatten().slice(0, start, start + count)).whole())
    if tensor.dtype.is_float:
        data = np.resize(_noise(tensor.dtype), count)
    else:
        data = np.full(count, tensor is not STATUS, tensor.dtype.value)
    return data.reshape(-1).view(np.uint8)


@functools.cache
def _noise(dtype: DType) -> NDArray[np.generic]:
    noise = np.random.default_rng(0).standard_normal(65521, np.float32) / 2  # A prime, so that no rows are alike.
    return (noise.view(np.uint32) >> 16).astype(np.uint16) if dtype is DType.BF16 else noise.astype(dtype.value)


def _numbers(data: Blob, dtype: DType) -> NDArray[np.generic]:
    if dtype is DType.BF16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16).astype(np.float32) if dtype is DType.F16 else data.view(dtype.value)
