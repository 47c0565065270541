"""The statements of one function, and the names of what they have computed."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pumice.ir.algebra import ceil_div
from pumice.ir.index import Atom, Binary, Index, Lookup, Var
from pumice.ir.scalar import Placeholder, Scalar
from pumice.kernels.codegen.indices import spell_binary, spell_size
from pumice.kernels.codegen.scope import KernelScope
from pumice.kernels.codegen.teams import Team


class Body(ABC):
    def __init__(self, kernel: KernelScope, names: Mapping[Var | Placeholder, str]) -> None:
        self.kernel = kernel
        self.team: Team | None = None  # The threads that share reductions, while all of them are here together.
        self.rounds: Index = 1  # How many times the current block runs.
        self.names: ChainMap[Hashable, Any] = ChainMap(dict(names.items()))
        self._lines: list[str] = []
        self._count = 0

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    def line(self, text: str) -> None:
        self._lines.append("    " * len(self.names.maps) + text)

    def let(self, kind: str, value: str) -> str:
        name = self.fresh()
        self.line(f"{kind} {name} = {value};")
        return name

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        outer = self.names, self.team, self.rounds
        self.names, self.team = self.names.new_child(), None
        yield
        self.names, self.team, self.rounds = outer
        self.line("}")

    @contextmanager
    def loop(self, var: Var, *, start: str = "0", stride: int = 1, count: Index | None = None) -> Iterator[None]:
        name = self.fresh()
        end = self.index(var.extent if count is None else count)
        with self.block(f"for (int {name} = {start}; {name} < {end}; {name} += {stride})"):
            self.names[var] = name
            if count is None or count == var.extent:
                self.kernel.loops(self.rounds * (ceil_div(var.extent, stride) + 1))  # Leaving takes a round too.
                self.rounds *= ceil_div(var.extent, stride)
            yield

    def values(self, roots: Sequence[Scalar]) -> list[str]:
        self.prepare(roots)
        return [self.names[root] for root in roots]

    @abstractmethod
    def prepare(self, roots: Iterable[Scalar]) -> None:
        """Names every part of these expressions that can be computed here."""

    def index(self, index: Index) -> str:
        return spell_size(index, self._atom)

    def _atom(self, atom: Atom) -> str:
        if atom.is_size:
            return self.kernel.push(atom)
        if isinstance(atom, Lookup):
            return self.values([atom.value])[0]
        if atom not in self.names:
            assert isinstance(atom, Binary), f"{atom} is used outside its loop"
            self.names[atom] = self.let("int", spell_binary(atom, self.index(atom.left), self.index(atom.right)))
        name: str = self.names[atom]
        return name
