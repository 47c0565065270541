"""Long work is cut into short submissions, and gives the same bits."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import pumice
from pumice.plan.model import Loop
from pumice.plan.steps import steps
from pumice.runtime import Program
from pumice.runtime.pieces import cut, piece_flops
from pumice.runtime.profiling import profile
from pumice.vulkan import open_device
from pumice.vulkan.commands import Launch
from tests.runtime import plans
from tests.support import as_module, assert_matches, check
from tests.targets import bare, shrunken


def shorten_pieces(monkeypatch, flops):
    """On two cores, whatever the device has, since no part is made too small to fill them."""
    device = open_device()
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, cores=2))
    monkeypatch.setenv("PUMICE_SPLIT", str(piece_flops(device) // flops))


def parts_of(program):
    engine = program.method().runner.engine
    (recording,) = engine.recordings.values()
    return cut(recording.launches, engine.policy.piece_flops, engine.device.target.cores)


@pytest.mark.parametrize("grid", [(1000, 1, 1), (64, 37, 1), (8, 8, 5), (3, 1, 1)])
@pytest.mark.parametrize("most", [1, 7, 64, 100, 10_000])
def test_parts_fill_the_grid_once_and_keep_to_the_budget(grid, most):
    launch, cores = Launch(None, (), b"", grid, False, work=10 * math.prod(grid)), 4
    pieces, covered = cut([launch], 10 * most, cores), np.zeros(grid, int)
    for _, part in itertools.chain(*pieces):
        covered[tuple(slice(at, at + size) for at, size in zip(part.base or (0, 0, 0), part.groups, strict=True))] += 1
    assert (covered == 1).all()
    assert max(sum(math.prod(part.groups) for _, part in piece) for piece in pieces) <= max(most, cores)
    assert len(pieces) <= 2 * math.ceil(covered.size / most)


def test_dispatches_that_leave_the_device_idle_count_as_filling_it():
    assert len(cut([Launch(None, (), b"", (1, 1, 1), True, work=10)] * 6, 200, cores=10)) == 3


WORK = {
    "attention": lambda: (F.scaled_dot_product_attention, *randn(3, 1, 8, 300, 40)),
    "product": lambda: (torch.bmm, randn(7, 200, 33), randn(7, 33, 150)),
    "distances": lambda: (lambda a, b: (a[:, None] - b).abs().sum(2), randn(90, 40), randn(110, 40)),
    "sort": lambda: (lambda x: x.sort(1)[1], randn(200, 150)),
    "gather": lambda: (lambda x, at: x[at].half(), randn(999), torch.randint(999, (70_001,))),
}


@pytest.mark.parametrize("name", WORK)
def test_cut_grids_give_the_same_bits(name, monkeypatch):
    function, *inputs = WORK[name]()
    whole = check(function, *inputs, targets=shrunken(groups=16))  # So that grids have three axes.
    assert len(parts_of(whole)) == 1
    shorten_pieces(monkeypatch, 100_000)
    finer = Program(whole.bundle)
    assert torch.equal(finer(*inputs), whole(*inputs))
    assert any(any(part.launch.base) for piece in parts_of(finer) for part in piece)
    assert len(profile(finer, inputs, repeats=1).dispatches) == whole.report().dispatches


@pytest.mark.parametrize(("flops", "budget"), [(10**12, 10**8), (0, 100)])
def test_a_plan_of_format_1_is_cut_by_its_flops_and_windows(monkeypatch, flops, budget):
    shorten_pieces(monkeypatch, budget)
    program, x = Program(plans.bundle(plans.twice_plus(flops=flops))), np.arange(10_000, dtype=np.float32)
    np.testing.assert_array_equal(program(x, x), 3 * x)
    assert len(parts_of(program)) == 2 * 64 // 2


def test_loops_count_as_work_though_they_multiply_nothing():
    sizes = (({0: Dim("rows")},),)
    program = pumice.compile(as_module(lambda x: (x[:, None] > x).sum(1)), (randn(50),), dynamic_shapes=sizes)
    (symbol,), (segment,) = program.plan.methods[0].symbols, program.plan.segments
    assert sum(step.work for step in steps(segment.dispatches, {symbol.name: 10**5})) > 20 * 10**10


RECURRENCES = {
    "lstm": (lambda: nn.LSTM(3, 24, bidirectional=True), dict),
    "gru, fp16 in images": (lambda: nn.GRU(4, 8, 2), lambda: {"precision": "fp16", "storage": "texture"}),
    "lstm with four bindings": (lambda: nn.LSTM(3, 8, proj_size=2), lambda: {"targets": bare()}),
}


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_recurrence_stops_and_goes_on(name, monkeypatch):
    model, options = (make() for make in RECURRENCES[name])
    options["dynamic_shapes"] = ({0: Dim("length"), 1: Dim("batch")},)
    x = randn(50, 2, model.input_size)
    whole = check(model, x, **options)
    monkeypatch.setattr("pumice.kernels.recurrence.kernel._RUN_WORK", 800_000)
    finer = check(model, x, more_inputs=[(x[:1],), (x[:14, :1],)], **options)
    assert_matches(finer(x), whole(x), 0, 0)
    assert len(profile(finer, [x], repeats=1).dispatches) >= len(profile(whole, [x], repeats=1).dispatches) + 7


def test_twenty_thousand_steps_are_many_dispatches_of_one_kernel():
    report = check(nn.LSTM(4, 16), randn(20_000, 1, 4)).report()
    assert report.kernels < 8 < report.dispatches < 40


def test_nested_loops_cover_their_range():
    program = Program(plans.bundle(plans.looped(Loop("n", 256), Loop(256, 64))))
    for size in (0, 1, 256, 700):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(program(x, x), 2 * x)


@pytest.mark.parametrize(("loop", "error"), [(Loop(5, 0), "never ends"), (Loop(1 << 62, 1), "too large")])
def test_a_loop_cannot_hang_the_host(loop, error):
    with pytest.raises(pumice.PumiceError, match=error):
        Program(plans.bundle(plans.looped(loop)))(*np.ones((2, 3), np.float32))
