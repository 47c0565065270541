"""A compiled model on a device."""

import os
from collections.abc import Callable
from typing import Any, Self, TypeAlias

from pumice.errors import InputError, PumiceError
from pumice.plan.container import MappedBlobs, read_bundle, write_bundle
from pumice.plan.model import Bundle
from pumice.plan.needs import best_plan
from pumice.runtime.engine import Engine
from pumice.runtime.method import Runner
from pumice.runtime.report import Report
from pumice.runtime.tensors import DeviceTensor, upload
from pumice.vulkan import Device, open_device

Verifier: TypeAlias = Callable[["Program", str, tuple[Any, ...], dict[str, Any]], Any]
"""Compares a method of a program with its source, on the given arguments."""


class Program:
    """Call it as you would the model, with torch tensors or NumPy arrays. Calls from several threads take turns."""

    def __init__(
        self, bundle: Bundle, device: int | str | Device | None = None, verifier: Verifier | None = None
    ) -> None:
        self.bundle = bundle
        self.device = open_device(device)
        self.plan = best_plan(bundle.plans, self.device.target, self.device.subgroup_sizes)
        self._verifier = verifier
        self._engine = Engine(self.plan, bundle.blobs, self.device)
        self._runners = {method.name: Runner(method, bundle.blobs, self._engine) for method in self.plan.methods}
        self._default = self._runners.get(next(iter(self._runners)) if len(self._runners) == 1 else "forward")
        if isinstance(bundle.blobs, MappedBlobs):
            bundle.blobs.release_pages()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, or the only method."""
        runner = self._default or self._runner(None)
        return runner.build(iter(runner.run(runner.parameters.leaves(args, kwargs))))

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(self._runners)

    def method(self, name: str | None = None) -> "BoundMethod":
        """One method's callable; by default, the one that calling the program runs."""
        return BoundMethod(self, self._runner(name))

    def reset(self) -> None:
        """Put the state (mutable buffers, the random counter) back as it was when compiled."""
        self._engine.reset()

    def report(self) -> Report:
        return Report.of(self.plan)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.pumice` file, with the state as it was when compiled. The same program gives the same bytes."""
        write_bundle(self.bundle, path)

    def upload(self, tensor: Any) -> DeviceTensor:
        """Copy a tensor to this program's device. A call that is given one leaves all its results there."""
        return upload(tensor, self.device)

    def verify(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compare with PyTorch on these arguments, and name the first operator that differs."""
        return self.method().verify(*args, **kwargs)

    def close(self) -> None:
        """Free the device's memory now, as collection would later. Results stay valid."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Program cannot be pickled or copied. Use program.save(path) and pumice.load(path).")

    def __repr__(self) -> str:
        return f"<pumice.Program ({', '.join(self.methods)}) on {self.device.name}>"

    def _runner(self, name: str | None) -> Runner:
        runner = self._default if name is None else self._runners.get(name)
        if runner is None:
            raise InputError(
                f"The program has no method {name or 'forward'!r}. Use program.method(name) with one of: "
                f"{', '.join(self.methods)}."
            )
        return runner


class BoundMethod:
    """What `program.method(name)` gives."""

    def __init__(self, program: Program, runner: Runner) -> None:
        self.name = runner.method.name
        self.program = program
        self.runner = runner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        runner = self.runner
        return runner.build(iter(runner.run(runner.parameters.leaves(args, kwargs))))

    def verify(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compare with PyTorch on these arguments, and name the first operator that differs."""
        if self.program._verifier is None:
            raise PumiceError("A loaded program cannot be verified: that needs its source. Run `pumice verify SOURCE`.")
        return self.program._verifier(self.program, self.name, args, kwargs)

    def __repr__(self) -> str:
        return f"<method {self.name!r} of {self.program!r}>"


def load(path: str | os.PathLike[str], device: int | str | Device | None = None) -> Program:
    """Read a `.pumice` file, check it, and put the plan that suits the device best on it."""
    return Program(read_bundle(path), device)
