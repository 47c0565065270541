"""Runs recipes a piece at a time, so that no weight is ever whole in memory beside the model's own."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from pumice.errors import InputError, LoweringError, PumiceError
from pumice.plan.spool import Spool
from pumice.plan.streams import Streamed, gathered
from pumice.weights.boxes import PIECE, Box, as_bytes, covering, cut, everything, extents, from_bytes, stretch_of
from pumice.weights.recipes import Literal, Reads, Recipe, Source, Step, ancestry, hashed, map_recipes, squeezed
from pumice.weights.references import Reference, in_bytes
from pumice.weights.steps import function_of

_COPIED_BYTES = 16 << 20


class Evaluator:
    """It lasts for one compilation or binding, and what it keeps goes with it."""

    def __init__(
        self,
        references: Mapping[str, Reference],
        substitutes: Mapping[str, Callable[..., torch.Tensor]] | None = None,
        doubted: Collection[str] = (),
    ) -> None:
        """`substitutes` are run in place of the steps of those names.

        The user has had time to change the sources that are `doubted`, so each is checked before it is read.
        """
        self.references = references
        self.summaries: dict[object, Any] = {}
        self._substitutes = substitutes or {}
        self._doubted = set(doubted)
        self._spool = Spool()
        self._kept: dict[Recipe, Reference] = {}
        self._names: dict[Recipe, str] = {}

    def name(self, recipe: Recipe) -> str:
        """Recipes of one name have the same values, whatever their sources are called. This runs no step."""
        for each in ancestry([recipe], self._names):
            if isinstance(each, Step):
                self._names[each] = each.spelled(self._names.__getitem__)
            else:
                self._names[each] = hashed(self.references[each.name].digest) if isinstance(each, Source) else each.key
        return self._names[recipe]

    def pieces(self, recipe: Recipe, *, only_copied: bool = False) -> Iterator[torch.Tensor]:
        """Its elements in row-major order, in tensors of any shape and strides, which must not be changed.

        What lies ready and is `only_copied` comes in pieces that are large enough for several cores.
        """
        while isinstance(recipe, Step) and recipe.op == "reshape":
            recipe = recipe.args[0]
        self._prepare(recipe)
        if only_copied and self._is_stored(recipe) and (stored := self._open(recipe)).is_cpu and stored.is_contiguous():
            return (self._box(recipe, box) for box in cut(recipe.shape, _COPIED_BYTES // recipe.dtype.itemsize))
        return self._pieces(recipe)

    def stream(self, recipe: Recipe) -> Streamed:
        return Streamed(recipe.nbytes, lambda: map(as_bytes, self.pieces(recipe, only_copied=True)))

    def whole(self, recipe: Recipe) -> torch.Tensor:
        """For a small tensor."""
        return from_bytes(gathered(self.stream(recipe)), recipe.shape, recipe.dtype)

    def part(self, recipe: Recipe, box: Box) -> torch.Tensor:
        self._prepare(recipe)
        return self._box(recipe, box)

    def _prepare(self, recipe: Recipe) -> None:
        for each in ancestry([recipe], self._kept):
            if isinstance(each, Step) and not each.effort:
                self._keep(each)

    def _keep(self, step: Step) -> None:
        made = self._spool.add(Streamed(step.nbytes, lambda: map(as_bytes, self._pieces(step))))
        self._kept[step] = in_bytes(made.open, step.shape, step.dtype)

    def _pieces(self, recipe: Recipe) -> Iterator[torch.Tensor]:
        return (self._box(recipe, box) for box in cut(recipe.shape, max(int(self._at_once(recipe)), 1)))

    def _at_once(self, recipe: Recipe) -> float:
        """How many of its elements can be made together, so that no step on the way has more than a piece."""
        if not isinstance(recipe, Step) or recipe in self._kept or not recipe.numel:
            return PIECE
        if recipe.reads is Reads.WHOLE:
            return recipe.numel
        operands = [x for x in recipe.operands if x.numel]
        if recipe.reads is Reads.ROWS:
            most = min(self._at_once(x) * recipe.numel / x.numel for x in operands) * recipe.piece / PIECE
            return max(min(most, recipe.piece), math.prod(recipe.shape[1:]))
        if recipe.op == "slice":  # What it steps over is made too.
            return self._at_once(operands[0]) / int(recipe.args[-1])
        spread = 1 if recipe.reads is Reads.VIEW else recipe.numel  # A broadcast operand is hardly read.
        return min([PIECE, *(self._at_once(x) * max(spread / x.numel, 1) for x in operands)])

    def _open(self, recipe: Recipe) -> torch.Tensor:
        if isinstance(recipe, Literal):
            return recipe.value
        if not isinstance(recipe, Source):
            return self._kept[recipe].open()
        reference = self.references[recipe.name]
        if recipe.name in self._doubted:
            if not reference.is_unchanged():
                raise _changed(recipe)
            self._doubted.discard(recipe.name)
        return reference.open()

    def _is_stored(self, recipe: Recipe) -> bool:
        return not isinstance(recipe, Step) or recipe in self._kept

    def _box(self, recipe: Recipe, box: Box) -> torch.Tensor:
        if 0 in extents(box):
            return torch.empty(extents(box), dtype=recipe.dtype, device="cpu")
        if self._is_stored(recipe):
            return self._open(recipe)[box].cpu()
        assert isinstance(recipe, Step)
        match recipe.reads:
            case Reads.VIEW:
                return self._view(recipe, box)
            case Reads.ELEMENTS:
                return self._run(recipe, box, lambda x: _broadcast(box, x.shape))
            case Reads.WHOLE:
                return self._run(recipe, box, lambda x: everything(x.shape))
        rows = box[0], *everything(recipe.shape[1:])
        if rows != box and extents(box)[0] > 1:  # Each later piece would want the same rows again.
            self._keep(recipe)
            return self._box(recipe, box)
        return self._run(recipe, rows, lambda x: (box[0], *everything(x.shape[1:])))[slice(None), *box[1:]]

    def _run(self, step: Step, box: Box, needed: Callable[[Recipe], Box]) -> torch.Tensor:
        args, kwargs = map_recipes(lambda x: self._box(x, needed(x)), (step.args, step.kwargs))
        function = self._substitutes.get(step.op) or function_of(step.op)
        try:
            with torch.no_grad():
                result: Any = function(*args, **dict(kwargs))
            made: torch.Tensor = result if step.output is None else result[step.output]
            return made.to(step.dtype).reshape(extents(box))
        except PumiceError:
            raise
        except Exception as error:
            where = f" at {step.where}" if step.where else ""
            raise LoweringError(f"{step.op}{where} fails on its constant arguments: {error}") from error

    def _view(self, step: Step, box: Box) -> torch.Tensor:
        match step.op, step.args:
            case "permute", (x, order):
                return self._box(x, tuple(box[order.index(dim)] for dim in range(len(order)))).permute(order)
            case "expand", (x,):
                return self._box(x, _broadcast(box, x.shape)).expand(extents(box))
            case "slice", (x, dim, start, stride):
                run = slice(start + box[dim].start * stride, start + (box[dim].stop - 1) * stride + 1)
                taken = self._box(x, (*box[:dim], run, *box[dim + 1 :]))
                return taken[*[slice(None)] * dim, ::stride]
            case "join", (parts, dim):
                found, start = [], 0
                for x in parts:
                    run = slice(max(box[dim].start - start, 0), min(box[dim].stop - start, x.shape[dim]))
                    found += [self._box(x, (*box[:dim], run, *box[dim + 1 :]))] if run.start < run.stop else []
                    start += x.shape[dim]
                return _joined(found, dim)
        return self._reshaped(step, box)

    def _reshaped(self, step: Step, box: Box) -> torch.Tensor:
        (x,) = step.operands
        if squeezed(x.shape) == squeezed(step.shape):
            runs = (run for run, extent in zip(box, step.shape, strict=True) if extent != 1)
            return self._box(x, tuple(slice(0, 1) if n == 1 else next(runs) for n in x.shape)).reshape(extents(box))
        if self._is_stored(x) and (stored := self._open(x)).is_contiguous():
            return stored.view(step.shape)[box].cpu()
        if stretch := stretch_of(box, step.shape):
            parts = [self._box(x, part).reshape(-1) for part in covering(*stretch, x.shape)]
            return _joined(parts, 0).reshape(extents(box))
        self._keep(step)  # The box is scattered all over the operand.
        return self._box(step, box)


def _broadcast(box: Box, shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, 1) if n == 1 else run for run, n in zip(box[len(box) - len(shape) :], shape, strict=True))


def _joined(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _changed(source: Source) -> InputError:
    if source.replaceable:
        return InputError(
            f"The program needs {source.name} as it was given, but that tensor has changed since, and the program "
            "keeps no copy. Give it to load_state_dict."
        )
    return InputError(
        f"The program needs a constant of shape {list(source.shape)} as it was compiled, but that tensor has changed "
        "since, and the program keeps no copy. Compile the model again."
    )
