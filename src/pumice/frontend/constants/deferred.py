"""Tensors that are recipes, and so take no memory. A module that holds them is exported like any other.

Whatever only moves or converts their elements gives another. Any other operator reads the values, and runs as usual.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pumice.errors import PumiceError
from pumice.frontend import private
from pumice.frontend.aten.operators import aten
from pumice.frontend.constants.translation import reads_storage, recipe_for
from pumice.weights.boxes import cut
from pumice.weights.evaluation import Evaluator
from pumice.weights.recipes import Recipe, Source, filled, literal, map_recipes
from pumice.weights.references import Reference

_ALIASES = (aten.detach.default, aten.alias.default)
_COPIES = (aten.cat.default, aten.stack.default, aten.clone.default, aten._unsafe_view.default)


class Deferred(torch.Tensor):
    """It claims to be contiguous and on the CPU. A view of one is a value, and shares nothing with it."""

    recipe: Recipe
    references: Mapping[str, Reference]  # Of a whole checkpoint, which has the recipe's sources.
    place: object  # Stands for its memory: it tells two buffers apart that start with the same values.

    @staticmethod
    def __new__(cls: type, recipe: Recipe, references: Mapping[str, Reference], place: object = None) -> "Deferred":
        self: Deferred = private.wrapper_subclass(cls, recipe.shape, dtype=recipe.dtype, device="cpu")
        self.recipe, self.references, self.place = recipe, references, place or object()
        return self

    def read(self) -> torch.Tensor:
        return Evaluator(self.references).whole(self.recipe)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise _unchangeable("Giving it another shape or dtype")
        new = value if isinstance(value, Deferred) else Deferred(literal(value), {})
        self.recipe, self.references = new.recipe, new.references

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first: Any = args[0] if args else None
        kwargs = kwargs or {}
        if op in _ALIASES:
            return Deferred(first.recipe, first.references, first.place)
        if op is aten._to_copy.default and (kwargs.get("device") or first.device).type == "cpu":
            return Deferred(first.recipe.to(kwargs.get("dtype") or first.dtype), first.references)
        parameters = private.schema(op).arguments
        given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
        if any(x.alias_info and x.alias_info.is_write and isinstance(given.get(x.name), cls) for x in parameters):
            raise _unchangeable(str(op))
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if all(isinstance(x, Deferred) for x in tensors):
            if op is aten.equal.default:
                return _are_equal(*args)
            checkpoints = {id(x.references): x.references for x in tensors if isinstance(x, Deferred) and x.references}
            if len(checkpoints) <= 1 and _can_wait(op):
                return _deferred(op, args, kwargs, next(iter(checkpoints.values()), {}))
        args, kwargs = pytree.tree_map_only(Deferred, Deferred.read, (args, kwargs))
        return op(*args, **kwargs)


def stored(references: Mapping[str, Reference]) -> dict[str, Deferred]:
    """Each tensor of a checkpoint."""
    return {name: Deferred(Source(x.shape, x.dtype, name), references) for name, x in references.items()}


def zeros(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Deferred:
    """For a large buffer that only a program changes, such as a cache."""
    return Deferred(filled(shape, 0, dtype), {})


def _can_wait(op: Any) -> bool:
    is_arithmetic = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return (op.is_view and not reads_storage(op)) or op in _COPIES or is_arithmetic


def _deferred(op: Any, args: Any, kwargs: Any, references: Mapping[str, Reference]) -> Any:
    def without_values(x: Deferred) -> torch.Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    example = op(*pytree.tree_map_only(Deferred, without_values, args), **kwargs)
    made = recipe_for(op, pytree.tree_map_only(Deferred, lambda x: x.recipe, args), kwargs, example, "")
    results = map_recipes(lambda x: Deferred(x, references), made)
    return list(results) if isinstance(example, list) else results


def _are_equal(a: Deferred, b: Deferred) -> bool:
    """A piece at a time: this is asked of a vocabulary's table and the output layer that may be tied to it."""
    if a.shape != b.shape:
        return False
    ours, theirs = Evaluator(a.references), Evaluator(b.references)
    return all(torch.equal(ours.part(a.recipe, box), theirs.part(b.recipe, box)) for box in cut(a.shape))


def _unchangeable(what: str) -> PumiceError:
    return PumiceError(
        f"{what} would change a weight that is read from its file as it is needed. To edit a model's weights, load it "
        "with its own library, and give it to pumice.optimize."
    )
