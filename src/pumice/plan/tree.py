"""The nesting of a call's arguments or results."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tree:
    kind: str
