"""Winograd's minimal filtering: four neighbouring results of three taps from six multiplications, and not twelve.

It is used along one axis only. That halves the work, and makes the error of rounding the operands about twice
as large. Along both, it would double again, and the transformed tensors would cost as much to move as is saved.
A convolution becomes a transform of its pixels, six products, and a transform of those, which has its epilogue.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, flatten
from pumice.ir.graph import RESULT, Graph, Loops, MatMul, Node, Role, Store, Tensor, Window, joint_origins
from pumice.ir.index import Var, product
from pumice.ir.index_ranges import hint, minimum
from pumice.ir.length import length
from pumice.ir.rewrite import Rewriter, substitute
from pumice.ir.scalar import Apply, Load, Scalar, loads
from pumice.ir.shared_bindings import fits_bindings
from pumice.ir.windows import Convolution, as_convolution
from pumice.passes.graph.prune import prune
from pumice.plan.dtypes import DType
from pumice.plan.target import Target
from pumice.weights.recipes import Reads
from pumice.weights.steps import step

_TAPS, _RESULTS = 3, 4
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # And infinity. These lose less than the usual 0, 1 and 2.
_PRODUCTS = len(_POINTS) + 1
_LONGEST_PRODUCER = 60
_FEWEST_PIXELS = 1024  # With fewer, it is the weights that take the time, and there would be twice as many.
# Multiply-adds in the time that a byte takes to reach memory. An H100's are 43 and 8, a GeForce's about 50 and 20.
_MATRIX_WORK, _SCALAR_WORK = 50, 20
_SAVED = 0.42  # Of the multiplications' time. Shallower products are a little less efficient.


def _matrices() -> tuple[NDArray[np.float64], ...]:
    """For pixels, weights and results. Rows of the first two are scaled so that nothing can outgrow a half."""

    def powers(count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]]).astype(np.float64)

    pixels, weights = np.linalg.inv(powers(_PRODUCTS)).T.round(12), powers(_TAPS)
    first, second = (np.abs(x).sum(1, keepdims=True) for x in (pixels, weights))
    return pixels / first, weights / second, (powers(_RESULTS) * first * second).T


_OF_PIXELS, _OF_WEIGHTS, _OF_PRODUCTS = _matrices()


def use_winograd(graph: Graph, target: Target) -> Graph:
    found = {node: nodes for node in graph.nodes if (nodes := _rewritten(node, graph, target))}
    return prune(graph.with_nodes(x for node in graph.nodes for x in found.get(node, (node,)))) if found else graph


def _rewritten(node: Node, graph: Graph, target: Target) -> Sequence[Node]:
    if not isinstance(node, MatMul) or not node.window or node.exact:
        return ()
    if node.precision not in (DType.F16, DType.F32) or node.axes[0].extent != 1 or node.window.depth[-2] != _TAPS:
        return ()
    producer = _producer(node, graph)
    if not _pays(node, node.window, target, fused=producer is not None) or not (convolution := as_convolution(node)):
        return ()
    last, weights = convolution.axes[-1], _weights(convolution, node.axes[2])
    if weights is None or convolution.real is not ops.TRUE or not last.slides or (last.stride, last.dilation) != (1, 1):
        return ()
    nodes = list(_in_three(node, convolution, weights, producer))
    return nodes if all(fits_bindings(x, target) for x in nodes) else ()


def _pays(node: MatMul, window: Window, target: Target, *, fused: bool) -> bool:
    pixels, outputs, depth = (hint(axis.extent) for axis in (*node.axes[1:], node.k))
    width, inputs, size = max(hint(window.rows[-1]), 1), hint(window.depth[-1]), node.precision.itemsize
    ragged = hint(ceil_div(width, _RESULTS)) * _RESULTS / width
    growth = _PRODUCTS / _RESULTS * ragged
    moved = inputs * size * 2 * (growth - fused) + 2 * growth * outputs * DType.F32.itemsize
    dispatches = (1 if fused else 2) * target.core.dispatch_work * target.cores / 2  # As bytes from memory.
    work = _MATRIX_WORK if node.precision is DType.F16 and target.fragment(DType.F16) else _SCALAR_WORK
    saved = (1 - (1 - _SAVED) * ragged) * pixels * outputs * depth
    return not target.software and pixels >= _FEWEST_PIXELS and saved > work * (pixels * moved + dispatches)


def _producer(node: MatMul, graph: Graph) -> Loops | None:
    """Pointwise work for this convolution alone, such as a norm's last step, which the first transform can do."""
    read = {load.tensor for load in loads(node.a)}
    if len(read) != 1 or not isinstance(writer := graph.writer.get(tensor := read.pop()), Loops):
        return None
    elsewhere = any(load.tensor is tensor for load in loads(*node.expressions[1:]))
    alone = tensor.role is Role.TEMPORARY and graph.readers[tensor] == [node] and not elsewhere
    simple = writer.is_definition and not writer.pinned and not writer.has_loops
    return writer if alone and simple and length(*writer.expressions) <= _LONGEST_PRODUCER else None


