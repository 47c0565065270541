"""Bytes that must be kept, but not in memory."""

import functools
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from pumice.errors import PumiceError
from pumice.plan.model import Blob
from pumice.plan.streams import Streamed, gathered, pieces_of

_IN_MEMORY = 4 << 20  # So a small program needs no file.
_PIECE_BYTES = 4 << 20
_ALIGNMENT = 64


def mapped(file: IO[bytes], offset: int, size: int) -> Blob:
    """Part of a file. What is read of it counts as the process's memory only until the array is dropped."""
    if not size:
        return np.empty(0, np.uint8)
    lead = offset % mmap.ALLOCATIONGRANULARITY
    # PyTorch has no read-only tensors. Nothing writes to these pages, so none is ever copied.
    pages = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=offset - lead)
    return np.frombuffer(pages, np.uint8, size, lead)


@dataclass(frozen=True, eq=False)
class Spooled(Streamed):
    open: Callable[[], Blob]  # All of it, to be read here and there.


class Spool:
    """A temporary file, which lasts as long as anything that was added to it. One thread adds, and any may read."""

    def __init__(self) -> None:
        self._room = _IN_MEMORY
        self._end = 0

    def add(self, blob: Blob | Streamed) -> Spooled:
        size = blob.size
        if size <= self._room:
            self._room -= size
            data = gathered(blob)
            return Spooled(size, functools.partial(pieces_of, data), data.view)
        # Room is taken first, since making the pieces may add other blobs.
        start = position = self._end
        self._end += -(-size // _ALIGNMENT) * _ALIGNMENT
        for piece in pieces_of(blob):
            self._write(position, piece)
            position += piece.size
        return Spooled(size, functools.partial(self._pieces, start, size), lambda: mapped(self._file, start, size))

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="pumice-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close).atexit = False
        return file

    def _write(self, position: int, piece: Blob) -> None:
        try:
            self._file.seek(position)
            while piece.size:
                piece = piece[self._file.write(piece.data) :]
        except OSError as error:
            raise PumiceError(
                f"Cannot keep weights in a temporary file: {error.strerror or error}. Make room, or set TMPDIR to a "
                "folder that has some."
            ) from error

    def _pieces(self, start: int, size: int) -> Iterator[Blob]:
        for done in range(0, size, _PIECE_BYTES):
            yield mapped(self._file, start + done, min(_PIECE_BYTES, size - done))
