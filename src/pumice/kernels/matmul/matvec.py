"""Kernels for products with few rows: the functions and constants of `matvec.slang`."""

import functools

from pumice.ir import ops
from pumice.ir.algebra import ceil_div
from pumice.ir.forms import by_form
from pumice.ir.graph import MatMul
from pumice.ir.index import Var
from pumice.ir.packed import Line, on_one_line, words_of
from pumice.ir.rewrite import Rewriter, at_neighbours, substitute
from pumice.ir.scalar import Const, Placeholder, Scalar
from pumice.ir.vector_products import UNIT, statistic_of
from pumice.kernels.codegen.builder import KernelBuilder
from pumice.kernels.launch import Launch
from pumice.kernels.matmul.matvec_tiling import Stream, chunk_steps, words_of_run
from pumice.kernels.matmul.results import define_results
from pumice.kernels.matmul.tiling import Tiling
from pumice.plan.dtypes import DType
from pumice.plan.target import Feature, Target

_EMULATED_DOTS = ("gcn", "apple")  # Their drivers offer the instruction, which most of their chips lack.
_ZERO = ops.const(0, DType.F32)


@by_form
def stream_of(node: MatMul, target: Target) -> Stream:
    unit = Var(_units(node))
    lines = on_one_line(at_neighbours(node.b, node.k, unit * UNIT, UNIT))
    has_dots = target.has(Feature.INTEGER_DOT) and target.family not in _EMULATED_DOTS
    integers = bool(lines and words_of(lines)) and node.precision is not DType.F32 and has_dots
    row_words = words_of_run(node, target, "a", UNIT)
    return Stream(bool(lines), integers, statistic_of(node) is not None, row_words)


def _units(node: MatMul) -> int:
    assert isinstance(node.k.extent, int)
    return -(-node.k.extent // UNIT)


def generate_matvec(node: MatMul, target: Target, tiling: Tiling) -> Launch:
    kernel, stream = KernelBuilder(node, target), stream_of(node, target)
    (batch, m, n), lanes, run = node.axes, tiling.slices, tiling.depth // tiling.slices
    runs = -(-_units(node) * UNIT // run)
    steps, down, across = -(-runs // lanes), ceil_div(m.extent, tiling.rows), ceil_div(n.extent, tiling.columns)
    chunk = chunk_steps(tiling, steps, stream, target)
    kernel.constants(
        M=m.extent,
        N=n.extent,
        RUNS=runs,
        STEPS=steps,
        TILES_DOWN=down,
        TILES_ACROSS=across,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns // tiling.across,
        LANES=lanes,
        RUN=run,
        CHUNK=chunk,
        STAGES=max(min(tiling.stages, steps), 1),
        LEAN=tiling.stages == 0,
    )
    for name, holds in (("PACKED", stream.packed), ("INTEGERS", stream.integers), ("NORM", stream.norm)):
        kernel.define(f"#define {name} {holds:d}")
    kernel.define(f"#define ITEM_LOOP {'ForceUnroll' if tiling.stages else 'loop'}")
    _define_rows(kernel, node, Var(runs * run // UNIT, "unit"))
    _define_weights(kernel, node, stream, Var(steps, "step"), Var(lanes, "lane"), run)
    total, statistic = Placeholder("statistic", DType.F32), statistic_of(node)
    define_results(kernel, node if statistic is None else node.rewritten(Rewriter({statistic: total})), 2, [total])

    invocations = tiling.across * lanes
    kernel.loops(2 * steps + tiling.rows * _units(node) // invocations + 3 * lanes)
    flops = 2 * batch.extent * m.extent * n.extent * node.k.extent
    groups = batch.extent * down * across
    return kernel.finish("matvec", groups=groups, invocations=invocations, skeleton="matvec", flops=flops)


def _define_rows(kernel: KernelBuilder, node: MatMul, unit: Var) -> None:
    places = [unit * UNIT + i for i in range(UNIT)]

    def along(value: Scalar, k: Var) -> list[Scalar]:
        return [ops.where(ops.less(at, k.extent), substitute(value, {k: at}), 0) for at in places]

    statistic = statistic_of(node)
    values, terms = along(node.a, node.k), [_ZERO] if statistic is None else along(statistic.body, statistic.var)
    parameters = (*node.axes[:2], unit)
    fetched = kernel.fetch_function("a", parameters, values + terms)
    kernel.function("decode_a", parameters, values, fetched, parts=UNIT // 4)
    kernel.function("statistic", parameters, [functools.reduce(_accumulate, terms)], fetched)


def _accumulate(total: Scalar, term: Scalar) -> Scalar:
    return ops.apply("accumulate", total, term)


def _define_weights(kernel: KernelBuilder, node: MatMul, stream: Stream, step: Var, lane: Var, run: int) -> None:
    places = [(step * lane.extent + lane) * run + i for i in range(run)]
    weights = at_neighbours(node.b, node.k, places[0], run)
    parameters = (node.axes[0], node.axes[2], step, lane)
    fetched = kernel.fetch_function("b", parameters, weights)
    if not stream.packed:
        if node.k.extent % run != 0:  # What lies past the end meets a zero, but may not be finite.
            weights = [ops.where(ops.less(k, node.k.extent), x, 0) for k, x in zip(places, weights, strict=True)]
        kernel.function("levels", parameters, weights, fetched, parts=run // 4)
        return
    units = [on_one_line(weights[i : i + UNIT]) or [] for i in range(0, run, UNIT)]
    lines = [unit[0] for unit in units]
    if stream.integers:
        # A level above 127 becomes a signed byte, and what it loses goes into the offset with its zero.
        lost = 128 * (lines[0].top > 127)
        words = [word for unit in units for word in words_of(unit) or ()]
        levels = [word ^ 0x80808080 for word in words] if lost else words
        offsets = [_moved(x, lost - x.zero) for x in lines]
    else:
        levels, offsets = [x.level for unit in units for x in unit], [x.offset for x in lines]
    kernel.function("levels", parameters, levels, fetched, parts=len(levels) // 4)
    pairs = [x for line, offset in zip(lines, offsets, strict=True) for x in (line.scale, offset)]
    kernel.function("line", parameters, pairs, fetched, parts=len(lines))
    kernel.constants(OFFSETS=any(x is not _ZERO for x in offsets))


def _moved(line: Line, levels: int) -> Scalar:
    """Its offset, so many levels higher."""
    if not levels:
        return line.offset
    plain = isinstance(line.offset, Const) and line.offset.value == 0
    return line.scale * float(levels) if plain else ops.apply("mad", line.scale, float(levels), line.offset)
