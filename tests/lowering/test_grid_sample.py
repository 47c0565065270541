import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.support import check

OUTSIDE = list(itertools.product(["zeros", "border", "reflection"], [False, True]))


@pytest.mark.parametrize(
    ("mode", "axes"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)]
)
def test_every_mode_on_a_grid_that_overshoots(mode, axes):
    x = torch.randn(2, 3, *(7, 6, 4)[:axes])
    grid = torch.rand(2, *(5, 9, 2)[:axes], axes) * 3.2 - 1.6
    halves = (grid * 4).round() / 4
    special = grid.clone()
    special.view(-1)[:21:7] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    program = check(
        lambda x, grid: [F.grid_sample(x, grid, mode, *outside) for outside in OUTSIDE],
        x,
        grid,
        more_inputs=[(x, halves), (x, special)],
    )
    assert program.report().dispatches <= len(OUTSIDE)


def test_an_image_of_one_pixel():
    x, grid = torch.randn(1, 2, 1, 1), torch.rand(1, 4, 4, 2) * 3.2 - 1.6
    check(lambda x, grid: [F.grid_sample(x, grid, "bilinear", *outside) for outside in OUTSIDE], x, grid)


def test_affine_grids():
    def model(flat, solid):
        return F.affine_grid(flat, [2, 1, 5, 7], True), F.affine_grid(solid, [2, 1, 3, 1, 4], False)

    check(model, torch.randn(2, 2, 3), torch.randn(2, 3, 4))