def _weights(convolution: Convolution, column: Var) -> Tensor | None:
    """The transformed weights, if they are a plain constant. The last axis of taps becomes one of products."""
    load = _unconverted(convolution.weight)
    if not isinstance(load, Load) or load.tensor.role is not Role.CONSTANT or load.tensor.data is None:
        return None
    own = (column, *(axis.tap for axis in convolution.axes), convolution.channel)
    if load.tensor.shape != tuple(x.extent for x in own) or load is not load.tensor[own]:
        return None
    data = _transformed(load.tensor.data)
    return dataclasses.replace(load.tensor, shape=data.shape, data=data)


@step(Reads.ROWS)
def _transformed(weight: torch.Tensor) -> torch.Tensor:
    return (torch.tensor(_OF_WEIGHTS, device=weight.device) @ weight.double()).to(weight.dtype)


def _in_three(node: MatMul, convolution: Convolution, weights: Tensor, producer: Loops | None) -> Iterator[Node]:
    assert node.window
    (*others, last), image, channel = convolution.axes, convolution.image, convolution.channel
    tile, number = Var(ceil_div(last.place.extent, _RESULTS), "tile"), Var(_PRODUCTS, "b")
    name, origin = node.writes[0].name, node.origins[0]

    own, filling, finding = convolution.covering(others)
    places = (last.reading(minimum(tile * _RESULTS + i, last.pixels - 1)) for i in range(_PRODUCTS))
    pixels = [_computed(substitute(convolution.pixel, filling | place), producer) for place in places]
    axes = (image, *own, tile, number, channel)
    spread = Tensor(f"{name}_pixels", tuple(x.extent for x in axes), node.precision, origin=origin)
    value = ops.narrow(_combined(_OF_PIXELS, number, pixels), node.precision)
    origins = joint_origins(producer, node) if producer else node.origins
    yield Loops(axes=axes, stores=(Store(spread, axes, value),), origins=origins)

    tiled = dataclasses.replace(convolution, axes=(*others, dataclasses.replace(last, place=tile, tap=Var(1))))
    rows, taps = (image, *(axis.place for axis in tiled.axes)), [axis.tap for axis in others]
    shape = tuple(x.extent for x in rows)
    window = dataclasses.replace(node.window, rows=shape, depth=(*node.window.depth[:-2], 1, channel.extent))
    (batch, m, n), row, k = node.axes, Var(product(shape), "m"), Var(product(window.depth), "k")
    left, right = spread[(image, *finding, tile, number, channel)], weights[(n, *taps, number, channel)]
    a, b = (tiled.folded(ops.cast(x, DType.F32), row, k) for x in (left, right))
    products = Tensor(f"{name}_products", (_PRODUCTS, row.extent, n.extent), DType.F32, origin=origin)
    stores = (Store(products, (number, row, n), RESULT),)
    yield node.replace(axes=(number, row, n), k=k, a=a, b=b, stores=stores, window=window)

    within = Var(_RESULTS)
    place = tile * _RESULTS + within
    result = _combined(_OF_PRODUCTS, within, [products[(i, flatten(rows, shape), n)] for i in range(_PRODUCTS)])
    rewrite = Rewriter({batch: 0, m: flatten((*rows[:-1], place), node.window.rows), RESULT: result})
    finished = (store.rewritten(rewrite).guarded(ops.less(place, last.place.extent)) for store in node.stores)
    yield Loops(axes=(*rows, within, n), stores=tuple(finished), origins=node.origins)


def _combined(matrix: NDArray[np.float64], row: Var, values: Sequence[Scalar]) -> Scalar:
    """That row of the matrix, times the values. A kernel takes all rows at once, and so makes no choice."""
    terms = ([value * float(x) for x, value in zip(line, values, strict=True) if x] for line in matrix)
    *earlier, chosen = (functools.reduce(operator.add, line) for line in terms)
    for number, value in reversed(list(enumerate(earlier))):
        chosen = ops.where(ops.less(row, number + 1), value, chosen)
    return chosen


def _computed(pixel: Scalar, producer: Loops | None) -> Scalar:
    if producer is None:
        return pixel
    given = {ops.cast(load, DType.F32): _unrounded(producer.at(load.index)) for load in loads(pixel)}
    return Rewriter(given)(pixel)


def _unrounded(value: Scalar) -> Scalar:
    narrows = isinstance(value, Apply) and value.op == "narrow"
    return ops.cast(value.operands[0] if narrows else value, DType.F32)


def _unconverted(value: Scalar) -> Scalar:
    return value.arguments[0] if isinstance(value, Apply) and value.op == "cast" else value
