"""How the next token is chosen. These are state on the device, so that changing them compiles nothing."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

MOST_STOPS = 32
SHORTLIST = 64
"""Up to this `top_k`, a draw looks at only a few hundred tokens."""


class Word(IntEnum):
    """Where each setting is, among words of 32 bits."""

    SEED = 0  # Four words.
    LEAST_LENGTH = 4
    LEAST_NEW = 5
    TOP_K = 6
    PENALTY = 7  # From here on they are floats,
    TEMPERATURE = 8
    TOP_P = 9
    MIN_P = 10
    STOPS = 11  # but for these.
    END = STOPS + MOST_STOPS


@dataclass(frozen=True)
class Settings:
    """They apply in this order."""

    penalty: float = 1.0  # Divides the positive logits of tokens that have been seen, and multiplies the negative.
    stops: tuple[int, ...] = ()  # Tokens that end a sequence.
    least_length: int = 0  # No stop is chosen while the sequences are shorter than this,
    least_new: int = 0  # or have fewer tokens after the prompt.
    draws: bool = False  # If not, the likeliest token is taken, and the rest do not matter.
    temperature: float = 1.0
    top_k: int = 0  # Zero for no limit.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    @property
    def method(self) -> str:
        """The one that chooses so at the least cost."""
        return "take_best" if not self.draws else "draw_from_few" if 0 < self.top_k <= SHORTLIST else "draw"

    def words(self) -> NDArray[np.int32]:
        words = np.zeros(Word.END, np.int32)
        words[:2] = np.array([self.seed], np.uint64).view(np.int32)
        words[Word.LEAST_LENGTH : Word.PENALTY] = np.clip((self.least_length, self.least_new, self.top_k), 0, 1 << 30)
        words[Word.PENALTY : Word.STOPS].view(np.float32)[:] = self.penalty, self.temperature, self.top_p, self.min_p
        words[Word.STOPS :] = self.stops + (-1,) * (MOST_STOPS - len(self.stops))
        return words
