"""PyTorch's tree specifications as plain data, so that a program can be called without PyTorch."""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree as pytree

from pumice.errors import LoweringError
from pumice.plan.tree import LEAF, Codec, Kind, Literal, Tree

_CONTAINERS: dict[object, Kind] = {
    tuple: Kind.TUPLE,
    list: Kind.LIST,
    immutable_list: Kind.LIST,
    dict: Kind.DICT,
    immutable_dict: Kind.DICT,
}


def tree_of(spec: pytree.TreeSpec, literals: Mapping[int, object]) -> Tree:
    """`literals` gives the constant at some of the spec's leaves, by number. The others are the tree's leaves."""
    return _convert(spec, literals, itertools.count())


def argument_tree(spec: pytree.TreeSpec, literals: Mapping[int, object], names: Sequence[str] = ()) -> Tree:
    """The tree of an (args, kwargs) pair. `names` are the parameters that can be given by position, in order."""
    return Tree(Kind.CALL, tree_of(spec, literals).children, tuple(map(_literal, names)))


def with_signature(call: Tree, forward: Callable[..., Any]) -> Tree:
    """Export records only the call that it traced. The model's signature says which others mean the same."""
    parameters = inspect.signature(forward).parameters.values()
    names = tuple(_literal(x.name) for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)
    defaults = {}
    for parameter in parameters:
        with contextlib.suppress(LoweringError):  # It has no default, or one that is no constant.
            defaults[_literal(parameter.name)] = _constant(parameter.default)
    keys = names if len(names) >= len(call.children[0].children) else call.keys  # Or else *args took the rest.
    return dataclasses.replace(call, keys=keys, defaults=Tree(Kind.DICT, tuple(defaults.values()), tuple(defaults)))


def _convert(spec: pytree.TreeSpec, literals: Mapping[int, object], numbers: Iterator[int]) -> Tree:
    if spec.is_leaf():
        number = next(numbers)
        return _constant(literals[number]) if number in literals else LEAF
    children = tuple(_convert(spec.child(i), literals, numbers) for i in range(spec.num_children))
    if kind := _CONTAINERS.get(spec.type):
        return Tree(kind, children, tuple(map(_literal, spec.context)) if kind is Kind.DICT else ())
    # All named tuples share one entry in PyTorch's registry, and their class is the context.
    cls = spec.type if isinstance(spec.type, type) else spec.context
    keys = _field_names(cls, spec.context)
    named = keys is not None and len(keys) == len(children)
    return Tree(
        Kind.OBJECT if not named else Kind.NAMED_TUPLE if issubclass(cls, tuple) else Kind.RECORD,
        children,
        tuple(map(_literal, keys or ())) if named else (),
        class_name=f"{cls.__module__}:{cls.__qualname__}",
        codec=_codec(spec.type, cls, spec.context),
    )


def _field_names(cls: type, context: Any) -> Sequence[object] | None:
    if issubclass(cls, tuple):
        return getattr(cls, "__match_args__", None)
    if not isinstance(context, list):
        return None
    if dataclasses.is_dataclass(cls) and context and isinstance(context[0], list):
        return context[0]  # The second list names the fields that were None.
    return context if all(isinstance(key, str | int) for key in context) else None


def _codec(registered: Any, cls: type, context: Any) -> Codec:
    node = pytree.SUPPORTED_NODES[registered]

    def split(value: Any) -> Sequence[Any] | None:
        if not isinstance(value, cls):
            return None
        children, found = node.flatten_fn(value)
        return list(children) if found == context else None

    return Codec(split, lambda children: node.unflatten_fn(list(children), context))


def _constant(value: object) -> Tree:
    if isinstance(value, tuple | list):
        return Tree(Kind.TUPLE if isinstance(value, tuple) else Kind.LIST, tuple(map(_constant, value)))
    return Tree(Kind.LITERAL, literal=_literal(value))


def _literal(value: object) -> Literal:
    literal = Literal.of(value)
    if literal is None:
        raise LoweringError(
            f"{value!r}, a {type(value).__name__}, cannot be a constant of a compiled program. "
            "Use a tensor, a number, a string or None."
        )
    return literal
