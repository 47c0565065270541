"""Operators for which the user has written a kernel.

Each is traced as a stand-in that changes nothing: it gives the new values of what the operator writes to, and takes the
number of threads as one more argument. Its name has a digest of the kernel, so a graph says all that it depends on.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from pumice import cache
from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.aten.custom import TABLES, arguments_of
from pumice.ir import ops
from pumice.ir.handwritten import Code
from pumice.ir.index import Expr, Index, product
from pumice.ir.scalar import Scalar
from pumice.lowering.core.builder import Spec, check, result
from pumice.lowering.core.handwritten import handwritten
from pumice.lowering.core.registry import LOWERINGS, lowers
from pumice.lowering.core.value import Complex, Value, generate, real_or_complex
from pumice.plan.dtypes import DType
from pumice.weights.recipes import literal

_NAMESPACE = "slang"
_ABSENT = {"Tensor": generate((0,), DType.F32, lambda _: 0), "float": 0.0, "bool": False, "int": 0, "number": 0}


@lowers(torch.ops.pumice.table.default)
def table(digest: str) -> Value | Complex:
    """One that is too large to have been folded."""
    return real_or_complex(literal(TABLES[digest]))


@dataclass(frozen=True)
class UserKernel:
    op: Any
    code: Code
    outputs: tuple[str, ...]  # The body's names for the results that are new tensors.
    whole_groups: bool  # Whether the count is of workgroups, and not of threads.
    initial: float | None

    @property
    def changed(self) -> list[str]:
        return [x.name for x in private.schema(self.op).arguments if x.alias_info and x.alias_info.is_write]


def traced_as(kernel: UserKernel, count: int | Callable[..., Any] | None) -> Callable[..., Any]:
    """A function to trace in place of the operator."""
    stand_in, schema = _stand_in(kernel), private.schema(kernel.op)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = arguments_of(kernel.op, args, kwargs)
        number = count(*args, **kwargs) if callable(count) else count
        if count is not None and not isinstance(number, int | torch.SymInt):
            what = "groups" if kernel.whole_groups else "threads"
            raise LoweringError(f"For {kernel.code.author}, `{what}` gives {number!r}. It must give an integer.")
        results = iter(stand_in(number, *given.values()))
        fresh = [next(results) for _ in kernel.outputs]
        for tensor in _changed_tensors(kernel, given):
            tensor.copy_(next(results))
        aliases = {min(x.alias_info.before_set): given[x.name] for x in schema.arguments if x.alias_info}
        returned = [aliases[min(x.alias_info.before_set)] if x.alias_info else fresh.pop(0) for x in schema.returns]
        return returned[0] if len(returned) == 1 else tuple(returned)

    return call


def _changed_tensors(kernel: UserKernel, given: dict[str, Any]) -> list[Any]:
    return [x for name in kernel.changed for x in pytree.tree_leaves(given[name]) if x is not None]


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library(_NAMESPACE, "FRAGMENT")


def _stand_in(kernel: UserKernel) -> Any:
    schema = private.schema(kernel.op)
    name, overload = schema.name.replace("::", "_"), "k" + cache.key(str(schema), repr(kernel))[:16]
    if f"{_NAMESPACE}.{name}.{overload}" not in LOWERINGS:
        parameters = "".join(f", {_declared(x.real_type)} {x.name}" for x in schema.arguments)
        _library().define(f"{name}.{overload}(SymInt? count_{overload}{parameters}) -> Tensor[]")
        on_host = functools.partial(_without_changes, kernel)
        _library().impl(f"{name}.{overload}", on_host, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_NAMESPACE}::{name}.{overload}", on_host, lib=_library())
        lowers(f"{_NAMESPACE}.{name}.{overload}")(functools.partial(_lowered, kernel))
    return getattr(getattr(getattr(torch.ops, _NAMESPACE), name), overload)


def _declared(kind: Any) -> str:
    """A type as a schema spells it, without any alias."""
    if isinstance(kind, torch.OptionalType | torch.ListType):
        return _declared(kind.getElementType()) + ("?" if isinstance(kind, torch.OptionalType) else "[]")
    return "SymInt" if isinstance(kind, torch.SymIntType) else {"number": "Scalar"}.get(str(kind), str(kind))


def _without_changes(kernel: UserKernel, _count: Any, *values: Any) -> list[torch.Tensor]:
    """The stand-in, by way of the operator itself."""
    schema = private.schema(kernel.op)
    given = arguments_of(kernel.op, values, {})
    given |= {name: pytree.tree_map_only(torch.Tensor, torch.clone, given[name]) for name in kernel.changed}
    named = {x.name: given[x.name] for x in schema.arguments if x.kwarg_only}
    results = kernel.op(*(value for name, value in given.items() if name not in named), **named)
    results = (results,) if len(schema.returns) == 1 else results or ()
    fresh = [value for value, declared in zip(results, schema.returns, strict=True) if not declared.alias_info]
    return [*fresh, *_changed_tensors(kernel, given)]


def _lowered(kernel: UserKernel, count: Index | Scalar | None, *values: Any) -> list[Value]:
    inputs: dict[str, Value] = {}
    outputs: dict[str, Spec | Value] = {}
    numbers: dict[str, Any] = {}
    for number, name in enumerate(kernel.outputs):
        outputs[name] = spec = result(number)
        if (initial := kernel.initial) is not None:
            outputs[name] = generate(spec.shape, spec.dtype, lambda _, x=initial: x)  # type: ignore[misc]
    arguments = zip(private.schema(kernel.op).arguments, values, strict=True)
    for argument, name, value in ((x.name, *field) for x, given in arguments for field in _fields(x, given)):
        if name in inputs | outputs | numbers:
            raise LoweringError(f"{kernel.code.author} would have two things named {name}. Rename one.")
        if not isinstance(value, Value):
            numbers[name] = value
        elif argument in kernel.changed:
            outputs[name] = value
        else:
            inputs[name] = value
    present = [name for name, x in outputs.items() if x is not _ABSENT["Tensor"]]
    if count is None:
        count = product(outputs[present[0]].shape) if present else 0
    if isinstance(count, Scalar) or (isinstance(count, int) and count < 0):
        raise LoweringError(f"{kernel.code.author} is to run {count} times, which is no size.")
    grid: dict[str, Any] = {"groups" if kernel.whole_groups else "threads": count}
    words = (f"{name}_is_{x}" for name, x in arguments_of(kernel.op, values, {}).items() if isinstance(x, str))
    macros = "".join(f"#define {re.sub(r'[^A-Za-z0-9]', '_', word)} 1\n" for word in words)
    code = replace(kernel.code, header=macros + kernel.code.header)
    results = handwritten(code, inputs=inputs, outputs=outputs, numbers=numbers, **grid)
    return [value for name, value in zip(outputs, results, strict=True) if name in present]


def _fields(argument: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The names by which the body knows an argument."""
    name, kind = argument.name, argument.type
    if isinstance(kind, torch.OptionalType):
        yield f"has_{name}", value is not None
        kind = kind.getElementType()
        value = _ABSENT.get(str(kind)) if value is None else value
    if isinstance(value, str):
        return
    if isinstance(value, Sequence) and "Tensor" in str(kind):
        yield from ((f"{name}{at}", _ABSENT["Tensor"] if x is None else x) for at, x in enumerate(value))
    elif isinstance(value, Sequence):
        yield name, [_number(name, x, "float" in str(kind)) for x in value]
    elif isinstance(value, Value):
        yield name, value
    elif isinstance(value, int | float | Expr | Scalar):
        yield name, _number(name, value, str(kind) == "float")


def _number(name: str, x: Any, is_float: bool) -> Any:
    """A float that is not known while compiling is a float32. Such an integer is an int32, if it fits."""
    if is_float and not isinstance(x, Scalar):
        return ops.scalar(x, DType.F32)
    if isinstance(x, Scalar) and x.dtype is DType.I64:
        short = ops.cast(x, DType.I32)
        whole = generate((), DType.I64, lambda _: x)
        check(whole, lambda _: ~ops.eq(x, ops.cast(short, DType.I64)), f"{name} is {{value}}, which is past 32 bits")
        return short
    return ops.cast(x, DType.F32) if isinstance(x, Scalar) and x.dtype.is_float else x
