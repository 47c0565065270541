"""A program takes any call that the model's signature takes."""

import warnings

import pytest
import torch
from torch import nn

import pumice
from pumice.errors import InputError
from tests.support import assert_matches

A, B = torch.tensor([5.0, 7.0]), torch.tensor([1.0, 2.0])


class Model(nn.Module):
    def forward(self, a, b, mask=None, scale=1.0, *, dims=(0,)):
        y = (a - b).flip(dims) * scale
        return y if mask is None else y * mask


@pytest.fixture(scope="module", params=[(A, B), {"b": B, "a": A}], ids=["positional", "keywords"])
def programs(request, tmp_path_factory):
    program, path = pumice.compile(Model().eval(), request.param), tmp_path_factory.mktemp("saved") / "m.pumice"
    program.save(path)
    return program, pumice.load(path)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((A, B), {}),
        ((A,), {"b": B}),
        ((), {"b": B, "a": A}),
        ((A, B, None), {}),
        ((A, B, None, 1), {}),
        ((A, B), {"scale": 1.0, "mask": None, "dims": (0,)}),
    ],
)
def test_calls_that_mean_the_same(programs, args, kwargs):
    for program in programs:
        assert_matches(program(*args, **kwargs), Model()(*args, **kwargs))
    assert programs[0].verify(*args, **kwargs)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((A, B, B), {}, "'mask' was fixed at None .* but is a Tensor. Compile it again with that among"),
        ((A, B), {"scale": 2.0}, "'scale' was fixed at 1.0"),
        ((A, B, None, 1.0, (0,)), {}, "5 positional arguments"),
        ((A, B), {"bias": B}, "'bias', which it was not compiled with"),
    ],
)
def test_calls_that_do_not(programs, args, kwargs, message):
    for program in programs:
        with pytest.raises(InputError, match=message):
            program(*args, **kwargs)


def test_a_constant_that_is_left_out_is_not_silently_taken_for_its_default():
    program = pumice.compile(Model().eval(), {"a": A, "b": B, "scale": 3.0, "mask": None})
    with pytest.warns(pumice.PumiceWarning, match="'scale' was left out"):
        assert_matches(program(A, B), Model()(A, B, scale=3.0))
    with warnings.catch_warnings(action="error"):
        program(A, B)


def test_keywords_of_an_exported_program_have_no_position():
    program = pumice.compile(torch.export.export(Model(), (), {"b": B, "a": A}))
    with pytest.raises(InputError, match="takes b, a only by name"):
        program(A, B)
