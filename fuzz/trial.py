"""Compiles one drawn program for one kind of target, and judges its calls."""

import dataclasses
import random
import traceback
import warnings
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch.export import Dim

import pumice
from fuzz.programs import copies, draw
from pumice.plan.target import Feature, Limits
from pumice.vulkan import open_device

_LARGE_GPU_CORES = 132
_LEAST_BINDING = 1 << 12
_ROUNDING = {"fp32": 1e-4, "fp16": 1e-2}  # Of the loudest value, for results that are not whole numbers.


class Verdict(StrEnum):
    RIGHT = "right"
    DECLINED = "declined"  # A call at some size got an InputError, and the others were right.
    REFUSED = "refused"  # Compiling raised an error that gave its reason.
    WRONG = "wrong"
    CRASHED = "crashed"

    @property
    def fails(self):
        return self in (Verdict.WRONG, Verdict.CRASHED)


@dataclass(frozen=True)
class Result:
    seed: int
    verdict: Verdict
    detail: str = ""
    setting: str = ""

    def __str__(self):
        return f"seed {self.seed} ({self.setting}) {self.verdict}: {self.detail}"


def _target(kind, binding):
    """Kernels run on the local device whatever it is, so each kind is that device with other traits."""
    target = open_device(None).target
    if kind == "local":
        return target
    target = dataclasses.replace(target, software=False)  # Some passes leave a software driver alone.
    if kind == "phone":
        limits = Limits(buffer_range=binding, groups=256)
        features = target.features & {Feature.FLOAT_CONTROLS}
        return dataclasses.replace(target, features=features, limits=limits, subgroup_size=None, cores=4)
    limits = dataclasses.replace(target.limits, buffer_range=binding) if kind == "cut" else target.limits
    return dataclasses.replace(target, cores=_LARGE_GPU_CORES, limits=limits)


def _options(program, rng):
    kind = rng.choice(program.theme.targets)
    binding = max(1 << (program.largest // rng.choice([1, 2, 2, 3])).bit_length() - 1, _LEAST_BINDING)
    options = {"precision": rng.choice(["fp32", "fp32", "fp16"]), "storage": rng.choice(["buffer"] * 7 + ["texture"])}
    return f"{kind}, {binding} bytes, {', '.join(options.values())}", options | {"targets": [_target(kind, binding)]}


def _difference(program, got, want, precision):
    names = [*program.results, "x0", "x1"]
    for name, a, b in zip(names, got, want, strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{name} is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
        allowed = 0 if getattr(name, "exact", True) else _ROUNDING[precision] * program.loudest
        if off := int((~torch.isclose(a.double(), b.double(), 0, allowed)).sum()):
            return f"{off} of {b.numel()} values of {name} differ"
    return None


def _compiled(program, options, rows, *, exported):
    """The program, and what it must agree with: an exported one holds only the branches that were traced."""
    module, example, shapes = program.module(), tuple(copies(program.calls[0])), rows and ({0: rows},) * 2
    if not exported:
        return pumice.compile(module, example, dynamic_shapes=shapes, fallback="error", **options), module
    try:
        source = torch.export.export(module, example, dynamic_shapes=shapes)
    except Exception as error:
        raise pumice.LoweringError(f"torch.export could not capture it: {error}") from None
    return pumice.compile(source, fallback="error", **options), source.module()


def _judge(program, options, *, exported):
    choices = [None]
    if program.bounds:  # Export refuses a named size if the program assumes anything of it.
        low, high = program.bounds
        choices = [Dim("rows", min=low, max=high), Dim.AUTO(min=low, max=high)]
    for rows in choices:
        try:
            compiled, reference = _compiled(program, options, rows, exported=exported)
            break
        except pumice.LoweringError as error:
            if rows is choices[-1] or "torch.export" not in str(error):
                return Verdict.CRASHED if "bug in Pumice" in str(error) else Verdict.REFUSED, str(error)
    outcome = Verdict.RIGHT, ""
    for number, call in enumerate(program.calls):
        ours, theirs, where = copies(call), copies(call), f"call {number}, with {len(call[0])} rows"
        try:
            got = [*compiled(*ours), *ours]
        except pumice.InputError as error:
            if not number:
                return Verdict.CRASHED, f"its own example is declined: {error}"
            outcome = Verdict.DECLINED, f"{where}: {error}"
            continue
        try:
            want = [*reference(*theirs), *theirs]
        except (AssertionError, RuntimeError, IndexError):  # Then only the model's own result will do.
            return _beyond_export(program, compiled, number, options["precision"]) or outcome
        if difference := _difference(program, got, want, options["precision"]):
            return Verdict.WRONG, f"{where}: {difference}"
    return outcome


def _beyond_export(program, compiled, number, precision):
    compiled.reset()
    ours, theirs = copies(program.calls[number]), copies(program.calls[number])
    difference = _difference(program, [*compiled(*ours), *ours], [*program.module()(*theirs), *theirs], precision)
    return difference and (Verdict.WRONG, f"call {number}, which the exported program refuses: {difference}")


def run(seed):
    program, rng = draw(seed), random.Random(f"options {seed}")
    setting, options = _options(program, rng)
    exported = rng.random() < 0.3
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            verdict, detail = _judge(program, options, exported=exported)
    except Exception:
        verdict, detail = Verdict.CRASHED, traceback.format_exc(-4)
    rows = f"rows from {program.bounds[0]} to {program.bounds[1]}" if program.bounds else "static"
    setting += f", {'exported' if exported else 'module'}, {list(program.calls[0][0].shape)}, {rows}"
    return Result(seed, verdict, f"{detail}\n{program.source()}" if verdict.fails else detail, setting)
