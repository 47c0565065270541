"""Kernels for products whose windows overlap: the functions through which `convolution.slang` reads and stores.

Such a product may run either way, and the two models of time decide.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, unflatten
from pumice.ir.graph import MatMul
from pumice.ir.index import Index, Var, product
from pumice.ir.index_ranges import at_typical_sizes, hint
from pumice.ir.rewrite import substitute
from pumice.ir.scalar import Placeholder, Scalar, loads
from pumice.ir.vector_products import few_rows
from pumice.ir.windows import Axis, Convolution, as_convolution
from pumice.kernels.codegen.builder import KernelBuilder, at_each
from pumice.kernels.convolution.tiling import Footprint, Patches, Problem, ranked
from pumice.kernels.launch import Launch
from pumice.kernels.matmul import kernel as matmul
from pumice.kernels.matmul.results import define_results
from pumice.plan.dtypes import DType
from pumice.plan.target import MatrixShape, Target

_VECTOR = 8
_DISPATCH_NANOSECONDS = 1500
_MARGIN = 1.22  # Patches were timed at so many times their estimates.
_CANDIDATES = 3
_UNROLLED_TAPS = 3


@dataclass(frozen=True)
class _Plane:
    """A convolution's last two axes, which a patch spans. The others, and taps that do not slide, are only counted."""

    convolution: Convolution
    y: Axis
    x: Axis
    images: tuple[Var, ...]
    other_taps: tuple[Var, ...]
    fragment: MatrixShape
    words: tuple[int, int]


def candidates(node: MatMul, target: Target) -> Iterator[Hashable]:
    tilings = list(matmul.tilings(node, target))
    plane = None if target.software else _plane(node, target)
    best = ranked(_problem(node, plane), plane.fragment, target)[:_CANDIDATES] if plane else ()
    patches = [x.patches for x in best]
    if not best:
        return iter(tilings)
    theirs, ours = slowness(node, target, [tilings[0], patches[0]])
    if ours < theirs:
        return iter([patches[0], tilings[0], *patches[1:], *tilings[1:]])
    return iter([*tilings[:2], patches[0], *tilings[2:]] if ours < 1.5 * theirs else tilings)


def slowness(node: MatMul, target: Target, choices: Sequence[Any]) -> list[float]:
    tilings = [x for x in choices if not isinstance(x, Patches)]
    times = dict(zip(tilings, matmul.slowness(node, target, tilings), strict=True))
    if plane := _plane(node, target):
        for patches in (x for x in choices if isinstance(x, Patches)):
            footprint = Footprint(patches, _problem(node, plane), plane.fragment, target)
            times[patches] = _MARGIN * footprint.nanoseconds + _DISPATCH_NANOSECONDS
    return [times[x] for x in choices]


@functools.lru_cache(1)
def _plane(node: MatMul, target: Target) -> _Plane | None:
    if not node.window or node.precision not in (DType.F16, DType.BF16) or target.lean:
        return None
    fragment = target.multiplying(node.precision).fragment(DType.F16)
    sizes = node.window.depth
    if not fragment or not all(isinstance(x, int) for x in sizes) or hint(sizes[-1]) % _VECTOR or few_rows(node):
        return None
    if (convolution := as_convolution(node)) is None or convolution.real is not ops.TRUE:
        return None
    *outer, y, x = (Axis(Var(1), Var(1)), *convolution.axes)
    shared = [axis for axis in (y, x) if axis.slides and axis.stride == 1]
    own = matmul.problem(node, target)
    if not shared or own.loads[1] > 1 or own.words[0] > 2 * _VECTOR:
        return None
    images = (convolution.image, *(axis.place for axis in outer))
    other_taps = tuple(axis.tap for axis in convolution.axes if axis not in shared)
    y, x = (axis if axis in shared else Axis(axis.place, Var(1)) for axis in (y, x))
    return _Plane(convolution, y, x, images, other_taps, fragment, own.words)


