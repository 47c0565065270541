"""A loaded file's bytes, which stay on the disk, where something else may change them."""

import contextlib
import mmap
import os
import sys
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from pumice.errors import FileFormatError
from pumice.plan.model import Blob

# Every file starts alike, so the checksum and the version are at fixed places and are checked before any parsing.
OPENING = b'{"__metadata__":{"format":"pumice","checksum":"'
CHECKSUM = slice(8 + len(OPENING), 8 + len(OPENING) + 8)

_MAPPING_PINS = sys.platform == "win32"  # There a file cannot be replaced while it is open or mapped.


def checksum_of(start: bytes | bytearray | mmap.mmap, others: Iterable[memoryview] = ()) -> bytes:
    """Of a file in pieces, the first of which has the place for it."""
    with memoryview(start) as view:
        checksum = zlib.crc32(view[CHECKSUM.stop :], zlib.crc32(view[: CHECKSUM.start]))
    for piece in others:
        checksum = zlib.crc32(piece, checksum)
    return b"%08x" % checksum


class MappedBlobs(Mapping[str, Blob]):
    """Blobs that look into a mapped file, so that loading needs no copy of the weights on the host."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._whole_path = path.absolute()
        try:
            self._map()
        except OSError as error:
            raise FileFormatError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
        self.extents: dict[str, tuple[int, int]] = {}
        self._checksum = self.data[CHECKSUM]
        self._checked: tuple[int, ...] = ()  # The file's size and times when it last matched that.
        _loaded[id(self)] = self

    def _map(self) -> None:
        with contextlib.ExitStack() as unless_mapped:
            file = unless_mapped.enter_context(self._whole_path.open("rb", buffering=0))
            self.data: mmap.mmap | bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            weakref.finalize(self, unless_mapped.pop_all().close).atexit = False
        self._file, self._status = file, os.fstat(file.fileno())

    def __getitem__(self, name: str) -> Blob:
        start, end = self.extents[name]
        if not self.is_intact():
            raise FileFormatError(
                f"{self._path} was overwritten after it was loaded. The program still runs, but to save "
                "or inspect it, load an intact copy of the file."
            )
        return np.frombuffer(self.data, np.uint8, end - start, start)

    def __contains__(self, name: object) -> bool:
        return name in self.extents

    def __iter__(self) -> Iterator[str]:
        return iter(self.extents)

    def __len__(self) -> int:
        return len(self.extents)

    def is_intact(self) -> bool:
        """Whether the bytes have the checksum that they were loaded with. They are read only if they may differ."""
        if not self.data:
            try:
                self._map()
            except (OSError, ValueError):  # It is gone, or empty.
                return False
        if self._file.closed:
            return True
        status = os.fstat(self._file.fileno())
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        # Reading past the end of a truncated file would kill the process.
        if stamp != self._checked and status.st_size == len(self.data) and checksum_of(self.data) == self._checksum:
            self._checked = stamp
        return stamp == self._checked

    def release_pages(self) -> None:
        """Stop counting what was read towards this process's memory. It is read again if it is needed."""
        if isinstance(self.data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self.data.madvise(mmap.MADV_DONTNEED)

    def unpin(self) -> None:
        """Lets the file be deleted or replaced. It is opened and checked again if it is needed."""
        if _MAPPING_PINS and isinstance(data := self.data, mmap.mmap):
            self.data, self._checked = b"", ()
            self._file.close()
            with contextlib.suppress(BufferError):  # The last array that looks into it closes it.
                data.close()

    def leave(self, file: os.stat_result) -> None:
        """If it looks into that file, take the bytes into memory instead."""
        if not self.data and os.path.samestat(file, self._status):
            self.is_intact()
        if not self._file.closed and os.path.samestat(file, self._status) and self.is_intact():
            self.data = self.data[:]
            self._file.close()


_loaded: weakref.WeakValueDictionary[int, MappedBlobs] = weakref.WeakValueDictionary()


def let_go_of(path: Path) -> None:
    """So that a file can be replaced although programs were loaded from it."""
    with contextlib.suppress(OSError):  # Writing it will say what is wrong.
        for blobs in list(_loaded.values()) if _MAPPING_PINS else ():
            blobs.leave(path.stat())
