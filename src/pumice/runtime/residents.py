"""One copy of each weight on a device, for all the programs that use it.

Weights are packed into a few buffers, since a driver may allow only 4096 allocations. Nothing writes to one once it is
filled, and it is freed with the last reference to it. When much of one has gone out of use, or has been laid down again
beside other neighbours, its users move what they still need to a new one.
"""

import bisect
import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from pumice.errors import DeviceError
from pumice.plan.model import Blob, Plan
from pumice.plan.runs import ALIGNMENT, Item, Run, aligned, runs_of
from pumice.plan.sizes import evaluate
from pumice.plan.streams import Streamed, pieces_of
from pumice.runtime.courier import courier_of
from pumice.vulkan.device import Device
from pumice.vulkan.images import Image, create_images
from pumice.vulkan.memory import Buffer, Memory, Range

_PRIVATE_BYTES = 16 << 10  # Up to this a run is not shared, or equal biases would tie unrelated programs together.
_CHUNKS = 16  # About how many a program fills, unless they would be smaller or larger than this:
_LEAST_CHUNK, _MOST_CHUNK = 4 << 20, 256 << 20
_MOST_WASTE = 1 / 16
_PATIENCE = 10  # Seconds to wait for another thread's call, which may itself be waiting for this thread.

PIECE_BYTES = 8 << 20
"""How much is read back at a time."""


class _Chunk:
    """A buffer of runs."""

    buffer: Buffer

    def __init__(self, *, trusted: bool) -> None:
        self.trusted = trusted  # Its names come from the compiler. Those of a file are only that file's claim.
        self.size = 0
        self.items: list[Item] = []
        self.runs: dict[int, Run] = {}  # By offset.
        self.users: weakref.WeakKeyDictionary[Weights, set[Item]] = weakref.WeakKeyDictionary()
        self.repeated: set[Item] = set()  # A later chunk has them too.
        self.retired = False

    def append(self, run: Run) -> "_Place":
        place = _Place(self, self.size)
        self.runs[place.offset] = run
        self.items += place.items(run)
        self.size += aligned(run.size)
        return place

    def holds(self, run: Run, offset: int) -> bool:
        """Whether exactly its blobs lie there, with the same gaps."""
        first = bisect.bisect_right(self.items, offset, key=lambda x: x.offset + x.size)
        end = bisect.bisect_left(self.items, offset + run.size, key=lambda x: x.offset)
        fits = offset % ALIGNMENT == 0 and 0 <= offset <= self.size - run.size
        return fits and self.items[first:end] == _Place(self, offset).items(run)

    @property
    def is_wasteful(self) -> bool:
        needed = set().union(*self.users.values()) - self.repeated
        return sum(x.size for x in self.items if x not in needed) > _MOST_WASTE * self.size


class _Place(NamedTuple):
    chunk: _Chunk
    offset: int

    def items(self, run: Run) -> list[Item]:
        return [x._replace(offset=self.offset + x.offset) for x in run.items]

    def blobs(self, run: Run) -> dict[str, "_Resident"]:
        return {x.blob: _resident(_Place(self.chunk, x.offset), x.size) for x in self.items(run)}

    def has(self, run: Run, blobs: Mapping[str, Blob | Streamed], *, trusted: bool) -> bool:
        """Whether the blobs that lie here under the run's names are these."""
        if trusted and self.chunk.trusted:
            return True
        return all(_same_bytes(ours.range, blobs[name]) for name, ours in self.blobs(run).items())


class _Index:
    """Where blobs lie, in some chunks."""

    def __init__(self, chunks: Iterable[_Chunk] = ()) -> None:
        self.places: dict[str, list[_Place]] = defaultdict(list)
        for chunk in chunks:
            self.add(chunk, (x for x in chunk.items if x not in chunk.repeated))

    def add(self, chunk: _Chunk, items: Iterable[Item]) -> None:
        for item in items:
            self.places[item.blob].append(_Place(chunk, item.offset))

    def find(self, run: Run) -> Iterator[_Place]:
        """Where blobs of these names lie as they do in the run."""
        for first in run.items[:1]:
            starts = (_Place(chunk, offset - first.offset) for chunk, offset in self.places.get(first.blob, ()))
            yield from (x for x in starts if not x.chunk.retired and x.chunk.holds(run, x.offset))


