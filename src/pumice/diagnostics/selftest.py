"""Runs each family of kernels on the user's device, and finds the switch that avoids a failure."""

import contextlib
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from pumice.vulkan import SWITCHES

_SECONDS = 120  # For one case, the start of a process included.


@dataclass(frozen=True)
class Speed:
    sizes: str
    seconds: float
    bytes: int  # The least that it must read and write.
    flops: int


@dataclass(frozen=True)
class Outcome:
    name: str
    fault: str = ""
    error: float | None = None  # Relative to the norm of PyTorch's result.
    features: tuple[str, ...] = ()  # What its kernels used.
    cure: str | None = None  # A value of PUMICE_DISABLE under which it passes.
    speed: Speed | None = None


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


def selftest(names: Sequence[str], run: Callable[[str, str | None], Outcome], device: str | None) -> Iterator[Outcome]:
    """`run` checks one case on a device. It is called in another process."""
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


def each_apart(names: Sequence[str], run: Callable[[str, str | None], Outcome], device: str | None) -> list[Outcome]:
    """As `selftest`, without looking for cures."""
    with contextlib.closing(_Sandbox(run)) as sandbox:
        return [sandbox.run(name, device, os.environ.get("PUMICE_DISABLE", "")) for name in names]
