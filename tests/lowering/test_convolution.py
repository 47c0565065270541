import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from pumice.vulkan import open_device
from tests.support import check, kernels
from tests.targets import as_a_gpu


class Each(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


class Turned(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(-1, 1)).movedim(1, -1).contiguous()


CASES = {
    "1-d": lambda: (
        (2, 8, 19),
        nn.Conv1d(8, 12, 3, padding=1),
        nn.Conv1d(8, 5, 4, stride=3, dilation=2, bias=False),
        nn.Conv1d(8, 8, 31, padding=15, groups=8),
        nn.ConvTranspose1d(8, 6, 8, stride=4, padding=2),
    ),
    "stems": lambda: ((2, 3, 16, 20), nn.Conv2d(3, 16, 7, 2, 3), nn.Conv2d(3, 10, 4, 4), nn.Conv2d(3, 2, 1)),
    "2-d": lambda: (
        (1, 16, 9, 7),
        nn.Conv2d(16, 24, 1),
        nn.Conv2d(16, 9, (3, 2), (2, 1), (2, 0), (1, 3)),
        nn.Conv2d(16, 8, 2, padding="same"),
        nn.Conv2d(16, 8, 3, padding=1, padding_mode="reflect"),
    ),
    "groups": lambda: (
        (2, 18, 6, 7),
        nn.Conv2d(18, 18, 3, 2, 1, groups=18),
        nn.Conv2d(18, 36, 7, padding=3, groups=18),
        nn.Conv2d(18, 12, 3, groups=6),
        nn.Conv2d(18, 16, 3, padding=1, groups=2),
    ),
    "transposed": lambda: (
        (2, 8, 5, 4),
        nn.ConvTranspose2d(8, 8, 2, 2),
        nn.ConvTranspose2d(8, 16, 3, 2, 1, output_padding=1, groups=2),
        nn.ConvTranspose2d(8, 3, (3, 1), (2, 3), (2, 0), (1, 2), dilation=(2, 1)),
        nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8),
    ),
    "3-d": lambda: (
        (1, 4, 5, 6, 4),
        nn.Conv3d(4, 6, 3, (1, 2, 1), 1),
        nn.Conv3d(4, 4, 3, padding=1, groups=4),
        nn.ConvTranspose3d(4, 2, 3, 2),
    ),
    "no batch axis": lambda: ((4, 5, 5), nn.Conv2d(4, 3, 3)),
    "empty batch": lambda: ((0, 4, 5, 5), nn.Conv2d(4, 3, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_layers(name):
    shape, *layers = CASES[name]()
    check(Each(*layers), torch.randn(shape))


def test_phases_that_have_their_own_products(monkeypatch):
    monkeypatch.setattr("pumice.lowering.ops.convolution._MOST_ZEROS", 1)
    model = Each(
        nn.ConvTranspose2d(18, 16, 3, 2, 1, output_padding=1, groups=2),
        nn.ConvTranspose2d(18, 3, (3, 1), (2, 3), (2, 0), (1, 2), dilation=(2, 1)),
        nn.ConvTranspose2d(18, 5, (3, 4), (4, 3), (5, 1), dilation=(6, 2), bias=False),
    )
    sizes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC},)
    program = check(model, torch.randn(2, 18, 5, 4), dynamic_shapes=sizes, more_inputs=[(torch.randn(3, 18, 8, 4),)])
    assert kernels(program).count("matmul") > len(model.layers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_weights_that_are_inputs(dtype):
    x, weight, bias = (torch.randint(-3, 4, shape).to(dtype) for shape in [(2, 3, 6, 5), (3, 3, 3, 2), (3,)])
    check(lambda x, w, b: (F.conv2d(x, w, b, padding=1), F.conv_transpose2d(x, w, b, stride=2)), x, weight, bias)


@pytest.mark.parametrize(
    ("kernel", "stride", "size"), [(3, 1, 13), (3, 2, 66), (5, 1, 15), (7, 1, 5), (7, 1, 33), (9, 2, 9)]
)
def test_depthwise_windows_that_share_their_loads(kernel, stride, size):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 8, 1), torch.nn.Conv2d(8, 8, kernel, stride, kernel // 2, groups=8))
    model.append(torch.nn.Conv2d(8, 2, 1))
    check(model, torch.randn(1, 2, size, size), targets=[dataclasses.replace(open_device().target, cores=1)])


@pytest.mark.parametrize("channels_last", [False, True], ids=["planes", "channels last"])
@pytest.mark.parametrize("size", [(24, 32), (27, 33)], ids=str)
def test_large_windows_of_narrow_groups(size, channels_last):
    """A thread takes several lines and several columns, neither of which need come out even."""
    layers = (
        nn.Conv2d(9, 9, 5, padding=2, groups=3),
        nn.Conv2d(9, 18, 4, groups=3),
        nn.ConvTranspose2d(9, 18, 7, 2, 3, groups=3),
        nn.Conv2d(9, 18, 7, padding=6, dilation=2, groups=9),
    )
    x = torch.randn(3, 9, *size)
    if channels_last:
        layers, x = [Turned(layer) for layer in layers], x.movedim(1, -1).contiguous()
    check(Each(*layers), x, targets=as_a_gpu())


def test_dynamic_sizes():
    model = Each(nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(3, 3, 3, groups=3), nn.ConvTranspose2d(3, 4, 3, 2))
    sizes = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    check(model, torch.randn(2, 3, 9, 12), dynamic_shapes=sizes, more_inputs=[(torch.randn(3, 3, 14, 7),)])


def test_an_infinite_pixel_reaches_only_its_own_windows():
    x = torch.ones(1, 3, 8, 8)
    x[0, 0, 3, 3] = torch.inf
    check(Each(nn.Conv2d(3, 8, 3, padding=1), nn.ConvTranspose2d(3, 8, 3, 2)), x)


def test_patches_and_shuffles():
    def model(x):
        settings = [{"stride": 2, "padding": 1}, {"stride": (1, 2), "dilation": (2, 2)}]
        patches = [F.unfold(x, (3, 2), **each) for each in settings]
        folded = [F.fold(y, (6, 8), (3, 2), **each) for y, each in zip(patches, settings, strict=True)]
        return patches, folded, F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)

    check(model, torch.randn(2, 4, 6, 8))
