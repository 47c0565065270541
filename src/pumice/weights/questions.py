"""The compiler's only look at values. Each answer is recorded, and must hold for any other weights that are bound."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch

from pumice.weights.evaluation import Evaluator
from pumice.weights.recipes import Recipe, hashed, map_recipes, recipes_in

T = TypeVar("T")

QUESTIONS: dict[str, "Question[Any]"] = {}
"""By name, which is all that an assumption holds of one."""


@dataclass(frozen=True)
class Values:
    """What a question gets in place of a recipe."""

    recipe: Recipe
    evaluator: Evaluator

    @property
    def shape(self) -> tuple[int, ...]:
        return self.recipe.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.recipe.dtype

    @property
    def name(self) -> str:
        """Equal for tensors that are made in the same way from the same values."""
        return self.evaluator.name(self.recipe)

    def pieces(self) -> Iterator[torch.Tensor]:
        return self.evaluator.pieces(self.recipe)

    def whole(self) -> torch.Tensor:
        return self.evaluator.whole(self.recipe)

    def summary(self, function: Callable[["Values"], T]) -> T:
        """Worked out once, for all the questions that rest on it."""
        summaries, key = self.evaluator.summaries, (function, self.recipe)
        found: T = summaries[key] if key in summaries else summaries.setdefault(key, function(self))
        return found


@dataclass(frozen=True)
class Assumption:
    question: str
    args: tuple[Any, ...]
    answer: Any
    about: str  # Names the values for which it was last seen to hold.


class _Inquiry:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.answers: dict[tuple[str, str], Any] = {}
        self.assumptions: list[Assumption] = []


_inquiry: ContextVar[_Inquiry] = ContextVar("inquiry")


def _current() -> _Inquiry:
    """Outside a compilation, only literals can be asked about."""
    return _inquiry.get(None) or _Inquiry(Evaluator({}))


@contextlib.contextmanager
def asking(evaluator: Evaluator) -> Iterator[list[Assumption]]:
    """Gives the list to which the answers are added that another checkpoint could change."""
    token = _inquiry.set(inquiry := _Inquiry(evaluator))
    try:
        yield inquiry.assumptions
    finally:
        _inquiry.reset(token)


@dataclass(frozen=True)
class Question(Generic[T]):
    function: Callable[..., T]
    safe: tuple[T, ...]
    close: Callable[[T, T], bool]

    @property
    def name(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}"

    def __call__(self, *args: Any) -> T:
        inquiry, args = _current(), map_recipes(lambda x: x, args)
        if (asked := (self.name, repr(args))) not in inquiry.answers:
            inquiry.answers[asked] = answer = self.answer(args, inquiry.evaluator)
            if any(x.replaceable for x in recipes_in(args)):
                inquiry.assumptions.append(Assumption(self.name, args, answer, _about(args, inquiry.evaluator)))
        found: T = inquiry.answers[asked]
        return found

    def answer(self, args: tuple[Any, ...], evaluator: Evaluator) -> T:
        with torch.no_grad():
            return self.function(*map_recipes(lambda x: Values(x, evaluator), args))


def question(
    *, safe: tuple[Any, ...] = (), close: Callable[[Any, Any], bool] = operator.eq
) -> Callable[[Callable[..., T]], Question[T]]:
    """For a function from `Values` to plain data. The coarser its answer, the more checkpoints share a compilation.

    Code that was made for a `safe` answer is right for any values, if slower. `close(old, new)` says whether code that
    was made for one answer serves another.
    """

    def register(function: Callable[..., T]) -> Question[T]:
        made = Question(function, safe, close)
        QUESTIONS[made.name] = made
        return made

    return register


def rechecked(
    assumptions: Sequence[Assumption], evaluator: Evaluator, *, exactly: bool = False
) -> tuple[Assumption, ...] | None:
    """The assumptions as of these weights, or None if one fails. `exactly` holds safe answers to account too."""
    holding = []
    for assumption in assumptions:
        asked, about = QUESTIONS[assumption.question], _about(assumption.args, evaluator)
        if about == assumption.about or (not exactly and any(assumption.answer is x for x in asked.safe)):
            holding.append(assumption)
        elif asked.close(assumption.answer, asked.answer(assumption.args, evaluator)):
            holding.append(replace(assumption, about=about))
        else:
            return None
    return tuple(holding)


def _about(args: tuple[Any, ...], evaluator: Evaluator) -> str:
    return hashed(*map(evaluator.name, recipes_in(args)))


@question(safe=(None,), close=lambda old, new: repr(old) == repr(new))  # Zero has two signs.
def uniform_value(values: Values) -> float | None:
    """The value of every element, if they are all the same."""
    first = None
    for piece in values.pieces():
        first = piece[(0,) * piece.dim()].clone() if first is None else first
        if not (piece == first).all() or (piece.is_floating_point() and (piece.signbit() != first.signbit()).any()):
            return None
    return 0 if first is None else first.item()


@question(safe=(False,))
def identical(a: Values, b: Values) -> bool:
    return a.name == b.name


def peek(recipe: Recipe) -> Values:
    """For a choice that is right whatever the values. Nothing is recorded."""
    return Values(recipe, _current().evaluator)
