"""Builds the backend against the installed ExecuTorch, once, and loads it, which registers it with the runtime."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path

from executorch import version

from pumice import cache, progress
from pumice.errors import PumiceWarning

SOURCES = (Path(__file__).parent / "runner").resolve()
_EXECUTORCH = Path(version.__file__).parent
_LIBRARY = "libpumice_executorch.dylib" if sys.platform == "darwin" else "libpumice_executorch.so"


class _Unavailable(Exception):
    pass


def register() -> None:
    """Exporting works without it, so a failure is only a warning."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            ctypes.CDLL(str(_library(Path(scratch))))
    except (_Unavailable, OSError) as error:
        warnings.warn(
            "PumicePartitioner can export here, but ExecuTorch's Python runtime cannot run the files, for lack of "
            "Pumice's backend. Building that takes a C++ compiler, CMake and Vulkan's headers: on Debian, "
            f"`apt install g++ make libvulkan-dev`. {error}",
            PumiceWarning,
            stacklevel=2,
        )


def _library(scratch: Path) -> Path:
    """The cache checks what it gives, and may drop it at any time. So it is a copy that is loaded."""
    files = sorted(x for x in SOURCES.rglob("*") if x.suffix in (".c", ".cpp", ".h", ".txt") and x.is_file())
    key = cache.key(
        _LIBRARY, sysconfig.get_platform(), str(_EXECUTORCH), version.__version__, *map(Path.read_bytes, files)
    )
    if (built := cache.read("programs", key)) is None:
        with progress.task("Building Pumice's backend for ExecuTorch"):
            cache.write("programs", key, built := _build(scratch / "build"))
    (path := scratch / _LIBRARY).write_bytes(built)
    return path


def _build(folder: Path) -> bytes:
    if importlib.util.find_spec("cmake"):  # From the extra, whether or not its environment is on the path.
        cmake = [sys.executable, "-m", "cmake"]
    elif not (cmake := [x for x in [shutil.which("cmake")] if x]):
        raise _Unavailable("CMake was not found.")
    settings = f"-Dexecutorch_DIR={_EXECUTORCH / 'share/cmake'}", "-DCMAKE_BUILD_TYPE=Release"
    for words in (
        ["-S", str(SOURCES / "bindings/executorch"), "-B", str(folder), *settings],
        ["--build", str(folder), "--parallel", str(min(os.cpu_count() or 1, 8))],
    ):
        done = subprocess.run([*cmake, *words], capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise _Unavailable(f"CMake said:\n{(done.stderr or done.stdout).strip()[-1500:]}")
    return (folder / _LIBRARY).read_bytes()
