import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim

from pumice.ir.recurrence import fragment_for_steps
from pumice.kernels.recurrence import wide
from pumice.plan.dtypes import DType
from pumice.vulkan import open_device
from tests.support import check
from tests.targets import as_a_gpu, bare, shrunken

CASES = {
    "lstm": lambda: (nn.LSTM(6, 8), torch.randn(5, 2, 6)),
    "lstm, deep and both ways": lambda: (
        nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True, proj_size=5),
        torch.randn(2, 3, 6),
        (torch.randn(4, 2, 5), torch.randn(4, 2, 8)),
    ),
    "lstm, unrolled": lambda: (nn.LSTM(6, 7, bidirectional=True, proj_size=5).double(), torch.randn(3, 1, 6).double()),
    "wide lstm": lambda: (
        nn.LSTM(6, 200, bidirectional=True),
        torch.randn(4, 3, 6),
        (torch.randn(2, 3, 200), torch.randn(2, 3, 200)),
    ),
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
    (step,) = steps_of(program)
    assert step.loops[0].step == 1 and program.report().dispatches <= 5


def steps_of(program):
    return [x for segment in program.plan.segments for x in segment.dispatches if x.loops]


@pytest.mark.parametrize(
    ("kind", "layers", "options"),
    [
        (nn.LSTM, 2, {"batch_first": True}),
        (nn.GRU, 3, {}),
        pytest.param(nn.RNN, 4, {"bias": False, "nonlinearity": "relu"}, marks=pytest.mark.slow),
    ],
)
def test_a_stack_of_wide_layers_takes_its_steps_together(kind, layers, options):
    """Also where it has more layers than steps."""

    def inputs(length, batch):
        x, state = torch.randn(length, batch, 6), torch.randn(2, layers, batch, 200)
        return x.transpose(0, 1) if "batch_first" in options else x, tuple(state) if kind is nn.LSTM else state[0]

    length, batch = Dim("length"), Dim("batch")
    state = ({1: batch},) * 2 if kind is nn.LSTM else {1: batch}
    sizes = {0: batch, 1: length} if "batch_first" in options else {0: length, 1: batch}, state
    model = kind(6, 200, layers, **options)
    program = check(model, *inputs(4, 3), dynamic_shapes=sizes, more_inputs=[inputs(1, 2), inputs(7, 9)])
    assert len(steps_of(program)) == 1


@pytest.mark.slow
def test_a_stack_that_outgrows_a_binding_goes_layer_by_layer():
    program = check(nn.RNN(6, 200, 2), torch.randn(60, 12, 6), targets=shrunken(buffer_range=1 << 19))
    assert len(steps_of(program)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"buffer_range": 1 << 18}], ids=["whole", "in parts"])
def test_a_wide_layer_on_a_small_device(limits):
    targets = shrunken(**limits) if limits else bare()
    check(nn.RNN(6, 196, bidirectional=True), torch.randn(40, 5, 6), targets=targets)


@pytest.mark.slow
def test_a_wide_layer_with_halves_or_a_projection():
    check(nn.RNN(6, 193), torch.randn(1, 19, 6), torch.randn(1, 19, 193))
    check(nn.LSTM(6, 200, 2), torch.randn(6, 2, 6), precision="fp16")
    check(nn.LSTM(6, 200, proj_size=8), torch.randn(6, 2, 6), dynamic_shapes=({0: Dim("length")},))


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("kind", "units", "batch"),
    [(nn.RNN, 530, None), *(pytest.param(*x, marks=pytest.mark.slow) for x in ((nn.LSTM, 512, 8), (nn.GRU, 198, 19)))],
)
def test_a_wide_layer_on_the_matrix_units(kind, units, batch):
    if not fragment_for_steps(open_device(None).target, DType.F16):
        pytest.skip("the device has no matrix units")
    sizes, others = (None, []) if batch else (({1: Dim("batch")},), [(torch.randn(3, 17, 6),)])
    model, x = kind(6, units, bidirectional=True), torch.randn(3, batch or 2, 6)
    program = check(model, x, precision="fp16", dynamic_shapes=sizes, more_inputs=others, atol=2e-3)
    assert any(x.name == "recurrent_step" and x.matrix_shapes for x in program.plan.kernels)


@pytest.mark.matrix
@pytest.mark.parametrize("kind", [nn.GRU, pytest.param(nn.LSTM, marks=pytest.mark.slow)])
def test_a_stack_on_the_matrix_units(kind):
    if not fragment_for_steps(open_device(None).target, DType.F16):
        pytest.skip("the device has no matrix units")
    program = check(kind(6, 264, 2), torch.randn(3, 17, 6), precision="fp16", atol=2e-3)
    (step,) = steps_of(program)
    assert program.plan.kernels[step.kernel].matrix_shapes


@pytest.mark.slow
def test_a_wide_layer_can_be_tuned():
    check(nn.GRU(6, 200), torch.randn(3, 8, 6), tune=True)


@pytest.mark.slow
def test_every_tile_of_a_wide_layer(monkeypatch):
    offered, number = wide.tiles, 0
    monkeypatch.setattr(
        wide, "tiles", lambda node, target: itertools.islice(itertools.cycle(offered(node, target)), number, number + 1)
    )
    for number in range(8):  # noqa: B007
        check(nn.LSTM(6, 194, bidirectional=True), torch.randn(3, 19, 6), targets=as_a_gpu(cores=132))


class Stepped(nn.Module):
    def __init__(self, cell, time):
        super().__init__()
        self.cell, self.time = cell, time

    def forward(self, x):
        state, outputs = None, []
        for row in x.unbind(self.time):
            state = self.cell(row, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(outputs, self.time)


@pytest.mark.parametrize(
    ("cell", "time", "batch"),
    [
        (nn.RNNCell, 1, 3),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in ((nn.GRUCell, 0, 1), (nn.LSTMCell, 0, None))),
    ],
)
def test_a_loop_over_a_cell_reuses_its_kernels(cell, time, batch):
    x, others = torch.randn(10, batch or 2, 8).movedim(0, time), [] if batch else [(torch.randn(10, 5, 8),)]
    sizes = None if batch else ({1: Dim("batch")},)
    program = check(Stepped(cell(8, 16), time), x, dynamic_shapes=sizes, more_inputs=others)
    assert program.report().kernels <= 7  # The first step and the last have their own.


def test_export_is_left_as_it_was():
    model, x = nn.GRU(3, 4).eval(), torch.randn(2, 1, 3)
    check(model, x)
    torch.testing.assert_close(torch.export.export(model, (x,)).run_decompositions().module()(x), model(x))
