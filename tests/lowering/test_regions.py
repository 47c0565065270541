"""torchvision's pools over boxes, and its deformable convolution."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import pumice
from tests.lowering.vision import operators as vision
from tests.support import check

AWKWARD = [
    [0, 5, 5, 5, 5],  # A point.
    [1, 9, 8, 2, 1],  # Inside out.
    [0, -40, -30, -20, -10],  # Outside.
    [1, -3, -1, 1, 3],  # With edges that round away from zero.
    [0, -900, -700, 800, 1000],
]


def boxes(count):
    corners = torch.rand(count, 2, 2).sort(1).values.flatten(1) * 30 - 3
    return torch.cat([torch.randint(0, 2, (count, 1)), corners], 1)


def all_pools(x, rois):
    return (
        vision.roi_align(x, rois, 0.5, 3, 2, 2, False),
        vision.roi_align(x, rois, 0.5, 2, 3, -1, True),
        vision.roi_pool(x, rois, 0.5, 3, 2),
        vision.ps_roi_align(x, rois, 0.5, 2, 3, 0),
        vision.ps_roi_pool(x, rois, 0.5, 3, 2),
    )


def test_any_number_of_boxes_on_any_features():
    x, rois = torch.randn(2, 12, 9, 11), torch.cat([boxes(6), torch.tensor(AWKWARD)])
    others = [(x, rois[:0]), (torch.randn(2, 12, 4, 17), rois[:1])]
    check(all_pools, x, rois, dynamic_shapes=[{2: Dim("h"), 3: Dim("w")}, {0: Dim("n", min=0)}], more_inputs=others)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_static_sizes_and_other_settings(dtype):
    def pools(x, rois):
        more = [vision.roi_align(x, rois, 0.3, 1, 4, ratio, ratio == 7) for ratio in (0, 1, 7)]
        return *all_pools(x, rois), *all_pools(x, rois[:0]), *more, vision.ps_roi_align(x, rois, 1.0, 1, 2, 3)

    check(pools, torch.randn(2, 6, 9, 11).to(dtype), torch.cat([boxes(20), torch.tensor(AWKWARD)]).to(dtype))


def test_boxes_that_a_threshold_chooses():
    convolution = nn.Conv2d(3, 8, 3)

    def head(x, rois, scores):
        return vision.roi_align(convolution(x), rois[scores > 0.5], 0.5, 2, 2, 2, True).flatten(1).relu()

    x, rois, scores = torch.randn(2, 3, 12, 12), boxes(9), torch.rand(9)
    program = check(head, x, rois, scores, more_inputs=[(x, rois, scores * 0)])
    with pytest.raises(pumice.InputError, match="index 2 is out of range"):
        program(x, rois.index_fill(1, torch.tensor(0), 2), scores)


class Deformable(nn.Module):
    def __init__(self, groups, offset_groups, masked):
        super().__init__()
        self.settings = 2, 1, 1, 2, 1, 2, groups, offset_groups, masked
        self.taps = nn.Conv2d(6, 12, (3, 2), groups=groups)
        self.moves = nn.Conv2d(6, 18 * offset_groups, (3, 2), (2, 1), (1, 2), (1, 2))

    def forward(self, x):
        offsets, mask = self.moves(x).split(12 * self.settings[7], 1)
        mask = mask.sigmoid() if self.settings[8] else x.new_zeros(x.shape[0], 1)
        return vision.deform_conv2d(x, self.taps.weight, 4 * offsets, mask, self.taps.bias, *self.settings)


def test_deformable_convolution():
    check(Deformable(2, 3, True), torch.randn(2, 6, 7, 5))


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 6])
def test_deformable_convolution_of_any_size(groups):
    sizes, others = ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},), [(torch.randn(1, 6, 12, 9),)]
    check(Deformable(groups, 1, False), torch.randn(2, 6, 7, 5), dynamic_shapes=sizes, more_inputs=others)
