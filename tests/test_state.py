"""What a model changes as it runs: the program changes it too, or says that it does not."""

import collections
import copy
import pickle
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import export

import pumice
from tests.support import as_module, assert_matches, check
from tests.test_sizes import through_a_file


class Holder(nn.Module):
    """Runs a line of code on everything that a module can hold."""

    def __init__(self, code):
        super().__init__()
        self.code = code
        self.register_buffer("unset", None)
        self.a, self.grid = nn.Buffer(torch.arange(3.0)), nn.Buffer(torch.arange(21.0).view(3, 7))
        self.counts, self.weight = nn.Buffer(torch.zeros(3, dtype=torch.int32)), nn.Parameter(torch.ones(3))
        self.inner = nn.Module()
        self.inner.b = self.tied = nn.Buffer(torch.ones(3))
        self.inner.c = nn.Buffer(torch.ones(3))
        self.loose, self.step, self.pair = torch.ones(3), torch.tensor(0), (torch.zeros(3), torch.ones(3))
        self.queue = collections.deque([torch.ones(3), torch.zeros(3)], maxlen=2)
        self.cache = types.SimpleNamespace(keys={"k": torch.ones(3)}, length=0)
        self.position, self.history, self.last, self.array = 0, [], None, np.zeros(3)

    def forward(self, x):
        exec(compile(self.code, __file__, "exec"), names := {"m": self, "x": x, "torch": torch})
        return names["y"]


def contents(module):
    return repr(vars(module)), repr(vars(module.inner))


FOLLOWED = [
    "m.loose = m.loose + x; m.step += 1; y = m.loose * m.step",
    "m.loose[0] += x[1]; m.cache.keys['k'] = m.cache.keys['k'] * 2 + x; y = m.loose + m.cache.keys['k']",
    "m.pair = (m.pair[1] + x, m.pair[0]); m.queue.append(m.queue[0] + x); y = m.pair[0] * m.queue[0]",
    "old = m.a.data; m.a.data = m.a + x; m.weight.data *= x; y = old * m.a + m.weight",
    "m.loose.data = m.loose + x; x.data = x * 2; y = m.loose + x",
    "y = x * 2; y.data = y.data.clamp(max=3); m.loose = y",
    "y = m.a; m.a, m.inner.c = m.inner.c + x, m.a",
    "m.tied.add_(x); y = m.inner.b * 1",
    "m.grid.copy_(x[:, None]); m.counts.copy_(x * 3); m.a.copy_(x.sum()); y = m.grid, m.counts / 2, m.a.cumsum(0)",
    "x.copy_(m.step); y = x + 1",
    "m.grid.unfold(1, 2, 2).mul_(2); x.unfold(0, 2, 2).neg_(); y = m.grid * 1",
    "m.grid.unfold(1, 1, 3).add_(x[:, None]); m.grid[1, 1:].unfold(0, 2, 3)[1].zero_(); y = m.grid * 1",
    "y = m.grid * x[0]\nwith torch.no_grad(): y.unfold(1, 3, 3).add_(x)",
    "m.grid.diagonal(1).add_(x); m.a.expand(2, 3)[1].mul_(x); m.grid.as_strided((2, 3), (3, 2)).neg_(); y = m.grid + 1",
]


@pytest.mark.parametrize("code", FOLLOWED)
@pytest.mark.filterwarnings("error:.*(changes|assigned)")
def test_changes_that_the_program_follows(code):
    model = Holder(code).eval()
    eager, before = copy.deepcopy(model), contents(model)
    program = pumice.compile(model, (torch.ones(3),), fallback="error")
    assert contents(model) == before
    for x in torch.rand(3, 3) + 1:
        ours, theirs = x.clone(), x.clone()
        with torch.no_grad():
            assert_matches((program(ours), ours), (eager(theirs), theirs))


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("m.position += 1; m.history.append(x); m.cache.length += 1; y = x * 2", "position, .*cache.length, .*history"),
        ("y = m.last = x * 2 if m.last is None else m.last + x; m.new = 1", "self.last, self.new"),
        ("m.a = torch.cat([m.a, x]); m.array += 1; y = m.a * 1", "self.array, self.a "),
        ("m.step = torch.tensor(int(m.step) + 1); y = x * m.step", "self.step"),
        ("m.tied = m.tied + x; y = m.tied * m.inner.b", "self.tied"),
    ],
)
def test_other_changes_are_named_and_undone(code, named):
    model, x = Holder(code).eval(), torch.rand(3)
    before = contents(model)
    with pytest.warns(pumice.PumiceWarning, match=f"Holder changes .*{named}"):
        program = pumice.compile(model, (x,))
    assert contents(model) == before
    assert_matches(program(x), model(x))


