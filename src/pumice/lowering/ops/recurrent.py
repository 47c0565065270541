"""Recurrent layers. The inputs' share of every gate is one product for all of time, outside the loop."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from pumice.ir import ops
from pumice.ir.algebra import unflatten
from pumice.ir.contents import fits_half
from pumice.ir.graph import Role, Store, Tensor
from pumice.ir.index import Index, product, variables
from pumice.ir.index_ranges import hint, known_le
from pumice.ir.recurrence import CHUNK, FED_BACK, STATE, Recurrence, Workgroup, carried, fragment_for_steps
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import current, settle
from pumice.lowering.core.functions import sigmoid, tanh
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Declined, Position, Value, constant, generate, stored, torch_dtype
from pumice.lowering.ops.products import times_transposed, transposed
from pumice.lowering.ops.views import joined, narrowed
from pumice.plan.dtypes import DType
from pumice.plan.target import SOFTWARE_LOOP_LIMIT
from pumice.weights.recipes import Reads, filled, join, padded
from pumice.weights.steps import step as recipe_step

_FEW_UNITS = 192  # By estimate, one core reads this layer's weights in the time of a dispatch for the step.
_FEW_ROWS = 4  # A wide step for so many sequences only waits for memory, and gains nothing from matrix units.
_LONG = 512  # More steps than this take too long to compile, one by one.
_HEAVY = 4  # A step with the work of so many dispatches is better off as a product,
_TILE_ROWS = 32  # if it has a tile's worth of sequences.

_Gate = Callable[[int], Scalar]
_Cell = Callable[[_Gate, _Gate, Sequence[Scalar]], Sequence[Scalar]]
"""One unit's next state, from the input's and the hidden state's shares of its gates, and its last state."""


def _lstm_cell(given: _Gate, fed_back: _Gate, state: Sequence[Scalar]) -> Sequence[Scalar]:
    admit, keep, candidate, emit = (given(gate) + fed_back(gate) for gate in range(4))
    memory = sigmoid(keep) * state[1] + sigmoid(admit) * tanh(candidate)
    return sigmoid(emit) * tanh(memory), memory


def _gru_cell(given: _Gate, fed_back: _Gate, state: Sequence[Scalar]) -> Sequence[Scalar]:
    reset, keep = (sigmoid(given(gate) + fed_back(gate)) for gate in range(2))
    candidate = tanh(given(2) + reset * fed_back(2))
    return ((state[0] - candidate) * keep + candidate,)


def _tanh_cell(given: _Gate, fed_back: _Gate, _state: Sequence[Scalar]) -> Sequence[Scalar]:
    return (tanh(given(0) + fed_back(0)),)


def _relu_cell(given: _Gate, fed_back: _Gate, _state: Sequence[Scalar]) -> Sequence[Scalar]:
    return (ops.maximum(given(0) + fed_back(0), 0),)


def _stacked(values: Sequence[Value]) -> Value:
    known = [value.data for value in values if value.data is not None]
    if len(known) == len(values):
        return constant(join([x.reshape((1, *x.shape)) for x in known]))
    return joined([value.reshape((1, *value.shape)) for value in values], 0)


def _as_data(step: int, length: int) -> Index:
    """Read from memory, the time is not in the kernel's text, so every step shares one kernel."""
    return ops.to_index(Tensor("constant", (), DType.I32, Role.CONSTANT, filled((), step, torch.int32))[()], length)


def _affine(x: Value, weight: Value, bias: Value | None) -> Value:
    """Each direction's rows of `x` times its own weight."""
    y = times_transposed(x, weight)
    return y if bias is None else Value(y.shape, y.dtype, lambda at: y[at] + ops.cast(bias[at[::2]], y.dtype))


def _in_turn(x: Value) -> Value:
    """Of (direction, time, ...), with the second direction's time reversed."""
    return x.reindex(x.shape, lambda at: (at[0], at[1] + at[0] * (x.shape[1] - 1 - 2 * at[1]), *at[2:]))


