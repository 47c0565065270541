"""Tuning picks the fastest candidate that is right, and remembers it."""

import dataclasses
import json

import pytest
import torch
from torch.nn import functional as F

import pumice
from pumice.errors import PumiceWarning
from pumice.kernels.matmul import kernel as matmul
from pumice.kernels.matmul.tiling import Tiling
from pumice.tuning import search
from pumice.tuning.trial import Trial
from pumice.vulkan import open_device
from pumice.vulkan.pipelines import Pipeline
from pumice.vulkan.statistics import Statistics
from tests.support import as_module, check

X = torch.randn(6, 40, generator=torch.Generator().manual_seed(0))


def norm(x):
    return F.layer_norm(x, (40,))


@pytest.fixture(autouse=True)
def three_candidates(monkeypatch, tmp_path):
    every = search.candidates
    monkeypatch.setattr(search, "candidates", lambda node, target: list(every(node, target))[:3])
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PUMICE_DEBUG", str(tmp_path / "debug"))


def records(folder):
    (path,) = folder.glob("debug/*tuning.json")
    return json.loads(path.read_text())


def test_every_candidate_is_timed_on_the_device(tmp_path):
    rows = {0: torch.export.Dim("rows", max=9)}
    check(lambda x: norm(x @ x.new_ones(40, 40).tril()), X, dynamic_shapes=(rows,), tune=True, atol=1e-4)
    times = [time for record in records(tmp_path) for time in record["microseconds"].values()]
    assert len(times) >= 3
    assert all(time > 0 for time in times)


def test_the_winner_is_used_and_remembered(monkeypatch):
    default = check(norm, X).plan.kernels
    monkeypatch.setattr(Trial, "seconds", lambda _: [2.0, 3.0, 1.0])
    winner = check(norm, X, tune=True).plan.kernels
    monkeypatch.delattr(Trial, "seconds")
    assert check(norm, X, tune=True).plan.kernels == winner != default


def test_a_faster_candidate_with_other_results_loses(monkeypatch, tmp_path):
    right = search.generate

    def generate(node, target, choice):
        launch = right(node, target, choice)
        broken = choice == search.candidates(node, target)[2]
        return dataclasses.replace(launch, source=launch.source.replace(">= GROUPS", ">= 0")) if broken else launch

    monkeypatch.setattr(search, "generate", generate)
    monkeypatch.setattr(Trial, "seconds", lambda _: [3.0, 2.0, 1.0])
    check(norm, X, tune=True)
    (record,) = records(tmp_path)
    assert record["winner"] == list(record["microseconds"])[1]
    assert list(record["microseconds"].values())[2] == "other results"


@pytest.mark.parametrize("spills", [0, 5])
def test_leaner_tilings_are_tried_when_the_default_spills(monkeypatch, tmp_path, spills):
    tilings = {
        255: [Tiling("scalar", 32, 32, 16, 8, 8, stages=x) for x in (1, 2)],
        191: [Tiling("scalar", 16, 32, 16, 8, 8)],
    }
    monkeypatch.setattr(matmul, "ranked", lambda _, target: tilings[target.registers])
    monkeypatch.setattr(Pipeline, "statistics", Statistics(200, spills, None))
    monkeypatch.setattr(Trial, "seconds", lambda trial: [3.0, 2.0, 1.0][: len(trial._launches)])
    target = dataclasses.replace(open_device().target, registers=255)
    winner = check(F.linear, X, X, tune=True, targets=[target]).plan.kernels
    (record,) = records(tmp_path)
    assert record["winner"] == repr(tilings[191][0] if spills else tilings[255][1])
    assert record["statistics"][record["winner"]]["spills"] == spills
    monkeypatch.delattr(Trial, "seconds")
    assert check(F.linear, X, X, tune=True, targets=[target]).plan.kernels == winner


def test_kernels_keep_their_defaults_when_time_runs_out(monkeypatch):
    monkeypatch.setenv("PUMICE_TUNE_SECONDS", "0")
    with pytest.warns(PumiceWarning, match="1 kernels left"):
        assert check(norm, X, tune=True).plan.kernels == check(norm, X).plan.kernels


def test_a_bad_budget_is_named(monkeypatch):
    monkeypatch.setenv("PUMICE_TUNE_SECONDS", "soon")
    with pytest.raises(pumice.LoweringError, match="PUMICE_TUNE_SECONDS is 'soon'"):
        pumice.compile(as_module(norm), (X,), tune=True)


def test_another_device_is_not_timed_on_this_one():
    target = dataclasses.replace(open_device().target, name="Another GPU")
    with pytest.warns(PumiceWarning, match="Another GPU cannot be timed"):
        check(norm, X, tune=True, targets=[target])
