"""The host's side of decoding: it knows what the device's cache holds, and feeds it the rest."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pumice.errors import InputError
from pumice.generation.settings import Settings
from pumice.runtime import Program
from pumice.runtime.relay import repeat

Integers: TypeAlias = NDArray[np.int32]
Receiver: TypeAlias = Callable[[Integers, NDArray[np.bool_]], bool]
"""Takes a token for each sequence and whether it is a stop, and says whether to go on."""

CHUNK_TOKENS = 1024
"""In one call of the network, over all sequences."""

_CHUNK_LOGITS = 1 << 24
_LEAST_CAPACITY, _CAPACITY_STEP = 256, 2048
_WORTH_REUSING = 64  # Fewer tokens cost next to nothing, and without them a result does not depend on earlier calls.
_FEW_STEPS, _RESERVED_STEPS = 16, 1024
_TRIED_TOKENS, _TRIED_CAPACITY, _ROUNDING = 8, 1024, 0.01


@dataclass(frozen=True)
class Sequences:
    """Rows of one length. A token's place is its position as the network counts it, complemented for padding."""

    tokens: Integers
    places: Integers

    @staticmethod
    def of(tokens: Any, positions: Any, mask: Any) -> "Sequences":
        """`positions` and `mask` broadcast to the tokens."""
        for name, numbers in (("token", tokens), ("position", positions)):
            if numbers.size and not 0 <= numbers.min() <= numbers.max() < 1 << 31:
                worst = numbers.min() if numbers.min() < 0 else numbers.max()
                raise InputError(f"The {name} {worst} is out of range. Pass the ids that the model's tokenizer gives.")
        places = np.broadcast_to(np.where(mask, positions, ~positions), tokens.shape)
        return Sequences(tokens.astype(np.int32), places.astype(np.int32))

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def length(self) -> int:
        return int(self.tokens.shape[1])

    def __getitem__(self, where: Any) -> "Sequences":
        return Sequences(self.tokens[where], self.places[where])

    def joined(self, more: "Sequences") -> "Sequences":
        return Sequences(np.hstack((self.tokens, more.tokens)), np.hstack((self.places, more.places)))

    def followed_by(self, tokens: Integers) -> "Sequences":
        last = self.places[:, -1:]
        places = np.where(last < 0, ~last, last) + np.arange(1, tokens.shape[1] + 1, dtype=np.int32)
        return self.joined(Sequences(tokens, places))

    def shared_with(self, other: "Sequences") -> NDArray[np.intp]:
        """How long a prefix each row has in common with the other's. A single row is compared with all."""
        length = min(self.length, other.length)
        ours, theirs = self[:, :length], other[:, :length]
        same = (ours.tokens == theirs.tokens) & (ours.places == theirs.places)
        found: NDArray[np.intp] = np.logical_and.accumulate(same, 1).sum(1)
        return found


_NOTHING = Sequences(np.zeros((0, 0), np.int32), np.zeros((0, 0), np.int32))