@dataclass(frozen=True)
class _Layer:
    """Everything leads with the direction, so that both run at once."""

    cell: _Cell
    given: Value  # The input's share of the gates: (direction, time, batch, gates * units).
    initial: Sequence[Value]  # Each (direction, batch, units).
    weight: Value
    bias: Value | None
    projection: Value | None

    @property
    def units(self) -> Index:
        return self.initial[-1].shape[2]

    def advanced(self, at: Position, fed_back: _Gate, state: Sequence[Scalar]) -> Sequence[Scalar]:
        direction, time, row, unit = at

        def biased(gate: int) -> Scalar:
            if self.bias is None:
                return fed_back(gate)
            return fed_back(gate) + self.bias.widened()[direction, gate * self.units + unit]

        return self.cell(lambda gate: self.given[direction, time, row, gate * self.units + unit], biased, state)


def _unrolled(layer: _Layer, length: int) -> tuple[Value, Sequence[Value]]:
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
    return settle(_stacked(outputs)).permute((1, 0, 2, 3)), state


def _half(layer: _Layer) -> DType | None:
    """The 16-bit type in which a wide layer's constant weights are kept, if any."""
    builder, weight = current(), layer.weight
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


def _precision(layer: _Layer) -> DType:
    """Of a wide layer's product."""
    half, batch = _half(layer), layer.given.shape[2]
    return half if half and not known_le(batch, _FEW_ROWS) and fragment_for_steps(current().target, half) else DType.F32


