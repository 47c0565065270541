"""Calls ATen operators as a file gives them: in out-variant or in-place form, with every argument by position."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from pumice.frontend import private
from pumice.frontend.pte.operators.integers import Position, as_tensor, whole
from pumice.frontend.pte.operators.registry import means
from pumice.frontend.pte.reader import dtype_of

_PLACEMENT = frozenset({"layout", "device", "pin_memory", "memory_format"})
_FLOAT32_MAX = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class AtenOperator:
    functional: OpOverload
    given: tuple[str, ...]
    """The names of the arguments that the file lists, up to the ``out`` ones."""
    in_place: bool

    def __call__(self, arguments: Sequence[Any], dtype: torch.dtype) -> Any:
        """Compute the operator, whose first result the file states to be of ``dtype``."""
        given = dict(zip(self.given, arguments, strict=True))
        args, kwargs = [], {}
        for parameter in private.schema(self.functional).arguments:
            if parameter.name in _PLACEMENT:
                continue
            value = _convert(given.get(parameter.name), str(parameter.real_type), dtype)
            if parameter.name == "dtype" and value is None:
                value = dtype
            if parameter.kwarg_only:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        result = self.functional(*args, **kwargs)
        return (result, result) if self.in_place else result


@cache
def find(name: str, overload: str) -> AtenOperator | None:
    """The functional operator that computes what ``aten.<name>.<overload>`` does, if there is one."""
    written = _overloads(name).get(overload)
    if written is None:
        return None
    given = [parameter for parameter in private.schema(written).arguments if not parameter.is_out]
    if any(parameter.name == "filename" for parameter in given):
        return None
    in_place = name.endswith("_") and not name.endswith("__")
    base = name.removesuffix("_") if in_place else name
    # The compiler knows views, and to a functional graph a view and its copy are the same.
    view = base.removesuffix("_copy")
    bases = [view, base] if any(op.is_view for op in _overloads(view).values()) else [base]
    for candidate in (op for base in bases for op in _overloads(base).values()):
        schema = private.schema(candidate)
        returns_tensors = schema.returns and all("Tensor" in str(result.type) for result in schema.returns)
        if returns_tensors and not schema.is_mutable and _essence(schema.arguments) == _essence(given):
            return AtenOperator(candidate, tuple(parameter.name for parameter in given), in_place)
    return None


def _overloads(name: str) -> dict[str, OpOverload]:
    packet = getattr(torch.ops.aten, name, None) if name.isascii() and name.isidentifier() else None
    return {o: getattr(packet, o) for o in packet.overloads()} if isinstance(packet, private.OpOverloadPacket) else {}


def _essence(parameters: Sequence[Any]) -> list[tuple[str, str]]:
    """What the forms of one operator have in common: the out variant of a factory has no dtype or device."""
    return [(p.name, str(p.type)) for p in parameters if p.name not in _PLACEMENT | {"dtype", "implicit"}]


def _convert(value: Any, kind: str, dtype: torch.dtype) -> Any:
    """Give an argument the type that the schema wants, since a blob keeps one value for 1, 1.0 and True."""
    kind = kind.removeprefix("Optional[").removesuffix("]") if kind.startswith("Optional[") else kind
    if isinstance(value, list | tuple):
        return [_convert(item, kind.removeprefix("List[").removesuffix("]"), dtype) for item in value]
    if kind == "Tensor":
        value = as_tensor(value)
    if isinstance(value, Position) or (isinstance(value, Tensor) and kind != "Tensor"):
        raise NotImplementedError("a size or other number that it takes depends on data")
    if not isinstance(value, bool | int | float):
        return value
    match kind:
        case "ScalarType":
            return dtype_of(int(value))
        case "int" | "SymInt":
            return whole(value)
        case "bool":
            return bool(value)
        case "float":
            return float(value)
        case _:
            return _scalar(value, dtype)


def _scalar(value: float, dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        # Blobs write an absent limit, and in some versions an infinity, as the largest double.
        return math.copysign(math.inf, value) if abs(value) > _FLOAT32_MAX and dtype != torch.float64 else float(value)
    if abs(value) == sys.float_info.max:
        return math.copysign(math.inf, value)
    return int(value) if isinstance(value, bool) or (abs(value) <= 2**53 and value == int(value)) else value


@means("aten.clamp", "aten.hardtanh")
def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    if isinstance(low, Tensor | Position) or isinstance(high, Tensor | Position):
        for limit, apply in ((low, torch.clamp_min), (high, torch.clamp_max)):
            x = x if limit is None else apply(x, as_tensor(limit))
        return x
    low, high = (_scalar(limit, x.dtype) if isinstance(limit, int | float) else limit for limit in (low, high))
    low = None if isinstance(low, float) and low < -_FLOAT32_MAX and x.dtype != torch.float64 else low
    high = None if isinstance(high, float) and high > _FLOAT32_MAX and x.dtype != torch.float64 else high
    return x if low is None and high is None else x.clamp(low, high)


CASTS = ("aten._to_copy", "dim_order_ops._to_dim_order_copy")


@means(*CASTS, "et_vk.prepack", "aten.clone", "aten.alias_copy", "aten.detach_copy", "aten.lift_fresh_copy")
@means("dim_order_ops._clone_dim_order")
def identity(x: Tensor, *_: Any) -> Tensor:
    return x


@means("dim_order_ops._empty_dim_order")
def empty(sizes: Sequence[int], *_: Any) -> Tensor:
    return torch.zeros([whole(size) for size in sizes])


@means("aten.view_copy", "executorch_prim.et_view")
def view(x: Tensor, sizes: Sequence[int]) -> Tensor:
    if not isinstance(sizes, list | tuple) or any(isinstance(size, Position) for size in sizes):
        raise NotImplementedError("it reinterprets bits, or its sizes depend on data")
    return x.reshape([whole(size) for size in sizes])


@means("aten.as_strided_copy")
def as_strided(x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int | None) -> Tensor:
    # The strides count in ExecuTorch's dense tensor, where ours may be a view of something else.
    return x.clone(memory_format=torch.contiguous_format).as_strided(sizes, strides, offset)


@means("aten.copy")
def copy(target: Tensor, source: Tensor, *_: Any) -> Tensor:
    return source.to(target.dtype).expand(target.shape)


@means("aten.copy_", mutates=(0,))
def copy_(target: Tensor, source: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    result = copy(target, source)
    return result, result


@means("aten._native_batch_norm_legit")
def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    *statistics, training, momentum, eps = rest
    if not statistics:
        return torch.ops.aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    if training:
        raise NotImplementedError("the model was exported in training mode")
    return torch.ops.aten._native_batch_norm_legit_no_training(x, weight, bias, *statistics, momentum, eps)


@means("aten.gather")
def gather(x: Tensor, dim: int, index: Tensor, *_: Any) -> Tensor:
    return x.gather(int(dim), index.long())
