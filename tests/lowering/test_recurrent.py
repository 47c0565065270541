import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim

from pumice.kernels.recurrence import wide
from tests.support import check
from tests.targets import as_a_gpu, bare, shrunken

CASES = {
    "lstm": lambda: (nn.LSTM(6, 8), torch.randn(5, 2, 6)),
    "lstm, deep and both ways": lambda: (
        nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True, proj_size=5),
        torch.randn(2, 3, 6),
        (torch.randn(4, 2, 5), torch.randn(4, 2, 8)),
    ),
    "lstm, wide enough to unroll": lambda: (nn.LSTM(6, 200, bidirectional=True, proj_size=5), torch.randn(3, 1, 6)),
    "wide lstm": lambda: (
        nn.LSTM(6, 200, bidirectional=True),
        torch.randn(4, 3, 6),
        (torch.randn(2, 3, 200), torch.randn(2, 3, 200)),
    ),
    "wide tanh": lambda: (nn.RNN(6, 193), torch.randn(1, 19, 6), torch.randn(1, 19, 193)),
    "gru": lambda: (nn.GRU(6, 7, bidirectional=True), torch.randn(4, 2, 6), torch.randn(2, 2, 7)),
    "tanh, with no batch axis": lambda: (nn.RNN(6, 5, bias=False), torch.randn(3, 6)),
    "relu": lambda: (nn.RNN(6, 5, 2, nonlinearity="relu"), torch.randn(1, 2, 6)),
    "lstm cell": lambda: (nn.LSTMCell(6, 5), torch.randn(2, 6)),
    "gru cell": lambda: (nn.GRUCell(6, 5), torch.randn(2, 6), torch.randn(2, 5)),
}


@pytest.mark.parametrize("name", CASES)
def test_layers(name):
    check(*CASES[name]())


def test_dynamic_length_and_batch():
    sizes = ({0: Dim("length"), 1: Dim("batch")},)
    others = [(torch.randn(1, 1, 6),), (torch.randn(90, 3, 6),)]
    model = nn.LSTM(6, 20, bidirectional=True)
    program = check(model, torch.randn(4, 2, 6), dynamic_shapes=sizes, more_inputs=others)
    assert program.report().dispatches <= 5


def test_a_wide_layer_is_one_dispatch_a_step():
    sizes = ({0: Dim("length"), 1: Dim("batch")},)
    others = [(torch.randn(1, 1, 6),), (torch.randn(9, 11, 6),)]
    model = nn.GRU(6, 198, bidirectional=True)
    program = check(model, torch.randn(4, 5, 6), dynamic_shapes=sizes, more_inputs=others)
    (step,) = (x for segment in program.plan.segments for x in segment.dispatches if x.loops)
    assert step.loops[0].step == 1 and program.report().dispatches <= 5


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"buffer_range": 1 << 18}], ids=["whole", "in parts"])
def test_a_wide_layer_on_a_small_device(limits):
    targets = shrunken(**limits) if limits else bare()
    check(nn.RNN(6, 196, bidirectional=True), torch.randn(40, 5, 6), targets=targets)


@pytest.mark.slow
def test_a_wide_layer_with_halves_or_a_projection():
    check(nn.LSTM(6, 200, 2), torch.randn(6, 2, 6), precision="fp16")
    check(nn.LSTM(6, 200, proj_size=8), torch.randn(6, 2, 6), dynamic_shapes=({0: Dim("length")},))


@pytest.mark.slow
def test_every_tile_of_a_wide_layer(monkeypatch):
    offered, number = wide.tiles, 0
    monkeypatch.setattr(
        wide, "tiles", lambda node, target: itertools.islice(itertools.cycle(offered(node, target)), number, number + 1)
    )
    for number in range(8):  # noqa: B007
        check(nn.LSTM(6, 194, bidirectional=True), torch.randn(3, 19, 6), targets=as_a_gpu(cores=132))


def test_export_is_left_as_it_was():
    model, x = nn.GRU(3, 4).eval(), torch.randn(2, 1, 3)
    check(model, x)
    torch.testing.assert_close(torch.export.export(model, (x,)).run_decompositions().module()(x), model(x))
