"""How the threads of `matvec.slang` share a product.

In its `Tiling`, `across` counts the teams and `slices` the lanes of each. With no `stages` the kernel is lean.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pumice.ir.algebra import ceil_div
from pumice.ir.forms import by_form
from pumice.ir.graph import MatMul
from pumice.ir.index import Atom, Index, Var
from pumice.ir.index_ranges import typical
from pumice.ir.packed import is_packed
from pumice.ir.scalar import Scalar, loads
from pumice.ir.vector_products import UNIT
from pumice.kernels.codegen.builder import KernelBuilder, at_each
from pumice.kernels.matmul.tiling import Tiling
from pumice.plan.target import Target

Side: TypeAlias = Literal["a", "b"]

_ROW_WORDS = 32  # Of the rows, that a thread may hold on their way to shared memory.
_WEIGHT_WORDS = 64  # Of the weights, that it may have in flight and still leave a core room for two workgroups.
_MOST_ROWS = 4  # More would leave shared memory too little of each. Others find the weights in the device's cache.
_COLUMNS = 2  # Of a team.
_TILE = 32  # Columns, over which preparing the rows costs a fraction of an instruction for each weight.


@dataclass(frozen=True)
class Stream:
    """What kind of kernel a node needs. `matvec.slang` explains the first three."""

    packed: bool
    integers: bool
    norm: bool
    row_words: int  # That the loads of a unit of a row fill.


def words_of_run(node: MatMul, target: Target, operand: Side, length: int) -> int:
    return sum(loads_of_run(node, target, operand, length))


@by_form
def loads_of_run(node: MatMul, target: Target, operand: Side, length: int) -> tuple[int, ...]:
    """The words of each load that so many of an operand's neighbours along the depth take."""
    run, values = Var(ceil_div(node.k.extent, length)), [getattr(node, operand)]
    places: list[dict[Atom | Scalar, Index]] = [{node.k: run * length + i} for i in range(length)]
    if is_packed(*values):  # The unpacking is long, and four levels mostly share their loads.
        values = [*loads(*values)]
        places = places[::4] if len({*at_each(values, places[:4])}) <= len(values) else places
    body = KernelBuilder(node, target).emitter((*node.axes, run))
    body.prepare(loads(*at_each(values, places)))
    return tuple(-(-unit.size // 4) for unit in body.units)


def chunk_steps(tiling: Tiling, steps: int, stream: Stream, target: Target) -> int:
    """How many steps of the rows are prepared at a time, which is none if the tiling does not fit."""
    if tiling.rows * tiling.columns > 2 * tiling.across * tiling.slices:  # A thread stores two results at most.
        return 0
    lanes, units = tiling.slices, tiling.rows * tiling.depth // UNIT
    unit_bytes = (32 if stream.integers else 64) + (16 if stream.norm else 8)
    sums = 4 * tiling.rows * (tiling.columns + tiling.across * stream.norm) * (lanes + 1)
    most = (target.limits.shared_bytes - sums - 32 - units // lanes * unit_bytes) // (units * unit_bytes)
    if tiling.stages:
        most = min(most, max(_ROW_WORDS // max(stream.row_words, 1), 1) * tiling.across * lanes // units)
    if most >= steps:
        return steps
    stages = max(tiling.stages, 1)
    if most < stages:
        return 0
    chunks = -(-steps // (most // stages * stages))
    return -(-steps // (chunks * stages)) * stages


def tilings(node: MatMul, stream: Stream, target: Target) -> Iterator[Tiling]:
    """The default, then others worth timing.

    Memory stays busy only while each core has tens of kilobytes of loads under way. Many threads with few registers do
    that best, since some of them unpack while others wait.
    """
    batch, rows, columns, depth = (max(typical(x.extent), 1) for x in (*node.axes, node.k))
    run, lean = _run(node, stream, target), target.lean or target.software
    runs, words = -(-depth // run), max(words_of_run(node, target, "b", run), 1)
    rows_at_once = min(1 << (rows - 1).bit_length(), _MOST_ROWS)
    width = _width(batch * -(-rows // rows_at_once) * columns / target.cores, rows_at_once, deep=runs > 128)
    threads = min(64 if target.software else 256, target.limits.invocations)
    is_light = 2 * _COLUMNS * words <= _WEIGHT_WORDS and (stream.integers or (rows == 1 and not stream.packed))
    has_room = not lean and target.limits.invocations >= 512 and target.registers_for(512) >= 128
    if is_light and has_room and width >= _TILE and runs * width >= 2 * 512 * _COLUMNS:
        threads = 512
    lanes = min(max(threads * _COLUMNS // width, 8), threads // 2)
    while lanes > 4 and 4 * runs < 3 * lanes * -(-runs // lanes):  # Or too many would be idle in the last step.
        lanes //= 2
    stages = 0 if lean else 1 if stream.packed else min(max(_WEIGHT_WORDS * 256 // (threads * _COLUMNS * words), 1), 4)

    def fitted(own: int, lanes: int, threads: int, stages: int) -> Tiling:
        """With less at once, where shared memory is short."""
        height = rows_at_once
        while True:
            steps, teams = -(-runs // lanes), threads // lanes
            tiling = Tiling("vector", height, teams * own, lanes * run, 1, teams, lanes, min(stages, steps))
            if chunk_steps(tiling, steps, stream, target):
                return tiling
            if stages > 1:
                stages -= 1
            elif lanes > 8 or height == 1:
                lanes //= 2
            else:
                height //= 2

    own, fewer = _COLUMNS, min(threads, 256)
    others = [(2 * own, min(lanes, fewer // 2), fewer, min(stages, 2)), (own, max(lanes // 2, 2), threads, stages)]
    others += [(own, min(lanes, threads // 4), threads // 2, stages), (own, lanes, threads, stages and 1 + stages % 2)]
    others += [(own, lanes, min(2 * fewer, target.limits.invocations), stages)]
    return iter(dict.fromkeys(fitted(*x) for x in [(own, lanes, threads, stages), *others]))


def slowness(tiling: Tiling, usual: Tiling, rows: int) -> float:
    """Against the default for so many rows. The weights are unpacked once for each tile, and a row adds a quarter."""
    own, least = (-(-rows // x.rows) * (4 + x.rows) for x in (tiling, usual))
    return 1 if tiling == usual else 1.1 * max(own / least, 1)


def _width(share: float, rows: int, *, deep: bool) -> int:
    """The columns of a workgroup, given those of a core. Wider ones prepare the rows less often, but end unevenly."""
    if share < _TILE / 2:
        return _TILE // 4
    if share < (0.9 if deep else 2) * _TILE:
        return _TILE // 2
    return max(x for x in (_TILE, 2 * _TILE, 4 * _TILE) if x == _TILE or x <= min(rows * _TILE, share / 3))


def _run(node: MatMul, stream: Stream, target: Target) -> int:
    """The shortest that uses nearly all of what it loads."""
    runs = [x for x in (32, 64, 128) if node.k.extent % x == 0]
    if not stream.packed or not runs:
        return UNIT
    if target.lean or target.software or not stream.integers:  # Floats take far more code and registers.
        return runs[0]
    shares = {x: words_of_run(node, target, "b", x) / x for x in runs}
    return next(x for x in runs if shares[x] <= 1.25 * min(shares.values()))
