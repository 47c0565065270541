"""Kernels for wide `Recurrence` nodes, in which the whole device takes one step in each dispatch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.graph import Store
from pumice.ir.index import Index, Var
from pumice.ir.index_ranges import at_most, hint, maximum, minimum, typical
from pumice.ir.recurrence import (
    CHUNK,
    FED_BACK,
    MATRIX_ROWS,
    MATRIX_THREADS,
    STATE,
    Recurrence,
    carried,
    fragment_for_steps,
)
from pumice.ir.rewrite import substitute
from pumice.ir.scalar import Load, Scalar
from pumice.kernels.codegen.builder import KernelBuilder
from pumice.kernels.launch import Launch
from pumice.kernels.recurrence.kernel import COUNT, FIRST
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_LANES = 8  # Their chunks of float32 weights make a line of the cache.
_SLAB, _MOST_SLABS = 32, 4  # Chunks of the depth that the matrix units take in a round, and rounds that are in flight.


@dataclass(frozen=True)
class Tile:
    """A workgroup's share of a step. In plain arithmetic, its threads are lanes x splits x teams."""

    lanes: int  # Units.
    splits: int  # Threads, or subgroups on the matrix units, that share each one's product.
    rows: int  # Sequences for which a thread uses each weight.
    teams: int  # Sets of those, which find each other's weights in the cache.


