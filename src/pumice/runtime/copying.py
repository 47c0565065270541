"""Large copies on the host. One core moves about 10 GB/s, and the bus to a GPU five times that."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(max(_CORES // 2, 1), 8)
"""How many copy at once, counting the caller."""

# An executor's futures cost more than the smaller copies take, and cannot be awaited safely under Ctrl-C.
# Each helper has a queue of its own, since threads that share one wake each other in turn.
_helpers: list[queue.SimpleQueue[Callable[[], None]]] = []


def _serve(tasks: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        tasks.get()()


class _Job(Generic[T]):
    def __init__(self, function: Callable[[T], object], items: Sequence[T]) -> None:
        self.errors: list[Exception] = []
        self._function = function
        self._pending = iter(items)
        self._busy: list[threading.Lock] = []

    def work(self) -> None:
        for item in self._pending:
            self._function(item)

    def help(self) -> None:
        with (lock := threading.Lock()):
            self._busy.append(lock)
            try:
                self.work()
            except Exception as error:
                self.errors.append(error)

    def finish(self) -> None:
        """Helpers that wake after this find nothing to do."""
        self._pending = iter(())
        for lock in self._busy:
            with lock:
                pass


def in_parallel(function: Callable[[T], object], items: Sequence[T]) -> None:
    """The caller works too, so a helper that is slow to wake costs nothing. None is still at work afterwards."""
    job, wanted = _Job(function, items), min(THREADS, len(items)) - 1
    with contextlib.suppress(RuntimeError):  # No thread can start once the interpreter is shutting down.
        while len(_helpers) < wanted:
            tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[tasks], name="pumice-copy", daemon=True).start()
            _helpers.append(tasks)
    try:
        for tasks in _helpers[: max(wanted, 0)]:
            tasks.put(job.help)
        job.work()
        job.finish()
    except BaseException:
        job.finish()
        raise
    if job.errors:
        raise job.errors[0]
