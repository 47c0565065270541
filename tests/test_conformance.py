"""A seeded slice of `python -m conformance`, and proof that its judge can fail."""

import random
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
import torch

from conformance import judging, page, results, samples, trial
from conformance.results import Job, Result, Verdict

hypothesis.settings.load_profile("default")  # Importing OpInfo chose PyTorch's own, for every test.

_random = random.Random(0)
SLICE = [
    Job(entry, dtype, samples=2)
    for dtype, count in {"float32": 24, "int64": 6, "uint8": 6, "bool": 4, "float16": 4}.items()
    for entry in _random.sample([name for name in sorted(samples.ENTRIES) if samples.supports(name, dtype)], count)
]


@pytest.mark.parametrize("job", SLICE, ids=lambda job: f"{job.entry}-{job.dtype}")
def test_slice(job):
    result = trial.run(job, {})
    assert not result.verdict.fails, result


@pytest.mark.parametrize(
    ("entry", "options", "verdict"),
    [
        ("sin", {}, Verdict.GPU),
        ("sin", {"host_ops": ["aten.sin"]}, Verdict.HOST),
        ("linalg.eig", {"fallback": "error"}, Verdict.REFUSED),
        ("mm", {"precision": "fp16"}, Verdict.WRONG),
        ("randn_like", {}, Verdict.UNDEFINED),
    ],
)
def test_verdicts(entry, options, verdict):
    assert trial.run(Job(entry, "float32", samples=3), options).verdict is verdict


@pytest.mark.parametrize(
    ("options", "verdict"),
    [({}, Verdict.GPU), pytest.param({"precision": "bf16"}, Verdict.WRONG, marks=pytest.mark.slow)],
)
def test_verdicts_on_gradients(options, verdict):
    assert trial.run(Job("mm", "float32", samples=3, gradients=True), options).verdict is verdict


@pytest.mark.parametrize(
    ("entry", "dtype", "spoil"),
    [
        ("exp", "float32", lambda y: [y[0] * 1.0001]),
        ("exp", "float32", lambda y: [y[0].double()]),
        ("exp", "float32", lambda y: [y[0] * torch.nan]),
        ("neg", "int64", lambda y: [y[0] + 1]),
        ("sort", "bool", lambda y: [y[0], y[1] * 0]),
    ],
)
def test_the_judge_notices(entry, dtype, spoil):
    sample = max(samples.draw(Job(entry, dtype, samples=4)), key=lambda sample: sample.leaves[0].numel())
    right, arguments, _ = sample.eager
    assert judging.fault(sample, right, arguments) is None
    assert judging.fault(sample, spoil(right), arguments)


def test_the_page_counts_other_runs_apart():
    def run(verdict, machine, **job):
        return [Result(Job("abs", "float32", **job), verdict, compared=1, machine=f"{machine}, PyTorch")]

    whole = [*run(Verdict.GPU, "one"), Result(Job("neg", "float32"), Verdict.GPU)]
    text = page.page(whole, [run(Verdict.HOST, "two"), run(Verdict.GPU, "one", dynamic=True)])
    first, rest = text.split("## On two")
    second, third = rest.split("## With dynamic sizes")
    assert ["**100.0%**" in part for part in (first, second, third)] == [True, False, True]
    assert "This run lacks `neg`." in second


@pytest.mark.slow
def test_a_worker_that_is_killed_costs_one_entry_and_the_run_resumes(tmp_path):
    def run(*options):
        command = [sys.executable, "-m", "conformance", "neg", "abs", "--dtypes", "int64", "--samples", "1", *options]
        done = subprocess.run([*command, "--results", tmp_path / "results"], cwd=Path(__file__).parents[1], check=False)
        return done.returncode, [result.verdict for result in results.read(tmp_path / "results").values()]

    assert run("--seconds", "0") == (1, [Verdict.CRASHED] * 2)
    assert run("--resume", "--retry", "crashed", "--page", tmp_path / "page.md") == (0, [Verdict.GPU] * 2)
    assert "`abs`, `neg`" in (tmp_path / "page.md").read_text()
