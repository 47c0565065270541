"""Convolutions of any rank, as matrix products whose operands are gathered by index arithmetic."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from pumice.ir import ops
from pumice.ir.algebra import ceil_div, flatten, known_multiple, round_up, unflatten
from pumice.ir.graph import Window
from pumice.ir.index import Index, Shape, Var, product, variables
from pumice.ir.index_ranges import hint
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.builder import contract, result
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.sliding import over_window, written_out
from pumice.lowering.core.value import Position, Value, constant, generate, replaced
from pumice.lowering.ops.convolution_axes import Axis, Phases, axes_of
from pumice.lowering.ops.integer_products import integer_layer
from pumice.weights.recipes import Reads, padded
from pumice.weights.steps import step as weight_step

_VECTOR = 8  # The most elements that a kernel loads at once.
_UPSAMPLINGS = (8, 5, 4, 3, 2)
_LOOPED_ROWS, _LONGEST_ROW = 5, 49  # A large window is written out a row at a time, with all of a group's channels.
_MOST_ZEROS = 300  # Multiplications that take as long as it does to copy an output.


@dataclass(frozen=True)
class _Convolution:
    x: Value
    weight: Value
    axes: tuple[Axis, ...]
    groups: Index
    transposed: bool
    shape: Shape
    padding: Operand = 0

    @property
    def inputs(self) -> Index:
        """Channels that a group reads."""
        return self.x.shape[1] // self.groups

    @property
    def outputs(self) -> Index:
        return self.shape[1] // self.groups

    @property
    def taps(self) -> Shape:
        return tuple(axis.taps for axis in self.axes)

    def split(self, position: Position) -> tuple[Position, Position]:
        """An output's steps and phases."""
        pairs = [(i // axis.phases, i % axis.phases) for i, axis in zip(position, self.axes, strict=True)]
        return tuple(step for step, _ in pairs), tuple(phase for _, phase in pairs)

    def pixel(self, image: Index, channel: Index, steps: Position, phases: Position, taps: Position) -> Scalar:
        found = [axis.source(*at) for axis, *at in zip(self.axes, steps, phases, taps, strict=True)]
        value = self.x[image, channel, *(index for index, _ in found)]
        return ops.where(ops.all_of([real for _, real in found]), value, self.padding)

    def coefficients(self, order: Sequence[int]) -> Callable[[Index, Index, Index, Position, Position], Scalar]:
        """Reads the weight, which if constant is stored in this order of (output, input, *kernel)."""
        swapped = {0: 1, 1: 0} if self.transposed else {}
        weight = self.weight.laid_out([swapped.get(dim, dim) for dim in order])

        def at(group: Index, output: Index, channel: Index, phases: Position, taps: Position) -> Scalar:
            kernel = [axis.weight_tap(*at) for axis, *at in zip(self.axes, phases, taps, strict=True)]
            real = ops.all_of([ops.less(tap, axis.kernel) for tap, axis in zip(kernel, self.axes, strict=True)])
            if self.transposed:
                return ops.where(real, weight[group * self.inputs + channel, output, *kernel], 0)
            return weight[group * self.outputs + output, channel, *kernel]

        return at


@lowers(aten.convolution.default)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[Index],
    padding: Sequence[Index],
    dilation: Sequence[Index],
    transposed: bool,
    _output_padding: object,
    groups: Index,
) -> Value:
    shape = result().shape
    x, weight = x.widened(), weight.widened() if weight.data is None else weight
    axes = axes_of(x.shape[2:], weight.shape[2:], stride, padding, dilation, transposed=transposed)
    problem = _Convolution(x, weight, axes, groups, transposed, shape)
    if x.numel == 0 or product(shape) == 0:
        y = generate(shape, x.dtype, lambda _: 0)
    elif groups != 1 and hint(problem.outputs) < _VECTOR:
        y = _directly(problem)
    elif not transposed and (layer := integer_layer(x, weight, range(x.rank))) and layer.padding is not None:
        sums = _as_product(
            replace(problem, x=layer.x, weight=layer.weight.levels, padding=layer.padding), integers=True
        )
        y = Value(shape, x.dtype, lambda at: layer.rescaled(sums[at], (0,) * x.rank, at[1]))
    else:
        problem = _with_aligned_channels(_before_upsampling(problem))
        y = _by_phases(problem) if _meets_many_zeros(problem) else _as_product(problem)
    return y if bias is None else Value(shape, y.dtype, lambda at: y[at] + ops.cast(bias[at[1:2]], y.dtype))


def _before_upsampling(problem: _Convolution) -> _Convolution:
    """Taps that meet copies of one pixel are added up, which makes a transposed convolution of the smaller image.

    For 3 by 3 taps and twice the size, that is 4 multiplications in place of 9.
    """
    x, weight, axes = problem.x, problem.weight.data, problem.axes
    plain = all((axis.stride, axis.dilation) == (1, 1) and isinstance(axis.padding, int) for axis in axes)
    if weight is None or problem.transposed or problem.groups != 1 or not plain or not x.dtype.is_float:
        return problem
    factors = tuple(_copies(x, dim) for dim in range(2, x.rank))
    if max(factors) == 1 or any(hint(axis.padding) >= hint(axis.kernel) for axis in axes):
        return problem
    small = (*x.shape[:2], *(size // factor for size, factor in zip(x.shape[2:], factors, strict=True)))
    summed = constant(_summed_taps(weight, factors).permute([1, 0, *range(2, x.rank)]))
    along = zip(small[2:], summed.shape[2:], factors, axes, strict=True)
    return replace(
        problem,
        x=x.reindex(small, lambda at: (*at[:2], *(i * factor for i, factor in zip(at[2:], factors, strict=True)))),
        weight=summed,
        axes=tuple(Axis(n, k, factor, old.kernel - 1 - old.padding, 1, True) for n, k, factor, old in along),
        transposed=True,
    )


def _copies(x: Value, dim: int) -> int:
    """How many times over each element comes along an axis, as far as its expression shows."""
    at = variables(x.shape)
    for factor in (factor for factor in _UPSAMPLINGS if known_multiple(x.shape[dim], factor)):
        first = Var(x.shape[dim] // factor) * factor
        if len({x[replaced(at, dim, first + copy)] for copy in range(factor)}) == 1:
            return factor
    return 1


@weight_step(Reads.ROWS)
def _summed_taps(weight: torch.Tensor, factors: tuple[int, ...]) -> torch.Tensor:
    taps = weight.to(torch.promote_types(weight.dtype, torch.float32))
    for dim, factor in enumerate(factors, start=2):
        padding = [0, 0] * (weight.dim() - 1 - dim) + [factor - 1] * 2
        taps = torch.nn.functional.pad(taps.flip(dim), padding).unfold(dim, factor, 1).sum(-1)
    return taps.to(weight.dtype)


def _with_aligned_channels(problem: _Convolution) -> _Convolution:
    """With zeros up to whole vectors, or each vector of the depth would be gathered from two taps."""
    x, weight, count = problem.x, problem.weight.data, problem.inputs
    if (
        weight is None
        or not isinstance(count, int)
        or count <= _VECTOR
        or not count % _VECTOR
        or product(problem.taps) == 1
    ):
        return problem
    width = hint(round_up(count, _VECTOR))

    def element(at: Position) -> Scalar:
        group, channel = at[1] // width, at[1] % width
        return ops.where(ops.less(channel, count), x[replaced(at, 1, group * count + channel)], 0)

    if problem.transposed:
        grouped = weight.reshape((weight.shape[0] // count, count, *weight.shape[1:]))
        wider = padded(grouped, 1, _VECTOR).reshape((grouped.shape[0] * width, *weight.shape[1:]))
    else:
        wider = padded(weight, 1, _VECTOR)
    return replace(
        problem, x=Value(replaced(x.shape, 1, problem.groups * width), x.dtype, element), weight=constant(wider)
    )


def _directly(problem: _Convolution) -> Value:
    """Depthwise, or nearly: a group has too few outputs to fill a matrix tile."""
    coefficient = problem.coefficients([*range(2, problem.x.rank), 1, 0])
    outer, row = problem.taps[:-1], (problem.taps[-1], problem.inputs)
    is_short = isinstance(terms := product(row), int) and terms <= _LONGEST_ROW
    by_rows = is_short and problem.inputs != 1 and hint(product(outer)) >= _LOOPED_ROWS

    def element(at: Position) -> Scalar:
        group, output = at[1] // problem.outputs, at[1] % problem.outputs
        steps, phases = problem.split(at[2:])

        def term(depth: Position) -> Scalar:
            taps, channel = depth[:-1], depth[-1]
            pixel = problem.pixel(at[0], group * problem.inputs + channel, steps, phases, taps)
            return pixel * ops.cast(coefficient(group, output, channel, phases, taps), pixel.dtype)

        if by_rows:
            return ops.reduce("add", outer, lambda rows: written_out("add", row, lambda rest: term(rows + rest)))
        return over_window("add", (*outer, *row), term)

    return Value(problem.shape, problem.x.dtype, element)


def _as_product(problem: _Convolution, *, integers: bool = False) -> Value:
    """Rows are pixels, columns are output channels, and the depth is taps and input channels."""
    # Activations lie channels last. A few channels are an image as its caller laid it out, a plane after a plane.
    planar = hint(problem.inputs) < _VECTOR
    spatial = range(2, problem.x.rank)
    order = [0, 1, *spatial] if planar else [0, *spatial, 1]
    depth = (problem.inputs, *problem.taps) if planar else (*problem.taps, problem.inputs)
    coefficient = problem.coefficients(order)

    def parts(at: Position) -> tuple[Index, Position]:
        channel, taps = (at[0], at[1:]) if planar else (at[-1], at[:-1])
        # So a later tap always reads a later pixel.
        return channel, tuple(
            n - 1 - tap if problem.transposed else tap for n, tap in zip(problem.taps, taps, strict=True)
        )

    def left(batch: Position, row: Position, at: Position) -> Scalar:
        channel, taps = parts(at)
        return problem.pixel(row[0], batch[0] * problem.inputs + channel, row[1:], batch[1:], taps)

    def right(batch: Position, column: Position, at: Position) -> Scalar:
        channel, taps = parts(at)
        return coefficient(batch[0], column[0], channel, batch[1:], taps)

    batch = (problem.groups, *(axis.phases for axis in problem.axes))
    steps = (ceil_div(size, axis.phases) for size, axis in zip(problem.shape[2:], problem.axes, strict=True))
    rows, columns = (problem.shape[0], *steps), (problem.outputs,)
    data = None if problem.transposed else problem.weight.data
    if data is not None and (length := math.prod(data.shape[1:])) > _VECTOR and length % _VECTOR:
        # Zeros after each filter align the next one, so that the weights at least are loaded as vectors.
        extra = hint(round_up(length, _VECTOR)) - length
        filters = constant(padded(data.permute(order).reshape((data.shape[0], length)), 1, _VECTOR))
        y = contract(
            batch,
            rows,
            columns,
            (length + extra,),
            lambda b, row, k: ops.where(ops.less(k[0], length), left(b, row, unflatten(k[0], depth)), 0),
            lambda b, column, k: filters[flatten((b[0], *column), (problem.groups, *columns)), *k],
        )
    else:
        strides = tuple(1 if problem.transposed else axis.stride for axis in problem.axes)
        window = Window(rows, depth, strides, tuple(axis.dilation for axis in problem.axes))
        slides = not planar and product(problem.taps) != 1
        y = contract(batch, rows, columns, depth, left, right, integers=integers, window=window if slides else None)

    def source(at: Position) -> Position:
        steps, phases = problem.split(at[2:])
        return at[1] // problem.outputs, *phases, at[0], *steps, at[1] % problem.outputs

    return y.reindex(problem.shape, source)


def _meets_many_zeros(problem: _Convolution) -> bool:
    """Whether one product, which pads each phase to the longest window, wastes more than parting them costs."""
    axes = problem.axes
    static = all(isinstance(n, int) for a in axes for n in (a.kernel, a.stride, a.padding, a.dilation))
    if not problem.transposed or not static:
        return False
    real = math.prod(hint(axis.kernel) / hint(axis.stride) for axis in axes)
    zeros = hint(product(problem.taps)) - real
    return 2 * zeros >= real and hint(problem.inputs) * zeros >= _MOST_ZEROS


def _by_phases(problem: _Convolution) -> Value:
    """A transposed convolution, with a product for each size of window. Their results are then interleaved."""
    x, axes, inputs, outputs = problem.x, problem.axes, problem.inputs, problem.outputs
    weight = problem.weight.laid_out([1, *range(2, x.rank), 0])
    rows = (problem.shape[0], *(ceil_div(size, a.stride) for size, a in zip(problem.shape[2:], axes, strict=True)))

    def product_of(kinds: Sequence[Phases]) -> Value:
        def left(batch: Position, row: Position, at: Position) -> Scalar:
            place = [kind.source(*where) for kind, *where in zip(kinds, row[1:], batch[1:], at[:-1], strict=True)]
            inside = ops.all_of([ops.within(i, n) for i, n in zip(place, x.shape[2:], strict=True)])
            return ops.where(inside, x[row[0], batch[0] * inputs + at[-1], *place], 0)

        def right(batch: Position, column: Position, at: Position) -> Scalar:
            taps = (kind.tap(*where) for kind, *where in zip(kinds, batch[1:], at[:-1], strict=True))
            return weight[batch[0] * inputs + at[-1], *column, *taps]

        batch, depth = (problem.groups, *(kind.count for kind in kinds)), (*(kind.taps for kind in kinds), inputs)
        return contract(batch, rows, (outputs,), depth, left, right)

    products = {kinds: product_of(kinds) for kinds in itertools.product(*map(Phases.along, axes))}
    dtype = ops.computed_in(x.dtype)

    def element(at: Position) -> Scalar:
        steps = [i // axis.stride for i, axis in zip(at[2:], axes, strict=True)]
        found: Scalar = ops.const(0, dtype)
        for kinds, sums in products.items():
            phases, are_own = zip(*map(Phases.phase, kinds, at[2:]), strict=True)
            own = sums[at[1] // outputs, *phases, at[0], *steps, at[1] % outputs]
            found = ops.where(ops.all_of(are_own), own, found)
        return found

    return Value(problem.shape, dtype, element)
