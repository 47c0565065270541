"""Example arguments as export needs them."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils import _pytree as pytree

from pumice.frontend import private
from pumice.frontend.aten.shapes import UNBOUNDED, Point, Shapes, evaluate, expression, extents, symbols_of


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any
    is_other_path: bool = False  # It is there to break a guard, and not for a size of 0 or 1.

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
        if isinstance(dynamic_shapes, bool):
            dynamic_shapes = _by_leaf(_automatic, _by_name(module, args, kwargs)) if dynamic_shapes else None
        return Example(args, kwargs, dynamic_shapes)

    @property
    def leaves(self) -> list[Any]:
        return pytree.tree_leaves((self.args, self.kwargs))

    @property
    def is_empty(self) -> bool:
        return any(0 in shape for shape in _shapes(self.leaves))

    def resized(self, sizes: Mapping[int, int]) -> "Example":
        """With other values for some of its extents, by their number."""
        leaves, nesting = pytree.tree_flatten((self.args, self.kwargs))
        values = (sizes.get(number, size) for number, size in enumerate(extents(leaves)))
        args, kwargs = nesting.unflatten([_with_extents(leaf, values) for leaf in leaves])
        return replace(self, args=args, kwargs=kwargs)

    def exported(self, module: torch.nn.Module, *, strict: bool) -> ExportedProgram:
        """Export fails on dynamic shapes if `**kwargs` takes any argument, so it is shown parameters for those."""
        export = functools.partial(torch.export.export, module, self.args, self.kwargs, strict=strict)
        own, shapes = module.forward, self.dynamic_shapes
        if not shapes or not self.kwargs:
            return export(dynamic_shapes=shapes)
        named, (*usual, last) = _by_name(module, self.args, self.kwargs), inspect.signature(own).parameters.values()
        if last.kind is not last.VAR_KEYWORD or not (others := named.get(last.name)):
            return export(dynamic_shapes=shapes)
        shapes = dict(shapes) if isinstance(shapes, dict) else dict(zip(named, shapes, strict=True))
        declared = shapes.pop(last.name, None) or dict.fromkeys(others)

        @functools.wraps(own)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return own(*args, **kwargs)

        added = (inspect.Parameter(name, last.KEYWORD_ONLY) for name in others)
        vars(forward)["__signature__"] = inspect.Signature([*usual, *added])
        with mock.patch.object(module, "forward", forward):
            return export(dynamic_shapes=shapes | declared)

    def least(self, module: torch.nn.Module) -> list[int | None]:
        """The least size that was declared for each of the arguments' extents, if any."""
        return [getattr(dim, "min", None) for dim in self.declarations(module)]

    def declarations(self, module: torch.nn.Module) -> list[Any]:
        """What `dynamic_shapes` says of each of the arguments' extents. For an integer argument, None."""
        found = {}

        def note(_path: Any, leaf: Any, declared: Any) -> None:
            if isinstance(leaf, torch.Tensor) and declared:
                by_axis = declared if isinstance(declared, dict) else dict(enumerate(declared))
                found[id(leaf)] = [by_axis.get(axis) for axis in range(leaf.dim())]

        if isinstance(self.dynamic_shapes, dict | tuple | list) and self.dynamic_shapes:
            named = _by_name(module, self.args, self.kwargs)
            given = named if isinstance(self.dynamic_shapes, dict) else type(self.dynamic_shapes)(named.values())
            private.map_with_shapes(note, given, self.dynamic_shapes, tree_name="inputs")
        return [dim for x in self.leaves for dim in found.get(id(x), [None for _ in extents([x])])]


def _automatic(leaf: Any) -> dict[int, Any] | None:
    if not isinstance(leaf, torch.Tensor):
        return None
    return {axis: Dim.AUTO if size else Dim.AUTO(min=0) for axis, size in enumerate(leaf.shape)} or None


def _by_leaf(declare: Callable[[Any], Any], named: dict[str, Any]) -> Any:
    return private.map_with_shapes(lambda _, leaf: declare(leaf), named)


def _with_extents(leaf: Any, values: Iterator[int]) -> Any:
    own = [next(values) for _ in extents([leaf])]
    if isinstance(leaf, torch.Tensor):
        return leaf if not private.is_fake(leaf) and own == list(leaf.shape) else _like(leaf, own)
    return own[0] if own else leaf


def axes_of(leaves: Sequence[Any]) -> list[tuple[int, int] | None]:
    """For each extent, its axis counted from the first and from the last. None for an integer argument."""
    return [
        (axis, axis - leaf.dim()) if isinstance(leaf, torch.Tensor) else None
        for leaf in leaves
        for axis, _ in enumerate(extents([leaf]))
    ]


def example_with(
    module: torch.nn.Module, nesting: pytree.TreeSpec, traced: Sequence[Any], sizes: Sequence[int]
) -> Example:
    """Arguments like the traced ones, with these extents. Every dimension may vary."""
    values = iter(sizes)
    args, kwargs = nesting.unflatten([_with_extents(leaf, values) for leaf in traced])
    return Example(args, kwargs, _by_leaf(_automatic, _by_name(module, args, kwargs)))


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
    return Example(args, kwargs, _by_leaf(lambda leaf: leaf.value, named))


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
