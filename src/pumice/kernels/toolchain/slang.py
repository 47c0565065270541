"""Slang to SPIR-V, through the disk cache and on several threads.

Slang keeps arithmetic as it is written, but a driver may fuse and regroup float32 unless it is `math::exact_add` or
the like. A kernel that wants a fused multiply-add writes `mad(a, b, c)`.
"""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pumice import cache, progress
from pumice.errors import LoweringError
from pumice.kernels.toolchain import libslang, spirv

FOLDERS = sorted({path.parent for path in Path(__file__).parents[1].glob("*/*.slang")})
"""Where imports and includes are sought. A file is known by its name alone."""

AUTHOR = "// From "
"""Begins a line that names the user's kernel in a source."""

# A compiler takes as long to start as ten kernels take to compile, and holds about 150 MB.
_KERNELS_PER_THREAD = 8
_MAX_THREADS = 8
_KERNELS_PER_SESSION = 16  # A session never frees a source, so it is replaced now and then.
_EMPTY_KERNEL = 'import math; [shader("compute")] [numthreads(1, 1, 1)] void main() {}'

_DEPENDENCY = re.compile(
    r'^\s*(?:__exported\s+)?(?:import|__include|#\s*include)\s+"?([\w./-]+?)(?:\.slang)?[";]', re.M
)


class _Compiler:
    def __init__(self) -> None:
        self._slang = libslang.GlobalSession()
        self._session: libslang.Session | None = None
        self._version = (0, 0)
        self._seen: dict[str, str] = {}  # The files that the session may have parsed, as they were then.

    def compile(self, source: str, version: tuple[int, int], files: dict[str, str]) -> bytes:
        edited = any(self._seen.get(name, text) != text for name, text in files.items())
        if self._session and (edited or version != self._version or self._session.compiled >= _KERNELS_PER_SESSION):
            self._session.close()
            self._session = None
        if not self._session:
            self._session, self._version, self._seen = self._slang.session(version, FOLDERS), version, {}
        self._seen |= files
        try:
            return self._session.compile(source)
        except libslang.SlangError as error:
            if author := re.search(f"^{AUTHOR}(.*)", source, re.M):
                faults = str(error).partition("error[E39999]: import failed")[0]
                raise LoweringError(f"Slang rejected {author[1]}:\n{faults.rstrip()}") from None
            raise LoweringError(
                "Slang rejected a kernel that Pumice generated. That is a bug in Pumice: please report it with the "
                f"folder that PUMICE_DEBUG=DIR writes.\n{str(error).rstrip()}"
            ) from None

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._slang.close()


_idle: list[_Compiler] = []
_starting = threading.Lock()


@contextmanager
def _borrowed_compiler() -> Iterator[_Compiler]:
    try:
        with _starting:
            compiler = _idle.pop()
    except IndexError:
        compiler = _Compiler()
    try:
        yield compiler
    finally:
        _idle.append(compiler)


@contextmanager
def starting_meanwhile(spirv_version: tuple[int, int]) -> Iterator[None]:
    """Has the first compiler start and parse the library, while the caller works out what it will compile."""

    def start() -> None:
        with _starting, suppress(LoweringError):  # It is raised again where a compiler is wanted.
            if not _idle:
                _idle.append(compiler := _Compiler())
                compiler.compile(_EMPTY_KERNEL, spirv_version, _dependencies(_EMPTY_KERNEL, {}))

    thread = threading.Thread(target=start, name="pumice-slang")
    thread.start()
    try:
        yield
    finally:
        thread.join()


def _close_spare_compilers() -> None:
    spare = _idle[1:]
    for compiler in spare:
        try:
            _idle.remove(compiler)
        except ValueError:  # Another thread has just borrowed it.
            continue
        compiler.close()


def _dependencies(source: str, found: dict[str, str]) -> dict[str, str]:
    """The text of every hand-written file that `source` reaches, by name."""
    for name in _DEPENDENCY.findall(source):
        paths = (folder / f"{name}.slang" for folder in FOLDERS)
        if name not in found and (path := next(filter(Path.is_file, paths), None)):
            found[name] = path.read_text(encoding="utf-8")
            _dependencies(found[name], found)
    return found


def _threads(kernels: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, kernels // _KERNELS_PER_THREAD, _MAX_THREADS))


class Queue:
    """Compiles sources while the caller generates more. Each is a compute shader with the entry point `main`."""

    def __init__(self, spirv_version: tuple[int, int]) -> None:
        self.spirv_version = spirv_version
        # These modules' own text stands for the options that Slang gets, and for what is done to its output.
        recipe = (Path(file).read_bytes() for file in (__file__, libslang.__file__, spirv.__file__))
        self._settings = cache.key(libslang.version(), str(spirv_version), *recipe)
        self._files: dict[tuple[str, ...], dict[str, str]] = {}
        self._modules: dict[str, bytes] = {}
        self._missing: dict[str, Future[bytes]] = {}
        self._pool, self._turns, self._is_closed = ThreadPoolExecutor(_MAX_THREADS), threading.Semaphore(), False

    def add(self, source: str) -> None:
        if source in self._modules or source in self._missing:
            return
        if (named := tuple(_DEPENDENCY.findall(source))) not in self._files:
            self._files[named] = _dependencies(source, {})
        files = self._files[named]
        key = cache.key(self._settings, source, *files.values())
        if module := cache.read("kernels", key):
            self._modules[source] = module
            return
        if _threads(len(self._missing) + 1) > _threads(len(self._missing)):
            self._turns.release()
        self._missing[source] = self._pool.submit(self._compile, source, files, key)

    def modules(self, sources: Sequence[str]) -> list[bytes]:
        """The SPIR-V of each."""
        for source in sources:
            self.add(source)
        for source, future in progress.track(self._missing.items(), "Compiling kernels", len(self._missing)):
            self._modules[source] = future.result()
        return [self._modules[source] for source in sources]

    def close(self) -> None:
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)
        _close_spare_compilers()

    def _compile(self, source: str, files: dict[str, str], key: str) -> bytes:
        with self._turns:
            if self._is_closed:
                raise CancelledError
            with _borrowed_compiler() as compiler:
                module = compiler.compile(source, self.spirv_version, files)
        module = spirv.share_workgroup_memory(spirv.forbid_contraction(spirv.narrow_capabilities(module)))
        if _dependencies(source, {}) == files:  # An edit while compiling must not poison the cache.
            cache.write("kernels", key, module)
        return module


def compile_all(sources: Sequence[str], spirv_version: tuple[int, int]) -> list[bytes]:
    with closing(Queue(spirv_version)) as queue:
        return queue.modules(sources)
