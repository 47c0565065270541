"""Times a score threshold and non-maximum suppression beside torchvision on CUDA.

python -m benchmarks.detection [--boxes 8400] [--passing 100 1000 8400] [--kernels]

Both start from tensors on the GPU, and end when the boxes, scores and classes that are kept are known there. Each call
has other scores, and so other sizes. It fails if Pumice is slower, or keeps other boxes than torchvision on the CPU.
"""

import argparse
import itertools
import sys

import torch
import torchvision

import pumice
from benchmarks import measure
from pumice.runtime.profiling import profile

THRESHOLD, OVERLAP, CLASSES, IMAGES = 0.25, 0.45, 80, 16


def plain(boxes, scores, labels):
    sure = scores > THRESHOLD
    boxes, scores, labels = boxes[sure], scores[sure], labels[sure]
    kept = torchvision.ops.nms(boxes, scores, OVERLAP)
    return boxes[kept], scores[kept], labels[kept]


def by_class(boxes, scores, labels):
    sure = scores > THRESHOLD
    boxes, scores, labels = boxes[sure], scores[sure], labels[sure]
    kept = torchvision.ops.batched_nms(boxes, scores, labels, OVERLAP)
    return boxes[kept], scores[kept], labels[kept]


def candidates(count, passing):
    """As a detector's do, they crowd around some objects. Whole coordinates make every method round alike."""
    objects = max(passing // 20, 1)
    owner, corner = torch.randint(objects, (count,)), torch.rand(objects, 2) * 540
    boxes = torch.cat([corner, corner + 30 + torch.rand(objects, 2) * 70], 1)[owner] + torch.randn(count, 4) * 3
    scores = torch.randperm(count) / count
    scores = torch.where(torch.rand(count) < passing / count, 0.3 + 0.7 * scores, 0.2 * scores)
    return boxes.round(), scores, torch.randint(CLASSES, (objects,))[owner]


def microseconds(function, calls):
    turns = itertools.cycle(calls)
    return 1e3 * min(measure.latency(lambda: function(*next(turns)), (), 200, seconds=0.3) for _ in range(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boxes", type=int, default=8400)
    parser.add_argument("--passing", type=int, nargs="+", default=[100, 1000, 8400], help="boxes above the threshold")
    parser.add_argument("--kernels", action="store_true", help="says where the time goes")
    options, passed = parser.parse_args(), True
    rival = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    print(f"| method | passing | kept | torchvision on {rival}, µs | Pumice, µs | from and to the host, µs |")
    print("| --- | --- | --- | --- | --- | --- |")
    for function in (plain, by_class):
        program = pumice.compile(function, candidates(options.boxes, 1), fallback="error")

        def theirs(*tensors, function=function):
            function(*tensors)
            if rival == "cuda":
                torch.cuda.synchronize()

        for passing in options.passing:
            calls = [candidates(options.boxes, passing) for _ in range(IMAGES)]
            wanted = [function(*call) for call in calls[:2]]
            right = all(all(map(torch.equal, program(*x), y)) for x, y in zip(calls, wanted, strict=False))
            other = microseconds(theirs, [[x.to(rival) for x in call] for call in calls])
            own = microseconds(program, [[*map(program.upload, call)] for call in calls])
            passed &= right and own <= other
            times = f"{other:.0f} | {f'{own:.0f}' if right else 'WRONG'} | {microseconds(program, calls):.0f}"
            print(f"| {function.__name__} | {passing} | {len(wanted[0][0])} | {times} |", flush=True)
            if options.kernels:
                print(*(f"{x.kernel.name} {1e6 * x.seconds:.0f};" for x in profile(program, calls[0]).dispatches))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
