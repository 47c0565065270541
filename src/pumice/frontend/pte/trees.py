"""Rebuilds the nesting of a method's arguments and results.

The file holds PyTorch's serialized tree specs. PyTorch's own reader would import whatever modules they name, so they
are read here, and classes of the model's own become dicts and tuples.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.frontend.pte.flat import damaged


@dataclass(frozen=True)
class Leaf:
    """The place of the flat value ``number``."""

    number: int


def read_tree(text: str, most_leaves: int) -> tuple[Any, int]:
    """Give a structure of ``Leaf``s and how many there are. Without a spec in JSON, it is a flat tuple."""
    if not text.startswith("["):
        return tuple(map(Leaf, range(most_leaves))), most_leaves
    numbers = iter(range(most_leaves))
    try:
        tree = _build(json.loads(text)[1], numbers, depth=0)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise damaged("the structure of a method's inputs or outputs cannot be read") from None
    return tree, next(numbers, most_leaves)


def _build(node: Any, numbers: Iterator[int], depth: int) -> Any:
    if depth > 32:
        raise RecursionError
    if node["type"] is None:
        number = next(numbers, None)
        if number is None:
            raise LookupError
        return Leaf(number)
    children = [_build(child, numbers, depth + 1) for child in node["children_spec"]]
    if node["type"] == "builtins.list":
        return children
    keys = _keys(node["context"], len(children))
    return tuple(children) if keys is None else dict(zip(keys, children, strict=True))


def _keys(context: Any, count: int) -> Sequence[str | int] | None:
    try:
        keys = json.loads(context)
    except (ValueError, TypeError):
        return None
    if isinstance(keys, list) and len(keys) == 2 and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists its present fields, then those that are None.
    plain = isinstance(keys, list) and all(isinstance(key, str | int) for key in keys)
    return keys if plain and len(set(keys)) == count == len(keys) else None


def fill(tree: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(tree, dict):
        return {key: fill(child, leaves) for key, child in tree.items()}
    return leaves[tree.number] if isinstance(tree, Leaf) else type(tree)(fill(child, leaves) for child in tree)


def gather(tree: Any, filled: Any) -> list[Any]:
    """The inverse of ``fill``."""
    if isinstance(tree, Leaf):
        return [filled]
    keys = tree if isinstance(tree, dict) else range(len(tree))
    return [leaf for key in keys for leaf in gather(tree[key], filled[key])]