def _weights(layer: _Layer, *, wide: bool) -> Value:
    """By (direction, gate, unit, k). Constants lie in the order in which the kernel's threads read them."""
    directions, width, units = layer.weight.shape
    shape = (directions, width // units, units, units)
    if (data := layer.weight.data) is None:
        return layer.weight.reshape(shape)
    data = data.reshape(list(map(hint, shape)))
    if not wide:
        return constant(data).laid_out((0, 3, 2, 1))
    if half := _half(layer):
        data = data.to(torch_dtype(half))
    if _precision(layer) is not DType.F32:
        return constant(padded(data, 3, 2 * CHUNK)).reindex(shape, lambda at: at)
    data = padded(data, 3, CHUNK)
    chunks = constant(data.reshape((*data.shape[:3], data.shape[3] // CHUNK, CHUNK))).laid_out((0, 3, 1, 2, 4))
    return chunks.reindex(shape, lambda at: (*at[:3], at[3] // CHUNK, at[3] % CHUNK))


def _looped(layer: _Layer, *, wide: bool) -> tuple[Value, Sequence[Value]]:
    """One kernel for all of time."""
    if layer.projection:
        return _looped_with_projection(layer, layer.projection, wide=wide)
    directions, length, batch, width = layer.given.shape
    axes = sequence, time, unit = variables((directions * batch, length, layer.units))
    direction, row = unflatten(sequence, (directions, batch))
    k, gate = variables((layer.units, width // layer.units))
    first = [value.widened()[direction, row, unit] for value in layer.initial]
    updated = layer.advanced((direction, time, row, unit), FED_BACK.__getitem__, STATE)
    hidden = current().temporary([axis.extent for axis in axes], DType.F32)
    memory = current().temporary((sequence.extent, unit.extent), DType.F32)
    stores = Store(hidden, axes, STATE[0]), Store(memory, (sequence, unit), STATE[1], ~ops.less(time, length - 1))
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
        precision=_precision(layer) if wide else DType.F32,
        directions=(directions, batch),
        stores=stores[: len(first)],
    )
    steps = stored(hidden).reshape((directions, batch, length, layer.units)).permute((0, 2, 1, 3))
    return steps, [_at_the_end(steps), stored(memory).reshape((directions, batch, layer.units))][: len(first)]


@recipe_step(Reads.WHOLE)
def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a.double() @ b.double()).float()


def _looped_with_projection(layer: _Layer, projection: Value, *, wide: bool) -> tuple[Value, Sequence[Value]]:
    """The loop carries the hidden state unprojected. The first one is not of that kind, so it counts as an input."""
    head_start, given, memory = times_transposed(layer.initial[0], layer.weight), layer.given, layer.initial[1]

    def with_head_start(at: Position) -> Scalar:
        return given[at] + ops.where(ops.less(at[1], 1), head_start[at[0], *at[2:]], 0)

    if layer.weight.data is None or projection.data is None:
        weight = times_transposed(layer.weight, transposed(projection))
    else:
        weight = constant(_product(layer.weight.data, projection.data))
    initial = generate(memory.shape, given.dtype, lambda _: 0), memory
    steps, final = _looped(
        _Layer(layer.cell, Value(given.shape, given.dtype, with_head_start), initial, weight, layer.bias, None),
        wide=wide,
    )
    directions, length, batch, units = steps.shape
    y = times_transposed(steps.reshape((directions, length * batch, units)), projection)
    y = y.reshape((directions, length, batch, projection.shape[1]))
    return y, [_at_the_end(y), final[1]]


def _at_the_end(steps: Value) -> Value:
    directions, length, *others = steps.shape
    return steps.reindex((directions, *others), lambda at: (at[0], length - 1, *at[1:]))


def _run(layer: _Layer) -> tuple[Value, Sequence[Value]]:
    """The hidden state at each (direction, time, batch), and the final state."""
    target, length, units = current().target, layer.given.shape[1], layer.units
    if not isinstance(units, int) or layer.given.dtype is not DType.F32 or layer.given.numel == 0:
        if not isinstance(length, int):
            raise Declined("has a dynamic length, which needs float32 and a fixed number of units")
        return _unrolled(layer, length)
    group = Workgroup.fitting(units, target.limits)
    if group and units <= _FEW_UNITS and not (target.software and group.rounds(units, 1) > SOFTWARE_LOOP_LIMIT):
        return _looped(layer, wide=False)
    if isinstance(length, int) and length <= _LONG and _is_better_unrolled(layer):
        return _unrolled(layer, length)
    return _looped(layer, wide=True)


def _is_better_unrolled(layer: _Layer) -> bool:
    """A step has a few dispatches then, but a product's own kernel, and a projection that keeps its work small."""
    target, (directions, _, batch, width) = current().target, layer.given.shape
    rows, weights = hint(batch), hint(product((directions, width, layer.units)))
    heavy = _HEAVY * target.core.dispatch_work * target.cores
    if layer.projection:  # Reading a weight takes as long as using it for several rows.
        return max(rows, 8) * weights > heavy
    enough = _TILE_ROWS if _precision(layer) is DType.F32 else 2 * _TILE_ROWS
    return rows >= enough and rows * weights > heavy and not target.software


def _layer(
    cell: _Cell, x: Value, initial: Sequence[Value], weights: Sequence[Value], has_biases: bool
) -> tuple[Value, Sequence[Value]]:
    """From (time, batch, features) to the same."""
    length, batch, features = x.shape
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias = rest[:2] if has_biases else (None, None)
    directions, width, _ = input_weight.shape
    rows = x.reshape((length * batch, features)).expand((directions, length * batch, features))
    given = _in_turn(settle(_affine(rows, input_weight, input_bias)).reshape((directions, length, batch, width)))
    steps, final = _run(_Layer(cell, given, initial, hidden_weight, hidden_bias, rest[-1] if len(rest) % 2 else None))
    return _in_turn(steps).permute((1, 2, 0, 3)).reshape((length, batch, directions * steps.shape[3])), final


def _recurrent(
    cell: _Cell,
    x: Value,
    initial: Value | Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Value, ...]:
    if dropout and training:
        raise Declined("has dropout, which belongs to training")
    initial = [initial] if isinstance(initial, Value) else initial
    directions = 1 + bidirectional
    each = len(parameters) // (layers * directions)
    order = (1, 0, 2) if batch_first else (0, 1, 2)
    x = x.permute(order)
    finals = []
    for first in range(0, layers * directions, directions):
        own = parameters[first * each : (first + directions) * each]
        weights = [_stacked(own[kind::each]) for kind in range(each)]
        x, state = _layer(cell, x, [narrowed(value, 0, first, directions) for value in initial], weights, has_biases)
        finals.append(state)
    return x.permute(order), *(joined(parts, 0) for parts in zip(*finals, strict=True))


lowers(aten.lstm.input)(functools.partial(_recurrent, _lstm_cell))
lowers(aten.gru.input)(functools.partial(_recurrent, _gru_cell))
lowers(aten.rnn_tanh.input)(functools.partial(_recurrent, _tanh_cell))
lowers(aten.rnn_relu.input)(functools.partial(_recurrent, _relu_cell))
