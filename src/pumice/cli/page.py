"""One self-contained HTML page that draws the fused graph. It has no script, and every name in it is escaped."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from importlib import resources
from string import Template

from pumice.cli.dataflow import Step
from pumice.cli.text import operators

Times = Mapping[tuple[int, int], float]  # Microseconds, by a step's place.

_WIDTH, _HEIGHT, _GAP_X, _GAP_Y, _MARGIN = 270, 44, 26, 24, 70
_LETTERS = 38  # That fit on a line of a box.


def _positions(steps: Sequence[Step]) -> list[tuple[int, int]]:
    """Each step's corner: a row below the last step that it reads, beside the others of that row."""
    depths: list[int] = []
    for step in steps:
        depths.append(max((depths[source] + 1 for source in step.sources), default=0))
    rows: dict[int, int] = defaultdict(int)
    corners = []
    for depth in depths:
        corners.append((_MARGIN + rows[depth] * (_WIDTH + _GAP_X), 4 + depth * (_HEIGHT + _GAP_Y)))
        rows[depth] += 1
    return corners


def _edge(source: tuple[int, int], reader: tuple[int, int]) -> str:
    (x0, y0), (x1, y1) = source, reader
    skips = y1 - y0 > _HEIGHT + _GAP_Y  # Then it must go round the boxes between.
    if skips and x0 != x1:
        lane = x0 - _GAP_X // 2
        return f'<path d="M{x0} {y0 + _HEIGHT - 10}H{lane}V{y1 - _GAP_Y // 3}H{x1 + _WIDTH - 30}V{y1}"/>'
    if skips:
        left = x1 - min(_MARGIN, 14 + (y1 - y0) // 12)
        return f'<path d="M{x0} {y0 + _HEIGHT - 10}C{left} {y0 + _HEIGHT} {left} {y1} {x1} {y1 + 10}"/>'
    x0, x1, y0 = x0 + _WIDTH // 2, x1 + _WIDTH // 2, y0 + _HEIGHT
    return f'<path d="M{x0} {y0}C{x0} {y1} {x1} {y0} {x1} {y1}"/>'


def _clipped(text: str, letters: int = _LETTERS) -> str:
    return escape(text if len(text) <= letters else text[: letters - 1] + "…")


def _box(step: Step, x: int, y: int, time: float | None, slowest: float) -> str:
    details = "\n".join(dict.fromkeys(" ".join(filter(None, (o.op, o.module, o.source))) for o in step.origins))
    heat = "" if time is None else f' style="fill:hsl(22 90% {97 - 37 * time / slowest:.0f}%)"'
    label = "" if time is None else f'<text class="time" x="{_WIDTH - 8}" y="18">{time:,.1f} µs</text>'
    return (
        f'<g class="{step.kind}" transform="translate({x} {y})"><title>{escape(step.title)}\n{escape(details)}</title>'
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="6"{heat}/>'
        f'<text class="name" x="8" y="18">{_clipped(step.title, 24 if label else 34)}</text>{label}'
        f'<text x="8" y="35">{_clipped(operators(step.origins) or step.kind)}</text></g>'
    )


def figure(method: str, steps: Sequence[Step], times: Times) -> str:
    corners, slowest = _positions(steps), max(times.values(), default=0) or 1
    edges = [_edge(corners[source], corners[at]) for at, step in enumerate(steps) for source in sorted(step.sources)]
    boxes = [
        _box(step, x, y, times.get(step.place) if step.place else None, slowest)
        for step, (x, y) in zip(steps, corners, strict=True)
    ]
    width = max((x for x, _ in corners), default=0) + _WIDTH + 4
    height = max((y for _, y in corners), default=0) + _HEIGHT + 4
    drawing = "\n".join(edges + boxes)
    return f'<h2>{escape(method)}</h2>\n<svg width="{width}" height="{height}">\n{drawing}\n</svg>'


def page(title: str, summary: str, figures: Sequence[str]) -> str:
    template = Template(resources.files("pumice.cli").joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(title=escape(title), summary=escape(summary), figures="\n".join(figures))
