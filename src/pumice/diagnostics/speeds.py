"""What `pumice selftest --report` times: a copy, which shows the device's bandwidth, and a few standard kernels."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn, randn

import pumice
from pumice.diagnostics.cases import _Function
from pumice.diagnostics.selftest import Outcome, Speed
from pumice.runtime.profiling import profile
from pumice.vulkan import Device, open_device
from pumice.vulkan.commands import CommandBuffer, Timestamps
from pumice.vulkan.memory import Buffer, Memory, Range
from pumice.vulkan.stream import Stream

BANDWIDTH = "copy"
_REPEATS = 5

# Each is scaled by a product's side. Those that only move memory then have too much for a GPU's caches.
_KERNELS: dict[str, Callable[[int], tuple[Any, ...]]] = {
    "add": lambda n: (torch.add, *randn(2, 2 * n, 4 * n)),
    "layer norm": lambda n: (nn.LayerNorm(1024), randn(n * n // 128, 1024)),
    "matrix-vector product, fp16": lambda n: (nn.Linear(4 * n, 4 * n), randn(1, 4 * n)),
    "matrix product": lambda n: (nn.Linear(n, n), randn(n, n)),
    "matrix product, fp16": lambda n: (nn.Linear(n, n), randn(n, n)),
    "convolution, fp16": lambda n: (nn.Conv2d(128, 128, 3, padding=1), randn(1, 128, n // 16, n // 16)),
    "attention, fp16": lambda n: (F.scaled_dot_product_attention, *randn(3, 1, 8, n, 64)),
}
NAMES = (BANDWIDTH, *_KERNELS)


@torch.no_grad()
def time_case(name: str, selector: str | None) -> Outcome:
    device = open_device(selector)
    side = 256 if device.target.software else 2048
    if name == BANDWIDTH:
        return Outcome(name, speed=_copy(device, min(side << 17, device.adapter.memory // 8 // 16 * 16)))
    function, *inputs = _KERNELS[name](side)
    precision: Literal["fp32", "fp16"] = "fp16" if name.endswith("fp16") else "fp32"
    model = _Function(function).eval()
    with pumice.compile(model, tuple(inputs), precision=precision, fallback="error", device=selector) as program:
        least = program.report().weight_bytes + sum(x.nbytes for x in (*inputs, program(*inputs)))
        measured = profile(program, inputs, repeats=_REPEATS)
    sizes = "x".join(map(str, inputs[0].shape))
    return Outcome(name, speed=Speed(sizes, measured.gpu_seconds, least, sum(x.flops for x in measured.dispatches)))


def _copy(device: Device, size: int) -> Speed:
    """By the driver's own command, so that no kernel of ours sets the standard."""
    stream, timestamps = Stream(device), Timestamps(device, 2)
    source, destination = (Range(Buffer(device, size, Memory.DEVICE), 0, size) for _ in range(2))
    stream.fill(source, 0x9E3779B9)

    def record(commands: CommandBuffer) -> None:
        commands.timestamp(timestamps, 0)
        commands.copy(source, destination)
        commands.timestamp(timestamps, 1)

    def seconds() -> float:
        stream.once(record)
        return timestamps.intervals()[0]

    # Many tries, since an idle GPU has lowered its clock.
    return Speed(f"{size >> 20} MiB", min(seconds() for _ in range(10 * _REPEATS)), 2 * size, 0)
