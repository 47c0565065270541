"""The operators by which a decoder's methods reach what they keep on the device.

They exist only to be traced and lowered. Each takes `sizes`, an empty tensor whose shape says how large things are in
this call: see `Sizes`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from pumice.generation import sampling
from pumice.generation.kept import Kept, declared, written_out
from pumice.generation.settings import MOST_STOPS, Word
from pumice.ir import ops
from pumice.ir.index import INT32_MAX, Index
from pumice.ir.scalar import Scalar
from pumice.ir.shared_bindings import shares_bindings
from pumice.lowering.core.builder import current, require, result, tensor_behind
from pumice.lowering.core.random_bits import Stream
from pumice.lowering.core.registry import lowers
from pumice.lowering.core.value import Position, Value, dtype_of, generate
from pumice.plan.dtypes import DType

Extent = TypeVar("Extent")

PAST, CARRIED = "past ", "carried "
"""These begin the names of what a network keeps: for each position of each sequence, and for each sequence."""

_LIBRARY = torch.library.Library("pumice_decoding", "DEF")  # The compiler neither folds nor merges these.
_SEEN, _STOP = 1, 2  # The marks that a token can have in a sequence.
_CHOOSERS = {"take_best": lambda x, _: sampling.best(x), "draw_from_few": sampling.draw_from_few, "draw": sampling.draw}
CHOOSERS = tuple(_CHOOSERS)


class Sizes(NamedTuple, Generic[Extent]):
    rows: Extent  # Sequences.
    length: Extent  # The tokens of each that the network takes in this call.
    scored: Extent  # How many of those, from the last, get logits.
    capacity: Extent  # The positions that attention can see.
    source: Extent  # The length of what an encoder was given, if there is one.

    @staticmethod
    def of(sizes: Any) -> "Sizes[Any]":
        return Sizes(*sizes.shape[1:])


def operator(schema: str, predict: Callable[..., Any] = lambda *_: None) -> Callable[[Callable[..., Any]], Any]:
    """Defines an operator by its lowering. `predict` gives empty tensors like its results."""

    def define(lowering: Callable[..., Any]) -> Any:
        name = lowering.__name__
        _LIBRARY.define(name + schema)
        torch.library.register_fake(f"{_LIBRARY.ns}::{name}", predict, lib=_LIBRARY)
        defined = getattr(getattr(torch.ops, _LIBRARY.ns), name).default
        lowers(defined)(lowering)
        return torch.fx.node.has_side_effect(defined)

    return define


class _Sequences:
    """What every decoder keeps. A token's place is its position as the network counts it, complemented for padding."""

    def __init__(self, sizes: Value) -> None:
        self.sizes: Sizes[Index] = Sizes.of(sizes)

    @property
    def tokens(self) -> Kept:
        return Kept("tokens", (self.sizes.capacity, self.sizes.rows), DType.I32)

    @property
    def places(self) -> Kept:
        return Kept("places", (self.sizes.capacity, self.sizes.rows), DType.I32)

    @property
    def cursor(self) -> Kept:
        """How many tokens the network has taken, and how many the prompt has."""
        return Kept("cursor", (2,), DType.I32)

    @property
    def settings(self) -> Kept:
        return Kept("settings", (int(Word.END),), DType.I32)

    @property
    def vocabulary(self) -> Index:
        return current().states["logits"].shape[-1]

    @property
    def logits(self) -> Kept:
        return Kept("logits", (self.sizes.rows, self.sizes.scored, self.vocabulary), DType.F32)

    @property
    def marks(self) -> Kept:
        return Kept("marks", (self.sizes.rows, self.vocabulary), DType.I32)


def _read(kept: Kept) -> Value:
    """Each needs a binding of its own. Where those are few it is copied, since temporaries can share one."""
    value = kept.value
    return written_out(value.shape, lambda at: [value[at]])[0] if shares_bindings(current().target.limits) else value


def _require_shape(given: Value, shape: Sequence[Index]) -> None:
    for found, wanted in zip(given.shape, shape, strict=True):
        for small, large in ((found, wanted), (wanted, found)):
            require(small, large, "an input does not have the shape that `sizes` says")


def _position(place: Scalar) -> Scalar:
    return ops.where(place < 0, ~place, place)


def _is_stop(token: Scalar, settings: Value) -> Scalar:
    stops = (ops.eq(settings[Word.STOPS + i,], token) for i in range(MOST_STOPS))
    return functools.reduce(lambda a, b: a | b, stops)


