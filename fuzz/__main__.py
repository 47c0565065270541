"""Compiles drawn programs for several kinds of target, and compares them with eager PyTorch.

  python -m fuzz --count 5000 --workers 16
  python -m fuzz --first 1234 --count 1 --verbose

The exit status is 1 if any program is wrong or crashes, or if none is right.
"""

import argparse
import os
import sys
from collections import Counter


def parse_arguments():
    parser = argparse.ArgumentParser("python -m fuzz", None, __doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--count", type=int, default=5000)
    add("--first", type=int, default=0, help="the first program's seed")
    add("--workers", type=int, default=os.cpu_count())
    add("--stop-after", type=float, default=float("inf"), metavar="SECONDS", help="sum up what has finished by then")
    add("--verbose", action="store_true", help="also print what is refused or declined")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    os.environ.setdefault("PUMICE_CHECK_PASSES", "1")
    from conformance import pool
    from fuzz.trial import Result, Verdict, run

    seeds, counts = range(arguments.first, arguments.first + arguments.count), Counter()
    limits = {"workers": arguments.workers, "seconds": 300, "gigabytes": 4, "stop_after": arguments.stop_after}
    results = pool.results_of(
        seeds, lambda seed, _: run(seed), lambda seed, why: Result(seed, Verdict.CRASHED, why), **limits
    )
    for result in results:
        counts[result.verdict] += 1
        if result.verdict.fails or (arguments.verbose and result.detail):
            print(result, flush=True)
    print(f"{counts.total()} programs: {', '.join(f'{counts[verdict]} {verdict}' for verdict in Verdict)}.")
    return any(verdict.fails for verdict in counts) or not counts[Verdict.RIGHT]


if __name__ == "__main__":
    sys.exit(main())
