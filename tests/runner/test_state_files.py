"""`--save-state` and `--load-state`."""

import numpy as np
import safetensors.numpy

from pumice.plan.container import write_bundle
from pumice.plan.dtypes import DType
from pumice.plan.model import Block, Segment, Space
from tests.runner.conftest import FILE_ERROR, INPUT_ERROR
from tests.runner.test_library import counter
from tests.runtime import plans

ONES = np.ones(8, np.float32)


def state_after(run, *words):
    return run(ONES * 0, "--method", "accumulate", "-o", "o", *words).outputs("o")[0]


def test_named_state_goes_to_safetensors_and_back(run_both_ways):
    run = run_both_ways
    write_bundle(counter(), run.model)
    run(ONES, "--method", "accumulate", "--repeat", "3", "--save-state", "状態")
    saved, wanted = safetensors.numpy.load_file(run.folder / "状態"), plans.TABLE + 3
    assert {name: x.tolist() for name, x in saved.items()} == {
        "head": [wanted[:2].tolist()],
        't"ail é': wanted.view(np.uint8)[16:31].tolist(),
    }
    wanted[2:4] -= 3
    np.testing.assert_array_equal(state_after(run, "--load-state", "状態", "--save-state", "状態"), wanted)
    safetensors.numpy.save_file({"head": np.array([[1, 2]], np.float32)}, run.folder / "part")
    np.testing.assert_array_equal(state_after(run, "--load-state", "part"), [1, 2, *plans.TABLE[2:]])


def test_a_block_that_grew_comes_back_whole(run_both_ways):
    """state[:n] += x; return state[:n] + x."""
    run, x = run_both_ways, np.arange(100, dtype=np.float32)
    update = plans.dispatch(plans.ACCUMULATE, plans.read(Space.INPUT), plans.write(Space.STATE))
    show = plans.dispatch(
        plans.ADD, plans.read(Space.STATE), plans.read(Space.INPUT), plans.write(Space.OUTPUT), barrier=True
    )
    method = plans.method("forward", [DType.F32] * 2, Segment((0,), (1,), (), (update, show)))
    write_bundle(plans.with_plan(plans.bundle(method), state=(Block(0, (), grows=True),)), run.model)
    run(x, "--save-state", "state")
    run(np.zeros(200, np.float32), "--load-state", "state", "-o", "o")
    np.testing.assert_array_equal(run.outputs("o")[0], np.pad(x, (0, 100)))
    write_bundle(plans.bundle(plans.accumulate()), run.model)
    assert "not the state of this program" in run(ONES, "--load-state", "state", status=INPUT_ERROR).printed


def test_a_bad_file_is_refused_and_a_good_one_is_never_lost(run):
    write_bundle(counter(), run.model)
    state_after(run, "--save-state", "state")
    good = (run.folder / "state").read_bytes()
    for contents, status, message in (
        (good[:-1] + b"\1", FILE_ERROR, "checksum"),
        (good[:40], FILE_ERROR, "not safetensors"),
        (run.model.read_bytes(), FILE_ERROR, "a program, and not its state"),
        (safetensors.numpy.save({"foot": ONES}), INPUT_ERROR, "no tensor 'foot'"),
        (safetensors.numpy.save({"head": ONES[:2]}), INPUT_ERROR, "float32[1, 2]"),
    ):
        (run.folder / "bad").write_bytes(contents)
        assert message in run("--load-state", "bad", "--save-state", "state", status=status).printed
    run(ONES, "--method", "accumulate", "--then", "--save-state", "state", status=INPUT_ERROR)
    for place in ("o", "missing/state"):
        assert "Cannot write" in run(ONES, "--method", "accumulate", "--save-state", place, status=FILE_ERROR).printed
    assert (run.folder / "state").read_bytes() == good
    assert not list(run.folder.glob("*tmp*"))
