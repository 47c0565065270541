"""Whole programs: sizes, state, methods, control flow, and operators left to the host."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim, export

import pumice
from tests.support import as_module, assert_matches, check


@torch.library.custom_op("pumice_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def test_derived_and_unbounded_sizes():
    n, m = Dim("n"), Dim("m", max=9)

    def model(x, y):
        return (x.reshape(-1, 2, x.shape[1]).sum(1) + y[1:]).softmax(0) * x.shape[0], x.shape[0] * x.shape[1]

    calls = [(torch.randn(2 * n, m), torch.randn(n + 1, m)) for n, m in ((4, 3), (1, 1), (700, 9))]
    program = check(model, *calls[0], more_inputs=calls[1:], dynamic_shapes=({0: 2 * n, 1: m}, {0: n + 1, 1: m}))
    for shapes in (((5, 3), (3, 3)), ((4, 3), (4, 3)), ((4, 10), (3, 10))):
        with pytest.raises(pumice.InputError):
            program(*map(torch.randn, shapes))


def test_what_export_assumed_of_a_size_is_checked():
    def model(x):
        return x + 1 if x.shape[0] % 2 == 0 else x - 1

    program = check(model, torch.randn(6), more_inputs=[(torch.randn(10),)], dynamic_shapes=({0: Dim.AUTO},))
    for odd in (7, 1):
        with pytest.raises(pumice.InputError):
            program(torch.randn(odd))


def test_an_automatic_size_may_be_one_but_a_stated_bound_holds():
    check(lambda x: x.mean(0), torch.randn(4, 3), more_inputs=[(torch.randn(1, 3),)], dynamic_shapes=({0: Dim.AUTO},))
    program = check(lambda x: x.mean(0), torch.randn(4, 3), dynamic_shapes=({0: Dim("n", min=2, max=8)},))
    with pytest.raises(pumice.InputError):
        program(torch.randn(1, 3))


def test_one_tensor_as_two_examples_is_still_two_inputs():
    x = torch.randn(3)
    program = pumice.compile(as_module(lambda a, b: a - 2 * b), (x, x))
    assert_matches(program(x, torch.ones(3)), x - 2)


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("a", torch.randn(4, 6))
        self.register_buffer("b", torch.randn(4, 6))

    def forward(self, x):
        return self.step(self.a, self.b, x)


def swap(a, b, x):
    old = a.clone()
    a.copy_(b + x)
    b.copy_(old)
    return a * 2


def old_and_new(a, b, x):
    old = a * 3
    a.index_copy_(0, torch.tensor([2]), x[:1])
    return old + a


def shifted(a, b, x):
    a[1:] = a[:-1].clone()
    a[0] = x[0]
    b.add_(a.flip(1))
    return b.sum(0)


def copied_and_changed(a, b, x):
    b.copy_(a.index_add(0, torch.tensor([1, 1]), x[:2]))
    return a + b


def through_the_host(a, b, x):
    a.index_copy_(0, torch.tensor([1]), x[:1])
    b.add_(halve(a))
    return a - b


@pytest.mark.filterwarnings("ignore::pumice.PumiceWarning")
@pytest.mark.parametrize("step", [swap, old_and_new, shifted, copied_and_changed, through_the_host])
def test_state(step):
    calls = [(torch.randn(4, 6),) for _ in range(3)]
    module = Stateful(step)
    program = check(module, *calls[0], more_inputs=calls[1:], fallback="host")
    program.reset()
    assert_matches(program(*calls[0]), module(*calls[0]))


def test_a_scatter_leaves_its_source_for_other_readers():
    def model(x, at):
        y = x.exp()
        first, second = y.index_fill(0, at, 1.0), y.index_copy(0, at, x[:1])
        return first * y + second, y

    check(model, torch.randn(5, 7), torch.tensor([3]))


def test_mutated_inputs():
    def model(x, y):
        x.mul_(2)
        y[1] = x[0]
        return x + y

    check(model, torch.randn(3, 4), torch.randn(4, 3).T)


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("memory", torch.zeros(2, 64))


class Method(nn.Module):
    def __init__(self, name, shared, function):
        super().__init__()
        self.add_module(name, shared)
        self.name, self.function = name, function

    def forward(self, x):
        return self.function(getattr(self, self.name), x)


def test_methods_share_weights_and_state(tmp_path):
    shared, x = Shared().eval(), torch.randn(2, 64)
    store = Method("first", shared, lambda m, x: m.memory.copy_(m.layer(x)).sum())
    recall = Method("second", shared, lambda m, x: m.layer(m.memory + x))
    pumice.compile({"store": export(store, (x,)), "recall": export(recall, (x,))}).save(tmp_path / "m.pumice")
    program = pumice.load(tmp_path / "m.pumice")
    assert sum(block.size for block in program.plan.weights) < 1.5 * 64 * 64 * 4
    with torch.no_grad():
        for name, module in (("recall", recall), ("store", store), ("recall", recall)):
            assert_matches(program.method(name)(x), module(x))


def test_a_program_keeps_the_weights_it_was_compiled_with(tmp_path):
    layer, x = nn.Linear(8, 8).eval().requires_grad_(False), torch.randn(2, 8)
    program, want = pumice.compile(layer, (x,)), layer(x)
    layer.weight.zero_()
    program.save(tmp_path / "m.pumice")
    assert_matches(pumice.load(tmp_path / "m.pumice")(x), want)


def test_a_bad_index_names_its_input_and_leaves_state_alone():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 4)
            self.register_buffer("total", torch.zeros(4))

        def forward(self, token_ids):
            return self.total.add_(self.table(token_ids).sum(0)).clone()

    module, good = Model().eval().requires_grad_(False), torch.tensor([1, 9])
    program = pumice.compile(module, (good,))
    for bad in (10, -1, 2**32 + 1):
        with pytest.raises(pumice.InputError, match=rf"index {bad} .* test_programs.py:\d+.*token_ids"):
            program(torch.tensor([0, bad]))
    assert_matches(program(good), module(good))


def test_cond_checks_only_the_branch_that_is_taken():
    def model(x, at):
        return torch.cond(at.max() < 4, lambda x, at: x[at].sin(), lambda x, at: x[:2] @ x, (x, at))

    x = torch.randn(4, 4)
    program = check(model, x, torch.tensor([3, 0]), more_inputs=[(x, torch.tensor([99, 0]))])
    with pytest.raises(pumice.InputError, match="-9"):
        program(x, torch.tensor([-9, 0]))


def test_map_and_scan():
    def model(xs, y):
        last, each = scan(lambda total, x: (total * 0.5 + x, (total - x).tanh()), y, xs)
        return map_rows(lambda x, y: x.cos() * y, xs, y), last, each

    check(model, torch.randn(3, 5), torch.randn(5))


HOST = {  # The model, then its GPU segments and host operators.
    "custom": (lambda x: halve(x.sin()).cos(), 2, 1),
    "side by side": (lambda x: halve(x + 1) * halve(x.exp()) + x.tanh(), 2, 2),
    "first": (lambda x: halve(x) + x.exp(), 1, 1),
    "last": (lambda x: (halve(x.exp()), x.sin()), 1, 1),
    "shape from data": (lambda x: halve(x[x > 0].exp()).sum(), 3, 1),
    "number from data": (lambda x: halve(x * (x > 0).sum().item()) * x.max().item(), 2, 1),
    "svd": (lambda x: torch.linalg.svdvals(x * 2).log1p(), 2, 1),
}


@pytest.mark.parametrize("name", HOST)
def test_host_operators_between_few_segments(name):
    model, segments, host_ops = HOST[name]
    with pytest.warns(pumice.PumiceWarning, match="runs on the host") as warned:
        program = check(model, torch.randn(4, 5), more_inputs=[(-torch.rand(4, 5),)], fallback="host")
    report = program.report()
    assert (report.segments, len(report.host_ops)) == (segments, host_ops)
    assert sum("runs on the host" in str(x.message) for x in warned) == 1
    assert all(re.fullmatch(r"\w+\.py:\d+", x.source) and x.reason for x in report.host_ops)


def test_fallback_error_and_host_ops():
    class Model(nn.Module):
        def forward(self, x):
            return halve(x)

    x, line = torch.randn(3, 4), Model.forward.__code__.co_firstlineno + 1
    with pytest.raises(pumice.LoweringError, match=rf"halve.* at test_programs.py:{line} is a custom operator"):
        check(Model(), x)
    for choice in ("aten.gelu", torch.ops.aten.gelu, torch.ops.aten.gelu.default, "gelu"):
        report = check(lambda x: F.gelu(x + 1) * 2, x, host_ops=[choice]).report()
        assert [op.op for op in report.host_ops] == ["aten.gelu.default"]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((nn.ReLU().eval(),), {}, "needs example inputs"),
        ((42, ()), {}, "cannot compile a int"),
        (({"f": nn.ReLU()},), {}, "method 'f' is a ReLU"),
        ((nn.ReLU().eval(), np.ones(2)), {"precision": "fp8"}, "precision='fp8'"),
        ((nn.ReLU().eval(), np.ones(2)), {"host_ops": ["aten.no_such_thing"]}, "no_such_thing"),
        ((nn.Linear(3, 3).eval(), torch.ones(2)), {}, "could not capture Linear"),
        ((nn.Linear(3, 3, device="meta").eval(), torch.ones(3, device="meta")), {}, "meta device"),
    ],
)
def test_what_cannot_be_compiled_says_why(arguments, options, message):
    with pytest.raises(pumice.LoweringError, match=message):
        pumice.compile(*arguments, **options)


def test_training_mode_warns():
    with pytest.warns(pumice.PumiceWarning, match="training mode"):
        pumice.compile(nn.Linear(2, 2), (torch.ones(2),))


def test_one_short_reduction_both_beside_and_inside_another():
    def model(x, w):
        sums = x.sum(1)
        return (w * sums).sum(1) + sums

    check(model, torch.randn(8, 8), torch.randn(8, 8))


def test_an_assertion_on_data_is_checked_on_the_device():
    def model(x):
        torch._assert_async((x < 100).all(), "x must be under {100}")
        return x + 1

    program = check(model, torch.randn(4))
    with pytest.raises(pumice.InputError, match=r"x must be under \(100\)"):
        program(torch.full((4,), 200.0))
