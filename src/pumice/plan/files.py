"""Writing a file so that it is never seen half written."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO


def write_atomically(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    with replacing(path) as file:
        file.writelines(pieces)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the whole new one, even after a power cut. Who may read it stays as it was."""
    temporary = path.parent / f".pumice-{os.urandom(8).hex()}.tmp"
    try:
        with temporary.open("xb") as file:
            _inherit_access(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def _inherit_access(old: Path, new: Path) -> None:
    try:
        status = old.stat()
    except FileNotFoundError:
        return
    if hasattr(os, "chown"):
        for owner in (-1, status.st_uid):  # Anyone may choose among their own groups, but only root gives a file away.
            with contextlib.suppress(OSError):
                os.chown(new, owner, status.st_gid)
    with contextlib.suppress(OSError):  # Some file systems have no modes to set.
        new.chmod(stat.S_IMODE(status.st_mode))
