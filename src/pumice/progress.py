"""Progress of long work: shown on a terminal once it has taken a moment, and nowhere else."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TypeVar

T = TypeVar("T")

_QUIET_SECONDS = 1.0


def track(items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yields `items`, with a bar on standard error that leaves no trace."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task(description, total=total)
    start = time.monotonic()
    with ExitStack() as stack:
        for item in items:
            if not bar.live.is_started and time.monotonic() - start > _QUIET_SECONDS:
                stack.enter_context(bar)
            yield item
            bar.advance(task)
