"""Kernels for `MatMul` nodes: the functions through which `matmul.slang` reads operands and stores results."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.forms import by_form
from pumice.ir.graph import UNSCALED, MatMul
from pumice.ir.index import Index, Var
from pumice.ir.index_ranges import interval, step, typical
from pumice.ir.packed import is_packed
from pumice.ir.rewrite import at_neighbours
from pumice.ir.runs import ROW_RUN, runs_along_rows
from pumice.ir.scalar import Placeholder, Scalar, loads
from pumice.ir.vector_products import few_rows
from pumice.kernels.codegen.builder import KernelBuilder, at_each
from pumice.kernels.launch import Launch
from pumice.kernels.matmul import matvec_tiling
from pumice.kernels.matmul.costs import nanoseconds, ranked, space
from pumice.kernels.matmul.matvec import generate_matvec, stream_of
from pumice.kernels.matmul.matvec_tiling import Side, loads_of_run
from pumice.kernels.matmul.results import define_results
from pumice.kernels.matmul.tiling import UNIT, Footprint, Problem, Tiling, as_floats, longest_span
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_DISPATCH_NANOSECONDS = 1500
_CACHED_BYTES = 2 << 20  # An operand this small stays in the cache, in whatever order the tiles run.
_UNROLLED_STEPS = 8
_UNROLLED_SHARE = 144 / 255  # Of a thread's registers.


def tilings(node: MatMul, target: Target) -> Iterator[Tiling]:
    """The default, then others worth timing."""
    if _is_vector(node):
        return matvec_tiling.tilings(node, stream_of(node, target), target)
    return iter(ranked(problem(node, target), _tiled_as(node, target)[0]))


def _is_vector(node: MatMul) -> bool:
    rows = node.axes[1].extent
    lone = rows == 1 and isinstance(node.k.extent, int) and node.precision is not DType.I8
    return lone or 0 < typical(rows) <= few_rows(node)


def _tiled_as(node: MatMul, target: Target) -> tuple[Target, int, bool]:
    if node.precision is DType.I8:
        return as_floats(target, grouped=node.scale is not UNSCALED)
    return target.multiplying(node.precision), 1, node.precision is not DType.F32


def problem(node: MatMul, target: Target) -> Problem:
    batch, rows, columns, depth = (max(typical(axis.extent), 1) for axis in (*node.axes, node.k))
    packing = _tiled_as(node, target)[1]
    return replace(_sizeless(node, target), batch=batch, rows=rows, columns=columns, depth=-(-depth // packing))


@by_form
def _sizeless(node: MatMul, target: Target) -> Problem:
    a, b = (_words_of_loads(node, side, target) or (1,) for side in get_args(Side))
    addends = len(loads(*(x for store in node.stores for x in store.expressions)))
    packed = _takes_spans(node, node.a), _takes_spans(node, node.b)
    windowed = node.window is not None and node.window.depth[-1] != node.k.extent
    uneven = windowed or not isinstance(node.axes[1].extent, int)
    half, fixed_depth = _tiled_as(node, target)[2], isinstance(node.k.extent, int)
    return Problem(1, 1, 1, 1, half, (len(a), len(b)), (sum(a), sum(b)), addends, packed, uneven, fixed_depth)


def _is_transposed(node: MatMul, operand: Scalar, row: Var, target: Target) -> bool:
    """Whether its vectors are runs of rows, which matrix units can take as they lie."""
    on_units = node.precision.itemsize == 2 and target.multiplying(node.precision).fragment(DType.F16)
    return bool(on_units) and runs_along_rows(operand, row, node.k)


def _words_of_loads(node: MatMul, side: Side, target: Target) -> tuple[int, ...]:
    """Of each that a vector of the operand takes."""
    batch, m, n = node.axes
    operand, row, other = (node.a, m, n) if side == "a" else (node.b, n, m)
    if _is_transposed(node, operand, row, target):
        return loads_of_run(node.replace(axes=(batch, node.k, other), k=row), target, side, ROW_RUN)
    if not _takes_spans(node, operand) or target.lean:
        return loads_of_run(node, target, side, _vector(node))
    return (-(-sum(loads_of_run(node, target, side, 4 * _vector(node))) // 4),)


def _takes_spans(node: MatMul, operand: Scalar) -> bool:
    """Whether a thread takes several neighbouring vectors, which then share their loads and their scale."""
    return node.precision is not DType.I8 and is_packed(operand)


def slowness(node: MatMul, target: Target, choices: Sequence[Tiling]) -> list[float]:
    """In proportion to the time that each would take."""
    tiled, own = _tiled_as(node, target)[0], problem(node, target)
    places, times = _places(tiled, own.half), nanoseconds(own, tiled) + _DISPATCH_NANOSECONDS
    if _is_vector(node):  # That form has no model of its time, and is taken to be twice as fast as the best tile.
        usual, times = next(tilings(node, target)), 2 * times / times.min()
        return [times[places[x]] if x in places else matvec_tiling.slowness(x, usual, own.rows) for x in choices]
    return [times[places[x]] if x in places else math.inf for x in choices]


@functools.lru_cache(16)
def _places(target: Target, half: bool) -> dict[Tiling, int]:
    return {tiling: number for number, tiling in enumerate(space(target, half)[0])}


def generate_matmul(node: MatMul, target: Target, tiling: Tiling) -> Launch:
    if tiling.form == "vector":
        return generate_matvec(node, target, tiling)
    tiled, packing, _ = _tiled_as(node, target)
    kernel, (batch, m, n) = KernelBuilder(node, target), node.axes
    sides = ("a", m, tiling.rows), ("b", n, tiling.columns)
    transposed = {
        name: rows
        for name, row, rows in sides
        if tiling.form == "matrix" and _is_transposed(node, getattr(node, name), row, target)
    }
    footprint = Footprint(tiling, tiled, sum(max(tiling.depth - rows, 0) for rows in transposed.values()))
    if not footprint.fits:
        footprint = Footprint(tiling, tiled)
    steps = ceil_div(node.k.extent, tiling.depth * packing)
    down, across = ceil_div(m.extent, tiling.rows), ceil_div(n.extent, tiling.columns)
    results = tiling.rows * tiling.columns // footprint.invocations
    narrow = all(store.tensor.dtype.itemsize < 4 for store in node.stores)
    width = 8 if narrow and not target.lean and results >= 8 * footprint.passes and tiling.columns % 8 == 0 else 4
    right = batch.extent * n.extent * node.k.extent * node.precision.itemsize
    down_last = not isinstance(down, int) and isinstance(right, int) and 0 < right <= _CACHED_BYTES
    kernel.constants(
        M=m.extent,
        N=n.extent,
        STEPS=steps,
        TILES_DOWN=down,
        TILES_ACROSS=across,
        DOWN_FIRST=typical(m.extent) < typical(n.extent),
        DOWN_LAST=down_last,
        BATCHES=batch.extent if down_last else 1,
        TILE_M=tiling.rows,
        TILE_N=tiling.columns,
        TILE_K=tiling.depth,
        DOWN=tiling.down,
        ACROSS=tiling.across,
        SLICES=tiling.slices,
        AHEAD=tiling.stages > 0,
        STAGES=max(min(tiling.stages, interval(steps)[1]), 1),
        BUFFERS=tiling.buffers,
        VECTOR=_vector(node) // packing,
        A_ALONG_ROWS=_along_rows(node.a, m, node.k),
        B_ALONG_ROWS=_along_rows(node.b, n, node.k),
        SHARED_OPERANDS=footprint.operand_units,
        SHARED_UNITS=footprint.shared_units,
        RESULT_PADDING=footprint.result_padding,
        PASSES=footprint.passes,
        WIDTH=width,
        LEAN=target.lean,
        EARLY=not target.lean and footprint.passes == 1 and results <= 16,
    )
    vectors = tiling.depth * packing // _vector(node)
    for name, row, rows in sides:
        # Without room for a unit of padding at each step of the depth, a transposed tile only has conflicts.
        pitch = rows // ROW_RUN + (tiling.depth <= rows or footprint.spare_units > 0) if name in transposed else 0
        kernel.constants(**{f"{name.upper()}_PITCH": pitch})
        if name in transposed:
            _define_transposed(kernel, name, node, row, tiling.depth)
            continue
        most = min(rows * vectors // footprint.invocations, vectors, longest_span(target))
        span = 1 << max(most, 1).bit_length() - 1 if _takes_spans(node, getattr(node, name)) else 1
        _define_operand(kernel, name, node, row, tiling.depth * packing, span)
    define_results(kernel, node, width, [Placeholder("unused", DType.F32) for _ in range(8 - width)])

    kernel.define(f"#define BYTES {node.precision is DType.I8:d}")
    _define_scales(kernel, node, tiling.depth * packing)
    shape = tiled.fragment(DType.F16) if tiling.form == "matrix" else None
    kernel.define(f"#define MATRIX_UNITS {int(shape is not None)}")
    if shape:
        kernel.constants(FRAGMENT_M=shape.m, FRAGMENT_N=shape.n, FRAGMENT_K=shape.k)
    overlaps = shape and tiling.overlaps and isinstance(steps, int) and steps > 1
    assert not (shape and overlaps) or (tiling.buffers == 1 and tiling.depth % (2 * tiling.slices * shape.k) == 0)
    kernel.define(f"#define OVERLAPS {bool(overlaps):d}")
    kernel.define(f"#define STEP_LOOP {'unroll' if _unrolls(node, target, footprint, steps) else 'loop'}")
    kernel.define(f"#define DEPTH_LOOP {'loop' if target.lean else 'unroll'}")
    kernel.loops(steps * (1 + tiling.depth // 4 if target.lean else 1))
    return kernel.finish(
        "matmul",
        groups=batch.extent * down * across,
        invocations=footprint.invocations,
        skeleton="matmul",
        subgroups=shape is not None,
        flops=2 * batch.extent * m.extent * n.extent * node.k.extent,
    )


def _unrolls(node: MatMul, target: Target, footprint: Footprint, steps: Index) -> bool:
    """Written out, a few steps need no tests for the end, and their addresses are constants.

    But long code is slow to fetch and takes more registers. NVIDIA's driver 580 even miscompiled one such kernel,
    which gathered its operands and had to spill hundreds of them.
    """
    t = footprint.tiling
    if t.form != "matrix" or target.software or target.lean or not isinstance(steps, int) or steps > _UNROLLED_STEPS:
        return False
    words = t.rows * t.columns * t.slices + t.stages * (t.rows + t.columns) * t.depth // 2
    room = round(_UNROLLED_SHARE * target.registers) * footprint.invocations * 100 // target.core.fragment_percent
    return words <= room and problem(node, target).loads == (1, 1)


def _vector(node: MatMul) -> int:
    return UNIT // node.precision.itemsize


def _along_rows(operand: Scalar, row: Var, k: Var) -> bool:
    """Whether the operand's rows, and not its depth, are what is contiguous in memory."""
    read = [x for x in loads(operand) if row in x.free and k in x.free]
    if not read:
        return False
    (offset,) = max(read, key=lambda x: typical(x.tensor.numel)).index
    return step(offset, k) > 1 and step(offset, row) < step(offset, k)


