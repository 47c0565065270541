"""Runs PyTorch's OpInfo samples through export and Pumice, and sorts each entry by where and how well it ran.

  python -m conformance --workers 16 --page docs/operators.md
  python -m conformance 'fft\\..*' cumsum --dtypes half --samples 4 --seed 7
  python -m conformance --resume --retry wrong crashed
  python -m conformance --gradients --samples 4

The exit status is 1 if any entry is wrong or crashes.
"""

import argparse
import re
import sys
from pathlib import Path

from conformance import page, results
from conformance.results import Job, Verdict

DTYPES = ["float32", "int64", "uint8", "bool"]


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m conformance", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("entries", nargs="*", metavar="ENTRY", help="a name, or a regular expression for whole names; default: all")
    add("--dtypes", nargs="+", help=f"default: {' '.join(DTYPES)}, or for gradients float32")
    add("--samples", type=int, help="draw this many of each entry's samples; default: all")
    add("--seed", type=int, default=0, help="decides the samples drawn and their values")
    add("--dynamic", action="store_true", help="export with every size dynamic that can be")
    add("--gradients", action="store_true", help="compare the gradients that backward() gives through torch.compile")
    add("--target", help="compile for this target, such as android; default: the local device")
    add("--workers", type=int, default=1)
    add("--seconds", type=float, default=300, help="the longest that one batch of samples may take")
    add("--gigabytes", type=float, default=4, help="the most memory that a worker may hold")
    add("--stop-after", type=float, default=float("inf"), metavar="SECONDS", help="keep what has finished by then")
    add("--results", type=Path, help="append each verdict to this file; default: one in .env")
    add("--resume", action="store_true", help="skip entries that the results file has")
    add("--retry", nargs="+", default=[], type=Verdict, metavar="VERDICT", help="with --resume, run these again")
    add("--page", type=Path, help="write the results as a Markdown page")
    add("--beside", nargs="+", type=Path, default=[], metavar="RESULTS", help="other runs for the page to sum up")
    add("--verbose", action="store_true", help="also print the entries that run on the GPU")
    arguments = parser.parse_args()
    if arguments.gradients and arguments.page:
        parser.error("--page describes the operators' results, so it does not go with --gradients")
    arguments.dtypes = arguments.dtypes or (["float32"] if arguments.gradients else DTYPES)
    arguments.results = arguments.results or Path(f".env/{'gradients' if arguments.gradients else 'conformance'}.jsonl")
    return parser, arguments


def chosen_jobs(parser, arguments):
    import torch

    from conformance import gradients, samples
    from conformance.samples import ENTRIES

    supports = (gradients if arguments.gradients else samples).supports
    dtypes = []
    for name in arguments.dtypes:
        if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
            parser.error(f"{name} is not a PyTorch dtype")
        dtypes.append(str(dtype).removeprefix("torch."))
    entries = []
    for pattern in arguments.entries or [".*"]:
        try:
            found = [name for name, op in ENTRIES.items() if op.name == pattern or re.fullmatch(pattern, name)]
        except re.error as error:
            parser.error(f"{pattern} is not a regular expression: {error}")
        if not found:
            parser.error(f"no OpInfo entry matches {pattern}; docs/operators.md lists them")
        entries += found
    pairs = ((entry, dtype) for entry in dict.fromkeys(entries) for dtype in dtypes if supports(entry, dtype))
    return [Job(*pair, arguments.samples, arguments.seed, arguments.dynamic, arguments.gradients) for pair in pairs]


def main():
    parser, arguments = parse_arguments()
    from conformance import trial

    others = [list(results.read(path).values()) for path in arguments.beside]
    if not all(others):
        parser.error(f"{arguments.beside[others.index([])]} holds no results")
    jobs = chosen_jobs(parser, arguments)
    known = results.read(arguments.results) if arguments.resume else {}
    done = {key: result for key, result in known.items() if result.verdict not in arguments.retry}
    waiting = [job for job in jobs if (job.entry, job.dtype) not in done]
    options = {"targets": [arguments.target]} if arguments.target else {}
    limits = {name: getattr(arguments, name) for name in ("workers", "seconds", "gigabytes", "stop_after")}
    for count, result in enumerate(trial.results_of(waiting, options, **limits), 1):
        results.append(arguments.results, result)
        known[result.key] = result
        if arguments.verbose or result.verdict is not Verdict.GPU:
            print(f"[{count}/{len(waiting)}] {result}", flush=True)
    found = [known[job.entry, job.dtype] for job in jobs if (job.entry, job.dtype) in known]
    print(page.summary(found))
    if arguments.gradients and (counted := sum(result.counted for result in found)):
        on_gpu = sum(result.on_gpu for result in found)
        print(f"{on_gpu} of {counted} samples, or {on_gpu / counted:.1%}, are right with no host operator.")
    if len(found) < len(jobs):
        sys.exit(f"{len(jobs) - len(found)} of {len(jobs)} have not run, so no page is written; go on with --resume")
    if arguments.page:
        arguments.page.write_text(page.page(found, others))
    return any(result.verdict.fails for result in found)


if __name__ == "__main__":
    sys.exit(main())