@operator("(Tensor sizes, Tensor tokens, Tensor places, Tensor seen, Tensor cursor, Tensor settings) -> ()")
def load(sizes: Value, tokens: Value, places: Value, seen: Value, cursor: Value, settings: Value) -> None:
    """Takes the sequences. `seen` has the tokens that the penalty counts, and otherwise negative numbers."""
    kept = _Sequences(sizes)
    for given in (tokens, places, seen):
        _require_shape(given, (kept.sizes.rows, kept.sizes.capacity))
    kept.tokens.assign(tokens.permute((1, 0)))
    kept.places.assign(places.permute((1, 0)))
    kept.cursor.assign(cursor)
    kept.settings.assign(settings)
    marks = kept.marks
    stops = generate(marks.value.shape, DType.BOOL, lambda at: _is_stop(ops.scalar(at[1], DType.I32), settings))
    marks.write(stops.shape, lambda at: (at, ops.where(stops[at], _STOP, 0)))

    def mark(at: Position) -> tuple[Position, Scalar, Scalar]:
        # Where a token repeats, several threads write one word, but they write the same.
        token = seen[at]
        place = at[0], ops.to_index(token, kept.vocabulary)
        return (
            place,
            ops.where(_is_stop(token, settings), _STOP | _SEEN, _SEEN),
            (token >= 0) & (token < kept.vocabulary),
        )

    marks.write_some(seen.shape, mark)


