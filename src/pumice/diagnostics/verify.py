"""`program.verify`: compare with PyTorch, and bisect for the first operator that goes wrong."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram

from pumice import compiler, progress
from pumice.diagnostics.compare import HALF, Difference, compare, largest, tolerance_for
from pumice.diagnostics.prefixes import Prefixes, producer
from pumice.errors import InputError
from pumice.frontend.aten.origins import origin_of, spelled
from pumice.options import Options
from pumice.plan.model import Origin, Overflow
from pumice.runtime import BoundMethod, Program
from pumice.runtime.arguments import Argument
from pumice.runtime.arrays import STORAGE, to_torch
from pumice.runtime.tensors import on_host

_PRODUCT = re.compile(r"mm\.|matmul|linear|conv|attention|einsum|embedding|lstm|gru|rnn")


@dataclass(frozen=True)
class Verification:
    """True if every output agrees with PyTorch's, and no overflow may have spoilt the state.

    Printed, it says what differs, where that starts, and what to do.
    """

    outputs: tuple[Difference, ...]
    tolerance: float
    op: str = ""  # The first operator that goes wrong.
    source: str = ""  # Its "file.py:line".
    module: str = ""
    explanation: str = ""
    keep_fp32: tuple[str, ...] = ()  # A value of that option under which the program was found to agree.

    @property
    def ok(self) -> bool:
        return not self.op and not any(output.fault for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [
            f"out{number} {each.fault or 'agrees'} (max abs error {each.max_abs:.2g}, relative {each.relative:.2g})"
            for number, each in enumerate(self.outputs)
        ]
        verdict = f"Pumice agrees with PyTorch within {self.tolerance:g}." if self.ok else self.explanation
        return "\n".join([*lines, verdict])


def _where(origin: Origin) -> str:
    return str(origin) + (f" (in {origin.module})" * bool(origin.module))


def _copies(leaves: Sequence[Any]) -> list[Any]:
    return [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def _leaves(method: BoundMethod, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The call's tensors and numbers, as PyTorch takes them. Arguments may also come as one tuple, as for compiling."""
    runner = method.runner
    try:
        leaves = []
        for index, leaf in zip(runner.method.inputs, runner.parameters.leaves(args, kwargs), strict=True):
            spec = runner.method.values[index]
            leaf = Argument(spec, method.program.device).accept(leaf)
            if not spec.number:
                leaf = to_torch(np.array(on_host(leaf, spec.dtype), STORAGE[spec.dtype], order="C"), spec.dtype)
            leaves.append(leaf)
    except InputError:
        if len(args) != 1 or not isinstance(args[0], tuple | list):
            raise
        return _leaves(method, tuple(args[0]), kwargs)
    return leaves


class _Outcome(NamedTuple):
    results: list[Any]
    overflow: Overflow | None  # The first.


def _run_quietly(method: BoundMethod, leaves: Sequence[Any]) -> _Outcome:
    overflows = []
    results = method.runner.run(_copies(leaves), lambda recording, values: overflows.append(recording.replay(values)))
    return _Outcome(results, next(filter(None, overflows), None))


