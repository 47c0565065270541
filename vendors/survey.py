"""Compiles each workload once for all devices, and has each device's driver build its kernels."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from pumice.compiler import build
from pumice.diagnostics.cases import Case, _Function
from pumice.options import Options
from pumice.plan.model import Bundle, Kernel
from pumice.plan.needs import best_plan
from pumice.vulkan.statistics import Statistics
from vendors.compilers import Compiler, Crash

_MUST_NOT_SPILL = ("matmul", "matmul_patches", "matvec", "attention", "attention_matrix", "reduce")


@dataclass(frozen=True)
class Finding:
    """One kernel on one device."""

    device: str
    workload: str
    kernel: Kernel
    statistics: Statistics | None = None
    crash: str = ""

    @property
    def spills(self) -> int:
        return self.statistics.spills if self.statistics else 0

    @property
    def fails(self) -> bool:
        return bool(self.crash or (self.spills and self.kernel.name in _MUST_NOT_SPILL))


def survey(
    cases: Mapping[str, Case], compilers: Mapping[str, Compiler], target: str | None, workers: int
) -> Iterator[Finding]:
    """Each device gets kernels for its own description, or else the plan for `target` that it would load.

    A kernel is found once on a device, under the first workload that has it.
    """
    targets = (target,) if target else tuple(compiler.target for compiler in compilers.values())
    seen: set[tuple[str, Kernel]] = set()

    def findings(device: str, workload: str, bundle: Bundle) -> Sequence[Finding]:
        compiler, found = compilers[device], []
        for kernel in best_plan(bundle.plans, compiler.target, compiler.subgroup_sizes).kernels:
            if (key := (device, dataclasses.replace(kernel, source=""))) not in seen:
                seen.add(key)
                try:
                    found.append(Finding(device, workload, kernel, compiler.build(kernel, bundle.blobs[kernel.spirv])))
                except Crash as crash:
                    found.append(Finding(device, workload, kernel, crash=str(crash)))
        return found

    with ThreadPoolExecutor(workers) as threads:
        for workload, case in cases.items():
            bundle = _compiled(case, targets)
            for job in [threads.submit(findings, device, workload, bundle) for device in compilers]:
                yield from job.result()


@torch.no_grad()
def _compiled(case: Case, targets: tuple[object, ...]) -> Bundle:
    torch.manual_seed(0)
    function, *inputs = case.make()
    return build(_Function(function).eval(), tuple(inputs), Options(targets=targets, **case.options))
