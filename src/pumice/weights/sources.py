"""What a program keeps of its model, so that it can take other weights."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from pumice import progress
from pumice.plan.model import Blob, Bundle
from pumice.runtime.handover import Binding, Keys, Move, Place
from pumice.weights.binding import Compiled, State, bind
from pumice.weights.blocks import Compile, device_steps
from pumice.weights.boxes import as_bytes, from_bytes
from pumice.weights.checkpoints import Checkpoint
from pumice.weights.evaluation import Evaluator
from pumice.weights.questions import rechecked
from pumice.weights.recipes import SEED, Recipe, Source, ancestry
from pumice.weights.references import in_memory

CompileWith: TypeAlias = Callable[[Evaluator], Compiled]


def first_binding(compile_with: CompileWith, checkpoint: Checkpoint, compile_step: Compile | None = None) -> Binding:
    """`compile_step` makes the programs for recipes that run on the device."""
    evaluator = _evaluator(checkpoint, compile_step)
    compiled = compile_with(evaluator)
    if any(SEED.name in _sources(x.recipe) for states in compiled.states for x in states):
        seed = torch.randint(-(1 << 31), 1 << 31, SEED.shape, dtype=SEED.dtype, device="cpu")
        checkpoint = checkpoint.holding({SEED.name: in_memory(seed)})
        evaluator.references = checkpoint.references
    return Binding(Model(compile_with, compile_step, checkpoint, compiled), bind(compiled, evaluator))


def _evaluator(checkpoint: Checkpoint, compile_step: Compile | None, doubted: Collection[str] = ()) -> Evaluator:
    """The steps' programs, and their memory on the device, last only as long as it does."""
    return Evaluator(checkpoint.references, device_steps(compile_step) if compile_step else None, doubted)


@dataclass(frozen=True)
class Model:
    compile_with: CompileWith
    compile_step: Compile | None
    checkpoint: Checkpoint
    compiled: Compiled
    loaded: frozenset[str] = frozenset()  # The sources that are not the model's own any more.

    def bundle(self) -> Bundle:
        return bind(self.compiled, _evaluator(self.checkpoint, self.compile_step, self.checkpoint.references))

    def updated(self, state: Any, *, strict: bool) -> tuple[Binding, Keys]:
        given, keys = self.checkpoint.match(state, strict=strict)
        checkpoint = self.checkpoint.holding(given)
        evaluator = _evaluator(checkpoint, self.compile_step, checkpoint.references.keys() - given.keys())
        if (assumptions := rechecked(self.compiled.assumptions, evaluator)) is not None:
            compiled = replace(self.compiled, assumptions=assumptions)
        else:
            with progress.task("Compiling for the new weights"):
                compiled = self.compile_with(evaluator)
        model = Model(self.compile_with, self.compile_step, checkpoint, compiled, self.loaded.union(given))

        def moves(old: int, new: int) -> list[Move]:
            return list(_moves(self.compiled.states[old], compiled.states[new], given))

        return Binding(model, bind(compiled, evaluator), moves), keys

    def tensors(self, method: str) -> dict[str, torch.Tensor]:
        own, held = self.loaded | self.checkpoint.mutable, self.checkpoint.references
        return {name: held[source].open() for name, source in self.checkpoint.uses[method].items() if source in own}


def _sources(recipe: Recipe) -> set[str]:
    return {x.name for x in ancestry([recipe]) if isinstance(x, Source)}


def _moves(old: Sequence[State], new: Sequence[State], given: Collection[str]) -> Iterator[Move]:
    """As in PyTorch, a buffer that the state dict does not name keeps what calls have made of it."""
    before = {x.name: x for x in old}
    for state in new:
        if (was := before.get(state.name)) and _sources(state.recipe).isdisjoint(given):
            source, target = (Place(x.block, x.offset, x.recipe.nbytes) for x in (was, state))
            convert = functools.partial(_converted, was.recipe, state.recipe.dtype)
            yield Move(source, target, None if was.recipe.dtype is state.recipe.dtype else convert)


def _converted(old: Recipe, dtype: torch.dtype, data: Blob) -> Blob:
    return as_bytes(from_bytes(data, old.shape, old.dtype).to(dtype))
