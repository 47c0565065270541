import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support import check

SIZES = [{"scale_factor": 2}, {"scale_factor": 1.7}, {"scale_factor": 0.6}, {"size": 11}, {"size": 1}]


@pytest.mark.parametrize(
    ("mode", "axes", "options"),
    [
        ("nearest", 1, {}),
        ("nearest", 2, {}),
        ("nearest-exact", 3, {}),
        ("linear", 1, {"align_corners": True}),
        ("bilinear", 2, {}),
        ("trilinear", 3, {}),
        ("bicubic", 2, {}),
        ("bicubic", 2, {"align_corners": True}),
        ("area", 2, {}),
        ("bilinear", 2, {"antialias": True}),
        ("bicubic", 2, {"antialias": True, "align_corners": True}),
    ],
)
def test_modes(mode, axes, options):
    x = torch.randn(2, 2, *(7, 10, 4)[:axes])
    check(lambda x: [F.interpolate(x, mode=mode, **size, **options) for size in SIZES], x)


def test_nearest_rounds_as_float32_does():
    def model(x):
        rows = [F.interpolate(x[0], scale_factor=factor) for factor in (3, 41, 2.1, 1.1)]
        return rows, [F.interpolate(x, scale_factor=factor) for factor in (2.1, 1.1)]

    check(model, torch.randn(1, 1, 4, 4))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_bytes_are_exact(mode, antialias):
    x = torch.randint(0, 256, (1, 3, 23, 10), dtype=torch.uint8)
    check(lambda x: F.interpolate(x, (7, 17), mode=mode, antialias=antialias), x)


def test_dynamic_sizes():
    def model(x):
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (5, 6), mode="nearest-exact"),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            F.interpolate(x, (6, 5), mode="bicubic", antialias=True),
        )

    sizes = [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    check(model, torch.randn(1, 2, 8, 12), dynamic_shapes=sizes, more_inputs=[(torch.randn(1, 2, 37, 5),)])
