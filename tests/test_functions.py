"""Compiling what is callable but no module."""

import functools

import pytest
import torch
from torch import nn

import pumice
from tests.support import assert_matches

GAIN, LAYER = torch.tensor([1.0, 2, 3, 4]), nn.Linear(4, 4).eval()


def amplified(x):
    return x * GAIN


@torch.no_grad()
def of_globals(x):
    return amplified(LAYER(x))


def closing_over():
    weight, layers = nn.Parameter(torch.randn(4)), [nn.Linear(4, 4, bias=False).eval()]
    return lambda x: (layers[0](x) * weight, weight)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift = nn.Linear(4, 4, bias=False), nn.Parameter(torch.randn(4))

    def encode(self, x):
        return self.layer(x) + self.shift


class Pipeline:
    def __init__(self):
        self.model = nn.Linear(4, 4, bias=False).eval()

    def __call__(self, x):
        return self.model(x)


FUNCTIONS = {  # With the names of their weights.
    "builtin": (torch.tanh, []),
    "globals": (of_globals, ["GAIN", "LAYER.bias", "LAYER.weight"]),
    "closure": (closing_over(), ["layers.0.weight", "weight"]),
    "default": (lambda x, gain=GAIN: x * gain, ["gain"]),
    "partial": (functools.partial(lambda a, x, *, b: a * x + b, GAIN, b=GAIN + 1), ["a", "b"]),
    "module's method": (Coder().eval().encode, ["layer.weight", "shift"]),
    "object": (Pipeline(), ["self.model.weight"]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.filterwarnings("error:.*(gradient|training|changes):UserWarning")
def test_a_function_is_compiled_verified_and_saved(name, tmp_path):
    (function, weights), x = FUNCTIONS[name], torch.randn(3, 4)
    program = pumice.compile(function, (x,), fallback="error")
    program.save(tmp_path / "f.pumice")
    for each in (program, pumice.load(tmp_path / "f.pumice")):
        assert_matches(each(x), function(x))
    assert program.verify(x)
    assert sorted(program.load_state_dict({}, strict=False).missing_keys) == weights


def test_its_tensors_are_weights_and_its_arguments_have_names():
    gain = torch.full((4,), 2.0)
    program = pumice.compile(lambda x, power=1: (x * gain) ** power, (GAIN,))
    gain.zero_()
    assert_matches(program(x=GAIN, power=1), GAIN * 2)
    program.load_state_dict({"gain": torch.full((4,), 3.0)})
    assert_matches(program(GAIN), GAIN * 3)


def test_what_it_changes_is_state_or_is_reported_and_is_left_as_it_was():
    total, last, calls = torch.zeros(4), torch.zeros(4), 0

    def step(x):
        nonlocal last, calls
        previous, last, calls = last, x * 1, calls + 1
        return total.add_(x) + previous

    with pytest.warns(pumice.PumiceWarning, match=r"step changes (self\.)?calls as it runs"):
        program = pumice.compile(step, (GAIN,))
    assert_matches([program(GAIN), program(GAIN)], [GAIN, 3 * GAIN])
    assert_matches((total, last, calls), (torch.zeros(4), torch.zeros(4), 0))


def test_messages_name_the_function_and_its_line():
    dropout = nn.Dropout()

    def positives(x):
        return torch.linalg.eigvals(x.diag())

    line = positives.__code__.co_firstlineno + 1
    with pytest.raises(pumice.LoweringError, match=f"aten.linalg_eig.* at test_functions.py:{line} "):
        pumice.compile(positives, (GAIN,), fallback="error")
    with pytest.raises(pumice.LoweringError, match=r"pumice.compile\(positives, \(x,\)\)"):
        pumice.compile(positives)
    with pytest.raises(pumice.LoweringError, match="could not capture <lambda>"):
        pumice.compile(lambda x: x if x.sum() > 0 else -x, (GAIN,))
    with pytest.raises(pumice.LoweringError, match="derivatives with torch.func"):
        pumice.compile(lambda x: x - torch.func.grad(lambda y: y.sin().sum())(x), (GAIN,))
    with pytest.warns(pumice.PumiceWarning, match="A module that <lambda> uses is in training mode"):
        pumice.compile(lambda x: dropout(x) + 1, (GAIN,))
