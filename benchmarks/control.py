"""What branches and loops cost: `python -m benchmarks.control [--width N] [--turns N]`."""

import argparse
import statistics
import time

import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop

import pumice


class Layers(nn.Module):
    """Four layers if the flag says so, and otherwise one. `always` takes that choice while compiling."""

    def __init__(self, width, always=None):
        super().__init__()
        torch.manual_seed(0)
        self.heavy = nn.Sequential(*(x for _ in range(4) for x in (nn.Linear(width, width), nn.GELU())))
        self.light, self.always = nn.Linear(width, width), always

    def forward(self, flag, x):
        if self.always is None:
            return torch.cond(flag, self.heavy, self.light, (x,))
        return self.heavy(x) if self.always else self.light(x)


def counting(x, turns):
    return while_loop(lambda n, _: n < turns, lambda n, y: (n + 1, y * 0.5 + 1), (torch.zeros_like(turns), x))[1]


def scanning(rows):
    return scan(lambda y, row: (y * 0.5 + row, y + row), torch.zeros_like(rows[0]), rows)


def microseconds(calls, seconds):
    """The median of each. They take turns, so that all see the same clock."""
    times, end = [[] for _ in calls], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 4:
        for call, found in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            found.append(time.perf_counter() - start)
    return [1e6 * statistics.median(found[len(found) // 3 :]) for found in times]


def branches(width, seconds):
    x = torch.randn(width // 2, width)
    programs = {
        always: pumice.compile(Layers(width, always).eval(), (torch.tensor(True), x), fallback="error")
        for always in (None, True, False)
    }
    for place, given in (("the host", x), ("the device", programs[None].upload(x))):
        for taken in (True, False):
            flag, pair = torch.tensor(taken), (programs[None], programs[taken])
            both, alone = microseconds([lambda p=p, f=flag, x=given: p(f, x) for p in pair], seconds)
            name = f"cond, {'heavy' if taken else 'light'} branch, tensors on {place}"
            print(f"{name}: {both:.0f} µs, {both / alone:.2f} times the branch alone ({alone:.0f} µs)", flush=True)


def loops(turns, seconds):
    """The difference between two lengths, which leaves out what a call costs."""
    x, lengths = torch.zeros(64), (turns, 2 * turns)
    program = pumice.compile(counting, (x, torch.tensor(2)), fallback="error")
    short, long = microseconds([lambda n=n: program(x, torch.tensor(n)) for n in lengths], seconds)
    print(f"one turn of while_loop: {(long - short) / turns:.1f} µs", flush=True)
    rows = [torch.zeros(n, 64) for n in lengths]
    program = pumice.compile(scanning, (rows[0],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), fallback="error")
    short, long = microseconds([lambda x=x: program(x) for x in rows], seconds)
    print(f"one turn of scan: {(long - short) / turns:.1f} µs", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048, help="of the layers in the branches")
    parser.add_argument("--turns", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=0.7, help="for each figure")
    parser.add_argument("--only", choices=["branches", "loops"])
    options = parser.parse_args()
    if options.only != "loops":
        branches(options.width, options.seconds)
    if options.only != "branches":
        loops(options.turns, options.seconds)


if __name__ == "__main__":
    main()
