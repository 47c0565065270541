"""Blobs that are too large to hold, and so are made or fetched as they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pumice.plan.model import Blob


@dataclass(frozen=True, eq=False)
class Streamed:
    size: int
    pieces: Callable[[], Iterator[Blob]]  # In order, of any lengths. Each is valid only until the next is taken.


def pieces_of(blob: Blob | Streamed) -> Iterator[Blob]:
    return blob.pieces() if isinstance(blob, Streamed) else iter((blob,))


def gathered(blob: Blob | Streamed) -> Blob:
    """All of it, in memory of its own."""
    whole, filled = np.empty(blob.size, np.uint8), 0
    for piece in pieces_of(blob):
        whole[filled : filled + piece.size] = piece
        filled += piece.size
    return whole
