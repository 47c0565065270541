"""What compiling costs, with an empty cache and export included.

  python -m benchmarks.compiling minilm
  python -m benchmarks.compiling layers:12 layers:120

Each model is compiled in a new process. `layers:N` is a transformer encoder of N small layers.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time


def build(name):
    import torch

    from benchmarks import zoo

    if not name.startswith("layers:"):
        return zoo.build(name)
    count = int(name.removeprefix("layers:"))
    layers = (torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(count))
    return torch.nn.Sequential(*layers).eval(), (torch.randn(1, 32, 64),)


def measure(name):
    import pumice

    module, inputs = build(name)
    with tempfile.TemporaryDirectory() as os.environ["PUMICE_CACHE_DIR"]:
        wall, processor = time.perf_counter(), time.process_time()
        pumice.compile(module, inputs)
        wall, processor = time.perf_counter() - wall, time.process_time() - processor
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"| {name} | {wall:.1f} | {processor:.1f} | {gigabytes:.2f} |", flush=True)


def main():
    print("| model | seconds | processor seconds | peak GB |\n" + "| --- " * 4 + "|")
    failed = False
    for name in sys.argv[1:] or ["minilm", "layers:12", "layers:120"]:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name,))
        process.start()
        process.join()
        failed |= bool(process.exitcode)
    return failed


if __name__ == "__main__":
    sys.exit(main())
