"""How the threads of `matvec.slang` share a product.

In its `Tiling`, `across` counts the teams and `slices` the lanes of each. With no `stages` the kernel is lean.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pumice.ir.algebra import ceil_div
from pumice.ir.graph import MatMul
from pumice.ir.index import Var
from pumice.ir.index_ranges import typical
from pumice.ir.scalar import Scalar, loads
from pumice.ir.vector_products import UNIT
from pumice.kernels.codegen.builder import KernelBuilder, at_each
from pumice.kernels.matmul.tiling import Tiling
from pumice.plan.target import Target

_ROW_WORDS = 32  # Of the rows, that a thread may hold on their way to shared memory.
_WEIGHT_WORDS = 64  # Of the weights, that it may have in flight and still leave a core room for two workgroups.
_MOST_ROWS = 4  # More would leave shared memory too little of each. Others find the weights in the device's cache.
_TILE = 32  # Columns, over which preparing the rows costs a fraction of an instruction for each weight.


@dataclass(frozen=True)
class Stream:
    """What kind of kernel a node needs. `matvec.slang` explains the first three."""

    packed: bool
    integers: bool
    norm: bool
    row_words: int  # That the loads of a unit of a row fill.


def words_of_run(node: MatMul, target: Target, operand: Scalar, length: int) -> int:
    return sum(loads_of_run(node, target, operand, length))


def loads_of_run(node: MatMul, target: Target, operand: Scalar, length: int) -> list[int]:
    """The words of each load that so many of an operand's neighbours along the depth take."""
    run = Var(ceil_div(node.k.extent, length))
    body = KernelBuilder(node, target).emitter((*node.axes, run))
    body.prepare(loads(*at_each([operand], [{node.k: run * length + i} for i in range(length)])))
    return [-(-unit.size // 4) for unit in body.units]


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

    A workgroup is short-lived, and memory stays busy only while each core has tens of kilobytes of loads under way. So
    threads take as many weights at once as their registers allow, and twice that if no other workgroup shares a core.
    """
    batch, rows, columns, depth = (max(typical(x.extent), 1) for x in (*node.axes, node.k))
    run, lean = _run(node, stream, target), target.lean or target.software
    runs, words = -(-depth // run), max(words_of_run(node, target, node.b, run), 1)
    rows_at_once = min(1 << (rows - 1).bit_length(), _MOST_ROWS)
    tiles = batch * -(-rows // rows_at_once) * columns / _TILE
    threads, plenty = min(64 if target.software else 256, target.limits.invocations), tiles >= 0.9 * target.cores
    own = 4 if plenty and not lean and 4 * words <= _WEIGHT_WORDS else 2
    lanes = min(max(threads * own // _TILE, 8) if plenty else 32, threads // 2)
    while lanes > 4 and 4 * runs < 3 * lanes * -(-runs // lanes):  # Or too many would be idle in the last step.
        lanes //= 2
    room = _WEIGHT_WORDS * (2 if tiles <= target.cores and rows == 1 else 1)
    stages = 0 if lean else min(max(room // (own * words), 1), 4)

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

    others = [(6 - own, lanes, threads, min(stages, 2)), (own, max(lanes // 2, 2), threads, stages)]
    others += [(own, min(lanes, threads // 4), threads // 2, stages), (own, lanes, threads, stages and 1 + stages % 2)]
    others += [(2, lanes, min(2 * threads, target.limits.invocations), stages)]
    return iter(dict.fromkeys(fitted(*x) for x in [(own, lanes, threads, stages), *others]))


def _run(node: MatMul, stream: Stream, target: Target) -> int:
    """The shortest that uses nearly all of what it loads."""
    runs = [x for x in (32, 64, 128) if node.k.extent % x == 0]
    if not stream.packed or not runs:
        return UNIT
    if target.lean or target.software or not stream.integers:  # Floats take far more code and registers.
        return runs[0]
    shares = {x: words_of_run(node, target, node.b, x) / x for x in runs}
    return next(x for x in runs if shares[x] <= 1.25 * min(shares.values()))
