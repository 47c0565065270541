"""Runs each family of kernels on the user's device, and finds the switch that avoids a failure."""

import contextlib
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils import _pytree as pytree

import pumice
from pumice.diagnostics.cases import CASES
from pumice.diagnostics.compare import compare, tolerance_for
from pumice.vulkan import SWITCHES

_SECONDS = 120  # For one case, the start of a process included.
_REPLAYS = 3


@dataclass(frozen=True)
class Outcome:
    name: str
    fault: str = ""
    error: float | None = None  # Relative to the norm of PyTorch's result.
    features: tuple[str, ...] = ()  # What its kernels used.
    cure: str | None = None  # A value of PUMICE_DISABLE under which it passes.


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


@torch.no_grad()
def run_case(name: str, device: str | None) -> Outcome:
    torch.manual_seed(0)
    case = CASES[name]
    function, *inputs = case.make()
    model = _Function(function).eval()
    tolerance = tolerance_for(case.options.get("precision", "fp32"), case.options.get("quantize"))
    with pumice.compile(model, tuple(inputs), fallback="error", device=device, **case.options) as program:
        first, *replays = (pytree.tree_leaves(program(*inputs)) for _ in range(_REPLAYS))
        features = tuple(sorted({f.name.lower() for kernel in program.plan.kernels for f in kernel.features}))
    differences = [compare(a, b, tolerance) for a, b in zip(first, pytree.tree_leaves(model(*inputs)), strict=True)]
    faults = [f"result {number} {each.fault}" for number, each in enumerate(differences) if each.fault]
    if not all(a.equal(b) or a.isnan().any() for replay in replays for a, b in zip(first, replay, strict=True)):
        faults.append("replays differ")
    return Outcome(name, "; ".join(faults), max(each.relative for each in differences), features)


def _serve(connection: Connection, run: Callable[[str, str | None], Outcome]) -> None:
    warnings.simplefilter("ignore")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            name, device, os.environ["PUMICE_DISABLE"] = connection.recv()
            try:
                connection.send(run(name, device))
            except Exception as error:
                connection.send(Outcome(name, f"{type(error).__name__}: {error}"))


class _Sandbox:
    """Runs cases in another process, since a faulty driver may crash or hang the one that calls it."""

    def __init__(self, run: Callable[[str, str | None], Outcome]) -> None:
        self._run = run
        self._process: multiprocessing.context.SpawnProcess | None = None

    def run(self, name: str, device: str | None, disabled: str) -> Outcome:
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._run), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send((name, device, disabled))
            if self._connection.poll(_SECONDS):
                outcome: Outcome = self._connection.recv()
                return outcome
            fault = f"no answer in {_SECONDS} s"
        except (EOFError, OSError):
            self._process.join()
            fault = f"the process crashed with status {self._process.exitcode}"
        self.close()
        return Outcome(name, fault)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None


def selftest(
    names: Sequence[str], device: str | None = None, run: Callable[[str, str | None], Outcome] = run_case
) -> Iterator[Outcome]:
    already = os.environ.get("PUMICE_DISABLE", "")
    with contextlib.closing(_Sandbox(run)) as sandbox:

        def passes(name: str, switches: Sequence[str]) -> bool:
            return not sandbox.run(name, device, ",".join(filter(None, [already, *switches]))).fault

        for name in names:
            outcome = sandbox.run(name, device, already)
            if outcome.fault and passes(name, switches := list(SWITCHES)):
                # Turn features on again one by one, so that what stays off is only what must.
                for switch in list(switches):
                    if passes(name, fewer := [other for other in switches if other != switch]):
                        switches = fewer
                outcome = replace(outcome, cure=",".join(filter(None, [already, *switches])) or None)
            yield outcome
