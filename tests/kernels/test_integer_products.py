"""Layers with 8-bit activations and weights, multiplied as integers."""

import dataclasses

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # It registers the operators.
import torch.nn.functional as F

from pumice.kernels.matmul import kernel as matmul
from pumice.kernels.matmul.tiling import Tiling
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature, MatrixShape
from pumice.vulkan import open_device
from tests.support import check, in_integers, require
from tests.targets import shrunken

decomposed = torch.ops.quantized_decomposed


class Layer(torch.nn.Module):
    """Its scales are powers of two, so PyTorch's floating-point sums are exact too."""

    def __init__(self, function, shape, zero, weight_zero=0):
        super().__init__()
        self.function, self.zero = function, zero
        self.register_buffer("levels", torch.randint(-128, 128, shape, dtype=torch.int8))
        self.register_buffer("scales", 2.0 ** torch.randint(-9, -5, shape[:1]))
        self.register_buffer("zeros", torch.full(shape[:1], weight_zero))

    def weight(self):
        return decomposed.dequantize_per_channel(self.levels, self.scales, self.zeros, 0, -128, 127, torch.int8)

    def forward(self, q):
        weight = self.weight()
        limits = torch.iinfo(q.dtype)
        return self.function(
            decomposed.dequantize_per_tensor(q, 0.25, self.zero, limits.min, limits.max, q.dtype), weight
        )


def levels(*shape, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


def exactly(model, *inputs, **options):
    require(open_device().target.has(Feature.INTEGER_DOT), "integer dot products")
    return check(model, *inputs, rtol=0, atol=0, **options)


LAYERS = {
    "linear": (F.linear, (48, 160), (2, 35, 160), torch.int8, -7),
    "unsigned": (F.linear, (24, 64), (9, 64), torch.uint8, 200),
    "symmetric": (F.linear, (8, 32), (5, 32), torch.int8, 0),
    "odd depth": (F.linear, (7, 45), (33, 45), torch.uint8, 3),
    "padded convolution": (lambda x, w: F.conv2d(x, w, None, 2, 1), (20, 16, 3, 3), (2, 16, 7, 6), torch.int8, -128),
    "few channels": (lambda x, w: F.conv2d(x, w, padding=2), (8, 3, 5, 5), (1, 3, 6, 6), torch.uint8, 77),
    "groups": (lambda x, w: F.conv1d(x, w, padding=1, groups=2), (16, 12, 3), (2, 24, 9), torch.int8, 5),
}


@pytest.mark.parametrize("units", ["dot products", "whatever is best"])
@pytest.mark.parametrize("name", LAYERS)
def test_sums_are_exact(name, units):
    if units == "whatever is best" and not open_device().target.fragment(DType.I8):
        pytest.skip("this device has no matrices of bytes")
    function, weight, shape, dtype, zero = LAYERS[name]
    targets = shrunken({Feature.MATRIX, Feature.MATRIX2} if units == "dot products" else ())
    assert in_integers(exactly(Layer(function, weight, zero), levels(*shape, dtype=dtype), targets=targets))


class Grouped(Layer):
    def __init__(self, shape, group, bits):
        super().__init__(F.linear, shape, 11)
        self.group, self.limits = group, (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        self.levels >>= 8 - bits
        self.scales = 2.0 ** torch.randint(-7, -5, (shape[0], shape[1] // group))

    def weight(self):
        numbers = self.levels, self.scales, None, *self.limits, torch.int8, self.group, torch.float32
        return decomposed.dequantize_per_channel_group(*numbers)


@pytest.mark.parametrize(
    ("shape", "group", "bits", "large"),
    [((24, 96), 32, 4, False), ((7, 48), 16, 8, False), ((70, 256), 128, 4, True), ((32, 3072), 32, 4, True)],
)
def test_weights_in_groups(shape, group, bits, large):
    target = dataclasses.replace(open_device().target, **({"software": False, "cores": 100} if large else {}))
    assert in_integers(exactly(Grouped(shape, group, bits), levels(21, shape[1]), targets=[target]))


def test_slices_and_stages(monkeypatch):
    monkeypatch.setattr(matmul, "ranked", lambda *_: (Tiling("scalar", 16, 32, 16, 4, 4, 4, 2, 2),))
    targets = shrunken({Feature.MATRIX, Feature.MATRIX2})
    assert in_integers(exactly(Layer(F.linear, (40, 300), 9), levels(21, 300), targets=targets))


def test_any_number_of_rows_on_a_large_device():
    target = dataclasses.replace(open_device().target, software=False, cores=16)
    options = {"dynamic_shapes": ({0: torch.export.Dim("rows")},), "targets": [target]}
    others = [(levels(rows, 64),) for rows in (1, 700)]
    assert in_integers(exactly(Layer(F.linear, (32, 64), 1), levels(9, 64), more_inputs=others, **options))


FLOATS = {
    "one row": (Layer(F.linear, (8, 32), 4), (1, 32), ()),
    "asymmetric weights": (Layer(F.linear, (8, 32), 4, weight_zero=3), (5, 32), ()),
    "no level for the padding": (Layer(lambda x, w: F.conv1d(x, w, padding=1), (8, 8, 3), 130), (1, 8, 9), ()),
    "small groups": (Grouped((8, 32), 8, 4), (5, 32), ()),
    "no dot products": (Layer(F.linear, (8, 32), 4), (5, 32), {Feature.INTEGER_DOT, Feature.MATRIX}),
}


@pytest.mark.parametrize("name", FLOATS)
def test_the_rest_stays_in_floating_point(name):
    model, shape, without = FLOATS[name]
    assert not in_integers(exactly(model, levels(*shape), targets=shrunken(without)))


def test_halves_on_matrix_units_outrun_dot_products():
    halves, bytes_ = MatrixShape(16, 16, 16, DType.F16, DType.F32), MatrixShape(16, 16, 32, DType.I8, DType.I32)
    target = dataclasses.replace(open_device().target, features=frozenset(Feature), matrix_shapes=(halves,))
    assert target.multiplies_bytes(half=False)
    assert not target.multiplies_bytes(half=True)
    assert dataclasses.replace(target, matrix_shapes=(halves, bytes_)).multiplies_bytes(half=True)