class _Investigation:
    def __init__(self, prefixes: Prefixes, options: Options, leaves: list[Any], tolerance: float) -> None:
        self._options, self._leaves, self._tolerance = options, leaves, tolerance
        self._prefixes = prefixes
        self._values = self._prefixes.values(leaves)

    def _run(self, exported: ExportedProgram, **changes: Any) -> _Outcome:
        options = dataclasses.replace(self._options, **changes)
        with Program(compiler.build({"forward": exported}, None, options), options.device) as program:
            return _run_quietly(program.method(), self._leaves)

    def differences(self, got: Sequence[Any]) -> tuple[Difference, ...]:
        want = (self._values[node] for node in self._prefixes.results)
        return tuple(compare(a, b, self._tolerance) for a, b in zip(got, want, strict=True))

    def _agrees(self, outcome: _Outcome) -> bool:
        return not outcome.overflow and not any(each.fault for each in self.differences(outcome.results))

    def _faults_after(self, step: int) -> list[tuple[fx.Node, str]]:
        nodes = self._prefixes.live_after(step)
        got = self._run(self._prefixes.returning(nodes)).results
        faults = [(n, compare(a, self._values[n], self._tolerance).fault) for n, a in zip(nodes, got, strict=True)]
        return [(node, fault) for node, fault in faults if fault]

    def _cure(self, *guesses: Sequence[str]) -> tuple[str, tuple[str, ...]]:
        """The advice, and the first of these additions to `keep_fp32`, or else all products, that makes all agree."""
        for names in (*guesses, self._products()):
            kept = tuple(dict.fromkeys([*map(spelled, self._options.keep_fp32), *names]))
            outcome = self._run(self._prefixes.whole, keep_fp32=kept)
            # Only the first overflow is reported, so curing it may uncover another.
            while outcome.overflow and not set(outcome.overflow.keep_fp32) <= set(kept):
                kept = tuple(dict.fromkeys(kept + outcome.overflow.keep_fp32))
                outcome = self._run(self._prefixes.whole, keep_fp32=kept)
            if self._agrees(outcome):
                return f"keep_fp32={list(kept)} cures it.", kept
        return 'Compile with precision="fp32".', ()

    def _products(self) -> list[str]:
        operators = dict.fromkeys(origin_of(producer(node)).op for node in self._prefixes.steps)
        return [op for op in operators if _PRODUCT.search(op)]

    def explain_overflow(self, result: Verification, overflow: Overflow) -> Verification:
        advice, kept = self._cure(overflow.keep_fp32)
        cause = f"This is an overflow: {_where(overflow.origin)} has values beyond {HALF.max:.0f}, where halves end."
        return _blaming(result, overflow.origin, f"{cause} {advice}", kept)

    def explain(self, result: Verification) -> Verification:
        steps, faults_after = range(len(self._prefixes.steps)), functools.cache(self._faults_after)
        first = bisect.bisect_left(steps, True, key=lambda step: bool(faults_after(step)))
        if first == len(steps):
            return self._explain_as_a_whole(result)
        node, fault = faults_after(first)[0]
        origin = origin_of(producer(node))
        kept: tuple[str, ...]
        if torch.Tag.nondeterministic_seeded in getattr(producer(node).target, "tags", ()):
            advice, kept = "It draws random numbers, and Pumice's generator is not PyTorch's.", ()
        elif self._options.half:
            advice, kept = self._cure([origin.module or origin.op], [origin.op])
            advice = f"{self._loss_in(producer(node))} {advice}"
        else:
            advice, kept = _other_causes(self._options, origin), ()
        explanation = f"The first operator to go wrong is {_where(origin)}: its result {fault}.\n{advice}"
        return _blaming(result, origin, explanation, kept)

    def _explain_as_a_whole(self, result: Verification) -> Verification:
        """Where no beginning of the model goes wrong. Those have no state, and so none in half precision."""
        if self._options.half and not self._agrees(self._run(self._prefixes.whole)):
            advice, kept = self._cure()
            explanation = f"Half precision may be too coarse for the model's state. {advice}"
            return dataclasses.replace(result, explanation=explanation, keep_fp32=kept)
        explanation = (
            "Compiled afresh, every operator agrees with PyTorch. So the model's weights or state have changed "
            "since this program was compiled: compile it again."
        )
        return dataclasses.replace(result, explanation=explanation)

    def _loss_in(self, node: fx.Node) -> str:
        given = (self._values[x] for x in node.all_input_nodes)
        peaks = (largest(x) for x in given if isinstance(x, torch.Tensor) and x.is_floating_point())
        peak = next((x for x in peaks if 0 < x < HALF.smallest_normal), None)
        if peak and self._options.precision == "fp16":
            return (
                f"This is an underflow: an argument reaches only {peak:.2g}, and halves lose their bits below "
                f"{HALF.smallest_normal:.2g}."
            )
        return "Half precision may be too coarse for it."


def _blaming(result: Verification, origin: Origin, explanation: str, kept: tuple[str, ...]) -> Verification:
    return Verification(result.outputs, result.tolerance, origin.op, origin.source, origin.module, explanation, kept)


def _other_causes(options: Options, origin: Origin) -> str:
    if options.quantize:
        return f"Its weights may need more bits than quantize={options.quantize!r} leaves them."
    return (
        "Unless it only magnifies rounding (a near-tie, or a difference of large numbers), this is a bug in Pumice or "
        f"the driver: run `pumice selftest` and report it. Meanwhile, host_ops=[{origin.op!r}] runs it in PyTorch."
    )


class Verifier:
    """Holds a program's source. It starts from the initial state, and changes neither state nor arguments."""

    def __init__(self, methods: Mapping[str, ExportedProgram], options: Options, tolerance: float | None = None):
        self.methods, self.options, self.tolerance = methods, options, tolerance

    @torch.no_grad()
    def __call__(self, program: Program, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verification:
        source = program.source
        if has_state := any(not block.scratch for block in program.plan.state):
            program = Program(program.bundle, program.device)
        leaves = _leaves(program.method(name), args, kwargs)
        got, overflow = _run_quietly(program.method(name), leaves)
        plan, name = program.plan, program.method(name).runner.chosen(leaves).method.name
        # A plan says "fp32" also where the option was left unset.
        precision = self.options.precision if plan.precision == "fp32" and not self.options.half else plan.precision
        as_built: dict[str, Any] = {"precision": precision, "targets": (plan.target,), "device": program.device}
        options = dataclasses.replace(self.options, **as_built)
        tolerance = tolerance_for(options.precision, options.quantize) if self.tolerance is None else self.tolerance
        investigation = _Investigation(
            Prefixes(self.methods[name], source.tensors(name) if source else {}), options, leaves, tolerance
        )
        result = Verification(investigation.differences(got), tolerance)
        if result.ok and not (overflow and has_state):
            return result
        with progress.task("Looking for the first operator that goes wrong"):
            return investigation.explain_overflow(result, overflow) if overflow else investigation.explain(result)
