"""A compiled model on a device."""

import contextlib
import os
import threading
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any, Self, TypeAlias

from pumice.errors import DeviceError, InputError, PumiceError
from pumice.plan.container import read_bundle, write_bundle
from pumice.plan.mapping import MappedBlobs
from pumice.plan.model import Blob, Bundle, Plan, Space
from pumice.plan.needs import best_plan
from pumice.plan.spool import Spool, Spooled
from pumice.plan.streams import Streamed
from pumice.runtime.engine import CLOSED, Engine
from pumice.runtime.handover import Keys, Source, carry_over
from pumice.runtime.method import Runner
from pumice.runtime.report import Report
from pumice.runtime.tensors import DeviceTensor, upload
from pumice.vulkan import Device, open_device

Verifier: TypeAlias = Callable[["Program", str, tuple[Any, ...], dict[str, Any]], Any]
"""Compares a method of a program with its source, on the given arguments."""

_KEPT_AFTER_CLOSING = 64 << 20  # Bytes of weights, for `save`. More would slow `close`, and are made again if wanted.


class _Loaded:
    """The plan that suits a device best, on that device."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        self.plan = best_plan(bundle.plans, device.target, device.subgroup_sizes)
        self.number = bundle.plans.index(self.plan)
        places = {x.blob: (number, x.offset) for number, block in enumerate(self.plan.weights) for x in block.contents}
        bundle = _kept(bundle, places)
        self.engine = Engine(self.plan, bundle.blobs, device)
        self.runners = {method.name: Runner(method, bundle.blobs, self.engine) for method in self.plan.methods}
        self.default = self.runners.get(next(iter(self.runners)) if len(self.runners) == 1 else "forward")
        if isinstance(bundle.blobs, MappedBlobs):
            bundle.blobs.release_pages()
        resident = {name: self.engine.read_back(*places[name], x.size) for name, x in _fleeting(bundle).items()}
        self.bundle = _with_blobs(bundle, resident)


def _fleeting(bundle: Bundle) -> dict[str, Streamed]:
    """The blobs that are made from what may change, such as the user's tensors."""
    blobs = () if isinstance(bundle.blobs, MappedBlobs) else bundle.blobs.items()
    return {name: x for name, x in blobs if isinstance(x, Streamed) and not isinstance(x, Spooled)}


def _kept(bundle: Bundle, resident: Container[str] = ()) -> Bundle:
    """With a copy of each fleeting blob that the device will not hold."""
    spool = Spool()
    return _with_blobs(bundle, {name: spool.add(x) for name, x in _fleeting(bundle).items() if name not in resident})


def _with_blobs(bundle: Bundle, blobs: Mapping[str, Blob | Streamed]) -> Bundle:
    return Bundle(bundle.plans, {**bundle.blobs, **blobs}) if blobs else bundle


