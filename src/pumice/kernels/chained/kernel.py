"""Kernels for `ChainedProduct` nodes: their tiles, and the functions through which `chained.slang` reaches memory."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, round_up
from pumice.ir.chained import SECOND_SCORE, ChainedProduct
from pumice.ir.graph import RESULT, SCORE
from pumice.ir.index import Index, Var
from pumice.ir.index_ranges import hint, known_le, maximum, minimum
from pumice.ir.rewrite import substitute
from pumice.ir.scalar import Placeholder
from pumice.kernels.codegen.builder import KernelBuilder, at_each, stores_at_each
from pumice.kernels.launch import Launch
from pumice.plan.dtypes import DType
from pumice.plan.target import MatrixShape, Target

_UNIT = 16  # Bytes in a unit of shared memory.
_CANDIDATES = 6
_SCALAR_THREADS = 128  # Which every device has.


@dataclass(frozen=True)
class ChainedTiling:
    """A workgroup has `rows` x `width` results. It takes `step` keys at a time, and `chunk` of their depth."""

    rows: int
    width: int
    step: int
    chunk: int
    fragment: MatrixShape | None = None  # Of the matrix units, if they are used.
    splits: int = 1  # Subgroups that have the same rows, and share out the keys of each step.
    ahead: bool = False  # The next keys are fetched while these are multiplied.

    @property
    def vector(self) -> int:
        """Elements in a unit."""
        return 8 if self.fragment else 4

    def invocations(self, target: Target) -> int:
        if self.fragment is None:
            return _SCALAR_THREADS
        return self.rows // self.fragment.m * self.splits * (target.subgroup_size or 1)

    def reuses_keys(self, node: ChainedProduct) -> bool:
        """Whether the values are the keys, and shared memory holds those whole."""
        whole = self.width == self.chunk and all(known_le(x, self.chunk) for x in (_depth(node), node.axes[2].extent))
        return (
            whole
            and node.axes[2].extent == node.d.extent
            and substitute(node.value, {node.axes[2]: node.d}) is node.key
        )

    def shared_units(self, node: ChainedProduct) -> int:
        products = _products(node)
        pair = (self.rows + self.step) * (self.chunk // self.vector + 1) + self.step // 4
        values = 0 if self.reuses_keys(node) else self.step * (self.width // self.vector + 1)
        if self.fragment is None:
            return products * pair + values + self.rows * (self.step // 4 + 1)
        floats, halves = self.fragment.k // 4 + 1, self.fragment.k // 8 + 1
        return products * pair + values + self.splits * self.rows * (products * floats + halves)


def tilings(node: ChainedProduct, target: Target) -> Iterator[ChainedTiling]:
    """The default, then others worth timing."""
    target = target.multiplying(node.precision)

    def fits(tiling: ChainedTiling) -> bool:
        threads = target.most_threads if tiling.fragment else target.limits.invocations
        shared = tiling.shared_units(node) * _UNIT
        return tiling.invocations(target) <= threads and shared <= target.limits.shared_bytes

    found = [*filter(fits, _on_matrix_units(node, target))] or [*filter(fits, _in_registers(node, target))]
    return iter(list(dict.fromkeys(found))[:_CANDIDATES])


def _products(node: ChainedProduct) -> int:
    return 1 + (SECOND_SCORE in node.weight.free)


def _depth(node: ChainedProduct) -> Index:
    return maximum(node.d.extent, node.c.extent)


def _even_share(extent: Index, most: int, grain: int) -> int:
    """The size of as few equal parts as have at most so many elements."""
    whole = max(hint(extent), 1)
    return hint(round_up(ceil_div(whole, ceil_div(whole, most)), grain))


def _on_matrix_units(node: ChainedProduct, target: Target) -> Iterator[ChainedTiling]:
    """Each column of tiles works the weights out again, so tiles are as wide as registers allow."""
    shape = target.fragment(DType.F16) if node.precision is not DType.F32 else None
    if shape is None or shape.k % shape.n:
        return
    has_room = not target.lean and target.core.fragment_percent <= 100
    # Bands of rows, splits, and tiles of keys in each. The first was the fastest of 14 on an H100, short or long.
    shapes = [(2, 2, 1), (4, 1, 2), (1, 4, 1)] if has_room else [(4, 1, 1), (2, 1, 1)]
    sizes = [(128, 128), (128, 64), (64, 32)] if has_room else [(64, 64), (64, 32), (32, 32)]
    choices = *itertools.product(sizes[:2], shapes), *itertools.product(sizes[2:], [*shapes, (1, 1, 1)])
    for (widest, longest), (bands, splits, tiles) in choices:
        width, chunk = _even_share(node.axes[2].extent, widest, shape.k), _even_share(_depth(node), longest, shape.k)
        yield ChainedTiling(bands * shape.m, width, splits * tiles * shape.k, chunk, shape, splits, has_room)


def _in_registers(node: ChainedProduct, target: Target) -> Iterator[ChainedTiling]:
    """A thread has four keys of each step, in four rows, two or one. The last tiling fits any device."""
    shapes = [(64, 32, 64), (32, 32, 128), (32, 32, 64), (32, 16, 64)]
    for (rows, step, width), chunk in itertools.product(shapes[3 if target.software else 2 * target.lean :], (32, 16)):
        yield ChainedTiling(
            rows, _even_share(node.axes[2].extent, width, step), step, _even_share(_depth(node), chunk, 4)
        )


def generate_chained(node: ChainedProduct, target: Target, tiling: ChainedTiling) -> Launch:
    target = target.multiplying(node.precision)
    kernel, (batch, i, e), shape = KernelBuilder(node, target), node.axes, tiling.fragment
    down, across = ceil_div(i.extent, tiling.rows), ceil_div(e.extent, tiling.width)
    steps, chunks = ceil_div(node.j.extent, tiling.step), maximum(ceil_div(_depth(node), tiling.chunk), 1)
    kernel.constants(
        ROWS=tiling.rows,
        WIDTH=tiling.width,
        STEP=tiling.step,
        CHUNK=tiling.chunk,
        VECTOR=tiling.vector,
        PRODUCTS=_products(node),
        CHUNKS=chunks,
        TILES_DOWN=down,
        TILES_ACROSS=across,
        REUSES_KEYS=tiling.reuses_keys(node),
        AHEAD=tiling.ahead,
        SHARED_UNITS=tiling.shared_units(node),
    )
    kernel.define(f"#define MATRIX_UNITS {shape is not None:d}")
    if shape:
        kernel.constants(M=shape.m, N=shape.n, K=shape.k, SPLITS=tiling.splits, SUBGROUP=target.subgroup_size or 1)
    define, lanes = kernel.packed_function if shape else kernel.function, tiling.vector

    row, key = Var(down * tiling.rows), Var(maximum(steps, 1) * tiling.step)
    for name, along, position, depth, padded in (
        ("query", i, row, node.d, chunks * tiling.chunk),
        ("key", node.j, key, node.d, chunks * tiling.chunk),
        ("second_query", i, row, node.c, chunks * tiling.chunk),
        ("second_key", node.j, key, node.c, chunks * tiling.chunk),
        ("value", node.j, key, e, across * tiling.width),
    ):
        vector, column = Var(padded // lanes), Var(padded)
        inside = ops.less(position, along.extent) & ops.less(column, depth.extent)
        element = ops.where(inside, substitute(getattr(node, name), {along: position, depth: column}), 0.0)
        elements = at_each([element], [{column: vector * lanes + n} for n in range(lanes)])
        parameters = batch, position, vector
        define(name, parameters, elements, kernel.fetch_function(name, parameters, elements))

    vector = Var(key.extent // lanes)
    scores, seconds = ([Placeholder("score", DType.F32) for _ in range(lanes)] for _ in range(2))
    inside = ops.less(row, i.extent) & ops.less(key, node.j.extent)
    weight = ops.where(inside, substitute(node.weight, {i: row, node.j: key}), 0.0)
    weights = at_each(
        [weight], [{key: vector * lanes + n, SCORE: scores[n], SECOND_SCORE: seconds[n]} for n in range(lanes)]
    )
    define("weights", (batch, row, vector, *scores, *seconds), weights)
    ends = [ops.maximum(node.first, 0), ops.minimum(node.end, node.j.extent)]
    kernel.function("reach", (row,), at_each(ends, [{i: minimum(row, i.extent - 1)}]))
    _define_store(kernel, node, row, Var(across * tiling.width // 4))

    # As if no driver unrolled anything.
    kernel.loops((steps + 1) * (chunks * (tiling.chunk + 16) + tiling.step + tiling.width) + tiling.width)
    depth_in_all = across * (node.d.extent + node.c.extent) + e.extent
    return kernel.finish(
        "chained",
        groups=batch.extent * down * across,
        invocations=tiling.invocations(target),
        skeleton="chained",
        subgroups=shape is not None,
        flops=2 * batch.extent * i.extent * node.j.extent * depth_in_all,
    )


def _define_store(kernel: KernelBuilder, node: ChainedProduct, row: Var, quad: Var) -> None:
    batch, i, e = node.axes
    results = [Placeholder("result", DType.F32) for _ in range(4)]
    stores = [
        store.guarded(ops.less(row, i.extent) & ops.less(4 * quad + n, e.extent))
        for n, result in enumerate(results)
        for store in stores_at_each(node.stores, [{i: row, e: 4 * quad + n, RESULT: result}])
    ]
    kernel.store_function("store_results", (batch, row, quad, *results), stores)
