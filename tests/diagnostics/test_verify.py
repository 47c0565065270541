import inspect

import pytest
import torch
from torch import nn

import pumice
from pumice import compiler
from pumice.diagnostics.compare import compare
from pumice.diagnostics.prefixes import Prefixes
from tests.support import as_module, assert_matches

INF, NAN = torch.inf, torch.nan


def line_of(cls, text):
    lines, first = inspect.getsourcelines(cls)
    return f"test_verify.py:{first + next(number for number, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize(
    ("got", "want", "fault"),
    [
        ([1.0, NAN, INF], [1.00001, NAN, INF], ""),
        ([1.0, -65504.0], [1.0, -3e38], ""),
        ([1.0, INF], [1.0, 2.0], "infinite or NaN"),
        ([1.0, 2.0], [1.0, NAN], "infinite or NaN"),
        ([2.0, 4.0], [1.0, 2.0], "off by 1"),
        ([1.0, -3e38], [1.1, -3e38], "off by"),
        ([1e-3], [0.0], "off by"),
        ([2**60 + 1], [2**60], "differs in 1 of 1"),
        ([1], [1.0], "torch.int64"),
    ],
)
def test_compare(got, want, fault):
    found = compare(torch.tensor(got), torch.tensor(want), 1e-4).fault
    assert fault in found and bool(found) == bool(fault)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.ones(3))

    def forward(self, x, scale):
        self.total.add_(x.mul_(scale))
        return {"total": self.total * 1, "none": None}


def test_ties_in_a_sort_are_not_blamed():
    def model(keys, x):
        return x[keys.sort().indices].sum(0)

    inputs = torch.randint(3, (300,)), torch.rand(300, 8)
    values = Prefixes(torch.export.export(as_module(model), inputs), {}).values(inputs)
    (order,) = (x for node, x in values.items() if node.name.startswith("getitem") and node.args[1] == 1)
    assert torch.equal(order, inputs[0].sort(stable=True).indices)


def test_verifying_changes_neither_state_nor_arguments():
    program, x = pumice.compile(model := Stateful().eval(), (torch.ones(3), 2)), torch.ones(3)
    model(torch.ones(3), 2)
    program(x, 2)
    assert program.verify(x, 2) and program.verify((x.numpy(), 2)).ok and x.tolist() == [2] * 3
    assert program(x, 2)["total"].tolist() == [7] * 3


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        y, _ = self.first(x).relu().chunk(2, -1)
        y = y.tanh()
        return self.last(torch.cat([y, y + 1], -1)) + x


def test_a_wrong_operator_is_named_with_its_line(monkeypatch):
    build = compiler.build_captured

    def build_with_a_bug(methods, options):
        for method in methods:
            for node in method.module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
                node.target = torch.ops.aten.sigmoid.default
        return build(methods, options)

    monkeypatch.setattr(compiler, "build_captured", build_with_a_bug)
    x = torch.randn(5, 8)
    result = pumice.compile(Chain().eval(), (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).verify(x)
    assert not result and result.op == "aten.tanh.default" and result.source.endswith(line_of(Chain, "tanh"))
    assert result.source in str(result)


class Loud(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 32), nn.Linear(32, 4)
        self.up.weight.data *= 5e3
        self.down.weight.data *= 1e-2

    def forward(self, x):
        y = self.up(self.before(x) * 100)
        return self.down(y.relu())


@torch.no_grad()
def test_an_overflow_in_fp16_is_found_and_cured():
    model, x = Loud().eval(), torch.randn(16, 16)
    result = pumice.compile(model, (x,), precision="fp16").verify(x)
    assert not result and "overflow" in str(result) and line_of(Loud, "self.up(") in str(result)
    assert "up" in result.keep_fp32 and "before" not in result.keep_fp32
    cured = pumice.compile(model, (x,), precision="fp16", keep_fp32=result.keep_fp32)
    assert_matches(cured(x), model(x), rtol=1e-2, atol=1e-2 * float(model(x).abs().max()))


def test_a_size_of_one_is_judged_by_its_own_trace():
    model = as_module(lambda x: x + 1 if x.shape[0] == 1 else x - 1)
    program = pumice.compile(model, (torch.ones(3),), dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    assert program(torch.ones(1)).tolist() == [2] and program.verify(torch.ones(1)) and program.verify(torch.ones(2))


def branch(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


@pytest.mark.filterwarnings("ignore::pumice.PumiceWarning")
@pytest.mark.parametrize(
    ("function", "culprit"),
    [
        (lambda x: (x, x.shape[0], 1.5, *x.max(0), x.bfloat16(), x[:0]), ""),
        (lambda x: (x > 0).nonzero() * 2, ""),
        (branch, ""),
        (lambda x: branch(x)[x > 0].sum() + torch.rand_like(x), "rand"),
    ],
)
def test_unusual_programs(function, culprit):
    result = pumice.compile(as_module(function), (x := torch.randn(6),)).verify(x)
    assert result.ok == (not culprit) and culprit in result.op
