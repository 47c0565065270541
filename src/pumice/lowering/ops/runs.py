"""Sorted runs along the rows of a matrix, which workgroups make and merge in shared memory.

All but the last run of a row have one length. Only the first `keep` keys of each are kept.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.handwritten import Code
from pumice.ir.index import Index
from pumice.ir.index_ranges import hint
from pumice.lowering.core.builder import Spec, current
from pumice.lowering.core.handwritten import handwritten
from pumice.lowering.core.value import Value
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature

_MOST_THREADS, _USUAL_THREADS = 512, 128
_MERGING_THREADS = 256
_PROBES = 32  # More take fewer rounds, but then a search reads more lines of the cache than the tile has.

Parts: TypeAlias = tuple[Value, ...]
"""The keys, and then where each was, if that is wanted."""


def can_compare(keys: Value) -> bool:
    return keys.dtype is not DType.I64 or current().target.has(Feature.INT64)


def sorted_runs(keys: Value, keep: int, *, placed: bool) -> tuple[Parts, int]:
    """As few as shared memory allows, and their length."""
    rows, length = keys.shape[0], hint(keys.shape[1])
    each, room = _hands(keys, placed=placed)
    run = -(-length // -(-length // (each * min(room, _MOST_THREADS))))
    team = -(-run // each)
    teams = max(min(room, _USUAL_THREADS) // team, 1)
    code = Code("sort", "sort_runs();", '#include "runs.slang"', team * teams)
    sizes = {"RUN": run, "TEAM": team, "EACH": each}
    groups, rounds = ceil_div(rows * ceil_div(length, run), teams), each + team.bit_length() * run.bit_length()
    return _runs(code, {"keys": keys}, run, keep, sizes, placed=placed, groups=groups, rounds=rounds)


def merged_pairs(parts: Parts, run: int, keep: int) -> tuple[Parts, int]:
    """Half as many runs, and their length."""
    keys, length, placed = parts[0], hint(parts[0].shape[1]), len(parts) > 1
    each, room = _hands(keys, placed=placed)
    threads = min(room, _MERGING_THREADS)
    probes, stride = min(_PROBES, threads // 2), 1
    while stride * probes < run:
        stride *= probes
    code = Code("merge", "merge_pairs();", '#include "pairs.slang"', threads)
    sizes = {"RUN": run, "EACH": each, "PROBES": probes, "FIRST_STRIDE": stride}
    tiles = ceil_div(min(2 * run, keep, length), each * threads)
    groups = keys.shape[0] * ceil_div(length, 2 * run) * tiles
    inputs, rounds = dict(zip(("keys", "origins"), parts, strict=False)), each + 2 * run.bit_length()
    return _runs(code, inputs, 2 * run, keep, sizes, placed=placed, groups=groups, rounds=rounds)


def _hands(keys: Value, *, placed: bool) -> tuple[int, int]:
    """How many keys a thread takes, and for how many threads a workgroup has room."""
    target = current().target
    each = 7 if target.lean else 11
    slots = target.limits.shared_bytes // (keys.dtype.itemsize + 4 * placed) - 4  # A few bytes serve searches.
    return each, min(slots // each, target.most_threads)


def _runs(
    code: Code,
    inputs: Mapping[str, Value],
    run: int,
    keep: int,
    sizes: Mapping[str, int],
    *,
    placed: bool,
    groups: Index,
    rounds: int,
) -> tuple[Parts, int]:
    """What a kernel leaves that makes runs of this length."""
    keys = inputs["keys"]
    length = hint(keys.shape[1])
    kept = min(run, keep, length)
    shape = keys.shape[0], length // run * kept + min(length % run, kept)
    outputs = {"sorted": Spec(shape, keys.dtype)} | ({"order": Spec(shape, DType.I32)} if placed else {})
    code = replace(code, header=f"#define PLACED {int(placed)}\n{code.header}")
    numbers = {**sizes, "LENGTH": length, "KEPT": kept} | {"GREATEST": ops.identity("min", keys.dtype)}
    return tuple(handwritten(code, inputs=inputs, outputs=outputs, numbers=numbers, groups=groups, rounds=rounds)), kept
