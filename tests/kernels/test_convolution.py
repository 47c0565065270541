"""Convolutions that keep their structure: patches with a halo, Winograd's transforms, and folded upsamplings."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from pumice.kernels.convolution import kernel
from pumice.kernels.convolution.tiling import Patches
from pumice.passes.graph import winograd
from pumice.plan.dtypes import DType
from pumice.vulkan import open_device
from tests.support import check, kernels
from tests.targets import as_a_gpu


class Each(nn.Module):
    """Layers that read a product's result, which lies channels last, and are read by a product."""

    def __init__(self, channels, *layers, rank=2):
        super().__init__()
        self.first = getattr(nn, f"Conv{rank}d")(8, channels, 1)
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        x = self.first(x)
        return [layer(x).movedim(1, -1) for layer in self.layers]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def upsampled(factor, convolution, mode="nearest"):
    return nn.Sequential(nn.Upsample(scale_factor=factor, mode=mode), convolution)


def first_only(table, count):
    """The others are slow."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (i >= count)) for i, name in enumerate(table)]


def products(program):
    (segment,) = program.plan.methods[0].stages
    return [x.flops for x in segment.dispatches if program.plan.kernels[x.kernel].name.startswith("matmul")]


PATCHES = {
    "3 by 3": lambda: (Each(24, Residual(nn.Conv2d(24, 24, 3, padding=1), nn.ReLU())), (2, 8, 11, 19)),
    "sound": lambda: (Each(16, nn.Conv1d(16, 9, 5, padding=6, dilation=3), rank=1), (2, 8, 150)),
    "3-d": lambda: (Each(8, nn.Conv3d(8, 8, (2, 3, 2), dilation=(1, 2, 1)), rank=3), (1, 8, 3, 9, 10)),
    "upsampled": lambda: (Each(16, upsampled(2, nn.Conv2d(16, 16, 3, padding=1))), (1, 8, 9, 10)),
    "strided along one axis, in groups": lambda: (Each(16, nn.Conv2d(16, 32, 3, (1, 2), 1, groups=2)), (1, 8, 9, 21)),
    "reflected": lambda: (Each(8, nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")), (1, 8, 9, 10)),
}


@pytest.fixture
def in_patches(monkeypatch):
    if not open_device().target.fragment(DType.F16):
        pytest.skip("the device has no matrix units")
    usual, patches = kernel.candidates, [Patches(down=2, across=2, rows=2, columns=1, depth=16)]
    monkeypatch.setattr(kernel, "candidates", lambda x, target: iter(patches) if x.window else usual(x, target))
    return {"precision": "fp16"}


@pytest.mark.matrix
@pytest.mark.parametrize("name", first_only(PATCHES, 2))
def test_patches(name, in_patches):
    model, shape = PATCHES[name]()
    assert kernels(check(model, torch.randn(shape), **in_patches))[-1] == "matmul_patches"


@pytest.mark.slow
@pytest.mark.matrix
def test_patches_of_any_size(in_patches):
    model, shape = PATCHES["3 by 3"]()
    options = {"dynamic_shapes": ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},), **in_patches}
    program = check(model, torch.randn(shape), more_inputs=[(torch.randn(3, 8, 2, 9),)], **options)
    assert "matmul_patches" in kernels(program)


def normed(channels):
    return nn.Sequential(nn.GroupNorm(2, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1))


WINOGRAD = {
    "between norms": lambda: (Each(8, nn.Sequential(Residual(normed(8)), nn.GroupNorm(2, 8))), (1, 8, 64, 52)),
    "ragged, with no padding": lambda: (Each(16, nn.Conv2d(16, 12, (2, 3), (2, 1), bias=False)), (2, 8, 7, 13)),
    "sound": lambda: (Each(8, nn.Conv1d(8, 8, 3, padding=2), rank=1), (2, 8, 37)),
}


@pytest.fixture
def by_winograd(monkeypatch):
    monkeypatch.setattr(winograd, "_pays", lambda *_, **__: True)
    return {"targets": [dataclasses.replace(open_device().target, cores=1)]}


@pytest.mark.parametrize("name", first_only(WINOGRAD, 2))
def test_winograd(name, by_winograd):
    model, shape = WINOGRAD[name]()
    program = check(model, torch.randn(shape), **by_winograd)
    assert kernels(program).count("matmul") == 2 and "pointwise" in kernels(program)


@pytest.mark.slow
def test_winograd_at_any_size(by_winograd):
    model, shape = WINOGRAD["ragged, with no padding"]()
    sizes, others = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},), [(torch.randn(2, 8, 9, width),) for width in (4, 6, 16)]
    check(model, torch.randn(shape), dynamic_shapes=sizes, more_inputs=others, **by_winograd)


@pytest.mark.matrix
def test_winograd_in_halves_loses_less_than_two_bits(by_winograd):
    model, x = nn.Conv2d(64, 16, 3, padding=1, bias=False), torch.randn(1, 64, 12, 16)
    program, want = check(model, x, precision="fp16", **by_winograd), model(x)
    rounded = F.conv2d(x.half().float(), model.weight.half().float(), padding=1)
    assert 1.5 < (program(x) - want).norm() / (rounded - want).norm() < 3.5


def test_a_nearest_upsampling_is_folded_into_the_weights():
    layers = (
        upsampled(2, nn.Conv2d(8, 8, 3, padding=1)),
        upsampled((1, 3), nn.Conv2d(8, 8, (2, 5), padding=(1, 0), bias=False)),
        upsampled(2, nn.Conv2d(8, 8, 3, padding=1), "bilinear"),
    )
    program = check(Each(8, *layers), torch.randn(2, 8, 5, 6))
    direct = 2 * 2 * 10 * 12 * 8 * 8 * 9
    assert {direct, direct * 4 // 9} <= set(products(program))


BY_PLANES = {
    "odd channels": lambda: nn.Conv2d(18, 8, 3, (2, 1), 1),
    "strided and dilated, in groups": lambda: nn.Conv2d(18, 16, 3, 2, 1, 2, groups=2),
    "transposed, with missing taps": lambda: nn.ConvTranspose2d(18, 16, (5, 1), (2, 1), groups=2),
}


@pytest.mark.parametrize("name", first_only(BY_PLANES, 1))
def test_pixels_that_lie_by_planes_are_written_out_once(name):
    program = check(BY_PLANES[name](), x := torch.randn(2, 18, 21, 20), targets=as_a_gpu())
    (segment,) = program.plan.methods[0].stages
    assert kernels(program)[:2] == ["pointwise", "matmul"] and segment.dispatches[0].windows[-1].size < 4.5 * x.nbytes
