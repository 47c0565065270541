"""The programs of one entry point: choosing one for a call, and what to compile when none serves.

The first is for the call at hand, which gives the fastest kernels. What is then seen to vary becomes an input.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from pumice.errors import DeviceError, InputError, LoweringError, OutOfMemoryError, PumiceError, TooLargeError
from pumice.integrations import lora
from pumice.integrations.optimizing import precision
from pumice.integrations.optimizing.calls import Call
from pumice.integrations.optimizing.forms import Outcome
from pumice.integrations.optimizing.remembered import Outdated
from pumice.integrations.optimizing.survey import Survey, difference
from pumice.integrations.optimizing.tracing import Request
from pumice.integrations.optimizing.versions import Version, undisturbed
from pumice.options import Options
from pumice.runtime.overflow import overflows_noted
from pumice.runtime.report import Compilation
from pumice.vulkan import open_device

_MOST_ALIKE = 8  # Programs for one kind of arguments. Then the children are tried, of which most do not change.
_MOST = 32
_CLOSE = 0.02  # The relative error by which results in half precision may differ.


@dataclass(frozen=True)
class Ran:
    version: Version
    outcome: Outcome
    results: list[Any]


class Programs:
    """Its methods raise a `LoweringError` if no program can be had."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.versions: list[Version] = []
        self.compilations: list[Compilation] = []
        self.overflow: str | None = None  # Why it has been widened.
        self._varies = bool(options.dynamic_shapes)
        self._hopeless: set[object] = set()
        self._too_large: set[object] = set()  # Shapes that need a program of their own, which cuts its tensors.

    def serving(self, call: Call, survey: Survey) -> Version | None:
        return min((x for x in self.versions if x.serves(call, survey)), key=_generality, default=None)

    def run(self, version: Version, call: Call, survey: Survey) -> Ran:
        try:
            return self._soundly(version, call, survey)
        except Outdated:
            version.leave()
            self.versions.remove(version)
            fresh = self._version(call, survey, version.request, version.options, "its weights are unlike the last")
            self.versions.append(fresh)
            return self.run(fresh, call, survey)
        except (TooLargeError, DeviceError) as error:
            if version.device.failure:
                raise
            version.refuse(call.leaves)
            version.leave()
            if not version.request.dynamic or isinstance(error, OutOfMemoryError):
                raise _too_large(error) from None
        self._too_large.add(call.shapes)
        return self.run(self.compile(call, survey), call, survey)

    def tidy(self, survey: Survey) -> None:
        """Frees the weights that the module no longer has."""
        for version in self.versions:
            if version.is_behind(survey):
                version.leave()

    def _soundly(self, version: Version, call: Call, survey: Survey) -> Ran:
        """Runs it, and if half precision overflows, a wider one in its place."""
        if self._options.precision is not None or version.options.precision != "fp16":
            return Ran(version, *version.run(call.leaves, survey, call.strength))
        saved = {at: call.tensors[at].clone() for at in version.written}
        with overflows_noted() as overflows:
            outcome, results = version.run(call.leaves, survey, call.strength)
        given = [saved.get(at, x) for at, x in enumerate(call.tensors)]
        if overflows:
            self.overflow = f"{overflows[0].origin} overflowed float16"
        elif version.has_halves and not precision.are_finite(results) and not any(x.isnan().any() for x in given):
            self.overflow = "its results in float16 were not finite"
        else:
            return Ran(version, outcome, results)
        for at, before in saved.items():
            call.tensors[at].copy_(before)
        widened = tuple(getattr(x, "dtype", None) for x in results) if version.has_halves else None
        request, options = replace(version.request, widened=widened), replace(version.options, precision="fp32")
        version.leave()
        self.versions.remove(version)
        self.versions.append(wider := self._version(call, survey, request, options, self.overflow))
        return Ran(wider, *wider.run(call.leaves, survey, call.strength))

    def compile(self, call: Call, survey: Survey) -> Version:
        alike = [x for x in self.versions if x.kind == call.kind]
        same = [x for x in alike if x.facts is survey.facts]
        reason = self._reason(call, survey, alike, same)
        if len(alike) >= _MOST_ALIKE or len(self.versions) >= _MOST:
            raise LoweringError(f"it was compiled {len(self.versions)} times, and again {reason}")
        options = precision.fastest(self._options, survey.weights.values(), open_device(self._options.device).target)
        if self.overflow and not precision.has_halves([*call.tensors, *survey.tensors]):
            options = replace(options, precision="fp32")
        plain = Request(slots=lora.slots_for(survey.adapters, same[-1].request.slots if same else {}))

        self._varies |= self._options.dynamic_shapes is None and any(x.shapes != call.shapes for x in alike)
        dynamic = self._varies and call.shapes not in self._too_large
        lifted = frozenset(at for x in alike for at, now in call.numbers.items() if repr(x.fixed.get(at)) != repr(now))
        # A more general program is not worth operators on the host.
        strict = replace(options, fallback="error") if alike and not alike[-1].report.host_ops else options
        for wish in dict.fromkeys([(dynamic, lifted), (dynamic, frozenset()), (False, lifted)]):
            if not any(wish) or (call.kind, wish) in self._hopeless:
                continue
            with contextlib.suppress(LoweringError):
                version = self._version(call, survey, replace(plain, dynamic=wish[0], lifted=wish[1]), strict, reason)
                if version.takes(call.leaves) and (not wish[1] or _agrees(version, same, call, survey)):
                    self.versions.append(version)
                    return version
                version.leave()
            self._hopeless.add((call.kind, wish))
        try:
            self.versions.append(self._version(call, survey, plain, options, reason))
        except LoweringError:
            self._hopeless.clear()  # The arguments themselves may be at fault.
            raise
        return self.versions[-1]

    def _version(self, call: Call, survey: Survey, request: Request, options: Options, reason: str) -> Version:
        started = time.perf_counter()
        try:
            version = Version(call, survey, request, options)
        except OutOfMemoryError as error:
            raise _too_large(error) from None
        except PumiceError:
            raise
        except Exception as error:  # The user's code should run all the same.
            raise LoweringError(f"the compiler failed, which is a bug in Pumice ({error!r:.200})") from error
        self.compilations.append(Compilation(reason, version.inputs, time.perf_counter() - started))
        return version

    def _reason(self, call: Call, survey: Survey, alike: Sequence[Version], same: Sequence[Version]) -> str:
        if not alike:
            return "it has other arguments, or other dtypes" if self.compilations else "the first call"
        if not same:
            return difference(alike[-1].facts, survey.facts)
        if not (roomy := [x for x in same if survey.fits(x.request.slots)]):
            return "a LoRA needs a higher rank, or other layers" if same[-1].request.slots else "it has a LoRA"
        if call.shapes in self._too_large:
            return "its tensors are too large for one buffer"
        if not (sized := [x for x in roomy if x.takes(_at_values_of(x, call))]):
            return "its inputs have other sizes"
        changes = (f"from {x} to {call.numbers[at]}" for at, x in sized[-1].fixed.items() if x != call.numbers[at])
        return f"a number among its arguments changed {next(changes, '')}".rstrip()


