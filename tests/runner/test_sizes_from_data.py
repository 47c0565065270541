"""Models that select by their data, whole on the GPU: in Python, from a file and in C."""

import pytest
import torch

import pumice
from tests.runner.conftest import INPUT_ERROR
from tests.selective import MODELS
from tests.support import assert_matches, check


@pytest.mark.parametrize("name", ["detector", "gcn", pytest.param("gat", marks=pytest.mark.slow)])
def test_a_model_is_one_submission(name, run):
    model, calls = MODELS[name][0]().eval(), MODELS[name][1]()
    program = check(model, *calls[0], more_inputs=calls[1:])
    assert program.report().segments == 1
    run.agrees_with(program, *([x.numpy() for x in call] for call in calls))
    with pumice.load(run.model) as loaded, torch.no_grad():
        assert_matches(loaded(*calls[2]), model(*calls[2]))


def test_a_size_past_the_limits_leaves_the_program_usable(run):
    program = check(lambda x, n: x.repeat_interleave(n, 0), x := torch.randn(2, 64), few := torch.tensor([2, 1]))
    for counts, message in (([2**31 - 2, 1], "too large"), ([2**31 - 1, 2], "size of 2147483649"), ([3, -1], "-1")):
        with pytest.raises(pumice.InputError, match=message):
            program(x, torch.tensor(counts))
        program.save(run.model)
        assert message in run(x.numpy(), torch.tensor(counts).numpy(), status=INPUT_ERROR).printed
    assert_matches(program(x, few), x.repeat_interleave(few, 0))
    run.repeats(program, [x.numpy(), few.numpy()], [x.numpy(), 0 * few.numpy()])
