"""The commands about this machine's devices."""

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated

from rich.console import RenderableType
from typer import Argument, Exit, Option

from pumice.cli import parameters as p
from pumice.cli.models import check_output, require_torch, write
from pumice.cli.text import byte_size, counted, plain, show, table
from pumice.diagnostics.selftest import each_apart
from pumice.diagnostics.selftest import selftest as run_cases
from pumice.errors import InputError, PumiceError
from pumice.plan.codec import to_json
from pumice.vulkan import Adapter, list_devices, open_device

_SETTINGS = ("PUMICE_DISABLE", "PUMICE_SPLIT", "PUMICE_VALIDATE")  # Those that change what a report means.


def _describe(adapter: Adapter) -> list[str]:
    target, limits = adapter.target, adapter.target.limits
    shared = byte_size(limits.shared_bytes)
    shapes = ", ".join(f"{s.m}x{s.n}x{s.k} {s.operand} into {s.accumulator}" for s in target.matrix_shapes)
    return [
        f"{adapter.index}: {adapter.name} ({adapter.kind}, {byte_size(adapter.memory)})",
        f"   driver    {target.driver}, Vulkan {target.vulkan[0]}.{target.vulkan[1]}",
        f"   features  {', '.join(sorted(feature.name.lower() for feature in target.features)) or 'none'}",
        f"   matrices  {shapes or 'none'}",
        f"   threads   {limits.invocations} in a workgroup, {target.subgroup_size or 'a varying number'} in a subgroup",
        f"   memory    {shared} shared, {limits.bindings} bindings of {byte_size(limits.buffer_range)}",
    ]


def devices(
    save: Annotated[
        Path | None, Option(help="Describe the device in a JSON file, to compile for it elsewhere.")
    ] = None,
    device: p.Device = None,
) -> None:
    """List the Vulkan devices."""
    check_output(save)
    chosen = open_device(device).adapter if save or device else None
    show(*(line for adapter in ([chosen] if chosen else list_devices()) for line in _describe(adapter)))
    if save and chosen:
        write(save, to_json(chosen.target) + "\n")
        show(f"Wrote {save}. Compile for it with `pumice compile MODEL --target {save}`.")


def demo(
    sentences: Annotated[list[str] | None, Argument(help="Your own sentences, each in quotes.")] = None,
    precision: Annotated[p.Precisions, Option()] = p.Precisions.fp32,
    device: p.Device = None,
) -> None:
    """Embed a few sentences with all-MiniLM-L6-v2, and print how alike they are."""
    require_torch("The demo")
    from pumice.cli.demo import SENTENCES, run_demo

    run_demo(sentences or list(SENTENCES), precision.value, device)


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} of unknown version"


def selftest(
    only: Annotated[list[str] | None, Option(help="Run the checks whose names contain this.")] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Time some standard kernels too, and write it all for a bug report.")
    ] = None,
    device: p.Device = None,
) -> None:
    """Check each family of kernels on this device, and print a report for the bug tracker."""
    check_output(report)
    require_torch("The self-test")
    from pumice.diagnostics.cases import CASES

    names = [name for name in CASES if not only or any(part in name for part in only)]
    if not names:
        raise InputError(f"No check is named like {' or '.join(only or ())}. They are: {'; '.join(CASES)}.")
    with _transcript(report) as say:
        adapter = open_device(device).adapter
        say(*_describe(adapter), "")
        passed = _check(names, adapter, say)
        if report:
            say("", *_speeds(adapter))
    if report or not passed:
        show(
            f"Wrote {report}, to paste into a bug report." if report else "Please paste this report into a bug report."
        )
    if not passed:
        raise Exit(1)


@contextlib.contextmanager
def _transcript(path: Path | None) -> Iterator[Callable[..., None]]:
    """Gives a `show` whose words also go to the file, as Markdown, however the run ends."""
    said: list[RenderableType] = []

    def say(*parts: RenderableType) -> None:
        said.extend(parts)
        show(*parts)

    def save() -> None:
        if path:
            write(path, f"```text\n{plain(*said)}\n```\n")

    if path and (path.is_file() or not path.exists()):
        save()  # If it cannot be written, say so before the wait.
    versions = ", ".join(map(_version, ("pumice", "torch", "slangpy")))
    say(f"{versions}; Python {platform.python_version()} on {platform.platform()}")
    if settings := [f"{name}={os.environ[name]}" for name in _SETTINGS if os.environ.get(name)]:
        say(" ".join(settings))
    try:
        yield say
    except (PumiceError, KeyboardInterrupt) as error:
        said.append(f"Stopped: {str(error) or 'interrupted'}")
        raise
    finally:
        save()


def _check(names: Sequence[str], adapter: Adapter, say: Callable[..., None]) -> bool:
    from pumice.diagnostics.cases import run_case

    failures, start = [], time.monotonic()
    for outcome in run_cases(names, run_case, str(adapter.index)):
        error = "" if outcome.error is None else f"{outcome.error:.0e}"
        say(f"{'FAIL' if outcome.fault else 'ok':5} {outcome.name:30} {error:6} {' '.join(outcome.features)}")
        if outcome.fault:
            failures.append(outcome)
            cure = (
                f"It passes with PUMICE_DISABLE={outcome.cure}" if outcome.cure else "No switch was found to avoid it."
            )
            say(f"      {outcome.fault}\n      {cure}")
    say(f"\n{len(names) - len(failures)} of {counted(len(names), 'check')} passed in {time.monotonic() - start:.0f} s.")
    if switches := sorted({switch for outcome in failures if outcome.cure for switch in outcome.cure.split(",")}):
        say(f"For now, set PUMICE_DISABLE={','.join(switches)} in the environment.")
    return not failures


def _speeds(adapter: Adapter) -> list[RenderableType]:
    from pumice.diagnostics.speeds import BANDWIDTH, NAMES, time_case

    outcomes = each_apart(NAMES, time_case, str(adapter.index))
    speeds = {x.name: x.speed for x in outcomes if x.speed and x.speed.seconds > 0}
    copy = speeds.pop(BANDWIDTH, None)
    bandwidth = copy and copy.bytes / copy.seconds
    rows = [
        (
            name,
            x.sizes,
            f"{x.seconds * 1e3:,.3f}",
            f"{x.bytes / x.seconds / 1e9:,.2f}",
            bandwidth and f"{x.bytes / x.seconds / bandwidth:.0%}",
            f"{x.flops / x.seconds / 1e9:,.1f}",
        )
        for name, x in speeds.items()
    ]
    return [
        *([f"Bandwidth: {copy.bytes / copy.seconds / 1e9:,.1f} GB/s, in a copy of {copy.sizes}.", ""] if copy else []),
        table(("kernel", "input", "ms", "GB/s", "of bandwidth", "GFLOP/s"), rows),
        *(f"Could not time {x.name}: {x.fault}" for x in outcomes if x.fault),
    ]
