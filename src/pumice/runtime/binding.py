"""Reading dynamic sizes off tensors, and checking tensors against them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pumice.errors import FileFormatError, InputError
from pumice.plan.model import HostValue, Method, Symbol
from pumice.plan.sizes import Evaluator, evaluate, size_text, symbols_in
from pumice.runtime.tensors import DeviceTensor

_RECOMPILE = "To take other sizes, declare them in dynamic_shapes= where the model is exported or compiled."


class Binder:
    """What must be done when some of a method's values come to exist: its arguments, or a stage's results."""

    def __init__(self, method: Method, fresh: Sequence[int], bound: Collection[str] | None, noun: str) -> None:
        """`bound` names the symbols that are known before; it is None for the arguments, which come first."""
        self._method = method
        self._noun = noun
        self.symbols = [symbol for symbol in method.symbols if symbol.value in fresh]
        self.bound = frozenset([*(bound or ()), *(symbol.name for symbol in self.symbols)])
        self._conditions = [
            condition
            for condition in method.conditions
            if (used := symbols_in(condition.holds)) <= self.bound and (bound is None or not used <= set(bound))
        ]
        self._roomy = [index for index in fresh if method.values[index].room is not None]
        # A number that is just a symbol agrees with it once that is bound.
        plain = {x.value for x in self.symbols if method.values[x.value].size == x.name}
        self._shaped = [index for index in fresh if index not in self._roomy and index not in plain]

    def bind(self, values: Any, known: Mapping[str, int]) -> dict[str, int]:
        specs = self._method.values
        for index in self._shaped:
            if not specs[index].number and len(values[index].shape) != len(specs[index].shape):
                raise self._wrong_shape(specs[index], values[index], "")
        sizes = dict(known)
        for symbol in self.symbols:
            sizes[symbol.name] = self._solve(symbol, values[symbol.value])
        for index in self._shaped:
            self._check(specs[index], values[index], sizes)
        value_of = Evaluator(sizes.items())
        for condition in self._conditions:
            if not value_of[condition.holds]:
                raise InputError(f"{condition.message.rstrip('.')}{self._explain(symbols_in(condition.holds), sizes)}.")
        for index in self._roomy:
            values[index] = _trimmed(values[index], tuple(map(value_of.__getitem__, specs[index].shape)))
        return sizes

    def _solve(self, symbol: Symbol, value: Any) -> int:
        extent = int(value if symbol.dim is None else value.shape[symbol.dim])
        solution, remainder = divmod(extent - symbol.shift, symbol.scale)
        if not remainder and symbol.low <= solution and (symbol.high is None or solution <= symbol.high):
            return solution
        low = symbol.scale * symbol.low + symbol.shift
        allowed = f"{low} or more" if symbol.high is None else f"{low} to {symbol.scale * symbol.high + symbol.shift}"
        if symbol.scale != 1:
            allowed += f", in steps of {symbol.scale}"
        found = f"is {extent}" if symbol.dim is None else f"has size {extent} in dimension {symbol.dim}"
        raise InputError(
            f"{self._noun} {self._method.values[symbol.value].name!r} {found}, but the program was compiled for "
            f"{allowed}. Keep within that, or declare other bounds in dynamic_shapes=."
        )

    def _check(self, spec: HostValue, value: Any, sizes: Mapping[str, int]) -> None:
        if spec.number:
            if spec.size is not None and value != (wanted := evaluate(spec.size, sizes)):
                reason = self._explain(symbols_in(spec.size), sizes)
                raise InputError(f"{self._noun} {spec.name!r} is {value}, but must be {wanted}{reason}.")
            return
        for dim, (extent, found) in enumerate(zip(spec.shape, value.shape, strict=True)):
            if found != (wanted := evaluate(extent, sizes)):
                reason = self._explain(symbols_in(extent), sizes)
                advice = f" {_RECOMPILE}" if isinstance(extent, int) else ""
                raise self._wrong_shape(spec, value, f" Dimension {dim} must be {wanted}, not {found}{reason}.{advice}")

    def _wrong_shape(self, spec: HostValue, value: Any, detail: str) -> InputError:
        wanted = f"({', '.join(map(size_text, spec.shape))}{',' * (len(spec.shape) == 1)})"
        return InputError(
            f"{self._noun} {spec.name!r} has shape {tuple(value.shape)}, but the program takes {wanted}.{detail}"
        )

    def _explain(self, names: Collection[str], sizes: Mapping[str, int]) -> str:
        def origin(symbol: Symbol) -> str:
            name = repr(self._method.values[symbol.value].name)
            return name if symbol.dim is None else f"dimension {symbol.dim} of {name}"

        known = [f"{s.name} = {sizes[s.name]}, from {origin(s)}" for s in self._method.symbols if s.name in names]
        return f" ({'; '.join(known)})" if known else ""


def _trimmed(flat: Any, shape: tuple[int, ...]) -> Any:
    """The first elements of the room that was made for a result."""
    count = math.prod(shape)
    if min(shape, default=0) < 0 or count > flat.shape[0]:
        raise FileFormatError("The plan is damaged: a result does not fit its room. Compile the model again.")
    if isinstance(flat, DeviceTensor):
        return DeviceTensor(flat.lease, shape, flat.dtype)
    head = flat[:count].reshape(shape)
    return head if 2 * count > len(flat) else head.copy()  # A small result must not keep all of it alive.
