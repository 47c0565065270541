"""Scalar expressions to Slang statements.

There is no vectoriser as such. A generator hands over the expressions of several neighbouring positions at once;
what they share is computed once, and loads and stores that turn out adjacent and aligned are made as one.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, known_multiple
from pumice.ir.graph import STATUS, Store, Tensor
from pumice.ir.index import Index, constant_term
from pumice.ir.index_ranges import known_within, maximum
from pumice.ir.scalar import Apply, Const, Fold, IndexValue, Load, Reduce, Scalar
from pumice.ir.scalar_bounds import may_overflow
from pumice.kernels.codegen import storage
from pumice.kernels.codegen.body import Body
from pumice.kernels.codegen.inner_loops import emit_folds, emit_reductions
from pumice.kernels.codegen.packing import packed_halves
from pumice.kernels.codegen.spelling import literal, primitive, type_name, widened
from pumice.plan.dtypes import DType


class Unit(NamedTuple):
    """The `number`-th run of `size` bytes of a tensor."""

    tensor: Tensor
    size: int
    number: Index


class Emitter(Body):
    """A body that computes scalars and stores them."""

    # Values

    def prepare(self, roots: Iterable[Scalar]) -> None:
        """Computes every part of these expressions whose variables exist by now, which hoists it out of loops.

        Parts go in waves, each of what needs only earlier waves' loops, so that loads are issued early and
        independent reductions share a loop.
        """
        waves: dict[int, list[Scalar]] = {}
        wave: dict[Scalar, int] = {}
        for node in self._missing(roots):
            wave[node] = max(
                (wave[x] + isinstance(x, Reduce | Fold) * self._ready(x) for x in node.children if x in wave), default=0
            )
            if self._ready(node):
                waves.setdefault(wave[node], []).append(node)
        for _, nodes in sorted(waves.items()):
            wanted = {_place(node) for node in nodes if isinstance(node, Load)}
            for node in nodes:
                if node not in self.names and not isinstance(node, Reduce | Fold):
                    self.names[node] = self._compute(node, wanted)
            emit_folds(self, [node for node in nodes if isinstance(node, Fold) and node not in self.names])
            emit_reductions(self, [node for node in nodes if isinstance(node, Reduce) and node not in self.names])

    def _ready(self, node: Scalar) -> bool:
        return all(x in self.names for x in node.free)

    def _missing(self, roots: Iterable[Scalar]) -> Iterator[Scalar]:
        seen: set[Scalar] = set()
        stack = [(root, False) for root in roots][::-1]
        while stack:
            node, expanded = stack.pop()
            if expanded:
                yield node
            elif node not in seen and node not in self.names:
                seen.add(node)
                stack.append((node, True))
                stack.extend((child, False) for child in reversed(node.children))

    def _compute(self, node: Scalar, wanted: set[tuple[Tensor, Index, int]]) -> str:
        match node:
            case Const():
                return literal(node)
            case IndexValue():
                index = f"int({self.index(node.index)})"
                wide = node.dtype is DType.I64
                return self.let(type_name(node.dtype), widened(index, self.kernel.target) if wide else index)
            case Load():
                return self.let(type_name(node.dtype), storage.decode(node.dtype, self._words(node, wanted)))
        assert isinstance(node, Apply)
        return self.let(
            type_name(node.dtype), primitive(node, [self.names[x] for x in node.arguments], self.kernel.target)
        )

    # Loads

    @property
    def units(self) -> dict[Unit, str]:
        """The memory that has been read so far."""
        return {key: name for key, name in self.names.items() if isinstance(key, Unit)}

    def _words(self, load: Load, wanted: set[tuple[Tensor, Index, int]]) -> list[str]:
        """The words that hold an element, read along with as many wanted neighbours as alignment allows."""
        tensor, base, shift = _place(load)
        itemsize = tensor.dtype.itemsize
        # The status is read through the view that writes it, since the validation layer judges each view apart.
        size = itemsize if tensor is STATUS else storage.WIDEST
        while size > max(itemsize, 4):
            count = size // itemsize
            start = shift - shift % count
            halves = {2 * i // count for i in range(count) if (tensor, base, start + i) in wanted}
            if known_multiple(base, count) and (
                len(halves) == 2 or (tensor, size, (base + start) // count) in self.names
            ):
                break
            size //= 2
        count = size // itemsize
        unit = self._unit(tensor, size, load.index[0])
        if not known_multiple(base, count):
            return [f"({unit} >> ({self.index(load.index[0] % count)}) * {8 * itemsize})"]
        first, bits = divmod(shift % count * itemsize * 8, 32)
        words = [f"{unit}.{part}" for part in "xyzw"[first : first + max(itemsize // 4, 1)]] if size > 4 else [unit]
        if size > 4 or itemsize < 4:
            self.names[load, "word"] = words[0], bits
        return [f"({words[0]} >> {bits})"] if bits else words

    def _unit(self, tensor: Tensor, size: int, offset: Index) -> str:
        count = size // tensor.dtype.itemsize
        key = Unit(tensor, size, offset // count)
        if key not in self.names:
            at = self.index(offset // count)
            if not known_within(offset, tensor.numel):
                at = f"min(uint({at}), uint({self.index(maximum(ceil_div(tensor.numel, count) - 1, 0))}))"
            self.names[key] = self.let(storage.unit_type(size), self.kernel.storage.read(tensor, size, at))
        name: str = self.names[key]
        return name

    # Stores

    def store(self, stores: Sequence[Store]) -> None:
        """Everything is read before anything is written, unless guards differ."""
        by_guard: dict[Scalar, list[Store]] = {}
        for store in stores:
            by_guard.setdefault(store.guard, []).append(store)
        by_guard.pop(ops.FALSE, None)
        if self.team or any(store.base for store in stores):
            self.prepare(x for group in by_guard.values() for store in group for x in store.expressions)
        for guard, group in by_guard.items():
            if guard is ops.TRUE:
                self._write(group)
            else:
                with self.block(f"if ({self.values([guard])[0]})"):
                    self._write(group)

    def watch(self, stored: Tensor | None, values: Sequence[Scalar]) -> None:
        """Has the kernel report any of these that is too large for a half."""
        for line in self.kernel.narrowing.watch(stored, self.values(values)):
            self.line(line)

    def _write(self, stores: Sequence[Store]) -> None:
        self.prepare(x for store in stores for x in store.expressions)
        left = {_place(store.tensor[store.index]): store.value for store in stores}
        while left:
            tensor, base, shift = next(iter(left))
            dtype = tensor.dtype
            count = storage.WIDEST // dtype.itemsize
            while True:
                run = [(tensor, base, shift - shift % count + i) for i in range(count)]
                whole = count * dtype.itemsize >= 4 and known_multiple(base, count) and all(x in left for x in run)
                if whole or count == 1:
                    break
                count //= 2
            values = [left.pop(place) for place in run]
            if dtype is DType.F16:
                self.watch(tensor, [*filter(may_overflow, values)])
                words = packed_halves(self, values)
            else:
                words = storage.encode(dtype, self.values(values))
            unit = self.index((base + shift) // count)
            for line in self.kernel.storage.write(tensor, count * dtype.itemsize, unit, words):
                self.line(line)


def _place(load: Load) -> tuple[Tensor, Index, int]:
    """A flat load's tensor, and its offset as a variable part and a constant."""
    (offset,) = load.index
    return load.tensor, offset - constant_term(offset), constant_term(offset)
