"""Where a tensor's values are: in the user's memory, or in a file."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from pumice.plan.model import Blob
from pumice.plan.spool import Spool
from pumice.plan.streams import Streamed
from pumice.runtime.copying import in_parallel
from pumice.weights.boxes import as_bytes, cut, from_bytes, without_repeats

_COPIED_BYTES = 1 << 14  # Biases, scales and statistics, which recipes often combine.


@dataclass(frozen=True, eq=False)
class Reference:
    shape: tuple[int, ...]
    dtype: torch.dtype
    open: Callable[[], torch.Tensor]  # Cheap. A file is mapped anew each time, so drop the result soon.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @functools.cached_property
    def digest(self) -> str:
        """Of the values as they were when this was first asked for, however they lie in memory."""
        return _digest(self.open)

    def is_unchanged(self) -> bool:
        try:
            return _digest(self.open) == self.digest
        except (OSError, ValueError):  # Its file is shorter than it was.
            return False

    def pieces(self) -> Iterator[Blob]:
        return (as_bytes(self.open()[box]) for box in cut(self.shape))


def in_memory(tensor: torch.Tensor) -> Reference:
    """Only a small tensor is copied."""
    held = tensor.detach()
    held = held if type(held) is torch.Tensor else held.as_subclass(torch.Tensor)
    if held.layout is torch.strided and held.numel() * held.dtype.itemsize <= _COPIED_BYTES:
        held = held.to("cpu", copy=True)
    return Reference(tuple(held.shape), held.dtype, lambda: held)


def in_bytes(open_bytes: Callable[[], Blob], shape: Sequence[int], dtype: torch.dtype) -> Reference:
    return Reference(tuple(shape), dtype, lambda: from_bytes(open_bytes(), shape, dtype))


def preserved(reference: Reference, spool: Spool) -> Reference:
    """The values as they are now, for a tensor that is bound to change. Zeros take no room."""
    if any(piece.any() for piece in reference.pieces()):
        return in_bytes(spool.add(Streamed(reference.nbytes, reference.pieces)).open, reference.shape, reference.dtype)
    zeros = torch.zeros((), dtype=reference.dtype, device="cpu").expand(reference.shape)
    return Reference(reference.shape, reference.dtype, lambda: zeros)


def _digest(open_tensor: Callable[[], torch.Tensor]) -> str:
    """A hash of the hashes of pieces, so that several cores can work on one tensor."""
    tensor = open_tensor()
    whole = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse().coalesce()
        whole.update((_digest(entries.indices) + _digest(entries.values)).encode())
        return whole.hexdigest()
    boxes = list(cut(tensor.shape))
    parts = [b""] * len(boxes)

    def hash_piece(number: int) -> None:
        piece = open_tensor()[boxes[number]]
        if without_repeats(piece).numel() == 1:
            parts[number] = _hash_of_repeats(as_bytes(without_repeats(piece)).tobytes(), piece.numel())
        else:
            parts[number] = hashlib.sha256(as_bytes(piece).data).digest()

    in_parallel(hash_piece, range(len(boxes)))
    whole.update(b"".join(parts))
    return whole.hexdigest()


@functools.lru_cache(16)
def _hash_of_repeats(element: bytes, count: int) -> bytes:
    """An empty cache is gigabytes of these."""
    return hashlib.sha256(element * count).digest()
