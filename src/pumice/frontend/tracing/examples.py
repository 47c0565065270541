"""Example arguments as export needs them."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ShapesCollection
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.shapes import UNBOUNDED, Point, Shapes, evaluate, expression, extents, symbols_of

_ENLARGED = (3, 2)  # At 2, the slice x[1:] would be traced as a size of 1 in its turn.


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any

    @staticmethod
    def of(module: torch.nn.Module, inputs: Any, dynamic_shapes: Any) -> "Example":
        if isinstance(inputs, Mapping):
            args, kwargs = (), dict(inputs)
        else:
            args, kwargs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
        if isinstance(dynamic_shapes, ShapesCollection):  # It knows tensors by identity.
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        # Fresh copies: export would take two arguments that share memory for one, and may mutate what it is given.
        args, kwargs = pytree.tree_map_only((torch.Tensor, np.ndarray), _fresh, (args, kwargs))
        return Example(args, kwargs, dynamic_shapes)

    @property
    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    @property
    def is_empty(self) -> bool:
        return any(0 in shape for shape in _shapes(self.leaves))

    def enlarged(self, module: torch.nn.Module) -> Iterator["Example"]:
        """Export makes a size of 0 or 1 static. These have more there, in ever fewer of the automatic dimensions."""
        dims = self._dynamic_dims(module)
        tried = [_shapes(self.leaves)]
        for automatic in (lambda axis: True, lambda axis: axis == 0, lambda axis: False):
            for least in _ENLARGED:
                grown = {
                    id(x): _like(x, [_grown(n, dim, least, automatic(axis)) for axis, (n, dim) in enumerate(sizes)])
                    for x, sizes in dims
                }
                args, kwargs = pytree.tree_map(lambda x, grown=grown: grown.get(id(x), x), (self.args, self.kwargs))
                example = replace(self, args=args, kwargs=kwargs)
                if _shapes(example.leaves) not in tried:
                    tried.append(_shapes(example.leaves))
                    yield example

    def least(self, module: torch.nn.Module) -> list[int | None]:
        """The least size that was declared for each of the arguments' extents, if any."""
        declared = {id(x): [getattr(dim, "min", None) for _, dim in sizes] for x, sizes in self._dynamic_dims(module)}
        return [low for x in self.leaves for low in declared.get(id(x), [None for _ in extents([x])])]

    def _dynamic_dims(self, module: torch.nn.Module) -> list[tuple[torch.Tensor, list[tuple[int, Any]]]]:
        """Each tensor, with the size and the declaration of each of its dimensions."""
        found = []

        def note(_path: Any, leaf: Any, declared: Any) -> None:
            if isinstance(leaf, torch.Tensor) and declared:
                by_axis = declared if isinstance(declared, dict) else dict(enumerate(declared))
                found.append((leaf, [(n, by_axis.get(axis)) for axis, n in enumerate(leaf.shape)]))

        if isinstance(self.dynamic_shapes, dict | tuple | list) and self.dynamic_shapes:
            named = _by_name(module, self.args, self.kwargs)
            given = named if isinstance(self.dynamic_shapes, dict) else type(self.dynamic_shapes)(named.values())
            private.map_with_shapes(note, given, self.dynamic_shapes, tree_name="inputs")
        return found


def _grown(size: int, dim: Any, least: int, automatic: bool) -> int:
    root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda value: value)
    kind = getattr(dim, "type", None)
    if not hasattr(dim, "max") or kind is Dim.STATIC.type or (kind is Dim.AUTO.type and not automatic):
        return size
    if size not in (derive(0), derive(1)):
        return size
    grown: int = derive(least if root.max is None else int(min(least, root.max)))
    return grown


def example_at(
    module: torch.nn.Module, nesting: pytree.TreeSpec, shapes: Shapes, point: Point, fixed: Point
) -> Example:
    """Arguments like the traced ones, at another point. What only the `fixed` symbols decide is static."""

    def value(size: Any) -> Any:
        return evaluate(expression(size), point) if isinstance(size, torch.SymInt) else size

    def declared(size: Any) -> Any:
        if isinstance(size, torch.Tensor):
            return {axis: dim for axis, dim in enumerate(map(declared, size.shape)) if dim} or None
        expr = expression(size) if isinstance(size, torch.SymInt) else None
        if expr is None or fixed.keys() >= set(symbols_of(expr)):
            return None
        low, high = shapes.bounds(expr) if expr in shapes.ranges else (0, UNBOUNDED)
        return Dim.AUTO(min=low if low > 2 else None, max=high if 0 <= high < UNBOUNDED else None)

    leaves = [_like(x, [*map(value, x.shape)]) if isinstance(x, torch.Tensor) else value(x) for x in shapes.inputs]
    declarations = [_Leaf(declared(x)) for x in shapes.inputs]
    named = _by_name(module, *nesting.unflatten(declarations))
    args, kwargs = nesting.unflatten(leaves)
    return Example(args, kwargs, private.map_with_shapes(lambda _, leaf: leaf.value, named))


@dataclass(frozen=True)
class _Leaf:
    value: Any


def _by_name(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(inspect.signature(module.forward).bind(*args, **kwargs).arguments)


def _shapes(leaves: Sequence[Any]) -> list[Any]:
    return [x.shape for x in leaves if isinstance(x, torch.Tensor)]


def _like(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """With its axes in the same order in memory. Export reads no values."""
    strides = [n.node.hint if isinstance(n, torch.SymInt) else n for n in x.stride()]
    order = sorted(range(x.dim()), key=lambda axis: -strides[axis])
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _fresh(example: Any) -> torch.Tensor:
    if isinstance(example, np.ndarray):
        return torch.from_numpy(np.array(example, example.dtype.newbyteorder("="), order="C"))
    copy: torch.Tensor = example.detach().clone()
    return copy
