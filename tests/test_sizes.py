"""Dynamic sizes: what export assumed of them, and the sizes of 0 and 1 that it does not trace."""

import io
import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim, ShapesCollection, export

import pumice
from tests.support import as_module, assert_matches, check

N, M = Dim("n", max=33), Dim("m")


def rows(*counts):
    return [(torch.randn(count, 4),) for count in counts]


def through_a_file(exported):
    torch.export.save(exported, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def variants(program):
    return len(program.plan.methods[0].variants)


SMALL = {  # The model, and how many variants it needs.
    "slice": (lambda x: x[:2].mean(0) + x[-2:].sum(), 2),
    "squeeze": (lambda x: x.squeeze(0).softmax(0), 1),
    "branch on 1": (lambda x: (x + 1 if x.shape[0] == 1 else x - 1, x.shape[0]), 1),
    "branch on 0": (lambda x: x.sum(0) if x.shape[0] else x.new_ones(4), 1),
    "no difference": (lambda x: x.contiguous() * (3 if x.shape[0] > 1 and x.dim() > 2 else 2), 0),
    "ordinary": (lambda x: x.cumsum(0) / max(x.shape[0], 1) + x.mean(), 0),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_module_gives_eager_results_at_0_and_1(name):
    model, needed = SMALL[name]
    program = check(model, torch.full((6, 4), 1000.0), more_inputs=rows(1, 0, 2), dynamic_shapes=({0: N},))
    assert variants(program) == needed


@pytest.mark.parametrize("load", [lambda x: x, through_a_file], ids=["live", "loaded"])
def test_an_exported_program_gives_its_own_results_at_1(load):
    model = as_module(lambda x: x[:2].squeeze(0).softmax(0) + (x.shape[0] == 1))
    exported = load(export(model, *rows(6), dynamic_shapes=(({0: Dim("n", min=1)},),)))
    program = pumice.compile(exported)
    for call in rows(6, 1, 2):
        assert_matches(program(*call), exported.module()(*call))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.squeeze() * 2,
        lambda x: x + 1 if x.shape[0] == 1 and x.shape[1] == 1 else x - 1,
        pytest.param(lambda x: x.flatten()[:3] * 2, marks=pytest.mark.slow),
    ],
)
def test_two_sizes_are_small_alone_and_together(model):
    calls = [(torch.randn(shape),) for shape in itertools.product((1, 2, 3), (1, 2, 5))]
    check(model, torch.randn(3, 5), more_inputs=calls, dynamic_shapes=({0: Dim("n", min=1), 1: Dim("m", min=1)},))


def test_a_derived_size_of_1():
    check(lambda x: x[1:].squeeze(0) * 2, *rows(6)[0], more_inputs=rows(2, 1, 3), dynamic_shapes=({0: Dim.AUTO},))


def test_declared_sizes_of_0_and_1_are_served_though_a_guard_excludes_them():
    def model(x):
        return x + 1 if x.shape[0] < 9 else x - 1

    program = check(model, *rows(12)[0], more_inputs=rows(1, 0, 9), dynamic_shapes=({0: Dim.AUTO(min=0)},))
    with pytest.raises(pumice.InputError, match="9 or more"):
        program(*rows(5)[0])


def test_a_guard_does_not_hold_where_it_divides_by_zero():
    def model(x):
        return torch.cat(x.flatten().chunk(2)[::-1])[:1] * 2

    check(model, *rows(6)[0], more_inputs=rows(0, 1), dynamic_shapes=({0: Dim.AUTO(min=0)},))


def test_a_size_that_a_guard_fixes_at_1_is_broadcast():
    def model(x):
        return x[::2] - x[1::2], torch.where(x[1::2] > 0, x[::2], 3), x[1::2].expand(5, 4)

    exported = export(as_module(model), *rows(3), dynamic_shapes=(({0: Dim.AUTO},),))
    assert_matches(pumice.compile(exported)(x := torch.randn(3, 4)), model(x))