def _fetched(sizes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rows, length, _, capacity, _ = Sizes.of(sizes)
    shapes = (rows, length), (rows, length), (2,)
    masks = (sizes.new_empty(shape, dtype=torch.bool) for shape in ((rows, capacity), (rows, length)))
    return *(sizes.new_empty(shape, dtype=torch.int64) for shape in shapes), *masks


@operator("(Tensor sizes) -> (Tensor, Tensor, Tensor, Tensor, Tensor)", _fetched)
def fetch(sizes: Value) -> tuple[Value, ...]:
    """The next tokens and their positions; the cursor; and which of all tokens, and of these, are no padding."""
    kept = _Sequences(sizes)
    rows, length, _, capacity, _ = kept.sizes
    tokens, places, cursor = _read(kept.tokens), _read(kept.places), _read(kept.cursor)

    def next_of(x: Value) -> Value:
        return x.reindex((rows, length), lambda at: (ops.to_index(cursor[0,] + at[1], capacity), at[0]))

    own = next_of(places)
    return (
        next_of(tokens),
        generate(own.shape, DType.I32, lambda at: _position(own[at])),
        cursor,
        generate((rows, capacity), DType.BOOL, lambda at: (places[at[::-1]] >= 0) & (cursor[0,] + length > at[1])),
        generate(own.shape, DType.BOOL, lambda at: own[at] >= 0),
    )


def _appended(sizes: torch.Tensor, _name: str, new: torch.Tensor, _start: torch.Tensor) -> torch.Tensor:
    return new.new_empty(*new.shape[:-2], Sizes.of(sizes).capacity, new.shape[-1])


@operator("(Tensor sizes, str name, Tensor new, Tensor start) -> Tensor", _appended)
def append(sizes: Value, name: str, new: Value, start: Value) -> Value:
    """Positions are along the axis before the last. Gives all of them, with the new ones from `start` on."""
    *outer, length, width = new.shape
    capacity, builder = Sizes.of(sizes).capacity, current()
    half = None if builder.keep_fp32 or new.dtype is not DType.F32 else builder.options.half
    past = Kept(PAST + name, (capacity, *outer, width), half or new.dtype)

    def written(at: Position) -> tuple[Position, Scalar]:
        row, i, *inner, column = at
        position = ops.to_index(ops.cast(start[()], DType.I32) + i, capacity)
        return (position, row, *inner, column), new[row, *inner, i, column]

    past.write((outer[0], length, *outer[1:], width), written)
    return past.value.reindex(result().shape, lambda at: (at[-2], *at[:-2], at[-1]))


@operator(
    "(Tensor sizes, str name, SymInt[] shape, ScalarType kind) -> Tensor",
    lambda sizes, _name, shape, kind: sizes.new_empty(shape, dtype=kind),
)
def recall(_sizes: Value, name: str, shape: Sequence[Index], kind: torch.dtype) -> Value:
    """What was last retained by this name. Its first axis is the sequence."""
    return Kept(CARRIED + name, shape, dtype_of(kind)).value


@operator("(Tensor sizes, str name, Tensor value) -> ()")
def retain(_sizes: Value, name: str, value: Value) -> None:
    Kept(CARRIED + name, value.shape, value.dtype).assign(value)


@operator("(Tensor sizes, Tensor logits) -> ()")
def finish(sizes: Value, logits: Value) -> None:
    """Keeps the logits, and moves the cursor past the tokens that were fetched."""
    kept = _Sequences(sizes)
    Kept("logits", logits.shape, DType.F32).assign(logits)
    cursor = kept.cursor.value
    kept.cursor.assign(generate((2,), DType.I32, lambda at: cursor[at] + (1 - at[0]) * kept.sizes.length))


@operator(
    "(Tensor sizes, int vocabulary) -> Tensor",
    lambda sizes, count: sizes.new_empty(Sizes.of(sizes).rows, Sizes.of(sizes).scored, count, dtype=torch.float32),
)
def logits(sizes: Value, _vocabulary: int) -> Value:
    return _Sequences(sizes).logits.value


@operator("(Tensor sizes, str how) -> Tensor", lambda sizes, _: sizes.new_empty(Sizes.of(sizes).rows))
def choose(sizes: Value, how: str) -> Value:
    """Puts a token at the cursor of each sequence, and gives it, complemented if it is a stop."""
    kept = _Sequences(sizes)
    rows, capacity, vocabulary = kept.sizes.rows, kept.sizes.capacity, kept.vocabulary
    settings, cursor, logits, marks = _read(kept.settings), _read(kept.cursor), _read(kept.logits), _read(kept.marks)
    length, words = cursor[0,], tensor_behind(settings)
    assert words

    def word(at: Word) -> Scalar:
        return settings[int(at),] if at < Word.PENALTY else ops.bitcast(settings[int(at),], DType.F32)

    def score(at: Position) -> Scalar:
        logit, penalty = logits[at[0], 0, at[1]], word(Word.PENALTY)
        logit = ops.where(marks[at] & _SEEN > 0, ops.where(logit < 0.0, logit * penalty, logit / penalty), logit)
        early = (length < word(Word.LEAST_LENGTH)) | (length - cursor[1,] < word(Word.LEAST_NEW))
        return ops.where(early & (marks[at] & _STOP > 0), -math.inf, logit)

    def variate(row: Index, token: Scalar) -> Scalar:
        element = row * vocabulary + ops.to_index(token, vocabulary)
        return Stream(words, 0, element).exponential(DType.F32, ops.to_index(length, INT32_MAX // 4))

    filters = sampling.Filters(word(Word.TEMPERATURE), word(Word.TOP_K), word(Word.TOP_P), word(Word.MIN_P), variate)
    chosen = _CHOOSERS[how](generate((rows, vocabulary), DType.F32, score), filters)
    old, here = kept.places.value, ops.to_index(length, capacity)
    (places,) = written_out((rows,), lambda at: [_position(old[ops.to_index(length - 1, capacity), at[0]]) + 1])
    stops = generate((rows,), DType.BOOL, lambda at: _is_stop(chosen[at], settings))
    kept.tokens.write((rows,), lambda at: ((here, at[0]), chosen[at]))
    kept.places.write((rows,), lambda at: ((here, at[0]), places[at]))
    marked = generate((rows,), DType.I32, lambda at: ops.where(stops[at], _STOP | _SEEN, _SEEN))
    kept.marks.write((rows,), lambda at: ((at[0], ops.to_index(chosen[at], vocabulary)), marked[at]))
    return generate((rows,), DType.I32, lambda at: ops.where(stops[at], ~chosen[at], chosen[at]))


@operator("(Tensor sizes, Tensor sources) -> ()")
def reorder(sizes: Value, sources: Value) -> None:
    """Each sequence takes over what the network has kept of another."""
    own: Sizes[Index] = Sizes.of(sizes)
    _require_shape(sources, (own.rows,))
    for tensor in (x for x in declared() if x.name.startswith((PAST, CARRIED))):
        outer = (own.capacity,) if tensor.name.startswith(PAST) else ()
        inner = (extent if isinstance(extent, int) else own.source for extent in tensor.shape[len(outer) + 1 :])
        kept = Kept(tensor.name, (*outer, own.rows, *inner), tensor.dtype)
        kept.assign(_gathered(kept.value, len(outer), sources))


def _gathered(x: Value, dim: int, sources: Value) -> Value:
    def element(at: Position) -> list[Scalar]:
        return [x[*at[:dim], ops.to_index(sources[at[dim],], x.shape[dim]), *at[dim + 1 :]]]

    return written_out(x.shape, element)[0]
