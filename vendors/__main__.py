"""Builds Pumice's kernels with Mesa's compilers for GPUs that are not here, and prints crashes, spills and occupancy.

  scripts/vendors                                      the self-test's and the zoo's kernels, on all but Mali
  scripts/vendors short                                a few of the largest tiles
  scripts/vendors shapes --devices mali --only MLP
  scripts/vendors selftest --devices adreno mali --target android15
  scripts/vendors --execute swiftshader lavapipe-4     runs the self-test on software drivers

The exit status is 1 if a compiler crashes, or if a product, a convolution, a reduction or attention spills.
"""

import argparse
import contextlib
import os
import statistics
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from pumice import PumiceError
from pumice.cli.text import show, table
from vendors import software
from vendors.chips import CHIPS
from vendors.compilers import Compiler, Crash
from vendors.survey import Finding, survey
from vendors.workloads import SUITES

_HEADINGS = ("device", "family", "width", "budget", "kernels", "crash", "spill", "most registers", "median occupancy")


def parser() -> argparse.ArgumentParser:
    result = argparse.ArgumentParser("scripts/vendors", None, __doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, native = result.add_argument, [name for name, chip in CHIPS.items() if not chip.emulated]
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; default: selftest zoo")
    add("--devices", nargs="+", choices=CHIPS, default=native, help="default: all but mali, which is slow")
    add("--only", nargs="+", default=[], metavar="PART", help="the workloads whose names contain this")
    add("--target", help="build the kernels for this target, such as android15; default: each device's own")
    add("--execute", nargs="+", choices=software.WIDTHS, help="run the self-test on these, and build nothing")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)), help="drivers at work at once")
    add("--verbose", action="store_true", help="print every kernel")
    return result


def line(finding: Finding) -> str:
    kernel, counts = finding.kernel, finding.statistics
    verdict = "CRASH" if finding.crash else "SPILL" if finding.fails else "spill" if finding.spills else "ok"
    detail = (
        f"{counts.spills} spills, {counts.registers} registers, occupancy {counts.occupancy or '?'}"
        if counts
        else finding.crash
    )
    name = f"{kernel.name} {kernel.spirv[:8]} of {kernel.invocations} threads"
    return f"{verdict:5} {finding.device:7} {finding.workload}: {name}: {detail}"


def summary(compilers: Mapping[str, Compiler], findings: Sequence[Finding]) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for device, compiler in compilers.items():
        own, target = [x for x in findings if x.device == device], compiler.target
        built = [x.statistics for x in own if x.statistics]
        occupancies = [x.occupancy for x in built if x.occupancy]
        counts = len(own), len(own) - len(built), sum(x.spills > 0 for x in built)
        usage = max((x.registers for x in built), default=None), statistics.median_low(occupancies or [0]) or None
        rows.append((compiler.chip.title, target.family, target.subgroup_size, target.registers, *counts, *usage))
    return rows


def builds_cleanly(arguments: argparse.Namespace) -> bool:
    if unknown := set(arguments.suites) - SUITES.keys():
        parser().error(f"there is no suite {', '.join(unknown)}. Choose from {', '.join(SUITES)}.")
    cases = {name: case for suite in arguments.suites or ("selftest", "zoo") for name, case in SUITES[suite]().items()}
    chosen = {name: case for name, case in cases.items() if any(part in name for part in arguments.only or [""])}
    if not chosen:
        parser().error(f"no workload is named like that. They are: {'; '.join(cases)}.")
    compilers, findings = {}, []
    with contextlib.ExitStack() as stack:
        for device in arguments.devices:
            try:
                compilers[device] = stack.enter_context(contextlib.closing(Compiler(CHIPS[device])))
            except Crash as crash:
                sys.exit(f"The driver for {device} does not start: {crash}")
        for finding in survey(chosen, compilers, arguments.target, arguments.workers):
            findings.append(finding)
            if finding.crash or finding.spills or arguments.verbose:
                show(line(finding))
    show("", table(_HEADINGS, summary(compilers, findings)), "")
    show(f"Compiled, and not executed, by: {'; '.join(dict.fromkeys(x.target.driver for x in compilers.values()))}.")
    return not any(finding.fails for finding in findings)


def main() -> int:
    arguments = parser().parse_args()
    if arguments.execute:
        with ThreadPoolExecutor(arguments.workers) as threads:
            return not all(list(threads.map(lambda x: software.passes_selftest(x, arguments.only), arguments.execute)))
    try:
        return not builds_cleanly(arguments)
    except PumiceError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
