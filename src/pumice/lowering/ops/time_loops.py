"""A recurrent layer's loop over time: in one workgroup, a dispatch for each step, or unrolled into products."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from pumice.ir import ops
from pumice.ir.algebra import unflatten
from pumice.ir.contents import fits_half
from pumice.ir.graph import Role, Store, Tensor
from pumice.ir.index import INT32_MAX, Index, product, variables
from pumice.ir.index_ranges import hint, interval, known_le
from pumice.ir.recurrence import CHUNK, FED_BACK, MATRIX_ROWS, STATE, Recurrence, Workgroup, carried, fragment_for_steps
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import current, settle
from pumice.lowering.core.value import Declined, Position, Value, constant, generate, stored, torch_dtype
from pumice.lowering.ops.products import times_transposed, transposed
from pumice.lowering.ops.views import joined
from pumice.plan.dtypes import DType
from pumice.plan.target import SOFTWARE_LOOP_LIMIT
from pumice.weights.recipes import Reads, filled, join, padded
from pumice.weights.steps import step as recipe_step

_FEW_UNITS = 192  # By estimate, one core reads this layer's weights in the time of a dispatch for the step.
_FEW_ROWS = 4  # A wide step for so many sequences only waits for memory, and gains nothing from matrix units.
_LONG = 512  # More steps than this take too long to compile, one by one.
_HEAVY = 4  # A step with the work of so many dispatches is better off as a product,
_TILE_ROWS = 32  # if it has a tile's worth of sequences.

Gate = Callable[[int], Scalar]
Cell = Callable[[Gate, Gate, Sequence[Scalar]], Sequence[Scalar]]
"""One unit's next state, from the input's and the hidden state's shares of its gates, and its last state."""


def stack(values: Sequence[Value]) -> Value:
    known = [value.data for value in values if value.data is not None]
    if len(known) == len(values):
        return constant(join([x.reshape((1, *x.shape)) for x in known]))
    return joined([value.reshape((1, *value.shape)) for value in values], 0)


def _as_data(step: int, length: int) -> Index:
    """Read from memory, the time is not in the kernel's text, so every step shares one kernel."""
    return ops.to_index(Tensor("constant", (), DType.I32, Role.CONSTANT, filled((), step, torch.int32))[()], length)


@dataclass(frozen=True)
class Layer:
    """Everything leads with what runs at once: both directions, or the layers of a stack as in `Recurrence`."""

    cell: Cell
    given: Value  # The input's share of the gates: (direction, time, batch, gates * units).
    initial: Sequence[Value]  # Each (direction, batch, units).
    weight: Value
    bias: Value | None
    projection: Value | None

    @property
    def units(self) -> Index:
        return self.initial[-1].shape[2]

    def advanced(self, at: Position, fed_back: Gate, state: Sequence[Scalar]) -> Sequence[Scalar]:
        direction, time, row, unit = at

        def biased(gate: int) -> Scalar:
            if self.bias is None or known_le(self.bias.shape[1], gate * self.units):
                return fed_back(gate)
            return fed_back(gate) + self.bias.widened()[direction, gate * self.units + unit]

        return self.cell(lambda gate: self.given[direction, time, row, gate * self.units + unit], biased, state)


def _unrolled(layer: Layer, length: int) -> tuple[Value, Sequence[Value]]:
    """A product for each step, which has the whole device."""

    def advanced(time: Index, state: Sequence[Value]) -> list[Value]:
        products = times_transposed(state[0], layer.weight)

        def part(number: int, at: Position) -> Scalar:
            direction, row, unit = at
            return layer.advanced(
                (direction, time, row, unit),
                lambda gate: products[direction, row, gate * layer.units + unit],
                [value.widened()[at] for value in state],
            )[number]

        shape = layer.initial[-1].shape
        hidden, *memory = (settle(Value(shape, products.dtype, functools.partial(part, n))) for n in range(len(state)))
        return [times_transposed(hidden, layer.projection) if layer.projection else hidden, *memory]

    state, outputs = layer.initial, []
    for step in range(length):
        state = advanced(_as_data(step, length), state)
        outputs.append(state[0])
    return settle(stack(outputs)).permute((1, 0, 2, 3)), state


