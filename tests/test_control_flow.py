"""Branches and loops, in Python and from a file. `check` can repeat each in C."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import pumice
from pumice.plan.model import If, While
from tests.support import as_module, assert_matches, check

ROWS = [{0: Dim("n", max=4096)}]


def zero():
    return torch.zeros((), dtype=torch.int64)


def doubling(x):
    count, y = while_loop(lambda _, y: y.sum() < 100, lambda count, y: (count + 1, 2 * y), (zero(), x.abs()))
    return count, y.sqrt()


def uneven(x):
    return torch.cond(x.sum() > 0, lambda x: x[:2].sin(), lambda x: x.cos(), (x,)) * 2


def nested(x):
    def collatz(count, n):
        return count + 1, torch.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,))

    def steps(row):
        return while_loop(lambda _, n: n > 1, collatz, (zero(), (row.abs().sum() * 4).long()))[0]

    return map_rows(steps, x)


def running(x):
    def step(carried, row):
        a, b = carried
        return (b.clone(), (a @ torch.eye(3).flip(0) + row).tanh()), (a > b, row.sum())

    return scan(step, (torch.zeros(3), torch.ones(3)), x)


def rotating(x):
    turns = torch.polar(torch.ones_like(x), x)
    return torch.view_as_real(scan(lambda z, turn: (z * turn, z + 1), torch.ones(3, dtype=torch.complex64), turns)[1])


def by_size(x):
    return torch.cond(x.shape[0] > 4, lambda x: x[torch.arange(5)].sum(0), lambda x: x[0] * 2, (x,))


CASES = {
    "a loop that data ends, or never starts": (doubling, None),
    "branches of two shapes": (uneven, ROWS),
    "a branch in a loop in a loop": (nested, None),
    "a scan of any length": (running, ROWS),
    "a complex scan": (rotating, None),
}


@pytest.mark.parametrize("name", CASES)
def test_it_runs_on_the_device_and_from_a_file(name, tmp_path):
    function, shapes = CASES[name]
    x = torch.rand(4, 3)
    others = [-torch.rand(6 if shapes else 4, 3) / 3, 30 + x if not shapes else torch.randn(300, 3)]
    program = check(function, x, more_inputs=[(other,) for other in others], dynamic_shapes=shapes)
    assert any(isinstance(stage, If | While) for stage in program.plan.methods[0].stages)
    program.save(tmp_path / "model.pumice")
    assert_matches(pumice.load(tmp_path / "model.pumice")(others[0]), program(others[0]), 0, 0)


@torch.library.custom_op("pumice_tests::add_into", mutates_args=("total",))
def add_into(total: torch.Tensor, x: torch.Tensor, scale: float) -> None:
    total.add_(x, alpha=scale)


@pytest.mark.filterwarnings("ignore:.*runs on the host")
def test_a_custom_operator_that_mutates_runs_on_the_host_and_is_not_saved(tmp_path):
    def mutating(x):
        total = x.cos()
        add_into(total[1:], x[:-1], 0.5)
        add_into(x, total, 2.0)
        return total.sin()

    x = torch.rand(4, 3)
    program = check(mutating, x, more_inputs=[(-x / 9,)], fallback="host")
    with pytest.raises(pumice.FileFormatError, match="runs on the host"):
        program.save(tmp_path / "model.pumice")
    with pytest.raises(pumice.LoweringError, match=r"pumice_tests.add_into.*custom operator"):
        pumice.compile(as_module(mutating), (x,), fallback="error")


def test_a_host_operator_runs_only_in_the_branch_taken():
    def factor(square):
        return torch.linalg.cholesky(square).contiguous()

    def guarded(x):
        square = torch.where(x.sum() > 0, x @ x.T + torch.eye(4), 0)
        return torch.cond(x.sum() > 0, factor, torch.clone, (square,)).sum(0)

    x = torch.rand(4, 3)
    program = check(guarded, x, more_inputs=[(-x,)], host_ops=["aten.linalg_cholesky_ex"])
    assert [x.op for x in program.report().host_ops] == ["aten.linalg_cholesky_ex.default"]
