"""Kernels for `Attention` nodes: the functions through which the two skeletons reach their operands."""

import math
from collections.abc import Iterator, Sequence

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, flatten, known_multiple, round_up
from pumice.ir.graph import ALL_KEYS, NO_KEYS, PEAK, RESULT, SCORE, WEIGHTS, Attention
from pumice.ir.index import Var
from pumice.ir.index_ranges import known_le, maximum
from pumice.ir.rewrite import substitute
from pumice.ir.scalar import Apply, Const, Placeholder, Scalar, loads, walk
from pumice.kernels.attention.tiling import (
    MatrixTiling,
    Problem,
    RegisterTiling,
    Tiling,
    Workgroup,
    estimate,
    matrix_shape,
    merges,
    ranked,
)
from pumice.kernels.codegen.builder import KernelBuilder, at_each, stores_at_each
from pumice.kernels.codegen.teams import has_shuffles
from pumice.kernels.launch import Launch
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_CANDIDATES = 12
_FEW_STEPS = 16
_HIDDEN = ops.const(-math.inf, DType.F32)
_LEAST_SCALE = 2**-10  # The lowest float must still be far below any score.
_SECTION_GROUPS = 8  # For each core.
_DISPATCH_CYCLES = 2500


def supports(node: Attention, target: Target) -> bool:
    return bool(ranked(Problem.of(node), target.multiplying(node.precision)))


def tilings(node: Attention, target: Target) -> Iterator[Tiling]:
    """The default, then others worth timing."""
    return iter(ranked(Problem.of(node), target.multiplying(node.precision))[:_CANDIDATES])


def slowness(node: Attention, target: Target, choices: Sequence[Tiling]) -> list[float]:
    """In proportion to the time that each would take."""
    problem, target = Problem.of(node), target.multiplying(node.precision)
    # The two forms' estimates were fitted apart, and matrix units win wherever they can be used.
    matrices = problem.queries > 1 and any(isinstance(tiling, MatrixTiling) for tiling in choices)
    handicaps = (2 if matrices and isinstance(tiling, RegisterTiling) else 1 for tiling in choices)
    return [
        x * estimate(tiling, problem, target) + _DISPATCH_CYCLES for x, tiling in zip(handicaps, choices, strict=True)
    ]


