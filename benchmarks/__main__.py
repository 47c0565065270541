"""Times Pumice beside PyTorch on CUDA, from ordinary CPU tensors to results on the host, and checks every output.

Each model and runtime gets a process. They all prepare at once, and then each is timed while the others sleep.
Without CUDA, only Pumice is timed. `networks`, `heavy` and `varied` each stand for a set of models.

  python -m benchmarks
  python -m benchmarks heavy --variants fp16
  python -m benchmarks minilm resnet50:32 --variants fp16+tuned --peers graph
  python -m benchmarks minilm@fp16,fp16+no-matrix2,fp32+texture --peers
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.suite import FULL, LARGE, STANDARD, SUITES, Row, Variant
from benchmarks.workers import STEP_SECONDS, Worker

_START = time.monotonic()
_MACHINE = """
import importlib.util, json, runpy, shutil, pumice.vulkan
torch = runpy.run_path(importlib.util.find_spec("torch").submodule_search_locations[0] + "/version.py")
cuda, target = bool(torch["cuda"] and shutil.which("nvidia-smi")), pumice.vulkan.open_device().target
print(json.dumps({"torch": torch["__version__"], "cuda": cuda, "vulkan": target.name, "driver": target.driver}))
"""


def log(text):
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", file=sys.stderr, flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("items", nargs="*", metavar="MODEL[:BATCH][@VARIANT,...]", help="default: the zoo, and two models at batch 32")
    add("--full", action="store_true", help="everything in docs/performance.md")
    add("--variants", nargs="+", default=["fp16", "fp32"], help="fp16|fp32 [+tuned] [+texture] [+no-FEATURE]")
    add("--peers", nargs="*", default=["eager", "graph", "compile"], choices=["eager", "graph", "compile"])
    add("--json", type=Path, help="write every measurement here, as it comes")
    add("--profile", type=Path, help="write the time of each dispatch here")
    add("--startup", nargs="*", default=[], metavar="MODEL", help="also time these from `pumice.load` to a result")
    add("--jobs", type=int, default=os.cpu_count(), help="processes that prepare at once")
    add("--tune-jobs", type=int, default=1, help="processes that tune at once; more is faster and noisier")
    add("--prepare-seconds", type=float, default=1800, help="give up on what has not compiled by then")
    add("--tune-seconds", type=float, default=1800, help="give up on what has not been tuned by then")
    arguments = parser.parse_args()
    arguments.work = {}
    for item in (*arguments.items, *FULL * arguments.full) or STANDARD:
        model, _, variants = item.partition("@")
        try:
            parsed = [Variant.parse(text) for text in (variants.split(",") if variants else arguments.variants)]
        except ValueError as error:
            parser.error(str(error))
        for each in SUITES.get(model, [model]):
            arguments.work.setdefault(each, []).extend(parsed)
    arguments.startup += ["minilm"] * arguments.full
    return arguments


def machine():
    """The versions and devices of this run, from a process that is gone before any timing starts."""
    done = subprocess.run([sys.executable, "-c", _MACHINE], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr.strip().splitlines()[-1])
    return json.loads(done.stdout.splitlines()[-1])


def peer_workers(work, peers):
    workers = []
    for modes in filter(None, ([m for m in peers if m == "compile"], [m for m in peers if m != "compile"])):
        for model, variants in work.items():
            precisions = {variant.precision for variant in variants}
            workers.append(Worker("torch", model, modes, precisions, label=Row(model, "torch", "/".join(modes), "")))
    return workers


def main():
    arguments = parse_arguments()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # Workers are killed, not asked to leave.
    log(about := machine())
    ours = [
        Worker("pumice", model, variant, label=Row(model, "pumice", str(variant), variant.precision))
        for model, variants in arguments.work.items()
        for variant in dict.fromkeys(variants)
    ]
    peers = peer_workers(arguments.work, arguments.peers) if about["cuda"] else []
    holders = [Worker("context")] if about["cuda"] and not peers else []
    writing = threading.Lock()

    def rows():
        return [row for worker in ours + peers for row in worker.rows]

    def step(worker, method, *options, deadline=None):
        before = worker.rows
        worker.ask(method, *options, seconds=deadline - time.monotonic() if deadline else STEP_SECONDS)
        with writing:
            for row in worker.rows:
                if row not in before and (row.runtime == "pumice" or row.ms or row.error):
                    log(report.line(row))
            if arguments.json:
                results = {"command": sys.argv[1:], "machine": about, "rows": list(map(dataclasses.asdict, rows()))}
                arguments.json.write_text(json.dumps(results, indent=1))

    def together(workers, method, count, seconds):
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda worker: step(worker, method, deadline=deadline), workers))

    try:
        # torch.compile is by far the slowest to prepare, so it starts at once and does not hold up the queue.
        slow = [worker for worker in peers if worker.label.name == "compile"]
        queue = [worker for worker in holders + ours + peers if worker not in slow]
        together(slow + queue, "prepared", len(slow) + arguments.jobs, arguments.prepare_seconds)
        together([w for w in ours if w.arguments[1].tuned], "tune", arguments.tune_jobs, arguments.tune_seconds)
        for worker in ours + peers:
            step(worker, "time")
        for worker in ours if arguments.profile else []:
            step(worker, "profile", arguments.profile)
        for worker in peers + holders:
            worker.stop()
        for worker in ours:
            if about["cuda"] and worker.label.model not in LARGE:  # Those hold a context for their reference.
                step(worker, "time", "alone_")
            if worker.label.model in arguments.startup:
                step(worker, "time_startup")
    finally:
        for worker in ours + peers + holders:
            worker.stop()
        print(report.markdown(about, rows()), flush=True)
    return any(row.error or row.right is False for row in rows() if row.runtime == "pumice")


if __name__ == "__main__":
    sys.exit(main())