def test_an_integer_argument_of_1():
    x = torch.randn(6, 4)
    check(lambda x, k: (x[:k].squeeze(0) * k, k), x, 3, more_inputs=[(x, 1)], dynamic_shapes=(None, Dim.DYNAMIC))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.topk(2, 0).values, r"= 1, where aten.topk.* fails"),
        (lambda x: x.squeeze(0).softmax(1), r"= 1, where aten.squeeze.* another shape"),
        (lambda x: x.chunk(2) if x.shape[0] == 1 else (x, x * 2), r"= 1, where test_sizes.py:\d+ treats it specially"),
        (lambda x: (x[:, 0] < 99).nonzero().squeeze() * 2, r"= 1, where aten.squeeze.* another shape"),
    ],
)
@pytest.mark.filterwarnings("ignore::pumice.PumiceWarning")
def test_a_size_that_no_variant_serves_is_refused(model, message):
    program = check(model, *rows(6)[0], dynamic_shapes=({0: Dim("n", min=1)},), fallback="host")
    with pytest.raises(pumice.InputError, match=message):
        program(*rows(1)[0])


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total, self.gain = nn.Linear(64, 64), nn.Buffer(torch.zeros(64)), 2

    def forward(self, x):
        y = self.layer(x)
        return self.total.add_(y[0] * self.gain if x.shape[0] == 1 else y.sum(0)) * 1


def test_variants_share_weights_and_state_are_saved_and_never_see_later_edits(tmp_path):
    model, calls = Stepper().eval().requires_grad_(False), [torch.randn(n, 64) for n in (3, 1, 2, 1)]
    program = pumice.compile(model, (calls[0],), dynamic_shapes=({0: N},))
    want = [model(x) for x in calls]
    model.gain = 5
    model.layer.weight.zero_()
    program.save(tmp_path / "m.pumice")
    for each in (program, pumice.load(tmp_path / "m.pumice")):
        assert_matches([each(x) for x in calls], want)
    assert program.report().weight_bytes < 1.1 * 4 * 65 * 64
    assert program.methods == ("forward",)


def test_an_ordinary_model_is_traced_once(monkeypatch):
    traces = []
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: traces.append(a) or export(*a, **k))
    model = nn.Sequential(nn.Conv1d(2, 4, 3, 2, 1), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool1d(1))
    check(model, torch.randn(2, 2, 9), more_inputs=[(torch.randn(1, 2, 1),)], dynamic_shapes=({0: N, 2: Dim.AUTO},))
    assert len(traces) == 1


@pytest.mark.parametrize("dims", [{0: N}, [Dim.DYNAMIC, Dim.STATIC], {0: Dim.AUTO, 1: Dim.AUTO}])
def test_an_example_of_batch_1(dims):
    check(nn.Linear(1, 3), torch.randn(1, 1), more_inputs=[(torch.randn(5, 1),)], dynamic_shapes=(dims,))


def test_examples_of_1_with_derived_sizes_in_a_collection():
    x, y, shapes = torch.randn(2), torch.randn(1), ShapesCollection()
    shapes[x], shapes[y] = {0: 2 * M}, {0: M}
    program = pumice.compile(as_module(lambda x, y: x.view(-1, 2).sum(1) + y), (x, y), dynamic_shapes=shapes)
    assert_matches(program(torch.ones(8), torch.ones(4)), torch.full((4,), 3.0))


def test_an_automatic_size_of_1_that_broadcasts_stays_1():
    check(lambda x, y: x + y, torch.randn(3, 4), torch.randn(1, 4), dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO}))


GUARDS = {  # Each is traced at (8, 6).
    "parity": lambda a, b: a % 2 == 0,
    "product": lambda a, b: a * b > 30,
    "unequal": lambda a, b: a != b,
    "one less": lambda a, b: a - 1 != 1,
    "either": lambda a, b: (a > 7) | (b < 3),
    "float": lambda a, b: a * 0.1 > 0.6,  # Which 6 is, once rounded.
    "root": lambda a, b: torch.sym_sqrt(a) > 2.5,
    "ratio": lambda a, b: a / b >= 1.25,
}
QUICK = ("parity", "one less", "either", "float", "ratio")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        pytest.param(name, form, marks=[] if form == "file" and name in QUICK else [pytest.mark.slow])
        for name, form in itertools.product(GUARDS, ("live", "file", "strict file"))
    ],
)
def test_exactly_the_sizes_that_a_guard_allows_are_taken(name, form):
    guard = GUARDS[name]
    model = as_module(lambda x, y: x.sum() + y.sum() + (100 if guard(x.shape[0], y.shape[0]) else 0))
    dims = (({0: Dim.AUTO}, {0: Dim.AUTO}),)
    exported = export(model, (torch.ones(8), torch.ones(6)), dynamic_shapes=dims, strict="strict" in form)
    program = pumice.compile(through_a_file(exported) if "file" in form else exported)
    for a, b in itertools.product((2, 5, 6, 7, 10), (2, 4, 6, 8)):
        if guard(a, b):
            assert program(torch.ones(a), torch.ones(b)) == a + b + 100
        else:
            with pytest.raises(pumice.InputError):
                program(torch.ones(a), torch.ones(b))
