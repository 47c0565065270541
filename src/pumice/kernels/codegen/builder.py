"""Assembles one kernel: bindings, push constants, generated functions, and a hand-written skeleton or a main."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pumice.ir.algebra import ceil_div
from pumice.ir.graph import Condition, Store
from pumice.ir.index import Atom, Index, Var, counts
from pumice.ir.index_ranges import known_le, minimum
from pumice.ir.packed import line_of
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Placeholder, Scalar, loads
from pumice.ir.scalar_bounds import may_overflow
from pumice.kernels.codegen.emitter import Emitter, Unit
from pumice.kernels.codegen.packing import packed_bytes, packed_halves
from pumice.kernels.codegen.scope import KernelScope
from pumice.kernels.codegen.spelling import preamble, type_name
from pumice.kernels.codegen.storage import unit_type
from pumice.kernels.launch import Launch
from pumice.plan.dtypes import DType
from pumice.plan.target import SOFTWARE_LOOP_LIMIT

Parameters: TypeAlias = Sequence[Var | Placeholder]


@dataclass(frozen=True)
class Fetched:
    """A Slang structure that holds memory as it was read."""

    type: str
    fields: Mapping[Unit, str]


class KernelBuilder(KernelScope):
    """A template asks for functions that load its operands and store its results, then names its skeleton."""

    def constants(self, **values: Index | bool) -> None:
        """Names for the skeleton. Those of dynamic sizes are not compile-time constants."""
        for name, value in values.items():
            if isinstance(value, int):
                self.define(f"static const {type(value).__name__} {name} = {str(value).lower()};")
            else:
                self.define(f"#define {name} ({self.size(value)})")

    def fetch_function(self, name: str, parameters: Sequence[Var], values: Sequence[Scalar]) -> Fetched:
        """Defines `Fetched_name fetch_name(parameters)`, which only starts the loads that these values need.

        A function that is given the result takes it as a first argument, and is the first to wait for memory.
        """
        body = self.emitter(parameters)
        body.prepare(loads(*values))
        fields = {unit: f"u{i}" for i, unit in enumerate(body.units)}
        members = "".join(f" {unit_type(unit.size)} {field};" for unit, field in fields.items())
        self.define(f"struct Fetched_{name} {{{members or ' uint none;'} }};")
        body.line(f"return {{{', '.join(body.units.values()) or '0u'}}};")
        self._define_function(f"Fetched_{name}", f"fetch_{name}", parameters, body)
        return Fetched(f"Fetched_{name}", fields)

    def function(
        self, name: str, parameters: Parameters, values: Sequence[Scalar], *fetched: Fetched, parts: int = 0
    ) -> None:
        """Defines `name(parameters)`, which gives one to four values. Neighbouring loads become one.

        Each variable's argument must lie within its extent, which is all that keeps unclamped loads in bounds.
        With `parts`, the values are so many such vectors, and a last argument, which should be a constant, picks one.
        """
        count = len(values) // max(parts, 1)
        kind = type_name(values[0].dtype) + (str(count) if count > 1 else "")
        self._define_in_parts(kind, name, parameters, values, fetched, parts, Emitter.values)

    def packed_function(
        self, name: str, parameters: Parameters, values: Sequence[Scalar], *fetched: Fetched, parts: int = 0
    ) -> None:
        """As `function`, for a uint4 of 8 floats in the node's 16-bit precision, or of 16 bytes.

        Those that come straight from memory, masked or not, are never unpacked.
        """

        def words(body: Emitter, values: Sequence[Scalar]) -> list[str]:
            if values[0].dtype is DType.I8:
                return packed_bytes(body, values)
            if self.precision is DType.BF16:
                return packed_halves(body, values, DType.BF16)
            body.watch(None, [reach for reach, x in _reaches(values).items() if may_overflow(x)])
            return packed_halves(body, values)

        self._define_in_parts("uint4", name, parameters, values, fetched, parts, words)

    def _define_in_parts(
        self,
        kind: str,
        name: str,
        parameters: Parameters,
        values: Sequence[Scalar],
        fetched: Sequence[Fetched],
        parts: int,
        spell: Callable[[Emitter, Sequence[Scalar]], list[str]],
    ) -> None:
        body, count = self.emitter(parameters, *fetched), len(values) // max(parts, 1)
        for part in range(parts - 1):
            with body.block(f"if (p{len(parameters)} == {part})"):
                body.line(f"return {kind}({', '.join(spell(body, values[part * count : (part + 1) * count]))});")
        body.line(f"return {kind}({', '.join(spell(body, values[-count:]))});")
        self._define_function(kind, name, (*parameters, Var(parts)) if parts else parameters, body, *fetched)

    def store_function(self, name: str, parameters: Parameters, stores: Sequence[Store], *fetched: Fetched) -> None:
        """Defines `void name(parameters)`, which does the stores. Neighbouring ones become one."""
        body = self.emitter(parameters, *fetched)
        body.store(stores)
        self._define_function("void", name, parameters, body, *fetched)

    def emitter(self, parameters: Parameters, *fetched: Fetched) -> Emitter:
        body = Emitter(self, {parameter: f"p{i}" for i, parameter in enumerate(parameters)})
        for given in fetched:
            body.names.update({unit: f"{given.type.lower()}.{field}" for unit, field in given.fields.items()})
        return body

    def _define_function(self, kind: str, name: str, parameters: Parameters, body: Emitter, *fetched: Fetched) -> None:
        types = ("int" if isinstance(x, Var) else type_name(x.dtype) for x in parameters)
        given = (f"{x.type} {x.type.lower()}" for x in fetched)
        signature = ", ".join((*given, *(f"{kind} p{i}" for i, kind in enumerate(types))))
        self.define(f"[ForceInline] {kind} {name}({signature})\n{{\n{body.text}\n}}")

    def _conditions(self) -> tuple[Condition, ...]:
        if not self.target.software or known_le(self._rounds, SOFTWARE_LOOP_LIMIT):
            return ()
        message = "the sizes need a longer loop than a software Vulkan driver runs; use a GPU, or smaller inputs"
        return (Condition(SOFTWARE_LOOP_LIMIT - self._rounds, message),)

    def finish(
        self,
        name: str,
        *,
        groups: Index,
        invocations: int,
        skeleton: str | None = None,
        subgroups: bool = False,
        flops: Index = 0,
    ) -> Launch:
        """The skeleton sees INVOCATIONS, GROUPS, and `int group_index(uint3 id)`, which may come out past GROUPS.

        It ends by calling `report_overflows()`. `subgroups` says that the kernel counts on the target's subgroup size.
        """
        groups, when = (groups * self._when, 1) if counts(self._when) else (groups, self._when)
        side = 1 << self.target.limits.groups.bit_length() - 1
        planes = ceil_div(groups, side * side) if side < 1 << 15 else 1
        grid = (minimum(groups, side), minimum(ceil_div(groups, side), side), planes)
        terms = [f"id.{axis} * {side**i}" for i, axis in enumerate("xyz") if not known_le(grid[i], 1)]
        own, self._definitions = self._definitions, [*self.narrowing.definitions()]
        self.constants(INVOCATIONS=invocations, GROUPS=groups)
        self.define(f"int group_index(uint3 id) {{ return int({' + '.join(terms) or 0}); }}")
        fields = "".join(f" int s{i};" for i in range(len(self._constants)))
        parts = [
            *preamble(self.target),
            "#define BFLOAT16" if self.precision is DType.BF16 else "",
            *self.storage.declarations(),
            f"struct Sizes {{{fields} }};\n[[vk::push_constant]] ConstantBuffer<Sizes> sizes;" if fields else "",
            *self._definitions,
            *own,
            f'#include "{skeleton}.slang"' if skeleton else "",
        ]
        return Launch(
            name,
            "\n".join(filter(None, parts)) + "\n",
            self.storage.bindings,
            tuple(self._constants),
            (grid[0] * when, *grid[1:]),
            invocations,
            self.target.subgroup_size if subgroups else None,
            flops,
            self._conditions(),
            tuple(self.storage.narrowest_stores.items()),
            self.narrowing.sites,
        )


def _reaches(values: Sequence[Scalar]) -> dict[Scalar, Scalar]:
    """Bounds on them, each with one of the values that it stands for. Packed weights with one scale share a bound."""
    lines = {(x.zero, x.top, x.scale, x.offset) if (x := line_of(value)) else value: value for value in values}
    return {line.reach if (line := line_of(value)) else value: value for value in lines.values()}


def at_each(values: Sequence[Scalar], places: Sequence[Mapping[Atom | Scalar, Index | Scalar]]) -> list[Scalar]:
    """The values with each of several substitutions: the way to make a vector of neighbours."""
    return [rewrite(value) for rewrite in map(Rewriter, places) for value in values]


def stores_at_each(stores: Sequence[Store], places: Sequence[Mapping[Atom | Scalar, Index | Scalar]]) -> list[Store]:
    return [store.rewritten(rewrite) for rewrite in map(Rewriter, places) for store in stores]
