"""Large copies on the host. One core moves about 10 GB/s, and the bus to a GPU five times that."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(max(_CORES // 2, 1), 8)
"""How many copy at once, counting the caller."""


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(THREADS - 1, 1), "pumice-copy")


def in_parallel(function: Callable[[T], object], items: Sequence[T]) -> None:
    """The caller works too, so a helper that is slow to wake costs nothing. None is still at work afterwards."""
    pending = iter(items)

    def work() -> None:
        for item in pending:
            function(item)

    futures: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # Once the main thread has ended, there are no helpers.
            futures.extend(_helpers().submit(work) for _ in range(min(THREADS, len(items)) - 1))
        work()
    finally:
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