def tiles(node: Recurrence, target: Target) -> Iterator[Tile]:
    """A step is too short to be bound by arithmetic. It waits for its weights, which each tile of rows reads again."""
    if node.precision is not DType.F32:
        splits = min(MATRIX_THREADS // (target.subgroup_size or MATRIX_THREADS), 8)
        yield Tile(16 if node.gate.extent == 1 else _LANES, splits, MATRIX_ROWS, 1)
        return
    limits, (directions, batch), units = target.limits, _runs(node), hint(node.axes[2].extent)
    batch = batch if isinstance(batch, int) else max(typical(batch), 4)
    fewest = typical(directions) * -(-units // _LANES)

    def fitted(lanes: int, rows: int, teams: int, threads: int) -> Tile:
        rows = min(rows, 1 << (max(batch, 1) - 1).bit_length(), 4 if target.lean else 8)
        teams = min(teams, -(-max(batch, 1) // rows))
        threads = min(threads, limits.invocations, limits.shared_bytes // (16 * rows))
        teams = min(teams, threads // (lanes * rows))  # Each cell needs a thread, so there are as many splits as rows.
        return Tile(lanes, 1 << (threads // (lanes * teams)).bit_length() - 1, rows, teams)

    # As many rows in a workgroup as still leave one for nearly every core.
    rows = max((n for n in (2, 4, 8, 16) if 8 * fewest * -(-batch // n) >= 7 * target.cores), default=1)
    yield fitted(_LANES, min(rows, 8), max(rows // 8, 1), 256)
    others = (8, 8, 1, 256), (4, 8, 1, 256), (8, 4, 1, 512), (8, 4, 4, 512), (4, 4, 4, 512), (16, 4, 2, 512)
    yield from (fitted(*other) for other in others)


def _runs(node: Recurrence) -> tuple[Index, Index]:
    """A node that was cut along its sequences no longer knows where the weights change."""
    sequence, (directions, batch) = node.axes[0], node.directions
    if sequence not in node.weight.free:
        return 1, sequence.extent
    return node.directions if directions * batch == sequence.extent else (sequence.extent, 1)


def generate_step(node: Recurrence, target: Target, tile: Tile) -> Launch:
    kernel = KernelBuilder(node, target)
    (sequence, time, unit), (directions, batch) = node.axes, _runs(node)
    units, depth, gates = hint(unit.extent), hint(node.k.extent), hint(node.gate.extent)
    shape = None if node.precision is DType.F32 else fragment_for_steps(target, node.precision)
    width, threads = (2 * CHUNK, MATRIX_THREADS) if shape else (CHUNK, tile.lanes * tile.splits * tile.teams)
    direction, chunk, parity = Var(directions), Var(ceil_div(depth, width)), Var(2)
    stride, below = carried(units, wide=True), (depth - units) // width  # The chunks that are of the layer below.

    def carry(part: Index, at: Index, owner: Index = sequence) -> Load:
        """Two hidden states, and then the memory."""
        return node.carry[(owner * stride + part * (stride // 3) + at,)]

    def weights(gate: Index) -> list[Scalar]:
        place = {sequence: direction * batch, node.gate: minimum(gate, gates - 1)}
        first = maximum(chunk, below * at_most(direction, 0)) * width  # What meets only zeros need not be read.
        return [
            ops.where(ops.less(gate, gates) & ops.less(k, depth), substitute(node.weight, place | {node.k: k}), 0)
            for k in (first + i for i in range(width))
        ]

    def last_hidden(i: int) -> Scalar:
        is_below = at_most(chunk + 1, below)
        owner, at = sequence - is_below * batch, (chunk - (1 - is_below) * below) * width + i
        exists = ops.less(-1, owner) & ops.less(chunk * width + i, depth)
        return ops.where(exists, carry(parity, at, maximum(owner, 0)), 0)

    kernel.constants(FIRST=FIRST, COUNT=COUNT, UNITS=units, GATES=gates, CHUNKS=chunk.extent, BATCH=batch)
    kernel.constants(LANES=tile.lanes, SPLITS=tile.splits, ROWS=tile.rows, TEAMS=tile.teams)
    kernel.define(f"#define FRAGMENT_K {shape.k if shape else 0}")
    hidden = [*map(last_hidden, range(width))]
    is_spared = target.lean or target.software  # It has too few registers to fetch ahead, or would build it slowly.
    if shape:
        kernel.define(f"#define DEPTH_LOOP {'loop' if target.software else 'ForceUnroll'}")
        slot = Var(1 if gates == 1 else len(FED_BACK))
        ahead = 1 if is_spared else min(-(-depth // (width * _SLAB)), _MOST_SLABS)
        kernel.constants(FRAGMENT_M=shape.m, FRAGMENT_N=shape.n, SLOTS=slot.extent, SLAB=_SLAB, AHEAD=ahead)
        kernel.packed_function("weights", (direction, unit, slot, chunk), weights(slot))
        kernel.packed_function("last_hidden", (sequence, parity, chunk), hidden)
    else:
        most = 1 if is_spared else 2 if threads > 256 else 4
        kernel.constants(AHEAD=min(-(-depth // (CHUNK * tile.splits)), most))
        kernel.function(
            "weights", (direction, unit, chunk), [x for gate in range(gates) for x in weights(gate)], parts=gates
        )
        kernel.function("last_hidden", (sequence, parity, chunk), hidden)
    kernel.function("first_state", (sequence, unit), [node.first_hidden, node.first_memory])
    before = dict(zip(STATE, (carry(time % 2, unit), carry(2, unit)), strict=True))
    after = [substitute(x, before) for x in (node.hidden, node.memory)]
    given = kernel.fetch_function("given", node.axes, after)
    kernel.function("next_state", (*node.axes, *FED_BACK), after, given)
    kernel.store_function("store_state", (*node.axes, *STATE), node.stores)
    places = carry(parity, unit), carry(2, unit)
    stores = [Store(node.carry, place.index, value) for place, value in zip(places, STATE, strict=True)]
    kernel.store_function("carry_state", (sequence, parity, unit, *STATE), stores)
    kernel.loops(ceil_div(chunk.extent, tile.splits) + tile.rows + 2)
    launch = kernel.finish(
        "recurrent_step",
        groups=directions * ceil_div(batch, tile.rows * tile.teams) * ceil_div(units, tile.lanes),
        invocations=threads,
        subgroups=shape is not None,
        skeleton="recurrent_step",
        flops=2 * sequence.extent * time.extent * gates * units * depth,
    )
    assert launch.constants[:2] == (FIRST, COUNT)
    return replace(
        launch,
        constants=(0, time.extent + 1, *launch.constants[2:]),
        steps_at_once=1,
        narrowest_stores=(*launch.narrowest_stores, (node.carry, 0)),  # It is also read, so it must not be an image.
    )
