"""The disk cache of programs, kernels, pipelines and timings.

It only saves time. An entry that is missing, damaged or cannot be written is a miss, and processes may share a folder.
When it outgrows its limit, the entries that were used longest ago go.
"""

import contextlib
import hashlib
import os
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

from pumice.errors import PumiceError

STARTED = time.time_ns()
"""A source file that is newer than this may differ from the code that was imported."""

_DIGEST_BYTES = hashlib.sha256().digest_size
_KINDS = ("programs", "kernels", "pipelines", "timings")
_MEGABYTES = 2048
_SLACK = 16  # A listing frees this part of the limit, so that the next need not come until it is filled.
_OURS = re.compile(r"[0-9a-f]{64}|pumice\w+\.tmp")  # The folder may hold other files of the user's.
_lock = threading.Lock()
_room: dict[tuple[Path, int], int] = {}  # For a folder and a limit: what may be written before it is listed again.


def folder() -> Path:
    """PUMICE_CACHE_DIR, or else `pumice` in the platform's folder for a user's caches."""
    if chosen := os.environ.get("PUMICE_CACHE_DIR"):
        return Path(chosen)
    local = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    default = {"win32": local, "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(default), "pumice")


def limit() -> int:
    """In bytes."""
    text = os.environ.get("PUMICE_CACHE_MEGABYTES") or str(_MEGABYTES)
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 1e6)
    raise PumiceError(f"PUMICE_CACHE_MEGABYTES is {text!r}. Set it to a number of megabytes, or unset it.")


def key(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()


def _checksum(name: str, data: bytes) -> bytes:
    return bytes.fromhex(key(name, data))  # With the name, an entry that was moved does not pass for another.


def read(kind: str, name: str) -> bytes | None:
    try:
        entry = (path := folder() / kind / name).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Most file systems keep no time of last reading.
    checksum, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return data if checksum == _checksum(name, data) else None


def write(kind: str, name: str, data: bytes) -> None:
    """Replaces an entry in one step, so that a reader sees the old one or the new."""
    with contextlib.suppress(OSError):
        if not _make_room(_DIGEST_BYTES + len(data)):
            return
        (directory := folder() / kind).mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=directory, prefix="pumice", suffix=".tmp")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(name, data) + data)
            os.replace(temporary, directory / name)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _make_room(size: int) -> bool:
    """Says whether there is any for an entry of so many bytes."""
    place, most = where = folder(), limit()
    if size > most:
        return False
    with _lock:
        if _room.get(where, 0) < size:
            entries = sorted(_entries(place), reverse=True)
            used = sum(entry[1] for entry in entries)
            while entries and used + size > most - most // _SLACK:
                _, freed, path = entries.pop()
                with contextlib.suppress(PermissionError):  # Windows keeps a file that someone is reading.
                    Path(path).unlink(missing_ok=True)
                    used -= freed
            _room[where] = min(most - used, size + most // _SLACK)  # Other processes may be writing too.
        _room[where] -= size
    return True


def _entries(place: Path) -> list[tuple[int, int, str]]:
    """When each was last used, its size, and its path."""
    found = []
    for kind in _KINDS:
        with contextlib.suppress(OSError), os.scandir(place / kind) as listing:
            for entry in (x for x in listing if _OURS.fullmatch(x.name)):
                with contextlib.suppress(FileNotFoundError):
                    found.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    return found
