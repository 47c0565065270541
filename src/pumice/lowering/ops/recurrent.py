"""Recurrent layers. The inputs' share of every gate is one product for all of time, outside the loop."""

import functools
from collections.abc import Sequence

from pumice.ir import ops
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import settle
from pumice.lowering.core.functions import sigmoid, tanh
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Declined, Position, Value, constant
from pumice.lowering.ops.products import times_transposed
from pumice.lowering.ops.time_loops import Cell, Gate, Layer, is_worth_stacking, looped, run_layer, stack
from pumice.lowering.ops.views import joined, narrowed
from pumice.weights.recipes import filled, join


def _lstm_cell(given: Gate, fed_back: Gate, state: Sequence[Scalar]) -> Sequence[Scalar]:
    admit, keep, candidate, emit = (given(gate) + fed_back(gate) for gate in range(4))
    memory = sigmoid(keep) * state[1] + sigmoid(admit) * tanh(candidate)
    return sigmoid(emit) * tanh(memory), memory


def _gru_cell(given: Gate, fed_back: Gate, state: Sequence[Scalar]) -> Sequence[Scalar]:
    reset, keep = (sigmoid(given(gate) + fed_back(gate)) for gate in range(2))
    candidate = tanh(given(2) + reset * fed_back(2))
    return ((state[0] - candidate) * keep + candidate,)


def _stacked_gru_cell(given: Gate, fed_back: Gate, state: Sequence[Scalar]) -> Sequence[Scalar]:
    """What the layer below gives the candidate is not reset, so it comes as a fourth gate."""
    return _gru_cell(lambda gate: given(gate) + fed_back(3) if gate == 2 else given(gate), fed_back, state)


def _tanh_cell(given: Gate, fed_back: Gate, _state: Sequence[Scalar]) -> Sequence[Scalar]:
    return (tanh(given(0) + fed_back(0)),)


def _relu_cell(given: Gate, fed_back: Gate, _state: Sequence[Scalar]) -> Sequence[Scalar]:
    return (ops.maximum(given(0) + fed_back(0), 0),)


def _given(x: Value, weight: Value, bias: Value | None) -> Value:
    """The input's share of the gates, by (direction, time, batch)."""
    (length, batch, features), (directions, width, _) = x.shape, weight.shape
    y = times_transposed(x.reshape((length * batch, features)).expand((directions, length * batch, features)), weight)
    biased = y if bias is None else Value(y.shape, y.dtype, lambda at: y[at] + ops.cast(bias[at[::2]], y.dtype))
    return settle(biased).reshape((directions, length, batch, width))


def _in_turn(x: Value) -> Value:
    """Of (direction, time, ...), with the second direction's time reversed."""
    return x.reindex(x.shape, lambda at: (at[0], at[1] + at[0] * (x.shape[1] - 1 - 2 * at[1]), *at[2:]))


def _layer(
    cell: Cell, x: Value, initial: Sequence[Value], weights: Sequence[Value], has_biases: bool
) -> tuple[Value, Sequence[Value]]:
    """From (time, batch, features) to the same."""
    length, batch, _ = x.shape
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias = rest[:2] if has_biases else (None, None)
    directions, given = input_weight.shape[0], _in_turn(_given(x, input_weight, input_bias))
    steps, final = run_layer(
        Layer(cell, given, initial, hidden_weight, hidden_bias, rest[-1] if len(rest) % 2 else None)
    )
    return _in_turn(steps).permute((1, 2, 0, 3)).reshape((length, batch, directions * steps.shape[3])), final


def _stack_weights(cell: Cell, layers: Sequence[Sequence[Value]]) -> Value | None:
    """If they are constants: each layer's, for the hidden state of the one below and then for its own."""
    joint = []
    for number, (first, second, *_) in enumerate(layers):
        if first.data is None or (own := second.data) is None:
            return None
        below, units = first.data if number else filled(own.shape, 0, own.dtype), own.shape[1]
        if cell is _gru_cell:
            nothing = filled((units, units), 0, own.dtype)
            below = join([below.slice(0, 0, 2 * units), nothing, below.slice(0, 2 * units, None)])
            own = join([own, nothing])
        joint.append(constant(join([below, own], 1)))
    return stack(joint)


def _in_one_loop(
    cell: Cell, x: Value, initial: Sequence[Value], layers: Sequence[Sequence[Value]], weight: Value
) -> tuple[Value, ...]:
    """All the layers take their steps together, each a step behind the one below."""
    input_weight, _, *biases = (stack([value]) for value in layers[0])
    first = _given(x, input_weight, biases[0] if biases else None)
    input_bias, hidden_bias = (stack([own[kind] for own in layers]) if biases else None for kind in (2, 3))

    def given(at: Position) -> Scalar:
        upper = 0 if input_bias is None else input_bias.widened()[at[0], at[3]]
        return ops.where(ops.less(at[0], 1), first[0, *at[1:]], upper)

    shape = (len(layers), x.shape[0] + len(layers) - 1, *first.shape[2:])
    cell = _stacked_gru_cell if cell is _gru_cell else cell
    layer = Layer(cell, Value(shape, first.dtype, given), initial, weight, hidden_bias, None)
    steps, final = looped(layer, wide=True)
    return steps.reshape(steps.shape[1:]), *final


def _recurrent(
    cell: Cell,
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
    if layers > 1 and not bidirectional and each % 2 == 0:
        parts = [parameters[first : first + each] for first in range(0, len(parameters), each)]
        if (weight := _stack_weights(cell, parts)) and is_worth_stacking(x, weight):
            y, *final = _in_one_loop(cell, x, initial, parts, weight)
            return y.permute(order), *final
    finals = []
    for first in range(0, layers * directions, directions):
        own = parameters[first * each : (first + directions) * each]
        weights = [stack(own[kind::each]) for kind in range(each)]
        x, state = _layer(cell, x, [narrowed(value, 0, first, directions) for value in initial], weights, has_biases)
        finals.append(state)
    return x.permute(order), *(joined(parts, 0) for parts in zip(*finals, strict=True))


lowers(aten.lstm.input)(functools.partial(_recurrent, _lstm_cell))
lowers(aten.gru.input)(functools.partial(_recurrent, _gru_cell))
lowers(aten.rnn_tanh.input)(functools.partial(_recurrent, _tanh_cell))
lowers(aten.rnn_relu.input)(functools.partial(_recurrent, _relu_cell))
