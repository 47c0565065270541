"""A compiled model on a device."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, Self, TypeAlias

from pumice.errors import DeviceError, InputError, PumiceError
from pumice.plan.container import read_bundle, write_bundle
from pumice.plan.mapping import MappedBlobs
from pumice.plan.model import Bundle, Plan
from pumice.plan.needs import best_plan
from pumice.runtime.engine import CLOSED, Engine
from pumice.runtime.method import Runner
from pumice.runtime.report import Report
from pumice.runtime.tensors import DeviceTensor, upload
from pumice.vulkan import Device, open_device

Verifier: TypeAlias = Callable[["Program", str, tuple[Any, ...], dict[str, Any]], Any]
"""Compares a method of a program with its source, on the given arguments."""


class _Loaded:
    """The plan that suits a device best, on that device."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        self.plan = best_plan(bundle.plans, device.target, device.subgroup_sizes)
        self.engine = Engine(self.plan, bundle.blobs, device)
        self.runners = {method.name: Runner(method, bundle.blobs, self.engine) for method in self.plan.methods}
        self.default = self.runners.get(next(iter(self.runners)) if len(self.runners) == 1 else "forward")
        if isinstance(bundle.blobs, MappedBlobs):
            bundle.blobs.release_pages()


class Program:
    """Call it as you would the model, with torch tensors or NumPy arrays. Calls from several threads take turns."""

    def __init__(
        self,
        bundle: Bundle,
        device: int | str | Device | None = None,
        verifier: Verifier | None = None,
        *,
        lazy: bool = False,
    ) -> None:
        """A `lazy` program needs no device until it is called, so one that is meant for another can be saved."""
        self.bundle = bundle
        self._selector = device
        self._verifier = verifier
        self._closed = False
        self._loading = threading.Lock()
        self._loaded = None if lazy else _Loaded(bundle, open_device(device))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, or the only method."""
        runner = (self._loaded or self._load()).default or self._runner(None)
        return runner.build(iter(runner.run(runner.parameters.leaves(args, kwargs))))

    @property
    def device(self) -> Device:
        return self._load().engine.device

    @property
    def plan(self) -> Plan:
        """The one that runs here, or the first if none can."""
        plans = self.bundle.plans
        if self._loaded is None and len(plans) > 1:
            with contextlib.suppress(DeviceError):
                device = open_device(self._selector)
                return best_plan(plans, device.target, device.subgroup_sizes)
        return self._loaded.plan if self._loaded else plans[0]

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(method.name for method in self.plan.methods)

    def method(self, name: str | None = None) -> "BoundMethod":
        """One method's callable; by default, the one that calling the program runs."""
        return BoundMethod(self, self._runner(name))

    def reset(self) -> None:
        """Put the state (mutable buffers, the random counter) back as it was when compiled."""
        if self._loaded:
            self._loaded.engine.reset()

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
        self._closed = True
        if self._loaded:
            self._loaded.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("A Program cannot be pickled or copied. Use program.save(path) and pumice.load(path).")

    def __repr__(self) -> str:
        return f"<pumice.Program ({', '.join(self.methods)}) for {self.plan.target.name}>"

    def _load(self) -> _Loaded:
        if self._loaded:
            return self._loaded
        with self._loading:
            if self._closed:
                raise PumiceError(CLOSED)
            self._loaded = self._loaded or _Loaded(self.bundle, open_device(self._selector))
            return self._loaded

    def _runner(self, name: str | None) -> Runner:
        loaded = self._load()
        runner = loaded.default if name is None else loaded.runners.get(name)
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
