"""Times single layers of drawn shapes and layouts beside CUDA, and lists those where Pumice is furthest behind.

  python -m benchmarks.cliffs
  python -m benchmarks.cliffs --seed 2 --count 64 --kinds convolution norm

Both sides get the same half-precision tensors, and times are the GPU's alone, with CUDA's from a graph. Processes
compile a batch of layers side by side, and then each is timed while the others sleep. The exit status is 1 if a layer
fails, is wrong, or takes over 50 µs and is under a third of CUDA's speed.
"""

import argparse
import itertools
import math
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.suite import LayerRow
from benchmarks.workers import Worker

_NOTICEABLE, _CLIFF = 50, 1 / 3


def line(row):
    if row.error:
        return f"| {row.number} | {row.text} | failed: {row.error} |"
    theirs = f"{row.cuda_us:.1f} | {row.ratio:.2f}" if row.cuda_us else " | "
    return f"| {row.number} | {row.text} | {row.us:.1f} | {theirs} | {row.kernels} |"


def summary(rows, worst):
    timed = [row for row in rows if not row.error]
    ranked = sorted(timed, key=lambda row: (row.us <= _NOTICEABLE, row.ratio or 0, -row.us))
    yield "| number | layer | Pumice µs | CUDA µs | ratio | longest kernels |\n" + "| --- " * 6 + "|"
    yield from map(line, [row for row in rows if row.error] + ranked[:worst])
    yield ""
    for kind in sorted({row.kind for row in timed if row.ratio}):
        ratios = [row.ratio for row in timed if row.kind == kind and row.ratio]
        mean = statistics.geometric_mean(ratios)
        yield f"{kind}: {len(ratios)} layers, geometric mean {mean:.2f}, least {min(ratios):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--count", type=int, default=176)
    add("--only", type=int, nargs="+", metavar="NUMBER", help="just these layers of the seed")
    add("--kinds", nargs="+", default=(), help="those of benchmarks/layers.py; default: all")
    add("--worst", type=int, default=30, help="how many to list")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that prepare at once")
    add("--batch", type=int, default=88, help="layers on the device at once; each takes up to a gigabyte")
    add("--seconds", type=float, default=math.inf, help="time only what has been begun by then")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    numbers, deadline = options.only or range(options.count), time.monotonic() + options.seconds
    workers = [Worker("layers", options.seed, options.kinds) for _ in numbers[: options.jobs]]

    def prepare(worker, batch):
        while not worker.stopped and time.monotonic() < deadline and (number := next(batch, None)) is not None:
            worker.label = LayerRow(number, "", "")
            worker.ask("add", number)

    try:
        with ThreadPoolExecutor(len(workers)) as pool:
            for first in range(0, len(numbers), options.batch):
                list(pool.map(prepare, workers, itertools.repeat(iter(numbers[first : first + options.batch]))))
                for worker in workers:
                    worker.ask("time")
                list(pool.map(lambda worker: worker.ask("clear"), workers))
    finally:
        for worker in workers:
            worker.stop()
    rows = [row for worker in workers for row in worker.rows if row.us or row.error]
    print(*summary(rows, options.worst), sep="\n")
    cliffs = sum(not row.error and row.us > _NOTICEABLE and (row.ratio or 1) < _CLIFF for row in rows)
    print(
        f"{len(rows)} of {len(numbers)} layers ran. Over {_NOTICEABLE} µs and under a third of CUDA's speed: {cliffs}."
    )
    return bool(cliffs or len(rows) < len(numbers) or any(row.error for row in rows))


if __name__ == "__main__":
    sys.exit(main())
