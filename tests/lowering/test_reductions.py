import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.support import check

NAN, INF = math.nan, math.inf
AWKWARD = torch.tensor(
    [
        [1, 3, 3, -2, -2, 0, 1],
        [0, NAN, 5, NAN, -INF, 1, 1],
        [-INF] * 7,
        [-0.0, 0.0, -0.0, 0.0, 0.0, -0.0, 0.0],
        [INF, 1, INF, -INF, -INF, 2, 3],
    ]
)


def sums(x):
    return x.sum(), x.sum((0, 2)), x.sum(-1, keepdim=True), x[:2].prod(1), x.any(1), x.all((0, 1)), x.count_nonzero(0)


def extremes(x):
    return x.amax((0, -1)), x.min(), *x.max(-1), *x.min(0, keepdim=True)


def moments(x):
    return (
        x.mean(),
        x.mean((0, 2)),
        x.var(1),
        *torch.std_mean(x, (1, 2), correction=0),
        x.logsumexp(1),
        x.log_softmax(0),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8, torch.bool], ids=str)
def test_sums_and_extremes(dtype):
    x = torch.randint(0, 4, (5, 6, 7), generator=torch.Generator().manual_seed(0)).to(dtype)
    check(lambda x: (sums(x), extremes(x)), x)


def test_first_of_ties_and_nan_win():
    check(lambda x: (extremes(x), x.argmax(), x.argmin(1), x.logsumexp(1), x.log_softmax(1), x.nansum(1)), AWKWARD)


def test_integers_beyond_32_bits():
    x = torch.tensor([2**40, -(2**62), 2**40 + 1, 7, 2**40 + 1, -(2**62)])
    check(lambda x: (x.sum(), x.argmax(), x.argmin(), x.max()), x)


def test_no_axes_and_empty_axes():
    def run(x, empty):
        return (
            x.sum(0),
            x.argmax(),
            *x.max(0),
            x.log_softmax(0),
            empty.sum(1),
            empty.mean(1),
            empty.prod(),
            empty.all(1),
        )

    check(run, torch.tensor(2.5), torch.zeros(3, 0))


def test_dynamic_sizes():
    check(
        lambda x: (moments(x), extremes(x)),
        torch.randn(3, 4, 5),
        dynamic_shapes=[{0: Dim("a"), 2: Dim("b")}],
        more_inputs=[(torch.randn(1, 4, 300),), (torch.randn(9, 4, 1),)],
    )


def test_variance_survives_a_large_mean():
    check(lambda x: (x.var(1), F.layer_norm(x, (64,))), torch.randn(3, 64) + 1000, rtol=1e-3, atol=1e-3)


def test_a_long_axis():
    check(lambda x: (x.mean(), x.argmax(), (x > 0).sum()), torch.randn(300_001))


def test_norms_and_distances():
    def run(x, y):
        norms = [torch.linalg.vector_norm(x, order, -1) for order in (0, 1, 2, 3.5, -1, INF, -INF)]
        return (
            norms,
            torch.dist(x[0], y, 3),
            torch.cdist(x, y, 1.0),
            F.pdist(y),
            F.normalize(x),
            torch.renorm(x, 2, 0, 1),
        )

    check(run, torch.randn(2, 6, 5), torch.randn(6, 5))


def test_losses():
    def run(x, labels, weight):
        return (
            F.cross_entropy(x, labels, weight, ignore_index=2, label_smoothing=0.1),
            F.nll_loss(x, labels, reduction="none"),
            F.multi_margin_loss(x, labels),
            F.huber_loss(x, weight.expand_as(x)),
        )

    check(run, torch.randn(6, 5), torch.tensor([0, 2, 4, 1, 2, 3]), torch.rand(5))


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.BatchNorm2d(6),
                nn.BatchNorm2d(6, affine=False, track_running_stats=False),
                nn.GroupNorm(3, 6),
                nn.InstanceNorm2d(6, affine=True),
                nn.LayerNorm((5, 7)),
                nn.RMSNorm(7),
            ]
        )
        for tensor in self.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 2)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def test_normalisation_layers():
    check(Norms(), torch.randn(2, 6, 5, 7), dynamic_shapes=({0: Dim("n")},), more_inputs=[(torch.randn(3, 6, 5, 7),)])


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_with_statistics_as_inputs(training):
    def run(x, mean, variance, weight):
        return F.batch_norm(x, mean, variance, weight, None, training, 0.3)

    check(run, torch.randn(4, 3, 5), torch.randn(3), torch.rand(3) + 0.5, torch.randn(3))
