"""Wide recurrent layers beside cuDNN, from host to host: `python -m benchmarks.recurrent [--tiles] [--tiny]`."""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import pumice
from pumice.kernels.recurrence import wide

Case = tuple[str, int, int, int, str]
"""The layer, its units, the batch, the length and the precision."""

CASES: list[Case] = [
    ("LSTM", 512, 1, 100, "fp16"),
    ("LSTM", 512, 8, 100, "fp16"),
    ("LSTM", 512, 32, 100, "fp16"),
    ("LSTM", 512, 32, 100, "fp32"),
    ("GRU", 512, 16, 100, "fp16"),
    ("RNN", 1024, 16, 100, "fp16"),
    ("LSTM", 1024, 16, 100, "fp16"),
]


class Stack(nn.Module):
    def __init__(self, kind: str, units: int) -> None:
        super().__init__()
        self.layers = getattr(nn, kind)(80, units, 2)

    def forward(self, x: torch.Tensor) -> Any:
        return self.layers(x)[0].mean(0)


def made(case: Case) -> tuple[nn.Module, torch.Tensor]:
    kind, units, batch, length, _ = case
    torch.manual_seed(0)
    return Stack(kind, units).eval(), torch.randn(length, batch, 80)


def compile_to(case: Case, number: int, path: Path) -> str:
    """With this one of the step's candidate tiles, which it names."""
    offered, chosen = wide.tiles, ["unrolled"]

    def tiles(*arguments: Any) -> Any:
        chosen.append(str(tile := list(offered(*arguments))[number]))
        return iter([tile])

    model, x = made(case)
    with mock.patch.object(wide, "tiles", tiles), mock.patch.dict("os.environ", PUMICE_CACHE_PROGRAMS="0"):
        pumice.compile(model, (x,), precision=case[4]).save(path)  # type: ignore[arg-type]
    return chosen[-1]


def milliseconds(function: Callable[..., object], *arguments: Any) -> float:
    times, end = [], time.perf_counter() + 0.15
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def on_cuda(case: Case) -> float:
    """The better of eager and a CUDA graph."""
    model, x = made(case)
    dtype = torch.float16 if case[4] == "fp16" else torch.float32
    model, given, graph = model.to("cuda", dtype), x.to("cuda", dtype), torch.cuda.CUDAGraph()
    eager = milliseconds(lambda: model(given.copy_(x)).cpu())
    with torch.cuda.graph(graph):
        result = model(given)
    return min(eager, milliseconds(lambda: (given.copy_(x), graph.replay(), result.cpu())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", action="store_true", help="time other tiles too")
    parser.add_argument("--tiny", action="store_true", help="only try that this runs")
    arguments = parser.parse_args()
    cases = [("GRU", 200, 2, 3, "fp16")] if arguments.tiny else CASES
    jobs = [(case, 0) for case in cases]
    jobs += [*itertools.product(cases[3:4], (1, 2, 3, 4, 5)), (cases[0], 2)] if arguments.tiles else []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        paths = [Path(folder, f"{number}.pumice") for number in range(len(jobs))]
        with multiprocessing.get_context("spawn").Pool(min(len(jobs), multiprocessing.cpu_count())) as pool:
            pending = pool.starmap_async(compile_to, [(*job, path) for job, path in zip(jobs, paths, strict=True)], 1)
            wanted = {case: model(x) for case, (model, x) in zip(cases, map(made, cases), strict=True)}
            tiles = pending.get()
        theirs = {case: on_cuda(case) if torch.cuda.is_available() else float("nan") for case in cases}
        for (case, _), tile, path in zip(jobs, tiles, paths, strict=True):
            with pumice.load(path) as program:
                x = made(case)[1]
                error, ours = float((program(x) - wanted[case]).abs().max()), milliseconds(program, x)
            print(
                *case, f"{ours:.3f} ms, CUDA {theirs[case]:.3f} ({theirs[case] / ours:.2f}), off by {error:.0e}", tile
            )


if __name__ == "__main__":
    main()
