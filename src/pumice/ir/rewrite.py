"""Rebuilding expressions with variables, placeholders or loads replaced, simplifying on the way."""

from collections.abc import Callable, Mapping
from typing import Any

from pumice.ir import ops
from pumice.ir.algebra import recombine
from pumice.ir.index import Atom, Binary, Div, Index, Lookup, Max, Min, Mod, Symbol, Var
from pumice.ir.index_ranges import map_atoms, maximum, minimum
from pumice.ir.scalar import Apply, Fold, IndexValue, Load, Reduce, Scalar
from pumice.plan.dtypes import DType

_BINARY: dict[type, Callable[[Index, Index], Index]] = {
    Div: lambda a, b: a // b,
    Mod: lambda a, b: a % b,
    Min: minimum,
    Max: maximum,
}


class Rewriter:
    """Replaces the keys of `given` (variables by indices, scalars by scalars), then passes each load to `on_load`.

    What those put in is not rewritten again, but what `expansions` puts in is. One rewriter shares its work among
    all the expressions it is given.
    """

    def __init__(
        self,
        given: Mapping[Any, Any] | None = None,
        on_load: Callable[[Load], Scalar] | None = None,
        expansions: Mapping[Scalar, Scalar] | None = None,
    ) -> None:
        self._expansions = expansions or {}
        self._done: dict[Any, Any] = dict(given or {})
        self._on_load = on_load
        # When only variables are replaced, whatever does not mention them stays as it is.
        only_variables = on_load is None and not expansions and all(isinstance(key, Var) for key in self._done)
        self._variables = frozenset(self._done) if only_variables else None

    def __call__(self, root: Scalar) -> Scalar:
        done, stack = self._done, [root]
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
            elif self._variables is not None and self._variables.isdisjoint(node.free):
                done[node] = node
            elif (expansion := self._expansions.get(node)) is not None:
                if expansion in done:
                    done[node] = done[expansion]
                else:
                    stack.append(expansion)
            elif waiting := [child for child in node.children if child not in done]:
                stack += waiting
            else:
                done[node] = self._rebuild(node)
        result: Scalar = done[root]
        return result

    def index(self, index: Index) -> Index:
        if isinstance(index, int) or index.is_size:
            return index
        if index not in self._done:
            self._done[index] = (
                self._atom(index) if isinstance(index, Atom) else recombine(map_atoms(index, self.index))
            )
        result: Index = self._done[index]
        return result

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Binary):
            return _BINARY[type(atom)](self.index(atom.left), self.index(atom.right))
        if isinstance(atom, Lookup):
            value = self(atom.value)
            known = ops.as_index(value)
            return Lookup(value, atom.low, atom.high) if known is None else known
        assert isinstance(atom, Var | Symbol)
        return atom

    def _rebuild(self, node: Scalar) -> Scalar:
        operands = tuple(map(self._done.__getitem__, node.operands))
        match node:
            case Apply():
                return node if operands == node.arguments else _reapply(node.op, operands, node.dtype)
            case Load():
                load = Load(node.tensor, tuple(map(self.index, node.index)))
                return self._on_load(load) if self._on_load else load
            case IndexValue():
                return ops.scalar(self.index(node.index), node.dtype)
            case Reduce():
                return Reduce(node.kind, node.var, operands[0])
            case Fold():
                n = len(node.carried)
                return Fold(node.var, self.index(node.count), node.carried, operands[:n], operands[n:], node.result)
        return node


def _reapply(op: str, arguments: tuple[Scalar, ...], dtype: DType) -> Scalar:
    match op:
        case "select":
            return ops.where(*arguments)
        case "cast":
            return ops.cast(arguments[0], dtype)
        case "bitcast":
            return ops.bitcast(arguments[0], dtype)
        case "narrow":
            return ops.narrow(arguments[0])
        case "signed_byte":
            return ops.signed_byte(arguments[0])
        case "level":
            return ops.level(*arguments)
    return ops.apply(op, *arguments)


def substitute(value: Scalar, given: Mapping[Any, Any]) -> Scalar:
    return Rewriter(given)(value)


def at_neighbours(value: Scalar, var: Var, start: Index, count: int) -> list[Scalar]:
    """With the variable at so many places in a row. What a quarter of them have in common is rewritten only once."""
    if count <= 4 or count % 4:
        return [substitute(value, {var: start + i}) for i in range(count)]
    within = Var(part := count // 4)
    quarters = (substitute(value, {var: start + i * part + within}) for i in range(4))
    return [x for quarter in quarters for x in at_neighbours(quarter, within, 0, part)]
