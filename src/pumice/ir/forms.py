"""Nodes that are equal but for their tensors and loop variables, as those of like layers are."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from pumice.ir.graph import STATUS, Count, Node, Store, Tensor
from pumice.ir.index import Expr, Var
from pumice.ir.interning import Interned
from pumice.ir.scalar import Fold, Placeholder, Scalar
from pumice.ir.scalar_bounds import may_overflow, noting_contents

T = TypeVar("T")
N = TypeVar("N", bound=Node)
P = ParamSpec("P")

_NOT_OF_THE_FORM = {"name", "data", "pieces", "host", "held", "origin", "origins", "offsets"}


class _Key(metaclass=Interned):
    """One object for each spelling, which is too long to hash and compare at every look-up."""

    def __init__(self, *_spelling: Hashable) -> None: ...


@dataclass(frozen=True)
class Form:
    key: Hashable
    tensors: tuple[Tensor, ...]  # Of two nodes with one key, those in one place play one part.


_forms: weakref.WeakKeyDictionary[Node, Form] = weakref.WeakKeyDictionary()


def form_of(node: Node) -> Form:
    if node not in _forms:
        _forms[node] = _form(node)
    return _forms[node]


@functools.cache
def _fields(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.name not in _NOT_OF_THE_FORM)


def _form(node: Node) -> Form:
    """Lists the node's parts, each in terms of the places of earlier ones. Every field counts, unless it is named."""
    parts: list[Hashable] = []
    places: dict[object, Hashable] = {}

    def add(x: object, part: Hashable) -> Hashable:
        places[x] = (None, len(parts))
        parts.append(part)
        return places[x]

    def spelled(x: Any) -> Hashable:
        if type(x) is tuple:
            return tuple, *map(spelled, x)
        if isinstance(x, Store | Node):
            return by_fields(x)
        if not isinstance(x, Scalar | Expr | Tensor):
            return x  # type: ignore[no-any-return]
        if x in places:
            return places[x]
        if x is STATUS or isinstance(x, Placeholder) or (isinstance(x, Expr) and x.is_size):
            return x
        return add(x, (Var, x.extent) if isinstance(x, Var) else by_fields(x))

    def by_fields(x: Any) -> Hashable:
        kind: type = type(x)
        return kind, *(spelled(getattr(x, name)) for name in _fields(kind))

    for carried in (x for step in node.steps if isinstance(step, Fold) for x in step.carried if x not in places):
        add(carried, (Placeholder, carried.dtype))
    for step in node.steps:  # From the leaves up, so that a long chain never recurses.
        spelled(step)
    whole = spelled(node)
    by_age = sorted((x for x in places if isinstance(x, Var)), key=lambda x: x.rank)  # As sums are written.
    key = _Key(whole, tuple(parts), tuple(map(places.get, by_age)))
    return Form(key, tuple(x for x in places if isinstance(x, Tensor)))


def by_form(function: Callable[Concatenate[N, P], T]) -> Callable[Concatenate[N, P], T]:
    """For a costly fact that depends on no tensor's values, and on no typical size. The last few are kept."""
    answers: Callable[..., list[T]] = functools.lru_cache(1024)(lambda *_, **__: [])

    @functools.wraps(function)
    def remembered(node: N, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not (known := answers(form_of(node).key, *args, **kwargs)):
            known.append(function(node, *args, **kwargs))
        return known[0]

    return remembered


class OncePerForm(Generic[T]):
    """Calls a function of a node for the first of each form, and gives the others that answer, with their tensors.

    The answer may hold tensors and sizes, in tuples and dataclasses, but no other part of the node.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._known: dict[Hashable, list[tuple[tuple[Tensor, ...], Mapping[Scalar, bool], T]]] = {}

    def __call__(self, node: Node, *arguments: Hashable) -> T:
        form = form_of(node)
        known = self._known.setdefault((form.key, arguments), [])
        for tensors, overflows, answer in known:
            instead = dict(zip(tensors, form.tensors, strict=True))
            if all(may_overflow(value, instead) == may for value, may in overflows.items()):
                own: T = _with_tensors(answer, instead)
                return own
        with noting_contents() as overflows:
            answer = self._function(node, *arguments)
        known.append((form.tensors, overflows, answer))
        return answer


def _with_tensors(x: Any, instead: Mapping[Tensor, Tensor]) -> Any:
    if isinstance(x, Tensor):
        return x if x is STATUS or (isinstance(x, Count) and x not in instead) else instead[x]
    if isinstance(x, Scalar | Expr):
        assert isinstance(x, Expr) and x.is_size
        return x
    if type(x) is tuple:
        return tuple(_with_tensors(each, instead) for each in x)
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        changes = {field.name: _with_tensors(getattr(x, field.name), instead) for field in dataclasses.fields(x)}
        return dataclasses.replace(x, **changes)
    return x