def generate_attention(node: Attention, target: Target, tiling: Tiling) -> Launch:
    target = target.multiplying(node.precision)
    kernel, problem = KernelBuilder(node, target), Problem.of(node)
    group = tiling.workgroup(problem, target)
    batch, i, e = node.axes
    row, key = Var(round_up(i.extent, group.rows)), Var(round_up(maximum(node.j.extent, 1), group.step))
    blocks = ceil_div(i.extent, group.rows)
    kernel.constants(
        KEYS=node.j.extent,
        ROW_BLOCKS=blocks,
        SECTION=_section(node, problem, group, target),
        CLEARS=node.clear is not NO_KEYS and isinstance(tiling, MatrixTiling),
        ROWS=group.rows,
        STEP=group.step,
        PARTS=group.parts,
        PASS_VECTORS=group.pass_vectors,
        PART_STRIDE=group.part_stride,
        TILE_VECTORS=group.tile_vectors,
        SAFE=node.safe,
        BOUNDED=node.visible is not ALL_KEYS,
        OFTEN_IDLE=any(store.value is PEAK for store in node.stores),
    )
    kernel.define(f"#define LEAN {tiling.is_lean(target):d}")
    kernel.define(f"#define PART_LOOP {'loop' if tiling.is_lean(target) else 'unroll'}")
    if isinstance(tiling, MatrixTiling):
        depth, width = _matrix_constants(kernel, problem, tiling)
        kernel.constants(RAGGED=not known_multiple(node.j.extent, group.step), BIASED=_bias(node) is not None)
        skeleton, define, lanes, subgroups = "attention_matrix", kernel.packed_function, 8, True
        # Given a tile and a column, a bias that is the same all along the tile is seen to be so, and is loaded once.
        columns = group.step // (tiling.splits * tiling.key_tiles)
        digits: tuple[Var, ...] = Var(key.extent // columns), Var(columns)
    else:
        depth, width = _register_constants(kernel, problem, tiling)
        skeleton, define, lanes, subgroups = "attention", kernel.function, 4, has_shuffles(target)
        digits = (key,)

    # What lies past the last key has no weight, but it must also be finite.
    value = ops.where(ops.less(key, node.j.extent), node.value, 0.0)
    for name, operand, along, position, across, padded in (
        ("query", node.query, i, row, node.d, depth),
        ("key", node.key, node.j, key, node.d, depth),
        ("value", value, node.j, key, e, width),
    ):
        vector, column = Var(padded // lanes), Var(padded)
        inside = ops.where(ops.less(column, across.extent), substitute(operand, {along: position, across: column}), 0.0)
        elements = at_each([inside], [{column: vector * lanes + c} for c in range(lanes)])
        parameters = batch, position, vector
        define(name, parameters, elements, kernel.fetch_function(name, parameters, elements))
    _define_score(kernel, node, row, digits)
    _define_store(kernel, node, row, Var(width // 4))

    steps = ceil_div(node.j.extent, group.step)
    if target.software and not known_le(steps, _FEW_STEPS):
        kernel.define("#define unroll ForceUnroll")  # Loops that the driver left as they are would count too.
    merging = 2 * group.parts * merges(problem, group) if tiling.is_lean(target) else 0
    kernel.loops((steps + 1) * _rounds_in_step(tiling, target) + group.rows * width + merging)
    return kernel.finish(
        skeleton,
        groups=batch.extent * blocks,
        invocations=group.invocations,
        skeleton=skeleton,
        subgroups=subgroups,
        flops=2 * batch.extent * i.extent * node.j.extent * (node.d.extent + e.extent),
    )


def _section(node: Attention, problem: Problem, group: Workgroup, target: Target) -> int:
    """How many heads take turns: enough that the device ends on short work, and few enough to stay in its cache."""
    if node.axes[1] not in node.visible.free or problem.queries <= group.rows:
        return 1
    enough = _SECTION_GROUPS * target.cores * group.rows // problem.queries
    return next(x for x in range(max(enough, 1), 0, -1) if known_multiple(node.axes[0].extent, x))


def _matrix_constants(kernel: KernelBuilder, problem: Problem, tiling: MatrixTiling) -> tuple[int, int]:
    """Also gives the padded sizes of a key and a value."""
    shape = matrix_shape(kernel.target)
    assert shape and kernel.target.subgroup_size
    depth, width = tiling.depth_tiles(problem, shape), tiling.slices * tiling.own_tiles(problem, shape)
    kernel.define(f"#define IN_REGISTERS {tiling.in_registers:d}")
    # Mesa's software driver takes a subgroup's barrier for the workgroup's, so all subgroups must meet equally many.
    in_step = kernel.target.driver.startswith("llvmpipe") and tiling.subgroups * tiling.splits * tiling.slices > 1
    kernel.define(f"#define VOTES {has_shuffles(kernel.target) and not in_step:d}")
    kernel.constants(M=shape.m, N=shape.n, SUBGROUP=kernel.target.subgroup_size, DEPTH_TILES=depth, WIDTH_TILES=width)
    kernel.constants(BANDS=tiling.bands, KEY_TILES=tiling.key_tiles, SLICES=tiling.slices, DEEP=tiling.deep)
    return depth * shape.n, width * shape.n


def _register_constants(kernel: KernelBuilder, problem: Problem, tiling: RegisterTiling) -> tuple[int, int]:
    """Also gives the padded sizes of a key and a value."""
    depth, width = tiling.slice(problem.depth), tiling.slice(problem.width)
    kernel.define(f"#define SHUFFLES {has_shuffles(kernel.target):d}")
    kernel.define(f"#define EXCHANGES {tiling.exchanges(kernel.target):d}")
    kernel.constants(LANES=tiling.lanes, TEAM_ROWS=tiling.team_rows, KEY_SLICE=depth, VALUE_SLICE=width)
    kernel.constants(SPLITS=tiling.splits, CHUNK=tiling.chunk, STAGED=tiling.staged > 0)
    return 4 * tiling.lanes * depth, 4 * tiling.lanes * width


def _rounds_in_step(tiling: Tiling, target: Target) -> int:
    """With the loops over a tile's elements, if the driver does not unroll them."""
    if isinstance(tiling, MatrixTiling):
        return tiling.bands * (32 * (tiling.key_tiles + 2) + tiling.deep * tiling.slices * tiling.key_tiles)
    in_chunk = 2 * (tiling.chunk + 1) + (tiling.lanes + 1) * tiling.exchanges(target) if tiling.is_lean(target) else 0
    return max(tiling.staged, 1) * (1 + in_chunk) + 2


def _bias(node: Attention) -> Scalar | None:
    """The part of the score that comes from memory. It can be fetched before the products are known."""
    parts = (part for x in walk(node.score) if SCORE in x.free and not x.bound for part in x.operands)
    usable = (x for x in parts if x.free <= {*node.axes, node.j} and x.dtype in (DType.F32, DType.BOOL))
    return next((x for x in usable if node.j in x.free and loads(x)), None)


def _factored(score: Scalar) -> tuple[float, Scalar]:
    """A factor up to one and the rest. The exponential needs a multiplication anyway, and takes this one along."""
    match score:
        case Apply("mul", (rest, Const(value=factor))) if _LEAST_SCALE <= factor <= 1 and rest is SCORE:
            return factor, rest
        case Apply("select", (condition, hidden, kept)) if hidden is _HIDDEN:
            factor, rest = _factored(kept)
            return factor, ops.where(condition, hidden, rest)
        case Apply("select", (condition, kept, hidden)) if hidden is _HIDDEN:
            factor, rest = _factored(kept)
            return factor, ops.where(condition, rest, hidden)
    return 1.0, score


def _define_score(kernel: KernelBuilder, node: Attention, row: Var, key: Sequence[Var]) -> None:
    batch, i, _ = node.axes
    place = {i: row, node.j: flatten(key, [digit.extent for digit in key])}
    fetched, bias = Placeholder("bias", DType.F32), _bias(node)
    score = node.score if bias is None else substitute(node.score, {bias: ops.cast(fetched, bias.dtype)})
    scale, score = _factored(score)
    kernel.define(f"static const float SCALE = {scale!r};")
    kernel.function(
        "load_bias", (batch, row, *key), [substitute(ops.scalar(0.0 if bias is None else bias, DType.F32), place)]
    )
    kernel.function("score", (batch, row, *key, SCORE, fetched), [substitute(score, place)])
    kernel.function("plain_score", (SCORE,), [node.plain if scale == 1 else _factored(node.plain)[1]])
    keys = ops.scalar(node.j.extent, DType.I32)
    ends = [node.hidden, keys, node.hidden, node.clear]
    if node.visible is not ALL_KEYS:  # A row that does not exist sees nothing, and has no mask.
        ends[1] = ops.minimum(node.visible, keys)
        pairs = zip(ends, (ALL_KEYS, NO_KEYS, NO_KEYS, keys), strict=True)
        ends = [ops.where(ops.less(row, i.extent), substitute(own, place), other) for own, other in pairs]
    kernel.function("visible_keys", (batch, row), ends)


def _define_store(kernel: KernelBuilder, node: Attention, row: Var, vector: Var) -> None:
    batch, i, e = node.axes
    results = [Placeholder("result", DType.F32) for _ in range(4)]
    stores = []
    for c, result in enumerate(results):
        inside = ops.less(row, i.extent) & ops.less(4 * vector + c, e.extent)
        stores += [
            x.guarded(inside) for x in stores_at_each(node.stores, [{i: row, e: 4 * vector + c, RESULT: result}])
        ]
    kernel.store_function("store_result", (batch, row, vector, *results, PEAK, WEIGHTS), stores)
