"""What compiling costs.

  python -m benchmarks.compiling minilm sd_unet
  python -m benchmarks.compiling --exported layers:40

Each model is compiled twice, each time in a new process: with an empty cache, and with the cache that this left.
`layers:N` is a transformer encoder of N small layers. Others are the zoo's, or the heavy models.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time


def build(name):
    import torch

    torch.manual_seed(0)
    if name.startswith("layers:"):
        count = int(name.removeprefix("layers:"))
        layers = (torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(count))
        return torch.nn.Sequential(*layers).eval(), (torch.randn(1, 32, 64),)
    from benchmarks import heavy_models, zoo

    return (heavy_models if name in heavy_models.MODELS else zoo).build(name)


def measure(name, cache, exported, precision):
    import torch

    import pumice

    module, inputs = build(name)
    arguments = (torch.export.export(module, inputs),) if exported else (module, inputs)
    wall, processor = time.perf_counter(), time.process_time()
    pumice.compile(*arguments, precision=precision)
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"| {name} | {cache} | {wall:.1f} | {processor:.1f} | {gigabytes:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["minilm", "layers:12", "layers:120"])
    parser.add_argument("--exported", action="store_true", help="time only what follows torch.export.export")
    parser.add_argument("--precision", choices=("fp32", "fp16", "bf16"))
    options = parser.parse_args()
    print("| model | cache | seconds | processor seconds | peak GB |\n" + "| --- " * 5 + "|", flush=True)
    failed = False
    for name in options.models:
        with tempfile.TemporaryDirectory() as os.environ["PUMICE_CACHE_DIR"]:
            for cache in ("empty", "filled"):
                arguments = name, cache, options.exported, options.precision
                process = multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
                process.start()
                process.join()
                failed |= bool(process.exitcode)
    return failed


if __name__ == "__main__":
    sys.exit(main())
