"""Operators that hold graphs or other operators, where kernels cannot stand in for them."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop
from torch.export import Dim

import pumice
from tests.support import as_module, check


@torch.library.custom_op("pumice_tests::add_into", mutates_args=("total",))
def add_into(total: torch.Tensor, x: torch.Tensor, scale: float) -> None:
    total.add_(x, alpha=scale)


def mutating(x):
    total = x.cos()
    add_into(total[1:], x[:-1], 0.5)
    add_into(x, total, 2.0)
    return total.sin()


def doubling(x):
    def step(count, y):
        return count + 1, 2 * y

    count, y = while_loop(lambda _, y: y.sum() < 100, step, (torch.zeros((), dtype=torch.int64), x.abs()))
    return count, y.sqrt()


def uneven(x):
    return torch.cond(x.sum() > 0, lambda x: x[:2].sin(), lambda x: x.cos(), (x,)) * 2


def guarded(x):
    square = (x @ x.T + torch.eye(4)).repeat(10, 10) + torch.eye(40)
    square = torch.where(x.sum() > 0, square, 0)
    return torch.cond(x.sum() > 0, lambda a: torch.linalg.cholesky(a).contiguous(), torch.clone, (square,)).sum(0)


CASES = {
    "a branch that the host must not run": (guarded, None, "cholesky"),
    "a custom operator that mutates": (mutating, None, "pumice_tests.add_into.*custom operator"),
    "a loop that data ends": (doubling, None, "while_loop.*as long as its data says"),
    "branches of two shapes": (uneven, None, "cond.*differ in shape"),
    "any number of rows": (lambda x: map_rows(lambda row: row.flip(0), x.exp()) + 1, [{0: Dim("n")}], "map.*fixed"),
}


@pytest.mark.filterwarnings("ignore:.*runs on the host")
@pytest.mark.parametrize("name", CASES)
def test_it_runs_on_the_host_and_is_not_saved(name, tmp_path):
    function, shapes, reason = CASES[name]
    x = torch.rand(4, 3)
    other = -torch.rand(6, 3) if shapes else -x / 9
    program = check(function, x, more_inputs=[(other,)], dynamic_shapes=shapes, fallback="host")
    assert program.report().segments >= 2
    with pytest.raises(pumice.FileFormatError, match="runs on the host"):
        program.save(tmp_path / "model.pumice")
    with pytest.raises(pumice.LoweringError, match=reason):
        pumice.compile(as_module(function), (x,), dynamic_shapes=shapes and (tuple(shapes),), fallback="error")
