"""`pumice inspect`."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from pumice.cli import page
from pumice.cli import parameters as p
from pumice.cli.dataflow import dataflow
from pumice.cli.models import bundle_of, check_output, require_torch, sizes_for, write
from pumice.cli.summary import PlanSummary, render, summarize
from pumice.cli.text import counted, plain, show
from pumice.cli.trace import TracedTimes, read_trace
from pumice.errors import InputError
from pumice.plan.foreign import FileKind, kind_of
from pumice.plan.model import Bundle, Plan
from pumice.plan.streams import gathered

if TYPE_CHECKING:
    from pumice.frontend.pte import Description


def inspect(
    model: p.Model,
    as_json: p.Json = False,
    kernel: Annotated[str | None, Option(help="Print the Slang of the kernel with this number or name.")] = None,
    html: Annotated[Path | None, Option(help="Write a page that draws the fused graph.")] = None,
    profile: Annotated[Path | None, Option(help="Colour the page by a trace from `pumice profile`.")] = None,
    plan: Annotated[int | None, Option(min=0, help="Which plan, of a file with several targets.")] = None,
    size: p.Sizes = None,
    device: p.Device = None,
    precision: p.Precision = None,
    quantize: p.Quantize = None,
    storage: p.Storage = None,
    target: p.Targets = None,
) -> None:
    """Show a program's methods, inputs, memory, kernels, host operators and device needs."""
    if profile and not html:
        raise InputError("--profile colours the page that --html writes. Give both.")
    check_output(html, [model, *filter(None, [profile])])
    traced = read_trace(profile) if profile else None
    original = _describe_pte(model) if kind_of(model) is FileKind.PTE else None
    if original and not (as_json or kernel):
        show(*_render_pte(original), "")  # First, since it helps most when the file does not compile.
    bundle = bundle_of(model, device, p.given(precision=precision, quantize=quantize, storage=storage, targets=target))
    if plan is not None and plan >= len(bundle.plans):
        raise InputError(f"There is no plan {plan}: {model} has {counted(len(bundle.plans), 'plan')}, numbered from 0.")
    plans = bundle.plans if plan is None else bundle.plans[plan : plan + 1]
    if kernel is not None:
        show(_source(bundle, plans[0], kernel))
        return
    sizes = [sizes_for(each.methods, size or ()) for each in plans]
    summaries = list(map(summarize, plans, sizes))
    if html:
        write(html, _page(model.name, plans[0], sizes[0], summaries[0], traced))
    if as_json:
        about = {"plans": list(map(dataclasses.asdict, summaries))}
        print(json.dumps(about | ({"executorch": dataclasses.asdict(original)} if original else {}), indent=2))
    else:
        show(*[part for summary in summaries for part in ("", *render(summary))][1:])


def _source(bundle: Bundle, plan: Plan, wanted: str) -> str:
    for number, kernel in enumerate(plan.kernels):
        if wanted in (str(number), kernel.name):
            return gathered(bundle.blobs[kernel.source]).tobytes().decode(errors="replace")
    raise InputError(
        f"There is no kernel {wanted!r}. Give a name or a number from the table that `pumice inspect` prints."
    )


def _page(
    title: str, plan: Plan, sizes: Sequence[Mapping[str, int]], summary: PlanSummary, traced: TracedTimes | None
) -> str:
    if traced and not traced.fits(plan):
        raise InputError(
            "The trace is of another program. Make one of this one with `pumice profile MODEL --trace FILE`."
        )
    figures = []
    for method, its_sizes in zip(plan.methods, sizes, strict=True):
        timed = traced if traced and traced.method == method.name else None
        steps = dataflow(plan, method, {**its_sizes, **(timed.sizes if timed else {})})
        figures.append(page.figure(method.name, steps, timed.times if timed else {}))
    return page.page(title, plain(*render(summary)), figures)


def _describe_pte(path: Path) -> "Description":
    require_torch(f"Reading {path}")
    from pumice.frontend import pte

    return pte.describe(path)


def _render_pte(description: "Description") -> Iterator[str]:
    for method in description.methods:
        blobs, calls = counted(method.blobs, "blob"), counted(method.host_calls, "host call")
        yield f"In ExecuTorch, {method.name} is {blobs} and {calls}:"
        for step in method.steps:
            names = ", ".join(list(dict.fromkeys(step.operators))[:6])
            more = f" ({len(step.operators)} operators)" if len(step.operators) > 1 else ""
            yield f"  {step.backend or 'host':14} {names}{', ...' if len(set(step.operators)) > 6 else ''}{more}"
