"""The disk cache of kernels, pipelines and timings.

It only saves time. An entry that is missing, damaged or cannot be written is a miss, and processes may share a folder.
"""

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """PUMICE_CACHE_DIR, or else `pumice` in the platform's folder for a user's caches."""
    if chosen := os.environ.get("PUMICE_CACHE_DIR"):
        return Path(chosen)
    default = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(default), "pumice")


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
        entry = (folder() / kind / name).read_bytes()
    except OSError:
        return None
    checksum, data = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return data if checksum == _checksum(name, data) else None


def write(kind: str, name: str, data: bytes) -> None:
    """Replaces an entry in one step, so that a reader sees the old one or the new."""
    with contextlib.suppress(OSError):
        (directory := folder() / kind).mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=directory, suffix=".tmp")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(name, data) + data)
            os.replace(temporary, directory / name)
        finally:
            Path(temporary).unlink(missing_ok=True)