def _too_large(error: PumiceError) -> LoweringError:
    return LoweringError(f"it is too large for the device ({str(error).partition('. ')[0]})")


def _generality(version: Version) -> tuple[bool, ...]:
    return version.request.dynamic, bool(version.request.slots), bool(version.request.lifted)


def _at_values_of(version: Version, call: Call) -> list[Any]:
    return [version.fixed.get(at, x) for at, x in enumerate(call.leaves)]


def _agrees(version: Version, earlier: Sequence[Version], call: Call, survey: Survey) -> bool:
    """Code may treat a tensor or a symbol otherwise than a number, so a program that takes numbers is tried once.

    The judge is an earlier program, at the values that it was made for, or else PyTorch.
    """
    judges = ((x, _at_values_of(x, call)) for x in reversed(earlier) if survey.fits(x.request.slots))
    judge, leaves = next(((x, at) for x, at in judges if x.takes(at) and version.takes(at)), (None, call.leaves))
    try:
        with undisturbed(), overflows_noted():
            ours, theirs = ([x.clone() if torch.is_tensor(x) else x for x in leaves] for _ in range(2))
            form, results = version.run(ours, survey, call.strength)
            wanted_form, wanted = judge.run(theirs, survey, call.strength) if judge else call.in_pytorch(theirs)
            return form == wanted_form and all(map(_are_close, wanted, results))
    except (InputError, OutOfMemoryError, Outdated):
        return False


def _are_close(old: Any, new: Any) -> bool:
    if not (torch.is_tensor(old) and torch.is_tensor(new)):
        return type(old) is type(new) and old == new
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return False
    if not old.is_floating_point():
        return torch.equal(old, new)
    old, new = (x.double().nan_to_num(0, 0, 0) for x in (old, new))
    return bool((old - new).norm() <= _CLOSE * old.norm())
