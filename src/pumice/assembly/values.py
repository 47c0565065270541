"""What a method holds on the host, and where each of its dynamic sizes is read from."""

from collections.abc import Sequence

from pumice.assembly.blocks import add_recipe, recipe_of
from pumice.assembly.sizes import plan_size
from pumice.ir.graph import Role, Tensor
from pumice.ir.index import INT32_MAX, Index, Symbol, constant_term, counts, product, terms
from pumice.ir.rooms import room
from pumice.plan import model
from pumice.weights.recipes import Recipe


class HostValues:
    def __init__(self, recipes: dict[str, Recipe]) -> None:
        self._recipes = recipes
        self._numbers: dict[Tensor | Symbol, int] = {}
        self.values: list[model.HostValue] = []
        self.symbols: dict[Symbol, model.Symbol] = {}

    def number(self, tensor: Tensor) -> int:
        tensor = tensor.whole
        form = tensor.host
        assert form is not None
        # Both sides of a branch may work out one size.
        key = form.size if tensor.role is Role.OUTPUT and isinstance(form.size, Symbol) else tensor
        if key not in self._numbers:
            self._numbers[key] = len(self.values)
            size = None if form.size is None else plan_size(form.size)
            blob = add_recipe(self._recipes, recipe_of(tensor)) if tensor.role is Role.CONSTANT else None
            shape = tuple(map(plan_size, form.shape))
            most = plan_size(room(product(form.shape))) if any(map(counts, form.shape)) else None
            self.values.append(model.HostValue(tensor.name, form.dtype, shape, form.number, size, blob, room=most))
        return self._numbers[key]

    def alias(self, tensors: Sequence[Tensor], known: Sequence[Tensor]) -> None:
        """Makes each tensor another name for its counterpart's value."""
        self._numbers.update({x.whole: self.number(other) for x, other in zip(tensors, known, strict=True)})

    def supplied(self, tensors: tuple[Tensor, ...]) -> tuple[int, ...]:
        """Numbers values that the caller or a stage supplies, and binds the sizes that first show in them."""
        extents: list[tuple[Tensor, int | None, Index]] = []
        for tensor in tensors:
            assert tensor.host is not None
            size = tensor.host.size
            extents += [(tensor, *x) for x in enumerate(tensor.host.shape)] if size is None else [(tensor, None, size)]
        numbers = tuple(map(self.number, tensors))
        for tensor, dim, extent in sorted(extents, key=lambda x: not isinstance(x[2], Symbol)):
            match terms(extent - constant_term(extent)):
                case [((Symbol() as symbol,), scale)] if symbol not in self.symbols:
                    high = None if symbol.high in (INT32_MAX, 2**63 - 1) else symbol.high
                    where = (self.number(tensor), dim, scale, constant_term(extent))
                    self.symbols[symbol] = model.Symbol(symbol.name, symbol.low, high, *where)
        return numbers