def _half(weight: Value) -> DType | None:
    """The 16-bit type in which a wide layer's constant weights are kept, if any."""
    builder = current()
    if weight.data is None or builder.keep_fp32:
        return None
    if weight.dtype is not DType.F32:
        return None if builder.options.precision == "fp32" else weight.dtype
    half = builder.options.half
    return (
        half
        if half and fits_half(Tensor("constant", weight.shape, DType.F32, Role.CONSTANT, weight.data), half)
        else None
    )


def _precision(weight: Value, batch: Index) -> DType:
    """Of a wide layer's product."""
    half = _half(weight)
    return half if half and not known_le(batch, _FEW_ROWS) and fragment_for_steps(current().target, half) else DType.F32


def _weights(layer: Layer, *, wide: bool) -> Value:
    """By (direction, gate, unit, k). Constants lie in the order in which the kernel's threads read them."""
    directions, width, depth = layer.weight.shape
    shape = (directions, width // layer.units, layer.units, depth)
    if (data := layer.weight.data) is None:
        return layer.weight.reshape(shape)
    data = data.reshape(list(map(hint, shape)))
    if not wide:
        return constant(data).laid_out((0, 3, 2, 1))
    if half := _half(layer.weight):
        data = data.to(torch_dtype(half))
    if _precision(layer.weight, layer.given.shape[2]) is not DType.F32:
        return constant(padded(data, 3, 2 * CHUNK)).reindex(shape, lambda at: at)
    data = padded(data, 3, CHUNK)
    chunks = constant(data.reshape((*data.shape[:3], data.shape[3] // CHUNK, CHUNK))).laid_out((0, 3, 1, 2, 4))
    return chunks.reindex(shape, lambda at: (*at[:3], at[3] // CHUNK, at[3] % CHUNK))


def looped(layer: Layer, *, wide: bool) -> tuple[Value, Sequence[Value]]:
    """One kernel for all of time."""
    if layer.projection:
        return _looped_with_projection(layer, layer.projection, wide=wide)
    directions, length, batch, _ = layer.given.shape
    axes = sequence, time, unit = variables((directions * batch, length, layer.units))
    direction, row = unflatten(sequence, (directions, batch))
    k, gate = variables((layer.weight.shape[2], layer.weight.shape[1] // layer.units))
    first = [value.widened()[direction, row, unit] for value in layer.initial]
    updated = layer.advanced((direction, time, row, unit), FED_BACK.__getitem__, STATE)
    lag = directions - 1 if k.extent != layer.units else 0
    if lag:  # A layer keeps its state until its first step, and after its last.
        is_due = ops.within(time - direction, length - lag)
        updated = [ops.where(is_due, new, old) for new, old in zip(updated, STATE, strict=False)]
    hidden = current().temporary((sequence.extent - lag * batch, length - lag, layer.units), DType.F32)
    place = sequence - lag * batch, time - lag, unit
    stores = [Store(hidden, hidden[place].index, STATE[0], ops.less(-1, place[0]) & ops.less(-1, place[1]))]
    for state in STATE[: len(first)]:
        final = current().temporary((sequence.extent, unit.extent), DType.F32, f"_{state.name}")
        stores.append(Store(final, (sequence, unit), state, ~ops.less(time, length - 1)))
    current().add(
        Recurrence,
        axes=axes,
        k=k,
        gate=gate,
        weight=ops.cast(_weights(layer, wide=wide)[direction, gate, unit, k], DType.F32),
        first_hidden=first[0],
        first_memory=first[-1],
        hidden=updated[0],
        memory=updated[-1],
        carry=current().temporary((sequence.extent * carried(hint(layer.units), wide=wide),), DType.F32),
        wide=wide,
        precision=_precision(layer.weight, batch) if wide else DType.F32,
        directions=(directions, batch),
        stores=tuple(stores),
    )
    steps = stored(hidden).reshape((directions - lag, batch, length - lag, layer.units)).permute((0, 2, 1, 3))
    return steps, [stored(store.tensor).reshape((directions, batch, layer.units)) for store in stores[1:]]


@recipe_step(Reads.WHOLE)
def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.double() @ b.double()).float()


def _looped_with_projection(layer: Layer, projection: Value, *, wide: bool) -> tuple[Value, Sequence[Value]]:
    """The loop carries the hidden state unprojected. The first one is not of that kind, so it counts as an input."""
    head_start, given, memory = times_transposed(layer.initial[0], layer.weight), layer.given, layer.initial[1]

    def with_head_start(at: Position) -> Scalar:
        return given[at] + ops.where(ops.less(at[1], 1), head_start[at[0], *at[2:]], 0)

    if layer.weight.data is None or projection.data is None:
        weight = times_transposed(layer.weight, transposed(projection))
    else:
        weight = constant(_product(layer.weight.data, projection.data))
    initial = generate(memory.shape, given.dtype, lambda _: 0), memory
    steps, final = looped(
        Layer(layer.cell, Value(given.shape, given.dtype, with_head_start), initial, weight, layer.bias, None),
        wide=wide,
    )
    directions, length, batch, units = steps.shape
    y = times_transposed(steps.reshape((directions, length * batch, units)), projection)
    y = y.reshape((directions, length, batch, projection.shape[1]))
    return y, [y.reindex((directions, *y.shape[2:]), lambda at: (at[0], length - 1, *at[1:])), final[1]]


def run_layer(layer: Layer) -> tuple[Value, Sequence[Value]]:
    """The hidden state at each (direction, time, batch), and the final state."""
    target, length, units = current().target, layer.given.shape[1], layer.units
    if not isinstance(units, int) or layer.given.dtype is not DType.F32 or layer.given.numel == 0:
        if not isinstance(length, int):
            raise Declined("has a dynamic length, which needs float32 and a fixed number of units")
        return _unrolled(layer, length)
    group = Workgroup.fitting(units, target.limits)
    if group and units <= _FEW_UNITS and not (target.software and group.rounds(units, 1) > SOFTWARE_LOOP_LIMIT):
        return looped(layer, wide=False)
    if isinstance(length, int) and length <= _LONG and _is_better_unrolled(layer):
        return _unrolled(layer, length)
    return looped(layer, wide=True)


def _is_better_unrolled(layer: Layer) -> bool:
    """A step has a few dispatches then, but a product's own kernel, and a projection that keeps its work small."""
    target, (directions, _, batch, width) = current().target, layer.given.shape
    rows, weights = hint(batch), hint(product((directions, width, layer.units)))
    heavy = _HEAVY * target.core.dispatch_work * target.cores
    if layer.projection:  # Reading a weight takes as long as using it for several rows.
        return max(rows, 8) * weights > heavy
    enough = _TILE_ROWS if _precision(layer.weight, batch) is DType.F32 else 2 * _TILE_ROWS
    return rows >= enough and rows * weights > heavy and not target.software


def is_worth_stacking(x: Value, weight: Value) -> bool:
    """Each layer that joins a stack's step saves a dispatch, but has its input's weights read in that step.

    A stack cannot be cut along its batch, so it must not be bound to outgrow a binding.
    """
    target, (length, batch, _), (_, width, depth) = current().target, x.shape, weight.shape
    units = hint(depth) // 2
    if units <= _FEW_UNITS or units % (2 * CHUNK) or x.widened().dtype is not DType.F32 or x.numel == 0:
        return False
    if target.limits.buffer_range < 4 * max(interval(length * batch * width)[1], hint(weight.numel)) <= 4 * INT32_MAX:
        return False
    itemsize = 2 if _half(weight) else 4
    rows = MATRIX_ROWS if _precision(weight, batch) is not DType.F32 else MATRIX_ROWS // 2
    read = hint(width) * units * itemsize * -(-hint(batch) // rows)
    return target.software or read <= target.core.dispatch_work * target.cores // 4
