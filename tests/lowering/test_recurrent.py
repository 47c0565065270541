import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import check

CASES = {
    "lstm": lambda: (nn.LSTM(6, 8), torch.randn(5, 2, 6)),
    "lstm, deep and both ways": lambda: (
        nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True, proj_size=5),
        torch.randn(2, 3, 6),
        (torch.randn(4, 2, 5), torch.randn(4, 2, 8)),
    ),
    "lstm, wide enough to unroll": lambda: (nn.LSTM(6, 200, bidirectional=True, proj_size=5), torch.randn(3, 1, 6)),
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


def test_export_is_left_as_it_was():
    model, x = nn.GRU(3, 4).eval(), torch.randn(2, 1, 3)
    check(model, x)
    torch.testing.assert_close(torch.export.export(model, (x,)).run_decompositions().module()(x), model(x))
