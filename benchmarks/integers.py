"""Times layers with 8-bit activations and weights, as integers and in floating point, by the device's own clock.

python -m benchmarks.integers
"""

import dataclasses
import functools

import torch
import torch.ao.quantization.fx._decomposed  # It registers the operators.
import torch.nn.functional as F

import pumice
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature
from pumice.runtime.profiling import profile
from pumice.vulkan import open_device

decomposed = torch.ops.quantized_decomposed
GROUPED = "the same, with 4-bit weights in groups of 32"
LAYERS = {  # The function, and the shapes of its input and weight.
    "128 x 3072 x 768": (F.linear, (128, 768), (3072, 768)),
    "2048 x 2048 x 2048": (F.linear, (2048, 2048), (2048, 2048)),
    GROUPED: (F.linear, (2048, 2048), (2048, 2048)),
    "3 x 3 convolution, 128 channels, 56 x 56": (
        functools.partial(F.conv2d, padding=1),
        (1, 128, 56, 56),
        (128, 128, 3, 3),
    ),
}


class Layer(torch.nn.Module):
    """Quantizes, as PT2E does, before and after."""

    def __init__(self, function, shape, grouped):
        super().__init__()
        self.function, self.most = function, 7 if grouped else 127
        self.register_buffer("levels", torch.randint(-self.most, self.most + 1, shape, dtype=torch.int8))
        self.register_buffer("scales", torch.rand((shape[0], shape[1] // 32) if grouped else shape[0]) / self.most / 80)

    def forward(self, x):
        numbers = 0.03, 5, -128, 127, torch.int8
        stored, limits = (self.levels, self.scales, None), (-self.most, self.most, torch.int8)
        if self.scales.dim() == 2:
            weight = decomposed.dequantize_per_channel_group(*stored, *limits, 32, torch.float32)
        else:
            weight = decomposed.dequantize_per_channel(*stored, 0, *limits)
        x = decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *numbers), *numbers)
        return decomposed.quantize_per_tensor(self.function(x, weight), *numbers)


def forms(target):
    """A precision and a target for each way that this device has."""
    halves = tuple(shape for shape in target.matrix_shapes if shape.operand is not DType.I8)
    dots = dataclasses.replace(target, matrix_shapes=halves)
    floats = dataclasses.replace(dots, features=target.features - {Feature.INTEGER_DOT})
    found = {"floats": ("fp32", floats)}
    if target.has(Feature.INTEGER_DOT):
        found["dot products"] = "fp32", dots
    if target.fragment(DType.F16):
        found["matrices of halves"] = "fp16", floats
    if target.fragment(DType.I8):
        found["matrices of bytes"] = "fp32", target
    return found


def main():
    if torch.cuda.is_available():
        torch.zeros(1, device="cuda")  # With no CUDA context open, an NVIDIA GPU under light load lowers its clock.
    ways = forms(open_device().target)
    print(f"| µs | {' | '.join(ways)} |\n" + "| --- " * (1 + len(ways)) + "|")
    for name, (function, shape, weight) in LAYERS.items():
        layer, x, cells = Layer(function, weight, name == GROUPED).eval(), torch.randn(shape), []
        exported, want = torch.export.export(layer, (x,)), layer(x).int()
        for precision, target in ways.values():
            with pumice.compile(exported, precision=precision, targets=[target], fallback="error") as program:
                right = (program(x) - want).abs().max() <= 1  # A sum on the edge between two levels may go either way.
                seconds = sum(x.seconds for x in profile(program, (x,)).dispatches[1:])  # The first only rounds.
                cells.append(f"{1e6 * seconds:.1f}" if right else "WRONG")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
