"""What a program is likely to be like. Left to chance, the chains that a pass waits for would be too rare."""

from collections import Counter
from dataclasses import dataclass

# Rows come first, and may be dynamic.
_SMALL = (
    (12, 16), (8, 8), (20, 32), (3, 64), (33, 24), (2, 16, 16), (3, 8, 32), (2, 4, 8, 8), (3, 8, 6, 8), (2, 16, 5, 5),
    (2, 2, 12, 16), (1, 64), (1, 4, 8, 8), (600, 8),
)  # fmt: skip
_DEEP = (40, 1024), (96, 2048), (64, 1536), (2, 24, 1024), (160, 2048)


@dataclass(frozen=True)
class Theme:
    opening: tuple[str, ...] = ()  # The kinds of its first steps, each of which reads the one before.
    shapes: tuple[tuple[int, ...], ...] = _SMALL
    targets: tuple[str, ...] = ("local", "large", "large", "cut", "cut", "phone", "phone")
    dynamic: float = 0.4  # The chance that its rows are.


THEMES = (
    Theme(),
    Theme(),
    Theme(shapes=_DEEP),
    Theme(("size",), dynamic=1),
    Theme(("state", "product", "state")),
    Theme(("product", "pairing", "view"), dynamic=0.2),
    Theme(("product", "pairing", "state")),
    Theme(("norm", "product", "product")),
    Theme(("product", "norm"), _DEEP, ("large", "cut", "cut"), dynamic=0.1),
)

FOLLOWERS = {
    "input": Counter(product=8, view=2, state=1, size=1, norm=1, reduction=1, pointwise=1),
    "product": Counter(pairing=5, norm=3, reduction=2, view=2, pointwise=2, state=2, lookup=1, product=1),
    "pairing": Counter(view=5, state=2, product=2, norm=1, reduction=1),
    "other": Counter(product=6, view=3, pairing=2, pointwise=2, norm=1, reduction=2, state=2, size=2, lookup=1),
}
"""After the opening: how likely each kind of step is, by the kind that made its operand."""