class Program:
    """Call it as you would the model, with torch tensors or NumPy arrays. Calls from several threads take turns."""

    def __init__(
        self,
        bundle: Bundle,
        device: int | str | Device | None = None,
        verifier: Verifier | None = None,
        *,
        lazy: bool = False,
        source: Source | None = None,
    ) -> None:
        """A `lazy` program needs no device until it is called, so one that is meant for another can be saved."""
        self.source = source
        self._selector = device
        self._verifier = verifier
        self._lazy, self._closed = lazy, False
        self._loading = threading.RLock()
        self._loaded = None if lazy else _Loaded(bundle, open_device(device))
        self._bundle = self._loaded.bundle if self._loaded else _kept(bundle)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, or the only method."""
        runner = (self._loaded or self._load()).default or self._runner(None)
        try:
            return runner.build(iter(runner.run(runner.parameters.leaves(args, kwargs))))
        except PumiceError:
            if self._is_current(runner):
                raise
        return self(*args, **kwargs)

    @property
    def bundle(self) -> Bundle:
        """Once the device has let go of the weights, they are made again from the source."""
        engine = self._loaded and self._loaded.engine
        if engine and (engine.closed or engine.device.failure) and self.source and _fleeting(self._bundle):
            return self.source.bundle()
        return self._bundle

    @property
    def device(self) -> Device:
        return self._load().engine.device

    @property
    def plan(self) -> Plan:
        """The one that runs here, or the first if none can."""
        plans = self._bundle.plans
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
            self._loaded.engine.device.ensure_usable()  # Before the lock, which a fork may have copied while held.
            with self._loading:
                self._loaded.engine.reset()

    def load_state_dict(self, state: Any, strict: bool = True) -> Keys:
        """Take other weights, under the model's own names. After an error the program is as it was.

        `state` is a dict of tensors or arrays, or the path of a safetensors file. Unless `strict`, it may lack names
        and have others; they are returned, as in PyTorch.
        """
        if self._loaded:
            self._loaded.engine.device.ensure_usable()
        with self._loading:
            if self._closed:
                raise PumiceError(CLOSED)
            if self.source is None:
                raise PumiceError(
                    "This program cannot take other weights: it was loaded from a file, or has dropped its source. "
                    "Compile the model with them."
                )
            binding, keys = self.source.updated(state, strict=strict)
            # What has not changed comes from the program itself, whatever has become of the tensors since.
            held = self._bundle.blobs
            bundle = _with_blobs(binding.bundle, {name: held[name] for name in binding.bundle.blobs if name in held})
            if self._lazy:
                bundle = _kept(bundle)
            if not (old := self._loaded):
                self._bundle, self.source = bundle, binding.source
                return keys
            new = _Loaded(bundle, old.engine.device)
            with old.engine.lock:
                carry_over(old.engine, new.engine, binding.moves(old.number, new.number))
                self._loaded, self._bundle, self.source = new, new.bundle, binding.source
                old.engine.close()
        return keys

    def drop_source(self) -> None:
        """Let go of the model, so that its memory can be freed. `verify` and `load_state_dict` need it."""
        with self._loading:
            self.source = self._verifier = None

    def report(self) -> Report:
        report, engine = Report.of(self.plan), self._loaded and self._loaded.engine
        if not engine or engine.closed:
            return report
        grown = sum(engine.lasting[Space.STATE][number].size for number in engine.growing - engine.scratch)
        return replace(report, state_bytes=report.state_bytes + grown)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.pumice` file, with the state as it was when compiled. The same program gives the same bytes."""
        with self._loading:
            write_bundle(self.bundle, path)

    def upload(self, tensor: Any) -> DeviceTensor:
        """Copy a tensor to this program's device. A call that is given one leaves all its results there."""
        return upload(tensor, self.device)

    def verify(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compare with PyTorch on these arguments, and name the first operator that differs."""
        return self.method().verify(*args, **kwargs)

    def close(self) -> None:
        """Free the device's memory now, as collection would later. Results stay valid."""
        failed = self._loaded and self._loaded.engine.device.failure
        with contextlib.nullcontext() if failed else self._loading:
            was_open, self._closed = not (self._closed or failed), True
            if self._loaded:
                if was_open and self.source and sum(x.size for x in self.plan.weights) <= _KEPT_AFTER_CLOSING:
                    with contextlib.suppress(PumiceError):
                        self._bundle = _kept(self._bundle)
                self._loaded.engine.close()
            if isinstance(self._bundle.blobs, MappedBlobs):
                self._bundle.blobs.unpin()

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
            self._loaded = self._loaded or _Loaded(self._bundle, open_device(self._selector))
            return self._loaded

    def _is_current(self, runner: Runner) -> bool:
        """A call that waited while another thread loaded weights finds its engine closed, and has done nothing."""
        return runner.engine is self._load().engine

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
        self._runner = runner

    @property
    def runner(self) -> Runner:
        if not self.program._is_current(self._runner):
            self._runner = self.program._runner(self.name)
        return self._runner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        runner = self._runner
        try:
            return runner.build(iter(runner.run(runner.parameters.leaves(args, kwargs))))
        except PumiceError:
            if self.runner is runner:
                raise
        return self(*args, **kwargs)

    def verify(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compare with PyTorch on these arguments, and name the first operator that differs."""
        if self.program._verifier is None:
            raise PumiceError(
                "A loaded program cannot be verified, nor one that has dropped its source. Run `pumice verify SOURCE`."
            )
        return self.program._verifier(self.program, self.name, args, kwargs)

    def __repr__(self) -> str:
        return f"<method {self.name!r} of {self.program!r}>"


def load(path: str | os.PathLike[str], device: int | str | Device | None = None) -> Program:
    """Read a `.pumice` file, check it, and put the plan that suits the device best on it."""
    return Program(read_bundle(path), device)
