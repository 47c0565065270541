"""Progress of long work: shown on a terminal once it has taken a moment, and nowhere else."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")

_QUIET_SECONDS = 1.0
_terminal = threading.RLock()  # Held by the one thread that draws. Its tasks nest, and share a display.
_displays: list["Progress"] = []


@contextmanager
def _display() -> Iterator["Progress"]:
    if _displays:
        yield _displays[0]
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    display = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    timer = threading.Timer(_QUIET_SECONDS, display.start)
    _displays.append(display)
    try:
        timer.start()
        yield display
    finally:
        _displays.clear()
        timer.cancel()
        timer.join()
        if display.live.is_started:
            display.stop()


@contextmanager
def task(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """A line on standard error that leaves no trace. It gives a function to call as each of `total` parts is done."""
    if sys.stderr is None or not sys.stderr.isatty() or not _terminal.acquire(blocking=False):
        yield lambda: None
        return
    try:
        with _display() as display:
            line = display.add_task(description, total=total)
            try:
                yield lambda: display.advance(line)
            finally:
                display.remove_task(line)
    finally:
        _terminal.release()


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    with task(description, total) as advance:
        for item in items:
            yield item
            advance()
