"""Tables and a chart of a run's results.

python -m benchmarks.report results.json [chart.svg]
"""

import dataclasses
import itertools
import json
import statistics
import sys
from pathlib import Path

from benchmarks.suite import SUITES, Row

BROKEN_COSINE = 0.99  # A peer's mode counts unless its outputs are plainly wrong: doubt goes against Pumice.


def line(row):
    fields = list(dataclasses.asdict(row).items())[4:]
    return f"{row.model:16} {row.name:17} " + " ".join(f"{key}={value}" for key, value in fields if value is not None)


def peers_of(ours, rows):
    """PyTorch's sound results for the same model and precision."""
    same = [row for row in rows if (row.runtime, row.model, row.precision) == ("torch", ours.model, ours.precision)]
    return [row for row in same if row.ms and not row.error and (row.right is None or row.cosine > BROKEN_COSINE)]


def best_peer(ours, rows):
    return min(peers_of(ours, rows), key=lambda row: row.ms, default=None)


def ratio(ours, rows):
    """PyTorch's best time over ours. A wrong result has none."""
    best = best_peer(ours, rows)
    return best.ms / ours.ms if best and ours.ms and ours.right is not False and not ours.error else None


def _table(columns, rows):
    """Markdown, less the columns that are empty throughout."""
    cells = {title: [cell(row) for row in rows] for title, cell in columns.items()}
    cells = {title: column for title, column in cells.items() if any(value is not None for value in column)}
    lines = [list(cells), ["---"] * len(cells), *zip(*cells.values(), strict=True)]
    return "\n".join("| " + " | ".join(map(_cell, values)) + " |" for values in lines) if cells else ""


def _cell(value):
    return "" if value is None else f"{value:.{3 if value < 1 else 2}f}" if isinstance(value, float) else str(value)


def _verdict(row):
    if row.cosine is None:
        return None
    return f"{row.cosine:.7f}" + {True: "", False: " WRONG", None: " (ranked)"}[row.right]


def markdown(machine, rows):
    ours = [row for row in rows if row.runtime == "pumice" and not row.error]
    peers = [row for row in rows if row.runtime == "torch" and row.ms]
    columns = {
        "model": lambda row: row.model,
        "variant": lambda row: row.name,
        "Pumice ms": lambda row: row.ms,
        "PyTorch's best ms": lambda row: (best := best_peer(row, rows)) and f"{_cell(best.ms)} ({best.name})",
        "ratio": lambda row: (value := ratio(row, rows)) and f"{value:.2f}",
        "PyTorch pinned ms": lambda row: min((peer.pinned_ms for peer in peers_of(row, rows)), default=None),
        "Pumice, no CUDA context ms": lambda row: row.alone_ms,
        "MHz": lambda row: row.clock_mhz and f"{row.clock_mhz} / {row.alone_clock_mhz}",
        "dispatches": lambda row: row.dispatches,
        "host ops": lambda row: row.host_ops or None,
        "arena over live": lambda row: row.memory and f"{row.memory:.2f}",
        "compile s": lambda row: f"{row.setup_s:.0f}",
        "load to result s": lambda row: row.startup_s,
        "cosine": _verdict,
    }
    parts = ["{vulkan} ({driver}); PyTorch {torch}".format(**machine), _table(columns, ours)]
    for name, suite in itertools.product(dict.fromkeys(row.name for row in ours), SUITES):
        ratios = [ratio(row, rows) for row in ours if row.name == name and row.model in SUITES[suite]]
        if len(ratios) > 1 and all(ratios):
            mean = statistics.geometric_mean(ratios)
            parts.append(f"{suite}, {name}: geometric mean {mean:.2f} over {len(ratios)}, least {min(ratios):.2f}.")
    times = {(row.model, row.name): row.ms for row in peers}
    modes = {row.name: lambda model, name=row.name: times.get((model, name)) for row in peers}
    parts.append(
        _table({"PyTorch ms": str, **dict(sorted(modes.items()))}, list(dict.fromkeys(r.model for r in peers)))
    )
    parts += [f"Failed: {row.model}, {row.runtime} {row.name}: {row.error}" for row in rows if row.error]
    return "\n\n".join(filter(None, parts))


def chart(rows):
    """An SVG with a bar for each model and precision: the ratio of the tuned variant, or else of the plain one."""
    bars = {}
    for row in sorted(rows, key=lambda row: (row.precision, "tuned" in row.name)):
        if row.name in (row.precision, f"{row.precision}+tuned") and (value := ratio(row, rows)):
            bars[f"{row.model}, {row.precision}"] = value
    left, width, pitch, top = 190, 480, 22, 34
    scale, bottom = width / max([1, *bars.values()]), top + pitch * len(bars)
    shapes = [f'<text x="{left}" y="20" font-weight="bold">Speed against PyTorch\'s best CUDA mode (1 is level)</text>']
    for number, (label, value) in enumerate(bars.items()):
        y, end = top + pitch * number, left + value * scale
        colour = "#2b7a9b" if value >= 1 else "#c9703c"
        shapes += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{left}" y="{y}" width="{end - left:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{max(end, left + scale) + 6:.0f}" y="{y + 13}">{value:.2f}</text>',
        ]
    shapes.append(f'<path d="M{left + scale:.0f} {top - 4}V{bottom}" stroke="#222" stroke-dasharray="3 3"/>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {left + width + 60} {bottom + 10}" font-size="13" '
        'font-family="sans-serif">\n<rect width="100%" height="100%" fill="white"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def main(path, chart_path=None):
    results = json.loads(Path(path).read_text())
    rows = [Row(**row) for row in results["rows"]]
    print(markdown(results["machine"], rows))
    if chart_path:
        Path(chart_path).write_text(chart(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
