"""An ATen operator on constants, as a recipe."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pumice.frontend import private
from pumice.weights.recipes import Reads, Recipe, Step, filled, join, map_recipes, recipes_in

_RESHAPES = {
    "_unsafe_view", "alias", "clone", "contiguous", "detach", "flatten", "lift_fresh", "reshape", "squeeze",
    "unflatten", "unsqueeze", "view",
}  # fmt: skip
_SPLITS = {"split", "split_with_sizes", "unsafe_split", "chunk", "unbind"}
_REDUCTIONS = {"amax", "amin", "linalg_vector_norm", "mean", "norm", "std", "sum", "var"}
_CONTIGUOUS = (("memory_format", torch.contiguous_format),)


def _transposed(x: Recipe, dim0: int = 0, dim1: int = -1) -> Recipe:
    order = list(range(len(x.shape)))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return x.permute(order)


def _sliced(x: Recipe, dim: int, start: int | None, end: int | None, step: int) -> Recipe:
    return x.slice(dim, start, end, step)


_VIEWS: dict[str, Callable[..., Recipe]] = {
    "permute": Recipe.permute,
    "select": Recipe.select,
    "slice": _sliced,
    "t": _transposed,
    "transpose": _transposed,
}


def reads_storage(op: Any) -> bool:
    """A recipe gives elements, and not a layout."""
    return str(op.overloadpacket.__name__).startswith(("as_strided", "_reshape_alias"))


def recipe_for(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], example: Any, where: str) -> Any:
    """Or a list of them, where `example`, the traced result, is one."""
    parameters = private.schema(op).arguments
    given = {
        p.name: args[n] if n < len(args) else kwargs.get(p.name, p.default_value) for n, p in enumerate(parameters)
    }
    name = op.overloadpacket.__name__ if op.namespace == "aten" else ""
    name = name if name == "_to_copy" else name.removesuffix("_copy")

    def step(like: torch.Tensor, output: int | None = None) -> Recipe:
        reads = _reads(op, name, given)
        operands, settings = map_recipes(_packed if name.startswith("view") else lambda x: x, (args, [*kwargs.items()]))
        costly = reads is Reads.ROWS  # Its result is small, and may be read for each piece of a large one.
        return Step(tuple(like.shape), like.dtype, str(op), reads, operands, settings, output, costly, where=where)

    if isinstance(example, torch.Tensor):
        return _simple(name, given, tuple(example.shape), example.dtype) or step(example)
    if name in _SPLITS:
        lengths = (1 if name == "unbind" else x.shape[given["dim"]] for x in example)
        edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [args[0].slice(given["dim"], *run).reshape(x.shape) for run, x in zip(edges, example, strict=True)]
    return [step(x, number) for number, x in enumerate(example)]


def _simple(name: str, given: Mapping[str, Any], shape: tuple[int, ...], dtype: torch.dtype) -> Recipe | None:
    """What only moves, repeats or converts elements."""
    x: Any = next(iter(given.values()), None)
    if 0 in shape:
        return filled(shape, 0, dtype)
    if name in ("full", "full_like") and not isinstance(given["fill_value"], Recipe):
        element = Step((), dtype, "aten.full.default", Reads.WHOLE, ((), given["fill_value"]), (("dtype", dtype),))
        return element.expand(shape)
    if name == "cat":
        return join([part.to(dtype) for part in x if part.numel], given["dim"])
    if name == "stack":
        dim = given["dim"] % len(shape)
        return join([part.to(dtype).reshape((*shape[:dim], 1, *shape[dim + 1 :])) for part in x], dim)
    if not isinstance(x, Recipe):
        return None
    if name == "_to_copy":
        return x.to(dtype)
    if name in _VIEWS:
        return _VIEWS[name](*given.values())
    if name == "expand":
        return x.expand(shape)
    return x.reshape(shape) if name in _RESHAPES and x.dtype is dtype else None


def _reads(op: Any, name: str, given: Mapping[str, Any]) -> Reads:
    if torch.Tag.pointwise in op.tags:
        return Reads.ELEMENTS
    operands, dims = recipes_in([*given.values()]), given.get("dim")
    if name in _REDUCTIONS and len(operands) == 1 and isinstance(dims, Sequence) and dims:
        rank = len(operands[0].shape)
        return Reads.ROWS if rank > 1 and operands[0].numel and all(dim % rank for dim in dims) else Reads.WHOLE
    return Reads.WHOLE


def _packed(x: Recipe) -> Recipe:
    """A view as another dtype wants its last axis contiguous and aligned."""
    return Step(x.shape, x.dtype, "aten.clone.default", Reads.ELEMENTS, (x,), _CONTIGUOUS)
