"""A compilation, which holds no weight, and a checkpoint make a bundle."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pumice.plan.model import Blob, Block, Bundle, Method, Plan
from pumice.plan.streams import Streamed
from pumice.weights.boxes import as_bytes, without_repeats
from pumice.weights.evaluation import Evaluator
from pumice.weights.questions import Assumption
from pumice.weights.recipes import Recipe


@dataclass(frozen=True)
class State:
    """Where a plan keeps something that calls change."""

    name: str
    recipe: Recipe  # Of its first value, as it is stored.
    block: int
    offset: int


@dataclass(frozen=True)
class Compiled:
    plans: tuple[Plan, ...]  # The blob of a weight, or of state, is named by its recipe's key.
    kernels: Mapping[str, Blob]
    recipes: Mapping[str, Recipe]
    assumptions: tuple[Assumption, ...]
    states: tuple[tuple[State, ...], ...]  # For each plan.
    carried: Mapping[str, Recipe] = field(default_factory=dict)  # The values of sources that no checkpoint has.


def bind(compiled: Compiled, evaluator: Evaluator) -> Bundle:
    """The weights must meet the assumptions. Blobs get names that only their bytes have, and are made when read."""
    blobs: dict[str, Blob | Streamed] = dict(compiled.kernels)

    def named(key: str) -> str:
        name = evaluator.name(compiled.recipes[key])
        blobs.setdefault(name, evaluator.stream(compiled.recipes[key]))
        return name

    def is_zero(key: str) -> bool:
        return not any(as_bytes(without_repeats(x)).any() for x in evaluator.pieces(compiled.recipes[key]))

    def block(old: Block, empty: frozenset[str] = frozenset()) -> Block:
        return replace(old, contents=tuple(replace(x, blob=named(x.blob)) for x in old.contents if x.blob not in empty))

    def method(old: Method) -> Method:
        values = tuple(replace(x, blob=named(x.blob)) if x.blob else x for x in old.values)
        return replace(old, values=values, variants=tuple(map(method, old.variants)))

    # State starts as zeros anyway, so an empty cache takes no room in the file.
    empty = frozenset(filter(is_zero, {x.recipe.key for states in compiled.states for x in states}))
    plans = tuple(
        replace(
            plan,
            weights=tuple(map(block, plan.weights)),
            state=tuple(block(x, empty) for x in plan.state),
            images=tuple(replace(x, blob=x.blob and named(x.blob)) for x in plan.images),
            methods=tuple(map(method, plan.methods)),
        )
        for plan in compiled.plans
    )
    return Bundle(plans, blobs)
