"""Times one MiniLM program with dynamic shapes against a static program for each size.

python -m benchmarks.dynamic [--precision fp16] [--sizes 1x16 32x256] [--kernels]

It fails if the dynamic one takes over 15% longer at any size, or gives other results.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys
import tempfile
from pathlib import Path

import torch

import pumice
from benchmarks import measure, zoo
from pumice.runtime.profiling import profile

SIZES = [f"{batch}x{length}" for batch in (1, 32) for length in (16, 50, 128, 256)]
ALLOWED = 1.15


def inputs(size):
    batch, length = map(int, size.split("x"))
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[:, length * 4 // 5 :] = 0
    return torch.randint(1000, 30000, (batch, length), generator=torch.Generator().manual_seed(0)), mask


def save(path, size, precision, dynamic):
    torch.manual_seed(0)
    model, _ = zoo.MODELS["minilm"](1, False)
    with pumice.compile(model.eval(), inputs(size), precision=precision, dynamic_shapes=dynamic) as program:
        program.save(path)


def kernels(program, given):
    """Microseconds by the device's clock, for each kind of dispatch."""
    found = {}
    for dispatch in profile(program, given).dispatches:
        name = f"{dispatch.kernel.name} {dispatch.origins[-1].op.split('.')[-2:][0]}"
        found[name] = found.get(name, 0) + 1e6 * dispatch.seconds
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--example", default="8x64", help="the dynamic program's")
    parser.add_argument("--sizes", nargs="+", default=SIZES, help="batch x length")
    parser.add_argument("--kernels", action="store_true", help="says where the time goes")
    parser.add_argument("--workers", type=int, default=4, help="processes that compile")
    options, passed = parser.parse_args(), True
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        with concurrent.futures.ProcessPoolExecutor(options.workers, context) as pool:
            jobs = [("dynamic", options.example, True), *((size, size, False) for size in options.sizes)]
            for job in [pool.submit(save, Path(folder, x), size, options.precision, free) for x, size, free in jobs]:
                job.result()
        if torch.cuda.is_available():
            torch.zeros(1, device="cuda")  # With no CUDA context open, an NVIDIA GPU under light load lowers its clock.
        dynamic = pumice.load(Path(folder, "dynamic"))
        print("| batch x length | static, ms | dynamic, ms | ratio |\n| --- | --- | --- | --- |")
        for size in options.sizes:
            given, both = inputs(size), (pumice.load(Path(folder, size)), dynamic)
            rounds = [[measure.latency(program, given, seconds=0.2) for program in both] for _ in range(2)]
            fixed, free = map(min, zip(*rounds, strict=True))
            right = measure.cosine([dynamic(*given)], [both[0](*given)]) > measure.LEAST_COSINE[options.precision]
            passed &= right and free <= ALLOWED * fixed
            print(f"| {size} | {fixed:.3f} | {free:.3f} | {f'{free / fixed:.2f}' if right else 'WRONG'} |", flush=True)
            if options.kernels:
                a, b = (kernels(program, given) for program in both)
                print("; ".join(f"{name} {a.get(name, 0):.0f}/{b.get(name, 0):.0f}" for name in a | b))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
