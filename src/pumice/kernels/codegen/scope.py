"""What the functions of one kernel share."""

from pumice.ir.graph import Node, Tensor
from pumice.ir.index import Binary, Counted, Div, Expr, Index, Mod, counts
from pumice.ir.index_ranges import known_le
from pumice.kernels.codegen.indices import spell_binary, spell_size
from pumice.kernels.codegen.narrowing import Narrowing
from pumice.kernels.codegen.storage import Storage
from pumice.plan.dtypes import DType
from pumice.plan.target import Target


class KernelScope:
    """Bindings, push constants and definitions, to which each function adds what it turns out to need."""

    def __init__(self, node: Node, target: Target) -> None:
        self.target = target
        self.storage = Storage(node, target, self.push)
        self.narrowing = Narrowing(node, target, self.storage, self.push)
        self.precision: DType = getattr(node, "precision", DType.F32)
        self._when = node.when
        self._constants: list[Index | Tensor] = []
        self._definitions: list[str] = []
        self._rounds: Index = 0

    def push(self, size: Index | Tensor) -> str:
        """A push constant that the host sets to this size, or to this tensor's offset in its window.

        A size that the host does not know is worked out from memory.
        """
        if isinstance(size, Expr) and counts(size):
            return self._counted(size)
        if size not in self._constants:
            self._constants.append(size)
        return f"sizes.s{self._constants.index(size)}"

    def _counted(self, size: Expr) -> str:
        if isinstance(size, Counted):
            return f"int({self.storage.read(size.tensor, 4, '0')})"
        if not isinstance(size, Binary):
            return f"({self.size(size)})"
        left, right = (f"({self.size(x)})" for x in size.operands)
        if isinstance(size, Div | Mod) and not known_le(1, size.right):  # As on the host.
            return f"select({right} > 0, {spell_binary(size, left, f'max({right}, 1)')}, 0)"
        return f"({spell_binary(size, left, right)})"

    def size(self, size: Index) -> str:
        """A Slang `int` expression that is valid anywhere in the kernel, and constant if the size is."""
        return spell_size(size, self.push)

    def define(self, text: str) -> None:
        self._definitions.append(text)

    def scratch(self, element: str) -> str:
        """An array in shared memory with an element for each thread."""
        declaration = f"groupshared {element} scratch_{element}[INVOCATIONS];"
        if declaration not in self._definitions:
            self.define(declaration)
        return f"scratch_{element}"

    def loops(self, rounds: Index) -> None:
        """Declares how many times a thread goes round a loop, so that no driver can cut it short unnoticed."""
        self._rounds += rounds
