"""What compiling costs, with an empty cache and export included, and how tightly activations are packed.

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


def most_live(segment):
    """The bytes of the largest set of activations that are needed at once, going by the dispatches' windows."""
    from pumice.plan.model import Space

    live, most = set(), 0
    for dispatch in reversed(segment.dispatches):
        windows = {(w.buffer, w.offset, w.size): w.writes for w in dispatch.windows if w.space is Space.ARENA}
        most = max(most, sum(size for _, _, size in live | windows.keys()))
        live = (live | windows.keys()) - {place for place, writes in windows.items() if writes}
    return most


def measure(name):
    import pumice

    module, inputs = build(name)
    with tempfile.TemporaryDirectory() as os.environ["PUMICE_CACHE_DIR"]:
        wall, processor = time.perf_counter(), time.process_time()
        program = pumice.compile(module, inputs)
        wall, processor = time.perf_counter() - wall, time.process_time() - processor
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    (segment,) = program.plan.methods[0].stages
    packing = sum(segment.arenas) / max(most_live(segment), 1)
    print(f"| {name} | {wall:.1f} | {processor:.1f} | {gigabytes:.2f} | {packing:.2f} |", flush=True)


def main():
    print("| model | seconds | processor seconds | peak GB | arena over live activations |\n" + "| --- " * 5 + "|")
    failed = False
    for name in sys.argv[1:] or ["minilm", "layers:12", "layers:120"]:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name,))
        process.start()
        process.join()
        failed |= bool(process.exitcode)
    return failed


if __name__ == "__main__":
    sys.exit(main())
