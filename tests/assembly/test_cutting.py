"""Dynamic tensors that are larger than a binding, within their bounds."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import pumice
from pumice.plan.steps import steps
from pumice.vulkan import open_device
from tests.support import check
from tests.targets import shrunken

BINDING = 1 << 16
SMALL = {"buffer_range": BINDING, "bindings": 4, "offset_alignment": 256}
ROWS, BATCH, LENGTH = Dim("rows", min=2, max=1150), Dim("batch", max=12), Dim("length", max=600)


def by_rows(model):
    return model, [{0: ROWS}], [(torch.randn(rows, 40),) for rows in (5, 1150, 411)]


def by_indices(model):
    return model, [{0: ROWS}] * 2, [(torch.randn(rows, 40), torch.randperm(rows)) for rows in (5, 1100)]


def by_sequences(model):
    return model, [{0: BATCH, 1: LENGTH}], [(torch.randn(*shape, 32),) for shape in ((2, 5), (12, 70), (1, 599))]


def by_images(model):
    shapes = [{0: BATCH, 2: Dim.AUTO(max=64), 3: Dim.AUTO(max=64)}]
    return model, shapes, [(torch.randn(shape),) for shape in ((2, 3, 16, 18), (12, 3, 24, 20), (2, 3, 64, 62))]


def update(x):
    y = x.sin()
    y[1] = 0
    return y


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


CASES = {
    "pointwise": lambda: by_rows(lambda x: (x * 2, x.repeat(1, 3)[:, :117] > 0)),
    "transposed": lambda: by_rows(lambda x: x.T.contiguous()),
    "columns": lambda: by_rows(lambda x: x.sum(0)),
    "deep product": lambda: by_rows(lambda x: x.T @ x / 100),
    "both ends": lambda: by_rows(lambda x: x + x.flip(0) + x[-1]),
    "joined": lambda: by_rows(lambda x: torch.cat([x, x * 2, x[:1]])),
    "rolled": lambda: by_rows(lambda x: x.roll(3, 0)),
    "in place": lambda: by_rows(update),
    "temporaries": lambda: by_rows(nn.Sequential(nn.Linear(40, 96), nn.GELU(), nn.Linear(96, 7), nn.LayerNorm(7))),
    "gather": lambda: by_indices(lambda x, i: x[i]),
    "scatter": lambda: by_indices(lambda x, i: x.index_copy(0, i, x * 2)),
    "two sizes": lambda: by_sequences(lambda x: (x.softmax(-1) + x.mean(1, True)).transpose(0, 1).contiguous()),
    "convolutions": lambda: by_images(nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 8, 3, 2))),
    "cropped": lambda: by_images(lambda x: x.repeat(1, 3, 1, 1)[..., 3:, 5:] * 2),
    "recurrence": lambda: (
        Recurrent(32, 16, batch_first=True),
        [{0: Dim("batch", max=100)}],
        [(torch.randn(batch, 9, 32),) for batch in (2, 100)],
    ),
    "transformer": lambda: by_sequences(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)),
}
ACROSS_MANY_PARTS = ("two sizes", "recurrence", "transformer")  # Of more than four, as for a static tensor.


def steps_of(program, inputs):
    (method,) = program.plan.methods
    sizes = {x.name: inputs[method.inputs.index(x.value)].shape[x.dim] for x in method.symbols}
    return list(steps(method.stages[0].dispatches, sizes))


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "transformer")) for x in CASES])
def test_a_tensor_within_its_bounds_is_cut_to_fit(name):
    model, shapes, (first, *others) = CASES[name]()
    targets = shrunken(**SMALL | ({"bindings": 12} if name in ACROSS_MANY_PARTS else {}))
    program = check(model, *first, more_inputs=others, dynamic_shapes=shapes, targets=targets, atol=2e-4)
    # The device itself has larger bindings, and would not complain.
    assert max(span.size for call in others for step in steps_of(program, call) for span in step.spans) <= BINDING


def test_a_generous_bound_costs_a_small_call_nothing():
    def run(bound):
        model = nn.Sequential(nn.Linear(16, 512), nn.Softmax(-1))
        program = check(model, torch.randn(3, 16), dynamic_shapes=[{0: Dim("rows", max=bound)}])
        small = [(x.groups, [span.size for span in x.spans]) for x in steps_of(program, [torch.empty(100, 16)])]
        return small, len(program.plan.methods[0].stages[0].dispatches), len(program.plan.kernels)

    (tight, dispatches, kernels), (generous, more_dispatches, more_kernels) = run(1000), run(10**8)
    assert generous == tight and more_dispatches <= 2 * dispatches and more_kernels <= 2 * kernels


@pytest.mark.parametrize("bound", [10**9, None])
def test_only_a_missing_bound_is_advised(bound):
    """A sum across more parts than there are bindings cannot run. It compiles, for the sizes that can."""
    shapes = [{0: Dim("rows", max=bound)}]
    program = check(lambda x: x.T @ x, torch.randn(5, 256), dynamic_shapes=shapes, targets=shrunken(**SMALL))
    if (binding := open_device(None).target.limits.buffer_range) > 1 << 28:
        pytest.skip("the device's own bindings are too large to fill")
    rows = binding // 1000
    with pytest.raises(pumice.InputError, match="too large") as refusal:
        program(torch.zeros(rows, 256))
    assert ("bound" in str(refusal.value)) == (bound is None)
