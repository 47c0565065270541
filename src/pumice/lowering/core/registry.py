"""The table of lowerings. An operator is supported exactly when its function here returns."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from pumice.frontend import private
from pumice.frontend.aten.operators import Missing, Packet
from pumice.frontend.aten.operators import aten as aten
from pumice.frontend.aten.operators import prims as prims
from pumice.lowering.core.value import Declined

F = TypeVar("F", bound=Callable[..., Any])

# What a packet may stand for. An overload of another name is new, and may mean something that its lowering does not.
_FAMILIAR_OVERLOADS = frozenset({
    "default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor", "Scalar_Self", "Scalar_Other",
    "Tensor_mode", "Scalar_mode", "self_scalar", "other_scalar", "x_scalar", "n_scalar", "scalar", "self", "int",
    "dim", "dims", "dim_int", "dim_IntList", "correction", "stable", "dtype", "memory_format", "decimals", "vec", "m",
    "start", "start_step", "bin_ct", "bins_tensor", "low", "low_dtype", "generator", "low_generator",
    "Tensor_generator", "low_generator_dtype", "Tensor_float", "float_Tensor", "float_float", "p", "from", "to",
    "src", "value", "reduce", "value_reduce", "two", "int_Scalar", "int_Tensor", "msg",
})  # fmt: skip

# Keywords that a lowering may leave out: they only settle the result's shape, dtype or strides, or change no value.
_IMMATERIAL = frozenset({
    "dtype", "output_dtype", "out_int32", "keepdim", "layout", "device", "memory_format", "pin_memory", "non_blocking",
    "requires_grad", "sparse_grad", "implicit", "stable", "unsafe", "is_matrix",
})  # fmt: skip


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    linear: bool = False  # Serves complex tensors too, a part at a time.

    @cached_property
    def _capacity(self) -> tuple[float, frozenset[str] | None]:
        """How many positional arguments the function takes, and which keywords, unless it takes any."""
        parameters = inspect.signature(self.function).parameters
        kinds = [parameter.kind for parameter in parameters.values()]
        count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        names = None if inspect.Parameter.VAR_KEYWORD in kinds else frozenset(parameters)
        return math.inf if inspect.Parameter.VAR_POSITIONAL in kinds else count, names

    def __call__(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Gives the function every positional argument of the schema, and the keyword-only ones that it names.

        An argument that it has no place for was added by a later release, and must be at its default.
        """
        (count, names), positional, named = self._capacity, [], {}
        for at, argument in enumerate(private.schema(operator).arguments):
            value = args[at] if at < len(args) else kwargs.get(argument.name, argument.default_value)
            if not argument.kwarg_only and at < count:
                positional.append(value)
            elif argument.kwarg_only and (names is None or argument.name in names):
                named[argument.name] = value
            elif argument.name not in _IMMATERIAL and not _is_default(argument, value):
                raise Declined(f"is given {argument.name}, which its GPU lowering does not take")
        return self.function(*positional, **named)


def _is_default(argument: torch.Argument, value: Any) -> bool:
    default = argument.default_value
    return argument.has_default_value() and type(value) is type(default) and value == default


LOWERINGS: dict[Any, Lowering] = {}
COMPLEX_LOWERINGS: dict[Any, Lowering] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}

LEFT_OUT: list[str] = []
"""What was named but not registered, and why. On a release that has been tried it is a mistake, which a test finds."""


def lowers(*operators: Any, linear: bool = False) -> Callable[[F], F]:
    """Registers a function that takes an operator's arguments and gives its results, or raises `Declined`.

    Tensors arrive as `Value`, sizes as `Index`, and dynamic floats and Booleans as `Scalar`. Arguments come in the
    schema's order, with defaults filled in; keyword-only ones come by name, if the function names them. Results are
    converted to the dtype that PyTorch gives them, and one that nothing uses may be None. An operator of a library
    that need not be installed is given by its name.
    """
    return _register(LOWERINGS, operators, linear)


def lowers_complex(*operators: Any) -> Callable[[F], F]:
    """As `lowers`, for calls with a `Complex` among their arguments or results."""
    return _register(COMPLEX_LOWERINGS, operators, linear=False)


def decomposes(*operators: Any) -> Callable[[F], F]:
    """Registers a PyTorch function that says an operator in terms of others. It is traced while capturing."""

    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(_overloads(operators), function))
        return function

    return register


def borrow_decompositions(*operators: Any) -> None:
    """Uses PyTorch's own decompositions of operators that export would leave whole."""
    DECOMPOSITIONS.update(private.get_decompositions(list(_overloads(operators))))


def _register(table: dict[Any, Lowering], operators: tuple[Any, ...], linear: bool) -> Callable[[F], F]:
    def register(function: F) -> F:
        for operator in _overloads(operators):
            if operator in table:
                LEFT_OUT.append(f"{operator} is lowered twice")
            table[operator] = Lowering(function, linear)
        return function

    return register


def _overloads(operators: tuple[Any, ...]) -> Iterator[Any]:
    """Those that this release has. A packet stands for its overloads that work on tensors and change nothing."""
    for operator in operators:
        for overload in operator.overloads() if isinstance(operator, Packet) else [operator]:
            if isinstance(overload, Missing):
                LEFT_OUT.append(f"{overload.name} is missing")
            elif overload is operator:
                yield overload
            elif _is_pure(overload):
                if (private.schema(overload).overload_name or "default") in _FAMILIAR_OVERLOADS:
                    yield overload
                else:
                    LEFT_OUT.append(f"{overload} is unfamiliar")


def _is_pure(overload: Any) -> bool:
    schema = private.schema(overload)
    named = "name" in schema.overload_name  # As in dimname and names_dim.
    return private.has_kernel(overload.name()) and not schema.is_mutable and not named
