"""Printing for people. Names come from models and files, so they are never read as markup or terminal codes."""

import io
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table

from pumice.plan.model import Origin

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_NUMBER = re.compile(r"[-\d.,e+]*( ?(%|[KMG]i?B|B))?")
_UNLIMITED = 400  # Columns, for output that goes to a file.


def printable(text: object) -> str:
    return _CONTROL.sub("?", str(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Columns of numbers are set right, and columns that are empty throughout are left out."""
    cells = [["" if cell is None else printable(cell) for cell in row] for row in rows]
    used = [at for at in range(len(headings)) if any(row[at] for row in cells)]
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for at in used:
        numeric = all(_NUMBER.fullmatch(row[at]) for row in cells)
        result.add_column(headings[at], justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
    for row in cells:
        result.add_row(*(row[at] for at in used))
    return result


def _print(console: Console, parts: Iterable[RenderableType]) -> None:
    for part in parts:
        console.print(printable(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))


def plain(*parts: RenderableType) -> str:
    text = io.StringIO()
    _print(Console(file=text, width=_UNLIMITED, markup=False, emoji=False, highlight=False, color_system=None), parts)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def show(*parts: RenderableType) -> None:
    if sys.stdout.isatty():
        _print(Console(markup=False, emoji=False, highlight=False), parts)
    else:
        print(plain(*parts), flush=True)


def notice(text: object) -> None:
    print(printable(text), file=sys.stderr)


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def operators(origins: Iterable[Origin]) -> str:
    """Such as `linear x3, gelu`."""
    counts = Counter(
        origin.op.removeprefix("aten.").removeprefix("torch.ops.higher_order.").split(".")[0] for origin in origins
    )
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())
