"""Rules that forbid tokens, on the device. Each is a method that changes the logits, and then takes the best token.

Their numbers are state, which the method `set_rules` takes. So other tokens to forbid compile nothing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pumice.frontend.capture import Captured
from pumice.generation import operators
from pumice.generation.methods import EXAMPLE, Table, capture
from pumice.generation.named import keep, kept
from pumice.generation.operators import Sizes
from pumice.generation.settings import Settings

MOST_LENGTHS = 4
"""At how many lengths of the sequences other tokens can be forbidden than usually are."""

_PARAMETERS = 4
TAKE_ALLOWED = "take_allowed"


class Situation(NamedTuple):
    """What a rule sees."""

    tokens: Tensor  # (rows, capacity), of which the first `length` count.
    length: Tensor
    parameters: Tensor


Rule: TypeAlias = Callable[[Tensor, Situation], Tensor]
"""Changes logits of the shape (rows, vocabulary), from which the forbidden tokens are gone already."""


@dataclass(frozen=True)
class Ruled(Settings):
    """For greedy choice. The rule comes before the other settings."""

    rule: str = TAKE_ALLOWED
    numbers: bytes = b""

    @property
    def method(self) -> str:
        return self.rule


def numbers_of(usual: NDArray[np.bool_], at: Mapping[int, NDArray[np.bool_]], parameters: Sequence[int] = ()) -> bytes:
    """Of the tokens that are usually forbidden, and those that are in their place at some lengths: a bit for each."""
    head = np.full(MOST_LENGTHS + _PARAMETERS, -1, np.int32)
    head[: len(at)], head[MOST_LENGTHS : MOST_LENGTHS + len(parameters)] = list(at), parameters
    bits = sum(forbidden.astype(np.int32) << bit for bit, forbidden in enumerate((usual, *at.values())))
    return head.tobytes() + np.asarray(bits, np.int32).tobytes()


def capture_rules(vocabulary: int, rules: Mapping[str, Rule], table: Table) -> list[Captured]:
    numbers = torch.zeros(1, MOST_LENGTHS + _PARAMETERS + vocabulary, dtype=torch.int32)
    choosers = {name: _Choose(vocabulary, rule) for name, rule in {TAKE_ALLOWED: None, **rules}.items()}
    step = EXAMPLE._replace(length=1, scored=1)
    return [
        capture("set_rules", _Set(), table, numbers, example=Sizes(1, 1, 1, 1, 1)),
        *(capture(name, module, table, example=step) for name, module in choosers.items()),
    ]


class _Set(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.training = False

    def forward(self, _sizes: Tensor, numbers: Tensor) -> None:
        keep("rules", numbers[0], False)


class _Choose(torch.nn.Module):
    def __init__(self, vocabulary: int, rule: Rule | None) -> None:
        super().__init__()
        self.vocabulary, self.rule, self.training = vocabulary, rule, False

    def forward(self, sizes: Tensor) -> Tensor:
        rows, _, _, capacity, _ = Sizes.of(sizes)
        parts = MOST_LENGTHS, _PARAMETERS, self.vocabulary
        lengths, parameters, bits = kept(sizes, "rules", (sum(parts),), torch.int32).split(parts)
        length = kept(sizes, "cursor", (2,), torch.int32)[0]
        bit = torch.ones_like(length)
        for number in range(MOST_LENGTHS):
            bit = torch.where(lengths[number] == length, 2 << number, bit)
        logits = operators.logits(sizes, self.vocabulary)[:, 0].masked_fill(bits & bit != 0, -math.inf)
        if self.rule:
            tokens = kept(sizes, "tokens", (capacity, rows), torch.int32).t()
            logits = self.rule(logits, Situation(tokens, length, parameters))
        keep("logits", logits[:, None], False)
        chosen: Tensor = operators.choose(sizes, "take_best")
        return chosen
