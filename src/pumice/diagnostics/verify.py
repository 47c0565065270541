"""`program.verify`: compare with PyTorch, and bisect for the first operator that goes wrong."""

import bisect
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram

from pumice import compiler, progress
from pumice.diagnostics.compare import HALF_MAX, Difference, compare, largest, tolerance_for
from pumice.diagnostics.prefixes import Prefixes, producer
from pumice.errors import InputError
from pumice.frontend.origins import origin_of
from pumice.options import Options
from pumice.plan.model import Origin
from pumice.runtime import BoundMethod, Program
from pumice.runtime.arguments import Argument
from pumice.runtime.arrays import STORAGE, to_torch
from pumice.runtime.tensors import on_host


@dataclass(frozen=True)
class Verification:
    """True if every output agrees with PyTorch's. Printed, it says what differs, where that starts, and what to do."""

    outputs: tuple[Difference, ...]
    tolerance: float
    op: str = ""  # The first operator that goes wrong.
    source: str = ""  # Its "file.py:line".
    module: str = ""
    explanation: str = ""
    keep_fp32: tuple[str, ...] = ()  # A value of that option under which the program was found to agree.

    @property
    def ok(self) -> bool:
        return not any(output.fault for output in self.outputs)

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
    return (
        origin.op + (f" at {origin.source}" if origin.source else "") + (f" (in {origin.module})" * bool(origin.module))
    )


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


class _Investigation:
    def __init__(self, prefixes: Prefixes, options: Options, leaves: list[Any], tolerance: float) -> None:
        self._options, self._leaves, self._tolerance = options, leaves, tolerance
        self._prefixes = prefixes
        self._values = self._prefixes.values(leaves)

    def _run(self, exported: ExportedProgram, **changes: Any) -> list[Any]:
        options = dataclasses.replace(self._options, **changes)
        with Program(compiler.build({"forward": exported}, None, options), options.device) as program:
            return program.method().runner.run(_copies(self._leaves))

    def differences(self, got: Sequence[Any]) -> tuple[Difference, ...]:
        want = (self._values[node] for node in self._prefixes.results)
        return tuple(compare(a, b, self._tolerance) for a, b in zip(got, want, strict=True))

    def _faults_after(self, step: int) -> list[tuple[fx.Node, str]]:
        nodes = self._prefixes.live_after(step)
        got = self._run(self._prefixes.returning(nodes))
        faults = [(n, compare(a, self._values[n], self._tolerance).fault) for n, a in zip(nodes, got, strict=True)]
        return [(node, fault) for node, fault in faults if fault]

    def _too_large(self) -> dict[fx.Node, float]:
        """The values that half precision cannot hold."""
        tensors = (
            (node, x) for node, x in self._values.items() if isinstance(x, torch.Tensor) and x.is_floating_point()
        )
        return {node: peak for node, x in tensors if (peak := largest(x)) > HALF_MAX}

    def _cure(self, nodes: Sequence[fx.Node]) -> tuple[str, ...]:
        """Their modules, or else their operators, if keeping those in fp32 makes the outputs agree."""
        origins = [origin_of(producer(node)) for node in nodes]
        for names in ([o.module or o.op for o in origins], [o.op for o in origins]):
            kept = tuple(dict.fromkeys([*map(str, self._options.keep_fp32), *names]))
            if not any(each.fault for each in self.differences(self._run(self._prefixes.whole, keep_fp32=kept))):
                return kept
        return ()

    def explain(self, result: Verification) -> Verification:
        steps, faults_after = range(len(self._prefixes.steps)), functools.cache(self._faults_after)
        first = bisect.bisect_left(steps, True, key=lambda step: bool(faults_after(step)))
        if first == len(steps):
            explanation = (
                "Compiled afresh, every operator agrees with PyTorch. So the model's weights or state have changed "
                "since this program was compiled: compile it again."
            )
            return dataclasses.replace(result, explanation=explanation)
        node, fault = faults_after(first)[0]
        origin = origin_of(producer(node))
        kept: tuple[str, ...]
        if torch.Tag.nondeterministic_seeded in getattr(producer(node).target, "tags", ()):
            advice, kept = "It draws random numbers, and Pumice's generator is not PyTorch's.", ()
        elif self._options.precision == "fp16":
            advice, kept = self._blame_half(node)
        else:
            advice, kept = _other_causes(self._options, origin), ()
        explanation = f"The first operator to go wrong is {_where(origin)}: its result {fault}.\n{advice}"
        return Verification(
            result.outputs, result.tolerance, origin.op, origin.source, origin.module, explanation, kept
        )

    def _blame_half(self, node: fx.Node) -> tuple[str, tuple[str, ...]]:
        large = self._too_large()
        involved = [each for value in large for each in (value, *value.users) if each.op == "call_function"]
        cause = "Half precision may be too coarse for it."
        if large:
            value = next(iter(large))
            what = f"the result of {_where(origin_of(producer(value)))}" if value in involved else repr(value.name)
            cause = (
                f"This is an overflow: {what} reaches {large[value]:.3g}, and half precision ends at {HALF_MAX:.0f}."
            )
        kept = self._cure([*involved, node])
        cure = f"keep_fp32={list(kept)} cures it." if kept else 'Compile with precision="fp32".'
        return f"{cause} {cure}", kept


def _other_causes(options: Options, origin: Origin) -> str:
    if options.quantize:
        return f"Its weights may need more bits than quantize={options.quantize!r} leaves them."
    return (
        "Unless it only magnifies rounding (a near-tie, or a difference of large numbers), this is a bug in Pumice or "
        f"the driver: run `pumice selftest` and report it. Meanwhile, host_ops=[{origin.op!r}] runs it in PyTorch."
    )


def _initial_state(exported: ExportedProgram) -> dict[str, torch.Tensor]:
    """Copies of the buffers of a model that may mutate them, since running it in PyTorch will."""
    schemas = (getattr(node.target, "_schema", None) for node in exported.graph.nodes)
    mutates = exported.graph_signature.buffers_to_mutate or any(schema and schema.is_mutable for schema in schemas)
    return {name: buffer.detach().clone() for name, buffer in exported.named_buffers()} if mutates else {}


class Verifier:
    """Holds a program's source. It starts from the initial state, and changes neither state nor arguments."""

    def __init__(self, methods: Mapping[str, ExportedProgram], options: Options, tolerance: float | None = None):
        self.methods, self.options, self.tolerance = methods, options, tolerance
        self._state = {name: _initial_state(exported) for name, exported in methods.items()}

    @torch.no_grad()
    def __call__(self, program: Program, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verification:
        if program.plan.state:
            program = Program(program.bundle, program.device)
        leaves = _leaves(program.method(name), args, kwargs)
        got = program.method(name).runner.run(_copies(leaves))
        plan = program.plan
        as_built: dict[str, Any] = {"precision": plan.precision, "targets": (plan.target,), "device": program.device}
        options = dataclasses.replace(self.options, **as_built)
        tolerance = tolerance_for(options.precision, options.quantize) if self.tolerance is None else self.tolerance
        investigation = _Investigation(Prefixes(self.methods[name], self._state[name]), options, leaves, tolerance)
        result = Verification(investigation.differences(got), tolerance)
        if result.ok:
            return result
        with progress.task("Looking for the first operator that goes wrong"):
            return investigation.explain(result)
