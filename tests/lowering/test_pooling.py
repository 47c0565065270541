import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support import check
from tests.targets import as_a_gpu


def with_ties_and_specials(*shape):
    x = torch.randint(-3, 3, shape).float()
    x.view(-1)[::17], x.view(-1)[5::41] = -torch.inf, torch.nan
    return x


def largest(x):
    return (
        F.max_pool1d(x[0], 3, 2, 1, return_indices=True),
        F.max_pool2d(x, (3, 2), (2, 3), 1, ceil_mode=True, return_indices=True),
        F.max_pool2d(x, 2, 1, dilation=3),
        F.max_pool2d(x, 7, 1, 3),
        F.max_pool3d(x, 2, return_indices=True),
        F.adaptive_max_pool2d(x, (4, 3), return_indices=True),
        F.adaptive_max_pool3d(x, (1, 11, 1), return_indices=True),
    )


def averages(x):
    return (
        F.avg_pool1d(x[0], 3, 2, 1),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, (7, 5), divisor_override=3),
        F.avg_pool3d(x, 2, 1, 1),
        F.adaptive_avg_pool2d(x, (4, 6)),
        F.adaptive_avg_pool3d(x, (2, 11, 1)),
        F.lp_pool2d(x, 2, 3),
    )


def test_first_of_ties_and_nan_wins():
    check(largest, with_ties_and_specials(2, 3, 9, 8), more_inputs=[(torch.full((2, 3, 9, 8), -torch.inf),)])


def test_averages():
    check(averages, torch.randn(2, 3, 9, 8))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16])
def test_other_dtypes(dtype):
    x = torch.randint(-99, 99, (1, 2, 7, 6)).to(dtype)
    check(lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1)), x)


def test_dynamic_sizes():
    def model(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, ceil_mode=True), F.adaptive_avg_pool2d(x, (3, 5))

    sizes = [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    width = 7 if torch.__version__ >= "2.13" else 8  # PyTorch 2.11 exports ceil_mode for the example's parity alone.
    check(model, torch.randn(1, 2, 9, 12), dynamic_shapes=sizes, more_inputs=[(torch.randn(1, 2, 31, width),)])


def test_fractional():
    def model(x, samples):
        planes = F.fractional_max_pool2d(x[0], 2, (5, 3), return_indices=True, _random_samples=samples[0, :, :, :2])
        return planes, F.fractional_max_pool3d(x, (2, 3, 2), (2, 4, 5), _random_samples=samples[:, :, 0])

    check(model, torch.randn(1, 2, 4, 9, 8), torch.rand(1, 2, 4, 3))


def test_windows_that_are_far_longer_than_their_axes():
    def pools(x):
        wide = {"kernel_size": (1280, 14), "stride": (1280, 2), "padding": (0, 7), "ceil_mode": True}
        averages = [F.avg_pool2d(x, **wide, count_include_pad=counts) for counts in (False, True)]
        return *averages, *F.max_pool2d(x, **wide, return_indices=True)

    check(pools, torch.randn(2, 3, 7, 5))


def test_large_windows_that_overlap_pool_their_rows_first():
    def pools(x):
        averages = F.avg_pool2d(x, 13, 1, 6, count_include_pad=False), F.avg_pool2d(x.nan_to_num(0, 0, 0), (15, 11), 1)
        return *averages, *F.max_pool2d(x, (13, 11), 1, (2, 5), (1, 2), return_indices=True)

    x = torch.randn(2, 4, 31, 29)
    x[0, :3, 20, 3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    check(pools, x, targets=as_a_gpu())
    assert check(torch.nn.MaxPool2d(13, 1, 6), x, targets=as_a_gpu()).report().dispatches == 2
