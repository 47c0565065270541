"""Compiled programs on disk: what is served from there, what never is, and how large the cache may grow."""

import collections
import os
import time

import pytest
import torch
from torch import nn
from torch.export import Dim

import pumice
from pumice import cache, compiler
from pumice.compilations import keys
from tests.support import as_module, assert_matches, check, run_python

X = torch.linspace(-1, 1, 32).view(4, 8)


@pytest.fixture
def misses(monkeypatch, tmp_path):
    """Grows by one for each compilation that is not served from a new cache of programs."""
    made, compilation = [], compiler._Compilation
    monkeypatch.setattr(compiler, "_Compilation", lambda *given: made.append(1) or compilation(*given))
    monkeypatch.delenv("PUMICE_CHECK_PASSES", raising=False)
    monkeypatch.delenv("PUMICE_CACHE_PROGRAMS", raising=False)
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path / "cache"))
    return made


def saved(program, path):
    program.save(path)
    return path.read_bytes()


Pair = collections.namedtuple("Pair", ["mean", "total"])


class Everything(nn.Module):
    """Folded weights, a constant, state, a variant, an operator on the host, and a class among its results."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 8))
        self.total, self.table = nn.Buffer(torch.randn(8)), torch.arange(8.0).exp()

    def forward(self, x):
        y = self.layers(x) / self.table
        return Pair(
            y[:2].mean(0), self.total.add_(y.sum(0)) + torch.linalg.svdvals(self.layers[0].weight + x[:1]).sum()
        )


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"precision": "fp16", "quantize": "int8", "atol": 0.3}, marks=pytest.mark.slow)]
)
def test_a_hit_is_the_same_program_and_serves_other_weights(misses, tmp_path, options):
    options |= {"dynamic_shapes": ({0: Dim("n", min=1)},), "fallback": "host", "more_inputs": [(X[:1],)]}
    model, programs = Everything(), []
    for each in (model, model, Everything()):
        with pytest.warns(pumice.PumiceWarning, match="svd.* runs on the host"):
            programs.append(check(each, X, **options))
    assert len(misses) == 1
    assert (
        saved(programs[0], tmp_path / "a") == saved(programs[1], tmp_path / "b") != saved(programs[2], tmp_path / "c")
    )
    assert type(programs[1](X)) is Pair
    programs[2].load_state_dict(model.state_dict())
    programs[1].reset()
    assert_matches(programs[2](X), programs[1](X))


def scaled(factor):
    return lambda x: x * factor


def shifted(value):
    table = torch.full((8,), value).cumsum(0)
    return lambda x: x + table


DIFFERENT = {  # Two calls of `check`, as a model, an example and options.
    "number": ((scaled(2.0), X, {}), (scaled(2.5), X, {})),
    "sign of zero": ((scaled(0.0), X, {}), (scaled(-0.0), X, {})),
    "constant": ((shifted(1.0), X, {}), (shifted(2.0), X, {})),
    "shape": ((torch.sin, X, {}), (torch.sin, X[:3], {})),
    "dtype": ((torch.sin, X, {}), (torch.sin, X.half(), {})),
    "option": ((torch.sin, X, {}), (torch.sin, X, {"precision": "fp16"})),
    "target": ((torch.sin, X, {}), (torch.sin, X, {"targets": ["android"]})),
    "bound": tuple((torch.sin, X, {"dynamic_shapes": ({0: Dim("n", max=most)},)}) for most in (8, 9)),
    "branch": tuple(
        (lambda x, f=f: torch.cond(x.sum() > -1, f, lambda x: x - 1, (x,)), X, {})
        for f in (lambda x: x + 1, lambda x: x + 2)
    ),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_what_differs_is_compiled_again(misses, name):
    for model, x, options in (*DIFFERENT[name], DIFFERENT[name][0]):
        check(model, x, **options)
    assert len(misses) == 2


def test_a_source_line_is_part_of_a_program(misses):
    class First(nn.Module):
        def forward(self, x):
            return x.sin()

    class Second(nn.Module):
        def forward(self, x):
            return x.sin()

    check(First(), X), check(Second(), X)
    assert len(misses) == 2


def test_weights_that_break_an_assumption_get_an_entry_of_their_own(misses):
    for scale in (1, 1e7, 1, 1e7):
        layer = nn.Linear(8, 64, bias=False).eval()
        layer.weight.data *= scale
        program = pumice.compile(layer, (X,), precision="fp16")
        assert_matches(program(X / 1000) / scale, layer(X / 1000).detach() / scale, rtol=0.01, atol=1e-5)
    assert len(misses) == 2


def test_a_hit_draws_a_fresh_seed(misses):
    model = as_module(lambda x: x + torch.rand_like(x))
    first, second = (pumice.compile(model, (X,))(X) for _ in range(2))
    assert len(misses) == 1
    assert not torch.equal(first, second)


def test_torch_compile_is_served(misses):
    from pumice.frontend.dynamo import backend

    for layer in (nn.Linear(8, 8), nn.Linear(8, 8)):
        torch.compiler.reset()
        with torch.no_grad():
            assert_matches(torch.compile(layer, backend=backend, dynamic=True)(X), layer(X))
    assert len(misses) == 1


def test_an_edit_to_pumice_or_a_damaged_entry_is_a_miss(misses, monkeypatch, tmp_path):
    (source := tmp_path / "pass.py").write_text("")
    monkeypatch.setattr(keys, "_PACKAGE", tmp_path)
    for _ in range(2):  # The file is newer than what this process imported.
        check(torch.sin, X)
    assert len(misses) == 2
    for text in ("old", "old", "new"):
        source.write_text(text)
        os.utime(source, (0, 0))
        keys._contents.cache_clear()
        check(torch.sin, X)
    assert len(misses) == 4
    for entry in (tmp_path / "cache/programs").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    check(torch.sin, X)
    assert len(misses) == 5


@pytest.mark.slow
def test_another_process_gets_a_hit(misses):
    code = """
import torch, pumice
from pumice import compiler
usual = compiler._Compilation
compiler._Compilation = lambda *given: print("miss") or usual(*given)
model = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
pumice.compile(model, (torch.ones(2, 5, 16),), dynamic_shapes=({1: torch.export.Dim("n")},))
"""
    assert [run_python(code, PYTHONHASHSEED=seed) for seed in "12"] == ["miss\n", ""]


def test_the_entries_used_longest_ago_make_room(monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PUMICE_CACHE_MEGABYTES", "0.01")
    (tmp_path / "kernels").mkdir()
    (own := tmp_path / "kernels/notes.txt").write_text("mine")
    names = [cache.key(str(number)) for number in range(30)]
    for number, name in enumerate(names):
        cache.write("kernels" if number % 2 else "programs", name, bytes(1000))
        time.sleep(0.005)  # File times are coarse.
        assert cache.read("programs", names[0])
        assert sum(x.stat().st_size for x in tmp_path.glob("*/*") if x != own) <= 10_000
    assert cache.read("kernels", names[-1])
    assert not cache.read("kernels", names[1])
    cache.write("programs", names[2], bytes(10_000))
    assert not cache.read("programs", names[2])
    assert own.exists()
    monkeypatch.setenv("PUMICE_CACHE_MEGABYTES", "2 GB")
    with pytest.raises(pumice.PumiceError, match="PUMICE_CACHE_MEGABYTES is '2 GB'"):
        cache.limit()