@pytest.mark.parametrize(
    "code",
    ["m.a.unfold(0, 2, 1).mul_(2)", "m.grid.as_strided((3, 3), (1, 1))[1].add_(x)", "m.a.expand(2, 3).fill_(2)"],
)
def test_a_write_through_overlapping_elements_is_refused(code):
    with pytest.raises(pumice.LoweringError, match=r"writes through aten\..* whose elements overlap"):
        pumice.compile(Holder(f"{code}; y = x * 2").eval(), (torch.ones(3),))


def test_changes_outside_the_module_are_named():
    count = 0

    class Model(nn.Module):
        total = 0

        def forward(self, x):
            nonlocal count
            count += 1
            Model.total += 2
            return x * count

    with pytest.warns(pumice.PumiceWarning, match="changes Model.total, count as"):
        pumice.compile(Model().eval(), (torch.ones(2),))


def test_a_module_that_fails_to_export_is_left_as_it_was():
    model = Holder("m.loose += 1; m.history.append(1); m.position = 4; y = x @ m.weight[:2]").eval()
    before = contents(model)
    with pytest.raises(pumice.LoweringError, match="could not capture Holder"):
        pumice.compile(model, (torch.ones(3),))
    assert contents(model) == before
    pickle.dumps(model)  # No hook is left on it.


def test_layers_that_recompute_their_weights_give_no_warning():
    with warnings.catch_warnings(action="ignore"):
        model = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)), nn.GRU(3, 3))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(changes|assigned)")
        check(model, torch.randn(2, 3))


def test_a_buffer_that_is_a_view_of_state_is_refused():
    model = Holder("m.grid.add_(1); y = m.row * 1").eval()
    model.row = nn.Buffer(model.grid[1])
    with pytest.raises(pumice.LoweringError, match=r"row shares memory with grid|could not decompose"):
        pumice.compile(model, (torch.ones(3),))


class Measuring(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * len(x)  # Python's own len() would fix the size.


def test_a_module_that_only_a_strict_export_takes():
    calls = [(torch.randn(n),) for n in (7, 1)]
    with pytest.warns(pumice.PumiceWarning, match="changes self.calls"):
        check(Measuring(), torch.randn(4), more_inputs=calls, dynamic_shapes=({0: torch.export.Dim("n")},))


def reshaped_and_changed(x):
    y = x * 2
    y.flatten().add_(1)
    return y


STRIDES = {  # The model, and whether its input's strides change what it does.
    "contiguous": (lambda x: x.contiguous().add_(1) * 1, True),
    "an intermediate": (reshaped_and_changed, True),
    "as_strided": (lambda x: x.as_strided((3,), (2,)) * 1, True),
    "nothing shows": (lambda x: (x * 2).contiguous().flatten().add_(1), False),
    "always a view": (lambda x: x.reshape(3, 2, 2).add_(1) * 1, False),
}


@pytest.mark.parametrize("name", STRIDES)
def test_an_input_needs_the_strides_of_its_example_only_where_they_matter(name):
    model, matter = STRIDES[name]
    other = torch.randn(4, 3).T
    program = check(model, torch.randn(3, 4), more_inputs=[] if matter else [(other,)])
    for given in (other, other.numpy()) if matter else ():
        with pytest.raises(pumice.InputError, match=r"has strides \(1, 3\), but .* compiled for \(4, 1\)"):
            program(given)


def test_an_example_that_was_copied_does_not_stand_for_one_that_would_be_changed():
    program = check(as_module(STRIDES["contiguous"][0]), torch.randn(4, 3).T)
    with pytest.raises(pumice.InputError, match="has strides"):
        program(torch.randn(3, 4))


class Account(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.balance, self.rate, self.paying = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.tensor(rate)), True

    def forward(self, x):
        return (self.balance.add_(x) if self.paying else self.balance) * self.rate


@pytest.mark.parametrize(
    ("other", "load", "shared"),
    [
        (lambda x: x, lambda x: x, True),
        (lambda x: x, through_a_file, True),
        (copy.deepcopy, lambda x: x, False),
        (lambda _: Account(3.0), through_a_file, False),
    ],
    ids=["one module", "its files", "a copy", "another's file"],
)
def test_methods_share_only_the_buffers_of_one_module(other, load, shared):
    first, x = Account(2.0), torch.ones(2)
    pay, second = load(export(first, (x,))), other(first)
    second.paying = False
    with warnings.catch_warnings(record=True, action="always") as warned:
        program = pumice.compile({"pay": pay, "look": load(export(second, (x,)))})
    program.method("pay")(x)
    assert program.method("look")(x).tolist() == [2 * shared] * 2
    assert any("each keep their own balance" in str(x.message) for x in warned) != shared
