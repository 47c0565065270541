"""One entry in one dtype: export, compile, run, compare."""

import contextlib
import dataclasses
import io
import time
import traceback
import warnings
from pathlib import Path

import torch

import pumice
from conformance import gradients, judging, pool, samples
from conformance.results import Result, Verdict
from pumice.vulkan import open_device

_BATCH = 24


def run(job, options, progress=lambda text: None):
    """`options` go to `pumice.compile`. `progress` is told of each step, so that a hang can be placed."""
    start = time.monotonic()
    with warnings.catch_warnings(action="ignore"), torch.set_grad_enabled(job.gradients):
        drawn = samples.draw(job, gradients.Differentiated if job.gradients else samples.Sample)
        judged = gradients.verdicts if job.gradients else _verdicts
        verdicts, compared, counted = [], 0, []
        for first in range(0, len(drawn), _BATCH):
            for sample, verdict, detail in judged(drawn[first : first + _BATCH], job, options, progress):
                verdicts.append((verdict, detail))
                compared += verdict in (Verdict.GPU, Verdict.HOST, Verdict.WRONG) and judging.is_defined(sample)
                counted += [verdict] * (verdict.counts and judging.is_defined(sample))
                if verdict.fails:
                    break
            if verdicts[-1][0].fails:
                break
        nothing = (Verdict.UNDEFINED, "eager PyTorch runs no sample on the CPU")
        verdict, detail = max(verdicts, key=lambda found: found[0].severity, default=nothing)
        if verdict in (Verdict.GPU, Verdict.HOST) and not compared:
            verdict, detail = Verdict.UNDEFINED, f"random or uninitialized; runs on the {verdict}"
    shares = {"on_gpu": counted.count(Verdict.GPU), "counted": len(counted)}
    return Result(job, verdict, detail, compared, seconds=round(time.monotonic() - start, 2), **shares)


def _verdicts(chosen, job, options, progress):
    """Each sample with its verdict and the reason. A batch that fails as a whole is halved to find the culprit."""
    progress(f"samples {[sample.number for sample in chosen]}" if len(chosen) > 1 else str(chosen[0]))
    batch = samples.Batch(chosen).eval()
    exported = None
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # A failing export prints its graph.
            exported = torch.export.export(
                batch, batch.inputs(), dynamic_shapes=batch.open_sizes() if job.dynamic else None
            )
        program = pumice.compile(exported, **options)
        (arguments,) = batch.inputs()
        results = program(arguments)
    except Exception as error:
        if len(chosen) == 1:
            yield chosen[0], *_blame(chosen[0], exported, error)
            return
        size = 1 if exported is None else (len(chosen) + 1) // 2
        for first in range(0, len(chosen), size):
            yield from _verdicts(chosen[first : first + size], job, options, progress)
        return
    on_host = "; ".join(dict.fromkeys(f"{call.op} {call.reason}" for call in program.report().host_ops))
    for number, sample in enumerate(chosen):
        if (fault := judging.fault(sample, results[number], arguments[number])) is None:
            yield sample, Verdict.HOST if on_host else Verdict.GPU, on_host
        elif _export_is_faithful(exported, batch, number):
            yield sample, Verdict.WRONG, f"{sample}: {fault}"
        else:
            yield sample, Verdict.UNEXPORTABLE, "the exported program differs from eager in PyTorch itself"


def _export_is_faithful(exported, batch, number):
    (arguments,) = batch.inputs()
    try:
        results = exported.module()(arguments)
    except Exception:
        return len(batch.samples) > 1  # The fault may be another sample's, so this one is not excused.
    return judging.fault(batch.samples[number], results[number], arguments[number]) is None


def _blame(sample, exported, error):
    message = " ".join(str(error).split())[:300]
    if exported is None or not _export_is_faithful(exported, samples.Batch([sample]), 0):
        return Verdict.UNEXPORTABLE, f"{type(error).__name__}: {message[:120]}"
    if isinstance(error, pumice.LoweringError) and "bug in Pumice" not in str(error):
        return Verdict.REFUSED, message
    frames = traceback.extract_tb(error.__traceback__)
    place = [frame for frame in frames if "pumice" in Path(frame.filename).parts][-2:]
    where = ", ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in place)
    return Verdict.CRASHED, f"{sample}: {type(error).__name__} at {where}: {message}"


def results_of(jobs, options, **limits):
    """Each job's result, from the pool's workers."""

    def on_this_machine(job, report):
        machine = f"{open_device(options.get('device')).target.name}, PyTorch {torch.__version__.partition('+')[0]}"
        return dataclasses.replace(run(job, options, report), machine=machine)

    return pool.results_of(jobs, on_this_machine, lambda job, reason: Result(job, Verdict.CRASHED, reason), **limits)
