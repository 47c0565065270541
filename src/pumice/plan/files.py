"""Writing a file so that it is never seen half written."""

import os
from collections.abc import Iterable
from pathlib import Path


def write_atomically(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Readers see the old file or the whole new one, even after a power cut."""
    temporary = path.parent / f".pumice-{os.urandom(8).hex()}.tmp"
    try:
        with temporary.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
