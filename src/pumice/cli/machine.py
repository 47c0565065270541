"""The commands about this machine's devices."""

import platform
import time
from importlib import metadata
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from pumice.cli import parameters as p
from pumice.cli.models import check_output, require_torch, write
from pumice.cli.text import byte_size, counted, show
from pumice.errors import InputError
from pumice.plan.codec import to_json
from pumice.vulkan import Adapter, list_devices, open_device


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
    device: p.Device = None,
) -> None:
    """Check each family of kernels on this device, and print a report for the bug tracker."""
    require_torch("The self-test")
    from pumice.diagnostics.cases import CASES, run_case
    from pumice.diagnostics.selftest import selftest as run_cases

    names = [name for name in CASES if not only or any(part in name for part in only)]
    if not names:
        raise InputError(f"No check is named like {' or '.join(only or ())}. They are: {'; '.join(CASES)}.")
    adapter, start = open_device(device).adapter, time.monotonic()
    versions = ", ".join(map(_version, ("pumice", "torch", "slangpy")))
    show(f"{versions}; Python {platform.python_version()} on {platform.platform()}", *_describe(adapter), "")
    failures = []
    for outcome in run_cases(names, run_case, str(adapter.index)):
        error = "" if outcome.error is None else f"{outcome.error:.0e}"
        show(f"{'FAIL' if outcome.fault else 'ok':5} {outcome.name:30} {error:6} {' '.join(outcome.features)}")
        if outcome.fault:
            failures.append(outcome)
            cure = (
                f"It passes with PUMICE_DISABLE={outcome.cure}" if outcome.cure else "No switch was found to avoid it."
            )
            show(f"      {outcome.fault}\n      {cure}")
    show(
        f"\n{len(names) - len(failures)} of {counted(len(names), 'check')} passed in {time.monotonic() - start:.0f} s."
    )
    if failures:
        if switches := sorted({switch for outcome in failures if outcome.cure for switch in outcome.cure.split(",")}):
            show(f"For now, set PUMICE_DISABLE={','.join(switches)} in the environment.")
        show("Please paste this report into a bug report.")
        raise Exit(1)
