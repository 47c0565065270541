"""Recurrent layers. The inputs' share of every gate is one product for all of time; the rest is unrolled."""

import functools
from collections.abc import Callable, Sequence

import torch

from pumice.ir import ops
from pumice.ir.index import Index
from pumice.ir.scalar import Scalar
from pumice.lowering.builder import settle
from pumice.lowering.functions import sigmoid, tanh
from pumice.lowering.products import times_transposed
from pumice.lowering.registry import aten, lowers
from pumice.lowering.value import Declined, Position, Value, constant
from pumice.lowering.views import joined, narrowed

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
        return constant(torch.stack(known))
    return joined([value.reshape((1, *value.shape)) for value in values], 0)


def _affine(x: Value, weight: Value, bias: Value | None) -> Value:
    """Each direction's rows of `x` times its own weight."""
    y = times_transposed(x, weight)
    return y if bias is None else Value(y.shape, y.dtype, lambda at: y[at] + ops.cast(bias[at[::2]], y.dtype))


def _layer(
    cell: _Cell, x: Value, state: Sequence[Value], weights: Sequence[Value], has_biases: bool
) -> tuple[Value, Sequence[Value]]:
    """From (time, batch, features) to the same. States and weights lead with the direction, and both run at once."""
    length, batch, features = x.shape
    if not isinstance(length, int):
        raise Declined("has a dynamic length, and recurrent layers are unrolled. Pad the sequences to one length")
    directions, units = state[0].shape[0], state[-1].shape[2]
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias, *projection = rest if has_biases else (None, None, *rest)
    rows = x.reshape((length * batch, features)).expand((directions, length * batch, features))
    given = settle(_affine(rows, input_weight, input_bias)).reshape((directions, length, batch, input_weight.shape[1]))

    def turn(time: Index, direction: Index) -> Index:
        """The second direction runs backwards."""
        return time + direction * (length - 1 - 2 * time)

    def advanced(step: int, state: Sequence[Value]) -> list[Value]:
        fed_back = _affine(state[0], hidden_weight, hidden_bias)

        def part(number: int, at: Position) -> Scalar:
            direction, row, unit = at
            return cell(
                lambda gate: given[direction, turn(step, direction), row, gate * units + unit],
                lambda gate: fed_back[direction, row, gate * units + unit],
                [value.widened()[at] for value in state],
            )[number]

        shape = (directions, batch, units)
        hidden, *others = (settle(Value(shape, given.dtype, functools.partial(part, n))) for n in range(len(state)))
        return [_affine(hidden, projection[0], None) if projection and projection[0] else hidden, *others]

    outputs = []
    for step in range(length):
        state = advanced(step, state)
        outputs.append(state[0])
    steps, width = settle(_stacked(outputs)), state[0].shape[2]
    y = steps.reindex((length, batch, directions, width), lambda at: (turn(at[0], at[2]), at[2], at[1], at[3]))
    return y.reshape((length, batch, directions * width)), state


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
