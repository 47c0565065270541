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

_ROW_WORDS = 64  # Of the rows, that a thread may hold on their way to shared memory.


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


def vector_tiling(rows: int, columns: int, run: int, lanes: int, threads: int, stages: int) -> Tiling:
    """`columns` and `run` are one thread's."""
    return Tiling("vector", rows, threads // lanes * columns, lanes * run, 1, threads // lanes, lanes, stages)


def tilings(node: MatMul, stream: Stream, target: Target) -> Iterator[Tiling]:
    """The default, then others worth timing."""
    rows, depth = min(typical(node.axes[1].extent), 4), typical(node.k.extent)
    run = _run(node, stream, target)
    threads = min(64 if target.software else 256, target.limits.invocations)
    stages = 0 if target.lean or target.software else 2
    for lanes in (16, 8, 4):
        tiling = vector_tiling(rows, 2, run, lanes, threads, stages)
        if (2 * lanes * run <= 3 * depth or lanes == 4) and chunk_steps(
            tiling, -(-depth // tiling.depth), stream, target
        ):
            yield tiling


def _run(node: MatMul, stream: Stream, target: Target) -> int:
    """The shortest that uses nearly all of what it loads."""
    runs = [x for x in (32, 64, 128) if node.k.extent % x == 0]
    if not stream.packed or not runs:
        return UNIT
    if target.lean or target.software or not stream.integers:  # Floats take far more code and registers.
        return runs[0]
    shares = {x: words_of_run(node, target, node.b, x) / x for x in runs}
    return next(x for x in runs if shares[x] <= 1.25 * min(shares.values()))
