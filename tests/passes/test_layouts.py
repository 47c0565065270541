"""Reductions, norms, transpositions and concatenations, whichever way their tensors lie."""

import dataclasses
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import pumice
from pumice.kernels.loops import schedules
from pumice.lowering.ops import merging
from pumice.vulkan import open_device
from tests.support import assert_matches, check, kernels
from tests.targets import as_a_gpu, bare


def channels_last(function):
    return lambda x: function(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def sources(program):
    return b"".join(program.bundle.blobs[kernel.source].tobytes() for kernel in program.plan.kernels).decode()


SCALE, SHIFT = torch.linspace(-2, 2, 20), torch.linspace(1, 3, 20)
NORMS = {
    "long groups": (channels_last(lambda x: F.silu(F.group_norm(x, 2, SCALE, SHIFT))), (2, 40, 37, 20), 3),
    "short groups": (channels_last(lambda x: F.silu(F.group_norm(x, 2, SCALE, SHIFT))), (2, 9, 8, 20), 1),
    "long groups, by planes": (lambda x: F.group_norm(x, 1, SCALE, SHIFT), (1, 20, 32, 32), 3),
    "a batch": (channels_last(lambda x: F.batch_norm(x, None, None, SCALE, SHIFT, True)), (4, 64, 50, 20), 3),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_reads_its_input_at_most_twice(name):
    function, shape, dispatches = NORMS[name]
    assert len(kernels(check(function, torch.randn(shape), targets=as_a_gpu()))) == dispatches


def test_long_moments_survive_a_large_mean_an_outlier_and_any_length():
    x = torch.randn(4, 13001)
    x[0] += 1e4
    x[1, 0], x[2], x[3, 5] = 1e6, 0.25, torch.nan
    others = [(torch.randn(4, length),) for length in (2, 256, 257)]
    check(lambda x: torch.var_mean(x, 1), x, dynamic_shapes=({1: Dim.DYNAMIC},), more_inputs=others)


@pytest.mark.parametrize("shuffles", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_rows_that_lie_side_by_side(shuffles):
    (target,) = as_a_gpu(cores=2) if shuffles else bare()

    def columns(x):
        return x.sum(0), x.amax(0), (x > 0).sum(0), x[:150].softmax(0), x[:, :37].argmax(0)

    program = check(columns, torch.randn(1100, 72), atol=1e-4, targets=[dataclasses.replace(target, cores=2)])
    assert any(f"thread % {teams};" in sources(program) for teams in (8, 16, 32))


def test_transpositions_go_in_tiles():
    def turned(x):
        return x.permute(0, 2, 3, 1) + 1, x.permute(3, 1, 0, 2)[1:].half()

    program = check(turned, torch.randn(2, 36, 5, 20), targets=as_a_gpu())
    (segment,) = program.plan.methods[0].stages
    assert segment.dispatches[0].groups[0] == 7  # Each takes two tiles of 200 pixels by 36 channels.


@pytest.mark.parametrize(
    ("layer", "channels", "band"),
    [
        (nn.Conv2d(48, 48, 5, padding=2, groups=48), 48, 24),
        (nn.Conv2d(64, 64, 7, padding=3, groups=64), 64, 32),
        (nn.MaxPool2d(5, 1, 2), 20, 0),
    ],
    ids=["written out", "in a loop", "odd channels"],
)
def test_windows_over_many_channels_go_in_bands(layer, channels, band, monkeypatch):
    chosen, banded = set(), schedules.banded
    monkeypatch.setattr(schedules, "banded", lambda node, band: chosen.add(band) or banded(node, band))
    monkeypatch.setenv("PUMICE_CACHE_PROGRAMS", "0")
    check(channels_last(layer.requires_grad_(False)), torch.randn(2, 13, 18, channels), targets=as_a_gpu())
    assert chosen == {band}


class Dense(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first = nn.Conv2d(8, 8, 1)
        self.layers = nn.ModuleList(nn.Conv2d(8 * n, 8, 3, padding=1) for n in range(1, layers + 1))

    def forward(self, x):
        seen = [self.first(x)]
        for layer in self.layers:
            seen.append(F.leaky_relu(layer(torch.cat(seen, 1)), 0.2))
        return seen[0] + seen[-1]


@pytest.mark.parametrize(
    ("precision", "sizes"), [("fp32", None), pytest.param("fp16", ({2: Dim.DYNAMIC},), marks=pytest.mark.slow)]
)
def test_the_parts_of_a_concatenation_are_written_in_place(precision, sizes):
    program = check(Dense(3), torch.randn(2, 8, 6, 5), precision=precision, dynamic_shapes=sizes)
    assert set(kernels(program)) == {"matmul"}


@pytest.mark.parametrize(
    ("shape", "dim", "k"), [((3, 1001), 1, 5), ((700, 8), 0, 1), ((2500,), 0, 2500), ((700, 3), 0, 300)]
)
def test_the_best_of_many_and_their_ties(shape, dim, k, monkeypatch):
    monkeypatch.setattr(merging, "_LARGE", 500)
    monkeypatch.setattr(merging, "_HUGE", 4000)
    x = torch.randint(90, shape).float()
    x.view(-1)[[7, -1]] = torch.tensor([torch.nan, 100])
    values, places = pumice.compile(lambda x: x.topk(k, dim), (x,), fallback="error")(x)
    assert_matches((values, places), tuple(y.narrow(dim, 0, k) for y in x.sort(dim=dim, descending=True, stable=True)))


@pytest.mark.parametrize("large", [500, 50_000], ids=["in runs", "in passes"])
def test_layers_of_a_graph_network_sort_their_edges_once(large, monkeypatch):
    monkeypatch.setattr(merging, "_LARGE", large)

    def layers(x, edges, count):
        for _ in range(count):
            x = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]) / 100
        return x

    inputs, target = (torch.randn(32, 64), torch.randint(32, (2, 5000))), dataclasses.replace(bare()[0], cores=1)
    one, two = (check(partial(layers, count=n), *inputs, targets=[target]) for n in (1, 2))
    assert kernels(two).count("sort") == (large == 500)
    assert len(kernels(two)) <= len(kernels(one)) + 3 < 2 * len(kernels(one))
    # A runtime would otherwise cut it into many submissions, as if each node had all the edges.
    assert one.plan.methods[0].stages[0].dispatches[-1].work < 100 * 5000 * 64


def test_the_weighted_messages_of_a_graph_are_never_stored(monkeypatch):
    def attend(x, weights, edges):
        totals = torch.zeros_like(weights[:600]).index_add(0, edges[1], weights)
        return x.index_add(0, edges[1], x[edges[0]] * weights[:, None]), totals

    monkeypatch.setattr(merging, "_LARGE", 500)
    inputs = torch.randint(9, (600, 32)).float(), torch.randint(9, (9000,)).float(), torch.randint(600, (2, 9000))
    program = check(attend, *inputs, targets=[dataclasses.replace(open_device().target, cores=1)])
    assert sum(program.plan.segments[0].arenas) < 9000 * 32 * 4 / 2


@pytest.mark.parametrize(("kernel", "rank"), [(3, 2), (1, 2), (1, 1)])
def test_a_single_image_stays_channels_last(kernel, rank):
    layer = getattr(nn, f"Conv{rank}d")
    model = nn.Sequential(layer(8, 32, 1), nn.GroupNorm(1, 32), layer(32, 8, kernel)).eval()
    program = check(model, torch.randn(1, 8, *{1: (512,), 2: (32, 16)}[rank]))
    (segment,) = program.plan.methods[0].stages
    last = program.plan.kernels[segment.dispatches[-1].kernel]
    assert b"ALONG_ROWS = true" not in program.bundle.blobs[last.source].tobytes()
