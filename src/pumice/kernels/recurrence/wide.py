"""Kernels for wide `Recurrence` nodes, in which the whole device takes one step in each dispatch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.graph import Store
from pumice.ir.index import Index, Var
from pumice.ir.index_ranges import hint, typical
from pumice.ir.recurrence import CHUNK, FED_BACK, STATE, Recurrence, carried
from pumice.ir.rewrite import substitute
from pumice.ir.scalar import Load
from pumice.kernels.codegen.builder import KernelBuilder
from pumice.kernels.launch import Launch
from pumice.kernels.recurrence.kernel import COUNT, FIRST
from pumice.plan.target import Target

_LANES = 8  # Their chunks of float32 weights make a line of the cache.


@dataclass(frozen=True)
class Tile:
    """A workgroup's share of a step. Its threads are lanes x splits x teams."""

    lanes: int  # Units.
    splits: int  # Threads that share each one's product.
    rows: int  # Sequences for which a thread uses each weight.
    teams: int  # Sets of those, which find each other's weights in the cache.

    @property
    def threads(self) -> int:
        return self.lanes * self.splits * self.teams


def tiles(node: Recurrence, target: Target) -> Iterator[Tile]:
    """A step is too short to be bound by arithmetic. It waits for its weights, which each tile of rows reads again."""
    limits, (directions, batch), units = target.limits, _runs(node), hint(node.k.extent)
    batch, fewest = (
        batch if isinstance(batch, int) else max(typical(batch), 4),
        typical(directions) * -(-units // _LANES),
    )

    def fitted(lanes: int, rows: int, teams: int, threads: int) -> Tile:
        rows = min(rows, 1 << (max(batch, 1) - 1).bit_length(), 4 if target.lean else 8)
        teams = min(teams, -(-max(batch, 1) // rows))
        threads = min(threads, limits.invocations, limits.shared_bytes // (16 * rows))
        teams = min(teams, threads // (lanes * rows))  # Each cell needs a thread, so there are as many splits as rows.
        return Tile(lanes, 1 << (threads // (lanes * teams)).bit_length() - 1, rows, teams)

    # As many rows in a workgroup as still leave one for nearly every core.
    rows = max((n for n in (2, 4, 8, 16) if 8 * fewest * -(-batch // n) >= 7 * target.cores), default=1)
    yield fitted(_LANES, 4, max(rows // 4, 1), 512) if rows > 2 else fitted(_LANES, rows, 1, 256)
    others = (8, 8, 1, 256), (4, 8, 1, 256), (8, 8, 2, 256), (8, 4, 1, 512), (4, 4, 4, 512), (16, 4, 2, 512)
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
    units, gates = hint(unit.extent), hint(node.gate.extent)
    direction, chunk, parity = Var(directions), Var(ceil_div(units, CHUNK)), Var(2)
    stride = carried(units, wide=True)

    def carry(part: Index, at: Index) -> Load:
        """Two hidden states, and then the memory."""
        return node.carry[(sequence * stride + part * (stride // 3) + at,)]

    ahead = (
        1 if target.lean or target.software else min(-(-units // (CHUNK * tile.splits)), 2 if tile.threads > 256 else 4)
    )
    ks = [chunk * CHUNK + i for i in range(CHUNK)]
    weights = [
        ops.where(
            ops.less(k, units), substitute(node.weight, {sequence: direction * batch, node.gate: gate, node.k: k}), 0
        )
        for gate in range(gates)
        for k in ks
    ]
    kernel.constants(FIRST=FIRST, COUNT=COUNT, UNITS=units, GATES=gates, CHUNKS=chunk.extent, BATCH=batch)
    kernel.constants(LANES=tile.lanes, SPLITS=tile.splits, ROWS=tile.rows, TEAMS=tile.teams, AHEAD=ahead)
    kernel.function("weights", (direction, unit, chunk), weights, parts=gates)
    hidden = [ops.where(ops.less(k, units), carry(parity, k), 0) for k in ks]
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
        invocations=tile.threads,
        skeleton="recurrent_step",
        flops=2 * sequence.extent * time.extent * gates * units * units,
    )
    assert launch.constants[:2] == (FIRST, COUNT)
    return replace(
        launch,
        constants=(0, time.extent + 1, *launch.constants[2:]),
        steps_at_once=1,
        narrowest_stores=(*launch.narrowest_stores, (node.carry, 0)),  # It is also read, so it must not be an image.
    )