def _define_operand(kernel: KernelBuilder, name: str, node: MatMul, row: Var, depth: int, span: int) -> None:
    # With the step apart from the vector, a convolution finds its tap once for the whole workgroup.
    width = span * _vector(node)
    number, vector = Var(ceil_div(node.k.extent, depth), "step"), Var(depth // width, "vector")
    places = [number * depth + vector * width + i for i in range(width)]
    if is_packed(operand := getattr(node, name)):
        values = at_neighbours(operand, node.k, places[0], width)
    else:
        values = at_each([operand], [{node.k: k} for k in places])
    parameters = (node.axes[0], row, number, vector)
    fetched = kernel.fetch_function(name, parameters, values)
    values = [ops.where(ops.less(k, node.k.extent), x, 0) for k, x in zip(places, values, strict=True)]
    define = kernel.function if node.precision is DType.F32 else kernel.packed_function
    define(f"decode_{name}", parameters, values, fetched, parts=span)
    kernel.constants(**{f"{name.upper()}_SPAN": span})


def _define_transposed(kernel: KernelBuilder, name: str, node: MatMul, row: Var, depth: int) -> None:
    run, number, within = Var(row.extent // ROW_RUN, "run"), Var(ceil_div(node.k.extent, depth), "step"), Var(depth)
    k, parameters = number * depth + within, (node.axes[0], run, number, within)
    values = at_each([getattr(node, name)], [{row: run * ROW_RUN + i, node.k: k} for i in range(ROW_RUN)])
    fetched = kernel.fetch_function(name, parameters, values)
    values = [ops.where(ops.less(k, node.k.extent), x, 0) for x in values]
    kernel.packed_function(f"decode_{name}", parameters, values, fetched, parts=1)
    kernel.constants(**{f"{name.upper()}_SPAN": 1})


def _define_scales(kernel: KernelBuilder, node: MatMul, depth: int) -> None:
    kernel.define(f"#define SCALED {node.scale is not UNSCALED:d}")
    if node.scale is not UNSCALED:
        batch, _, n = node.axes
        number, vector = Var(ceil_div(node.k.extent, depth), "step"), Var(depth // UNIT, "vector")
        quad = Var(ceil_div(n.extent, 4))
        scales = at_each([node.scale], [{n: 4 * quad + i, node.k: number * depth + vector * UNIT} for i in range(4)])
        kernel.function("scales", (batch, quad, number, vector), scales)
