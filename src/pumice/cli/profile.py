"""The tables of `pumice profile`."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType

from pumice.cli.text import byte_size, counted, operators, plain, table
from pumice.runtime import Program
from pumice.runtime.profiling import DispatchTime, Profile, profile

_HEADINGS = (
    "µs",
    "share",
    "bytes",
    "GB/s",
    "GFLOP/s",
    "groups",
    "registers",
    "spills",
    "kernel",
    "operators",
    "source",
)


def _row(timed: Sequence[DispatchTime], total: float, measured: Profile) -> tuple[object, ...]:
    """The sums over dispatches of one kernel."""
    seconds, size, flops = (sum(getattr(each, field) for each in timed) for field in ("seconds", "bytes", "flops"))
    first = timed[0]
    compiled = measured.compiled.get(first.kernel)
    return (
        f"{1e6 * seconds:.1f}",
        f"{seconds / total:.1%}" if total else None,
        byte_size(size),
        f"{size / seconds / 1e9:,.1f}" if seconds else None,
        f"{flops / seconds / 1e9:,.1f}" if seconds and flops else None,
        "x".join(str(count) for count in first.groups if count > 1) or "1" if first.groups else "indirect",
        compiled and compiled.registers,
        compiled and compiled.spills,
        first.kernel.name,
        operators(first.origins),
        next((origin.source for origin in first.origins if origin.source), None),
    )


def render(measured: Profile, by_kernel: bool) -> Iterator[RenderableType]:
    total = sum(each.seconds for each in measured.dispatches)
    if by_kernel:
        groups: dict[int, list[DispatchTime]] = {}
        for each in measured.dispatches:
            groups.setdefault(each.dispatch.kernel, []).append(each)
        ranked = sorted(groups.values(), key=lambda group: -sum(each.seconds for each in group))
        yield table(("count", *_HEADINGS), [(len(group), *_row(group, total, measured)) for group in ranked])
    else:
        yield table(
            ("#", *_HEADINGS), [(at, *_row([each], total, measured)) for at, each in enumerate(measured.dispatches)]
        )
    dispatches = counted(len(measured.dispatches), "dispatch", "dispatches")
    barriers = sum(each.dispatch.barrier for each in measured.dispatches)
    yield (
        f"\nGPU:   {1e3 * measured.gpu_seconds:.3f} ms for {dispatches} "
        f"and {counted(barriers, 'barrier')} ({1e3 * total:.3f} ms when each is timed alone, as above)\n"
        f"Host:  {1e3 * measured.host_seconds:.3f} ms ({measured.host_seconds / measured.call_seconds:.0%}) "
        "for checks, transfers, submission and host operators\n"
        f"Call:  {1e3 * measured.call_seconds:.3f} ms"
    )


def profile_text(program: Program, args: Sequence[Any]) -> str:
    """Both tables, for a log."""
    measured = profile(program, args)
    return plain(next(render(measured, by_kernel=True)), "", *render(measured, by_kernel=False))