class _Registry:
    """What a device holds. Its lock is never held while anything is waited for."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.chunks: weakref.WeakSet[_Chunk] = weakref.WeakSet()
        self.images: weakref.WeakValueDictionary[object, Image] = weakref.WeakValueDictionary()

    def publish(self, chunks: Sequence[_Chunk]) -> set[_Chunk]:
        """Gives the older chunks that have runs which these repeat."""
        with self.lock:
            older = list(self.chunks)
            self.chunks.update(chunks)
        index, outdone = _Index(chunks), set()
        for old in older if chunks else ():
            for offset, run in old.runs.items():
                if any(x.has(run, _Place(old, offset).blobs(run), trusted=old.trusted) for x in index.find(run)):
                    with self.lock:
                        old.repeated.update(_Place(old, offset).items(run))
                    outdone.add(old)
        return outdone

    def tidy(self, chunks: set[_Chunk]) -> None:
        """Has their users leave those that are no longer worth their room."""
        while chunks:
            with self.lock:
                for chunk in chunks:
                    chunk.retired |= chunk.is_wasteful
                users = {user for chunk in chunks if chunk.retired for user in chunk.users}
            chunks = set().union(*(user.move() for user in users))


_registries: dict[Device, _Registry] = defaultdict(_Registry)


@dataclass(frozen=True, eq=False)
class _Resident(Streamed):
    """A blob that the device has, and so can copy."""

    range: Range


def _pieces(where: Range) -> Iterator[Blob]:
    for done in range(0, where.size, PIECE_BYTES):
        yield courier_of(where.buffer.device).read(where.part(done, min(PIECE_BYTES, where.size - done)))


def _resident(place: _Place, size: int) -> _Resident:
    where = Range(place.chunk.buffer, place.offset, size)
    return _Resident(size, functools.partial(_pieces, where), where)


def _same_bytes(where: Range, blob: Blob | Streamed) -> bool:
    done = 0
    for piece in pieces_of(blob):
        ours = (piece[at : at + PIECE_BYTES] for at in range(0, piece.size, PIECE_BYTES))
        if not all(map(np.array_equal, ours, _pieces(where.part(done, piece.size)))):
            return False
        done += piece.size
    return True


def _around(start: int, run: Run, place: _Place) -> Range:
    return Range(place.chunk.buffer, place.offset - start, start + run.size)


class Owner(Protocol):
    """What runs command buffers that read the weights, always under its lock."""

    lock: threading.RLock

    def forget_recordings(self) -> None: ...


class Weights:
    """A plan's weights on a device."""

    def __init__(self, device: Device, plan: Plan, blobs: Mapping[str, Blob | Streamed], owner: Owner) -> None:
        self._device, self._registry, self._owner = device, _registries[device], weakref.ref(owner)
        given = {x.blob: blobs[x.blob] for block in plan.weights for x in block.contents}
        self._trusted = all(isinstance(blob, Streamed) for blob in given.values())
        self._runs = runs_of(plan, {name: blob.size for name, blob in given.items()})
        self._starts = [list(runs) for runs in self._runs]
        runs = dict.fromkeys(run for runs in self._runs for run in runs.values())
        self._shared = [run for run in runs if run.items and run.size > _PRIVATE_BYTES]
        self._places = self._lay_down([run for run in runs if not run.items or run.size <= _PRIVATE_BYTES], given)[0]
        self._ranges: list[list[Range]] = []  # What `around` gives for each run.
        self.images = self._images(plan, blobs)
        with owner.lock:
            touched = self._settle(given)
        self._registry.tidy(touched)

    def around(self, block: int, offset: int) -> Range:
        """Where the block would lie, if all of it lay with the byte at this offset. It ends where that run does."""
        return self._ranges[block][max(bisect.bisect_right(self._starts[block], offset) - 1, 0)]

    def move(self) -> set[_Chunk]:
        """Leave the chunks that are retired, between calls. Gives those that may now be wasteful."""
        owner = self._owner()
        if not owner or not owner.lock.acquire(timeout=_PATIENCE):
            return set()
        try:
            if not any(place.chunk.retired for place in self._places.values()):
                return set()
            owner.forget_recordings()
            return self._settle({name: x for run in self._shared for name, x in self._places[run].blobs(run).items()})
        except DeviceError:  # With no room to move to, it is as well where it is.
            return set()
        finally:
            owner.lock.release()

    def release(self) -> None:
        """The owner's lock must not be held, since others may then move."""
        owner = self._owner()
        assert owner
        with contextlib.nullcontext() if self._device.failure else owner.lock:
            chunks, self._places, self._ranges, self.images = {x.chunk for x in self._places.values()}, {}, [], []
        if not self._device.failure:  # A fork may have copied a lock while it was held.
            with self._registry.lock:
                chunks = {chunk for chunk in chunks if chunk.users.pop(self, None)}
            self._registry.tidy(chunks)

    def _settle(self, blobs: Mapping[str, Blob | Streamed]) -> set[_Chunk]:
        """Finds a place for each run that has none to stay in. Gives the chunks that may now be wasteful."""
        registry, old = self._registry, self._places
        with registry.lock:
            index = _Index(registry.chunks)
        places = {run: place for run, place in old.items() if not place.chunk.retired}
        for run in (run for run in self._shared if run not in places):
            if place := next((x for x in index.find(run) if x.has(run, blobs, trusted=self._trusted)), None):
                places[run] = place
        missing = [run for run in self._shared if run not in places]
        # What is here already, but beside other neighbours, need not be made again.
        sources = dict(blobs)
        for item in (x for run in missing for x in run.items if self._trusted):
            if place := next((x for x in index.places.get(item.blob, ()) if x.chunk.trusted), None):
                sources[item.blob] = _resident(place, item.size)
        fresh, chunks = self._lay_down(missing, sources)
        places |= fresh
        ranges = [[_around(start, run, places[run]) for start, run in runs.items()] for runs in self._runs]
        with registry.lock:
            self._places, self._ranges = places, ranges
            for place in old.values():
                place.chunk.users.pop(self, None)
            for run in self._shared:
                places[run].chunk.users.setdefault(self, set()).update(places[run].items(run))
        return registry.publish(chunks) | {places[run].chunk for run in self._shared}

    def _lay_down(
        self, runs: Sequence[Run], blobs: Mapping[str, Blob | Streamed]
    ) -> tuple[dict[Run, _Place], list[_Chunk]]:
        most = min(max(sum(run.size for run in runs) // _CHUNKS, _LEAST_CHUNK), _MOST_CHUNK)
        most = min(most, self._device.target.limits.allocation)
        places, index = {}, _Index()
        chunks: list[_Chunk] = []
        for run in sorted(runs, key=lambda run: -len(run.items)):  # A shorter one may be a part of a longer.
            if not (place := next(index.find(run), None)):
                if not chunks or chunks[-1].size + run.size > most:
                    chunks.append(_Chunk(trusted=self._trusted))
                place = chunks[-1].append(run)
                index.add(place.chunk, place.items(run))
            places[run] = place
        # All the memory is taken first, so that a lack of it is told before the wait.
        for chunk in chunks:
            chunk.buffer = Buffer(self._device, chunk.size, Memory.DEVICE)
        courier = courier_of(self._device)
        for chunk in chunks:
            whole, contents = Range(chunk.buffer, 0, chunk.size), [(x.offset, blobs[x.blob]) for x in chunk.items]
            courier.write(whole, [(at, x) for at, x in contents if not isinstance(x, _Resident)])
            courier.copy([(x.range, whole.part(at, x.size)) for at, x in contents if isinstance(x, _Resident)])
        return places, chunks

    def _images(self, plan: Plan, blobs: Mapping[str, Blob | Streamed]) -> list[Image]:
        """An image cannot be read back to be compared, so only those that the compiler named are shared."""
        forms = {form: blobs[form.blob or ""] for form in plan.images}
        named = [form for form, blob in forms.items() if isinstance(blob, Streamed)]
        with self._registry.lock:
            found = {form: image for form in named if (image := self._registry.images.get(form))}
        missing = [form for form in forms if form not in found]
        fresh = create_images(self._device, [(evaluate(x.size, {}), x.texel) for x in missing], writable=False)
        courier_of(self._device).write_images(fresh, [forms[form] for form in missing])
        found.update(zip(missing, fresh, strict=True))
        with self._registry.lock:
            self._registry.images.update({form: found[form] for form in named})
        return [found[form] for form in plan.images]