class Decoder:
    """Drives a program that has the methods of `methods.py`. Each call is given its sequences whole.

    The cache is only a memo of them: whatever part it holds already is not computed again.
    """

    def __init__(self, program: Program, context: int, *, rewinds: bool = True, turning: int | None = None) -> None:
        """A network that carries a state along, and not only a cache of positions, `rewinds` only to the start.

        One with a `turning` point treats all its tokens otherwise once there are more than that.
        """
        self.program, self.context, self.turning = program, context, turning
        self.source = 1  # The length of what an encoder was given.
        self.is_tight = False  # The network must see a cache that ends with its tokens, so no step is like the last.
        self._rewinds, self._in_chunks = rewinds, "prompt" in program.methods
        (logits,) = (x.values[x.outputs[0]] for x in program.plan.methods if x.name == "logits")
        self._vocabulary: Any = logits.shape[-1]
        self._lock, self._busy, self._reserved = threading.RLock(), False, 0
        self.forget()

    def forget(self) -> None:
        """The next call starts afresh. The cache keeps its memory."""
        with self._lock:
            self._held, self._has_turned = _NOTHING, False
            self._last = _NOTHING, 0  # The latest prompt, and where its last chunk began.

    def find_if_tight(self) -> None:
        """Tries whether the network's results change with the room that is left in its cache."""
        count = min(self.context - 1, _TRIED_TOKENS)
        sequences = Sequences.of(np.arange(count)[None] * 7 % self._vocabulary, np.arange(count), True)
        with self._turn():
            try:
                near, far = (
                    np.concatenate(list(self._feed(sequences, Settings(), None, count, room, continues=False)), 1)
                    for room in (count + 1, min(self.context, _TRIED_CAPACITY))
                )
                self.is_tight = bool(np.linalg.norm(far - near) > _ROUNDING * np.linalg.norm(near))
            except InputError:
                self.is_tight = True
            self.forget()

    def logits(self, sequences: Sequences, scored: int, *, continues: bool = False) -> NDArray[np.float32]:
        """Of the last `scored` positions. A call that `continues` another reuses even a short prefix."""
        self.require_room(sequences.length)
        with self._turn():
            found = list(self._feed(sequences, Settings(), None, scored, self._capacity(sequences.length), continues))
            return found[0] if len(found) == 1 else np.concatenate(found, 1)

    def generate(self, prompt: Sequences, count: int, settings: Settings, seen: Integers, receive: Receiver) -> None:
        """Up to `count` tokens for each row. `seen` is like the prompt, with -1 for what the penalty does not count."""
        self.require_room(prompt.length + count)
        chosen, made, going = np.empty((prompt.rows, count), np.int32), 0, True

        def take(words: Integers) -> bool:
            nonlocal made, going
            stops = words < 0
            tokens = chosen[:, made] = np.where(stops, ~words, words)
            made += 1
            going = receive(tokens, stops)
            return going

        def capacity(ahead: int = _FEW_STEPS) -> int:
            return self._capacity(prompt.length + min(count, made + ahead))

        with self._turn():
            self._reserve(prompt.rows, capacity(_RESERVED_STEPS))
            list(self._feed(prompt, settings, seen, 0, capacity(), continues=False))
            step, choose = self.program.method("step"), self.program.method(settings.method)
            taken = 0  # Of the new tokens, by the network.
            self._held = prompt if self._rewinds else _NOTHING
            take(choose(self._sizes(prompt.rows, capacity())))
            while going and made < count:
                sizes = self._sizes(prompt.rows, room := capacity())
                if self.is_tight:
                    step(self._sizes(prompt.rows, prompt.length + made))
                    taken += 1
                    take(choose(sizes))
                else:
                    taken += repeat(step.runner, choose.runner, [sizes], min(count, room - prompt.length) - made, take)
            # A step that ran ahead was not looked at, so what it left is trusted only where nothing else will do.
            self._held = prompt.followed_by(chosen[:, : made - 1 if self._rewinds else taken])

    def require_room(self, length: int) -> None:
        if length > self.context:
            raise InputError(
                f"That needs a context of {length:,} tokens, and the model has one of {self.context:,}. Shorten the "
                "prompt, or give a larger max_length when loading the model, if it can take one."
            )

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self._busy:
                raise InputError("The model was called by its own streamer or stopping criterion. Call it afterwards.")
            try:
                self._busy = True
                yield
            finally:
                self._busy = False

    def _capacity(self, length: int) -> int:
        """One of a few, so that commands are seldom recorded; and near the length, which kernels may plan for."""
        step = min(max(1 << (length - 1).bit_length(), _LEAST_CAPACITY), _CAPACITY_STEP)
        return min(-(-length // step) * step, self.context)

    def _reserve(self, rows: int, capacity: int) -> None:
        """A cache that grows moves, and then every command is recorded again. So it does that seldom."""
        if rows * capacity > self._reserved and not self.is_tight:
            self.program.method("step").runner.reserve([self._sizes(rows, capacity)])
            self._reserved = rows * capacity

    def _sizes(self, rows: int, capacity: int, length: int = 1, scored: int = 1) -> Integers:
        return np.empty((0, rows, length, scored, capacity, self.source), np.int32)

    def _feed(
        self, prompt: Sequences, settings: Settings, seen: Integers | None, scored: int, capacity: int, continues: bool
    ) -> Iterator[NDArray[np.float32]]:
        """Runs the network to the end of the prompt, and gives the logits of the last `scored` positions in parts."""
        rows, length, method = prompt.rows, prompt.length, self.program.method
        start = self._reuse(prompt, length - max(scored, 1), continues)
        padded = np.full((3, rows, capacity), -1, np.int32)
        padded[:, :, :length] = prompt.tokens, prompt.places, padded[2, :, :length] if seen is None else seen
        method("load")(self._sizes(rows, capacity), *padded, np.array([start, length], np.int32), settings.words())
        first_scored, most = length - scored, max(CHUNK_TOKENS // rows, 1) if self._in_chunks else 1
        most_scored = max(_CHUNK_LOGITS // (rows * self._vocabulary), 1)
        while start < length:
            first = max(start, first_scored)
            end = min(start + most, first + most_scored, length)
            sizes = self._sizes(rows, end if self.is_tight else capacity, end - start, max(end - first, 1))
            self._held, self._last = prompt[:, :start] if self._rewinds else _NOTHING, (prompt, start)
            method("prompt" if end - start > 1 else "step")(sizes)
            self._held, start = prompt[:, :end], end
            if end > first_scored:
                yield method("logits")(sizes)

    def _kin(self, row: int) -> NDArray[np.bool_] | bool:
        """The rows in which the same tokens leave the same in the cache as in this one."""
        return True

    def _reuse(self, prompt: Sequences, at_most: int, continues: bool) -> int:
        """Makes the cache hold a prefix of the prompt, and says how long that is."""
        held, self._held = self._held, _NOTHING
        was_turned, self._has_turned = self._has_turned, self.turning is not None and prompt.length > self.turning
        if held.rows != prompt.rows or was_turned != self._has_turned:
            return 0
        sources, shared = np.arange(prompt.rows, dtype=np.int32), prompt.shared_with(held)
        for row in np.flatnonzero(shared < min(at_most, held.length)).tolist() if prompt.rows > 1 else ():
            others = prompt[row : row + 1].shared_with(held) * self._kin(row)  # A beam continues another row.
            if others.max() > shared[row]:
                sources[row], shared[row] = others.argmax(), others.max()
        start, (last, last_start) = min(int(shared.min()), at_most), self._last
        if not continues:
            if last.tokens.shape == prompt.tokens.shape and last.shared_with(prompt).min() == prompt.length:
                start = min(start, last_start)  # Other chunks would round otherwise, and a seed would not repeat.
            start = start if start >= _WORTH_REUSING else 0
        if start == 0 or not (self._rewinds or start == held.length):
            return 0
        if (sources != np.arange(prompt.rows)).any():
            self.program.method("reorder")(self._sizes(prompt.rows, self._capacity(start)), sources)
        self._held = prompt[:, :start]
        return start