def _problem(node: MatMul, plane: _Plane) -> Problem:
    y, x = plane.y, plane.x
    addends = loads(*(value for store in node.stores for value in store.expressions))
    return Problem(
        images=max(at_typical_sizes(product(var.extent for var in (node.axes[0], *plane.images))), 1),
        places=(max(at_typical_sizes(y.place.extent), 1), max(at_typical_sizes(x.place.extent), 1)),
        taps=(hint(y.tap.extent), hint(x.tap.extent)),
        dilations=(y.dilation, x.dilation),
        other_taps=math.prod(hint(tap.extent) for tap in plane.other_taps),
        inputs=hint(plane.convolution.channel.extent),
        outputs=max(at_typical_sizes(node.axes[2].extent), 1),
        flat=y.pixels == 1,
        words=plane.words,
        addends=sum(node.axes[1] in load.free for load in addends),
    )


def generate_convolution(node: MatMul, target: Target, patches: Patches) -> Launch:
    if (plane := _plane(node, target)) is None:  # It is a piece of the product that these were chosen for.
        return matmul.generate_matmul(node, target, next(matmul.tilings(node, target)))
    kernel, problem = KernelBuilder(node, target), _problem(node, plane)
    footprint, y, x = Footprint(patches, problem, plane.fragment, target), plane.y, plane.x
    batch, m, n = node.axes
    chunks = math.ceil(problem.inputs / patches.depth)
    sides = zip((y.place, x.place, n), (*footprint.patch, footprint.outputs), strict=True)
    tiles = [ceil_div(axis.extent, side) for axis, side in sides]
    width = 8 if all(store.tensor.dtype.itemsize < 4 for store in node.stores) else 4
    kernel.constants(
        BATCH=batch.extent,
        N=n.extent,
        PLACES_Y=y.place.extent,
        PLACES_X=x.place.extent,
        PIXELS_Y=y.pixels,
        PIXELS_X=x.pixels,
        TAPS_Y=y.tap.extent,
        TAPS_X=x.tap.extent,
        DILATION_Y=y.dilation,
        DILATION_X=x.dilation,
        TILES_Y=tiles[0],
        TILES_X=tiles[1],
        TILES_N=tiles[2],
        STEPS=problem.other_taps * chunks,
        FLAT=problem.flat,
        DOWN=patches.down,
        ACROSS=patches.across,
        ROWS=patches.rows,
        COLUMNS=patches.columns,
        TILE_K=patches.depth,
        FRAGMENT_M=plane.fragment.m,
        FRAGMENT_N=plane.fragment.n,
        FRAGMENT_K=plane.fragment.k,
        SHARED_UNITS=footprint.shared_units,
        WIDTH=width,
    )
    image = Var(product(var.extent for var in plane.images), "image")
    pixel_y, pixel_x = Var(y.pixels, "y"), Var(x.pixels, "x")
    place = dict(zip(plane.images, unflatten(image, [var.extent for var in plane.images]), strict=True))
    pixel = substitute(plane.convolution.pixel, place | y.reading(pixel_y) | x.reading(pixel_x))
    _define_operand(kernel, "a", (batch, image, pixel_y, pixel_x), pixel, plane, patches.depth)
    _define_operand(kernel, "b", (batch, n, y.tap, x.tap), plane.convolution.weight, plane, patches.depth)
    define_results(kernel, node, width, [Placeholder("unused", DType.F32) for _ in range(8 - width)])
    kernel.define(f"#define TAP_LOOP {'unroll' if problem.taps[1] <= _UNROLLED_TAPS else 'loop'}")
    return kernel.finish(
        "matmul_patches",
        groups=batch.extent * image.extent * product(tiles),
        invocations=footprint.invocations,
        skeleton="convolution",
        subgroups=True,
        flops=2 * batch.extent * m.extent * n.extent * node.k.extent,
    )


def _define_operand(
    kernel: KernelBuilder, name: str, place: Sequence[Var], operand: Scalar, plane: _Plane, depth: int
) -> None:
    channel = plane.convolution.channel
    shape = (*(tap.extent for tap in plane.other_taps), ceil_div(channel.extent, depth))
    number, vector = Var(product(shape), "step"), Var(depth // _VECTOR, "vector")
    *taps, chunk = unflatten(number, shape)
    channels: list[Index] = [chunk * depth + vector * _VECTOR + i for i in range(_VECTOR)]
    values = at_each([operand], [{**dict(zip(plane.other_taps, taps, strict=True)), channel: i} for i in channels])
    parameters = (*place, number, vector)
    fetched = kernel.fetch_function(name, parameters, values)
    values = [ops.where(ops.less(i, channel.extent), x, 0) for i, x in zip(channels, values, strict=True)]
    kernel.packed_function(f"decode_{name}", parameters, values, fetched)
