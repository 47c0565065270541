"""Noticing, in microseconds, that weights are no longer those that were compiled in.

PyTorch counts a tensor's in-place changes, but not those made through `.data` or in inference mode. So words of memory
are compared too: all of a small model's, one in each row of a table, and a thin spread of the rest.
"""

import weakref
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from pumice.frontend import private
from pumice.vulkan.memory import Foreign

_WORD = 4
_NEIGHBOURS = 1 << 16  # Words that are read side by side, which is cheap.
_SCATTERED = 1 << 13  # Words that may each miss the processor's caches.
_ROWS = 1 << 14  # Up to this many, every row is looked at on every call.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples keep to no column.


class _Sample:
    """The words at some addresses. It is for the owner to see that the memory is still there."""

    def __init__(self, addresses: NDArray[np.int64]) -> None:
        words = addresses // _WORD
        self._first = int(words.min()) if words.size else 0
        self._offsets = words - self._first
        self._extent = int(self._offsets.max(initial=0)) + 1
        self._values = self._read(self._offsets)

    def _read(self, offsets: NDArray[np.int64]) -> NDArray[np.uint32]:
        """One gather, from an array that spans whatever lies between the tensors."""
        if not offsets.size:
            return np.empty(0, np.uint32)
        return np.asarray(Foreign(self, self._first * _WORD, (self._extent,), "<u4")).take(offsets)

    def differing(self, among: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        if among is None:
            return np.flatnonzero(self._read(self._offsets) != self._values)
        among = among % self._offsets.size
        return among.compress(self._read(self._offsets[among]) != self._values[among])


def _is_readable(tensor: torch.Tensor) -> bool:
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and tensor.is_cpu and tensor.layout is torch.strided and tensor.numel() > 0


def _rows(tensor: torch.Tensor) -> int:
    return tensor.shape[0] if tensor.dim() else 1


def _addresses(tensor: torch.Tensor, whole: int, count: int) -> NDArray[np.int64]:
    """Of every word, if there are at most `whole`. Otherwise of one element in each of `count` equal stretches."""
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = tensor.data_ptr(), tensor.element_size()
    if span * size <= whole * _WORD:
        return np.arange(start - start % _WORD, start + span * size, _WORD, dtype=np.int64)
    stretches = np.arange(count, dtype=np.int64)
    elements = stretches * span // count + (stretches * _GOLDEN % 1 * (span // count)).astype(np.int64)
    # A float64 that was a float32 has nothing in its first word.
    return start + elements * size + (size - _WORD if tensor.dtype is torch.float64 else 0)


class WeightWatch:
    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        on_death: Callable[[], object] | None = None,
        *,
        tables: Collection[int] = (),
        looked_up: Collection[int] = (),
    ) -> None:
        """Calls `on_death` when any of the tensors is collected.

        `tables` numbers those in which a single row may change, and `looked_up` those of them that only indices read.
        """
        self._references = [weakref.ref(weight, lambda _: on_death()) for weight in weights] if on_death else []
        self._counted = [n for n, x in enumerate(weights) if not x.is_inference()]
        self._readable = [n for n, x in enumerate(weights) if _is_readable(x)]
        self._versions, self._pointers = self._stamps(weights)
        self._memory = [weights[n].untyped_storage() for n in self._readable]  # So that no other tensor gets it.

        long = [n for n in self._readable if n in looked_up and _rows(weights[n]) > _ROWS]
        self._long = {n: _Sample(_addresses(weights[n], 0, _rows(weights[n]))) for n in long}
        is_small = sum(_rows(weights[n]) for n in self._readable if n not in tables) <= _ROWS
        is_tiny = sum(x.nbytes() for x in self._memory) <= _NEIGHBOURS * _WORD
        shares = max(len(self._readable), 1)
        whole, least = _NEIGHBOURS if is_tiny else _NEIGHBOURS // shares // 4, max(_SCATTERED // shares, 4)
        pieces = []
        for n in self._readable:
            rows = _rows(weights[n]) if n not in long and (is_small or n in tables) else 1
            pieces.append(_addresses(weights[n], whole, rows * max(least // rows, 1)))
        self._sample = _Sample(np.concatenate([np.empty(0, np.int64), *pieces]))
        self._owners = np.repeat(np.array(self._readable, np.int64), [len(piece) for piece in pieces])

    def _stamps(self, weights: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
        return [private.version(weights[n]) for n in self._counted], [weights[n].data_ptr() for n in self._readable]

    def changed(self, weights: Sequence[torch.Tensor], indices: Sequence[torch.Tensor] = ()) -> list[int]:
        """The numbers of the weights that differ from when the watch began.

        Given `indices`, only the rows that they name are looked at in a long table.
        """
        versions, pointers = self._stamps(weights)
        found: set[int] = set()
        if versions != self._versions:
            found.update(n for n, a, b in zip(self._counted, versions, self._versions, strict=True) if a != b)
        moved = set[int]()
        if pointers != self._pointers:  # What a storage had before it was resized must not be read.
            moved.update(n for n, a, b in zip(self._readable, pointers, self._pointers, strict=True) if a != b)
        among = np.flatnonzero(~np.isin(self._owners, list(moved))) if moved else None
        found.update(self._owners[self._sample.differing(among)].tolist())
        if self._long:
            rows = np.concatenate([x.numpy().ravel() for x in indices], dtype=np.int64) if indices else None
            found.update(n for n, x in self._long.items() if n not in moved and x.differing(rows).size)
        return sorted(found | moved)
