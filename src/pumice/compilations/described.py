"""Finds a compilation by a description of its model, before anything is exported.

The entry carries the few tensors that are in no file, such as rotary frequencies, so binding needs only the checkpoint.
"""

from collections.abc import Mapping
from dataclasses import replace

from pumice import cache
from pumice.compilations import Entries
from pumice.compilations.keys import compiler_key
from pumice.options import Options
from pumice.weights.binding import Compiled
from pumice.weights.checkpoints import Checkpoint
from pumice.weights.evaluation import Evaluator
from pumice.weights.recipes import Recipe, filled, literal
from pumice.weights.references import Reference, in_memory
from pumice.weights.sources import CompileWith

_MOST_CARRIED = 64 << 20  # Bytes.


class Described:
    def __init__(self, description: str, references: Mapping[str, Reference], options: Options, has_gpu: bool) -> None:
        """The options' targets are resolved."""
        self._references = references
        layout = repr([(name, x.shape, x.dtype) for name, x in references.items()])
        key = cache.key(description, layout, compiler_key(options), str(has_gpu))
        self._alike = Entries(key)
        # To accept one of those, other files must be read from end to end. This copy spares them that the next time.
        self._own = Entries(cache.key(key, *(x.digest for x in references.values())))

    def find(self, compile_with: CompileWith) -> tuple[CompileWith, Checkpoint] | None:
        """`compile_with` serves other weights that are loaded later."""

        def evaluator_for(compiled: Compiled) -> Evaluator:
            return Evaluator(self._checkpoint(compiled).references)

        if not (known := self._own.find(evaluator_for)):
            if not (known := self._alike.find(evaluator_for)):
                return None
            self._own.add(known)
        waiting = [known]
        return lambda evaluator: waiting.pop() if waiting else compile_with(evaluator), self._checkpoint(known)

    def adding(
        self, compile_with: CompileWith, checkpoint: Checkpoint, *, are_loaded: bool = False
    ) -> tuple[CompileWith, Checkpoint]:
        if are_loaded:
            if not (names := set(checkpoint.names.values())) <= self._references.keys():
                return compile_with, checkpoint  # A weight would be carried, and outlast the next checkpoint.
            checkpoint = checkpoint.holding({name: self._references[name] for name in names})
        others = {name: x for name, x in checkpoint.references.items() if x is not self._references.get(name)}
        waiting = [others]

        def compile_and_add(evaluator: Evaluator) -> Compiled:
            compiled = compile_with(evaluator)
            if waiting and (carried := _carried(waiting.pop())) is not None:
                for entries in (self._alike, self._own):
                    entries.add(replace(compiled, carried=carried))
            return compiled

        return compile_and_add, checkpoint

    def _checkpoint(self, compiled: Compiled) -> Checkpoint:
        evaluator = Evaluator({})
        carried = {name: in_memory(evaluator.whole(x.compact).expand(x.shape)) for name, x in compiled.carried.items()}
        names = {name: name for name in self._references}
        uses: dict[str, dict[str, str]] = {method.name: {} for plan in compiled.plans for method in plan.all_methods}
        return Checkpoint({}, names, uses, frozenset(), {}).holding({**self._references, **carried})


def _carried(references: Mapping[str, Reference]) -> dict[str, Recipe] | None:
    """None if they are too large."""
    valued = {name for name, x in references.items() if any(piece.any() for piece in x.pieces())}
    if sum(references[name].nbytes for name in valued) > _MOST_CARRIED:
        return None
    return {
        name: literal(x.open()) if name in valued else filled(x.shape, 0, x.dtype) for name, x in references.items()
    }
