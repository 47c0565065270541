"""Writing a file so that it is never seen half written."""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

_WINDOWS = sys.platform == "win32"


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
        _move_over(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def _move_over(new: Path, old: Path) -> None:
    """Windows refuses while either file is open, as a virus scanner has a new one for a moment."""
    for pause in (0.01, 0.1, 0.5, None):
        try:
            new.replace(old)
            return
        except PermissionError as error:
            if not _WINDOWS:
                raise
            if pause is None:
                raise PermissionError(error.errno, "it is open in this or another program, or read-only") from error
            time.sleep(pause)


def _inherit_access(old: Path, new: Path) -> None:
    if _WINDOWS:  # The folder gives access. A mode could only make the new file one that cannot be removed.
        return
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
