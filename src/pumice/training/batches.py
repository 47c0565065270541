"""The form of a batch, which is all that tracing needs of one, and which of its sizes a program leaves open."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext
from torch.utils import _pytree as pytree

from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.aten.shapes import extents
from pumice.frontend.aten.trees import argument_tree, with_signature
from pumice.frontend.tracing.examples import Example
from pumice.plan.tree import Tree
from pumice.runtime import DeviceTensor

Axis = tuple[int, int]
"""The number of a tensor of the batch, and of one of its dimensions."""


@dataclass(frozen=True)
class Form:
    nesting: pytree.TreeSpec  # Of the pair (args, kwargs).
    literals: Mapping[int, Any]  # The leaves that are no tensors, by number. They are constants of the program.
    names: tuple[str, ...]  # The rest is of the tensors.
    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[tuple[int, ...], ...]
    arguments: Tree
    varying: frozenset[Axis]

    @classmethod
    def of(cls, function: torch.nn.Module, inputs: Any, dynamic_shapes: Any) -> Self:
        if inputs is None:
            raise LoweringError("a trainer needs an example of a batch, as in pumice.trainer(..., (x, y)).")
        try:
            example = Example.of(function, _plain(inputs), dynamic_shapes)
            declared = iter(example.declarations(function))
            call = function.forward.__signature__.bind(*example.args, **example.kwargs)  # type: ignore[attr-defined]
        except Exception as error:
            raise LoweringError(f"the example does not fit loss_function(model, *batch): {error}") from error
        paths, nesting = pytree.tree_flatten_with_path((example.args, example.kwargs))
        literals = {number: x for number, (_, x) in enumerate(paths) if not isinstance(x, torch.Tensor)}
        by_position = [name for name in call.arguments if name not in example.kwargs]
        names, tensors, varying = list[str](), list[torch.Tensor](), set[Axis]()
        for path, leaf in paths:
            dims = [next(declared) for _ in extents([leaf])]
            if isinstance(leaf, torch.Tensor):
                varying |= {(len(tensors), axis) for axis, dim in enumerate(dims) if _may_vary(dim)}
                names.append(_name(path, by_position if len(by_position) == len(example.args) else ()))
                tensors.append(leaf)
        arguments = with_signature(argument_tree(nesting, literals), function.forward)
        dtypes, shapes = tuple(x.dtype for x in tensors), tuple(tuple(x.shape) for x in tensors)
        return cls(nesting, literals, tuple(names), dtypes, shapes, arguments, frozenset(varying))

    def resized(self, shapes: Sequence[Sequence[int]], varying: Collection[Axis] = ()) -> Self:
        return replace(self, shapes=tuple(map(tuple, shapes)), varying=frozenset(varying))

    def differences(self, shapes: Sequence[Sequence[int]]) -> set[Axis]:
        pairs = enumerate(zip(self.shapes, shapes, strict=True))
        return {(number, axis) for number, (a, b) in pairs for axis in range(len(a)) if a[axis] != b[axis]}

    def fakes(self, mode: Any) -> list[torch.Tensor]:
        """As always in PyTorch, a size of 0 or 1 is fixed."""
        found = []
        for number, (shape, dtype) in enumerate(zip(self.shapes, self.dtypes, strict=True)):
            kinds = [
                DimDynamic.DYNAMIC if (number, x) in self.varying else DimDynamic.STATIC for x in range(len(shape))
            ]
            sizes: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
            source = private.LocalSource(f"input{number}")
            found.append(mode.from_tensor(torch.empty(shape, dtype=dtype), source=source, symbolic_context=sizes))
        return found

    def call(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = iter(tensors)
        leaves = [self.literals[n] if n in self.literals else next(given) for n in range(self.nesting.num_leaves)]
        args, kwargs = self.nesting.unflatten(leaves)
        return args, kwargs


def _plain(value: Any) -> Any:
    """What a tokenizer returns is a mapping, but not one that PyTorch can take apart."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, DeviceTensor):
            return leaf.torch()
        return _plain(dict(leaf)) if isinstance(leaf, Mapping) else leaf

    return pytree.tree_map(plain, value)


def _name(path: Any, by_position: Sequence[str]) -> str:
    kind, *keys = re.findall(r"\w+", pytree.keystr(path))
    if kind == "0":
        keys[0] = by_position[int(keys[0])] if by_position else f"args_{keys[0]}"
    return "_".join(keys)


def _may_vary(declared: Any) -> bool:
    return declared is not None and not isinstance(declared, int) and declared != Dim.STATIC
