"""The graph under construction, and the ways in which a lowering adds to it."""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pumice.ir import ops
from pumice.ir.algebra import unflatten
from pumice.ir.graph import (
    RESULT,
    UNSCALED,
    Check,
    Condition,
    Loops,
    MatMul,
    Node,
    Role,
    Softmax,
    Store,
    Tensor,
    Window,
)
from pumice.ir.index import Index, Shape, Symbol, Var, is_size, product, terms, variables
from pumice.ir.index_ranges import extremes, known_le
from pumice.ir.nesting import is_tangled
from pumice.ir.packed import line_of, unrounded
from pumice.ir.rewrite import substitute
from pumice.ir.scalar import Apply, Fold, Load, Reduce, Scalar, walk
from pumice.ir.shared_bindings import part_length
from pumice.lowering.core.value import Complex, Declined, Position, Value, stored
from pumice.options import Options
from pumice.plan.dtypes import DType
from pumice.plan.model import Origin
from pumice.plan.target import Target

T = TypeVar("T")

_UNPACKING = 128  # Steps, which is enough for blocks whose scales are packed too.
_FREE_ARITHMETIC = 12  # A value of this few steps that reads no memory is never worth storing.
_CURRENT: contextvars.ContextVar[Builder] = contextvars.ContextVar("builder")


@dataclass(frozen=True)
class Spec:
    """The shape and dtype that PyTorch gives a result."""

    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class Placed:
    """A tensor, with where PyTorch would keep it in its storage."""

    value: Value | Complex
    strides: Shape
    offset: Index


@dataclass
class Builder:
    target: Target
    options: Options
    states: dict[str, Tensor]  # By name, shared among a program's methods.
    nodes: list[Node] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    updates: dict[Tensor, Value] = field(default_factory=dict)  # The new value of each state that changes.
    notes: list[str] = field(default_factory=list)
    origin: Origin = field(default_factory=lambda: Origin(""))
    results: tuple[Spec | None, ...] = ()
    used: Collection[object] = ()  # The numbers of those that anything reads, if there are several.
    views: Callable[[], Sequence[Placed]] = tuple  # The first argument, and then each tensor that it is a view of.
    is_nested: bool = False  # Inside a branch or a loop, whose own `nodes` these are.
    keep_fp32: bool = False
    random_sites: Iterator[int] = field(default_factory=itertools.count)  # Numbers the operators that draw.
    decisions: Iterator[int] = field(default_factory=itertools.count)  # And the predicates that the host reads.
    measured: list[Symbol] = field(default_factory=list)  # The sizes that lowerings have taken from data.
    read: frozenset[str] = frozenset()  # The names of those that the host must know, though they have bounds.
    shared: dict[Hashable, tuple[Any, Node]] = field(default_factory=dict)  # What `once` made, and its last node.

    @contextmanager
    def installed(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def temporary(self, shape: Sequence[Index], dtype: DType, suffix: str = "") -> Tensor:
        return Tensor(f"t{len(self.nodes)}{suffix}", tuple(shape), dtype, origin=self.origin)

    def add(self, kind: type[Node], **fields: Any) -> None:
        exact = fields.pop("exact", False) or self.keep_fp32
        self.nodes.append(kind(origins=(self.origin,), exact=exact, **fields))


def current() -> Builder:
    return _CURRENT.get()


def result(number: int = 0) -> Spec:
    """What PyTorch says of the operator being lowered. The shape of a result need never be worked out again."""
    if (spec := current().results[number]) is None:
        raise Declined("has a data-dependent shape")
    return spec


def once(key: Hashable, make: Callable[[], T]) -> T:
    """What an earlier operator made for the same key, if its nodes are still here."""
    builder = current()
    if key in builder.shared and builder.shared[key][1] in builder.nodes:
        made: T = builder.shared[key][0]
        return made
    made = make()
    builder.shared.update((key, (made, last)) for last in builder.nodes[-1:])
    return made


def settle(value: Value, *, pinned: bool = False) -> Value:
    """Gives a value a node of its own, unless it is a view or mere arithmetic on positions, and not yet tangled.

    Fusion decides later whether it is ever stored; `pinned` says that it must be. Every operator's result is
    settled. Do the same to a costly value that a lowering reads more than once, such as a reduction.
    """
    if value.numel == 0:
        return Value(value.shape, value.dtype, lambda _: ops.const(0, value.dtype))
    axes = variables(value.shape)
    body = value[axes]
    if isinstance(body, Load) and body.children and part_length(body.tensor, current().target.limits):
        pinned = True  # A gather from a tensor of several bindings may need masked passes of its own.
    elif (isinstance(body, Load) or (not pinned and _is_free(body))) and not is_tangled(body):
        return Value(
            value.shape, value.dtype, lambda at: substitute(body, dict(zip(axes, at, strict=True))), value.data
        )
    # An axis that the body ignores is a broadcast, and takes no memory.
    kept = [dim for dim, axis in enumerate(axes) if axis in body.free]
    used = tuple(axes[dim] for dim in kept)
    tensor = current().temporary([axis.extent for axis in used], value.dtype)
    current().add(Loops, axes=used, stores=(Store(tensor, used, body),), pinned=pinned)
    return stored(tensor).reindex(value.shape, lambda at: [at[dim] for dim in kept])


def _is_free(body: Scalar) -> bool:
    if isinstance(body, Apply) and body.op == "cast" and isinstance(source := body.arguments[0], Load):
        return ops.computed_in(source.dtype) is body.dtype
    steps = list(walk(body))
    if any(isinstance(step, Reduce | Fold) for step in steps):
        return False
    read = [step.tensor for step in steps if isinstance(step, Load)]
    if not read:
        return len(steps) <= _FREE_ARITHMETIC
    # A packed weight is unpacked by each kernel that reads it, and so is never stored in full.
    if line_of(unrounded(body)):  # But rows that are looked up are activations, and only whole matrices are weights.
        choices = [x for step in steps if isinstance(step, Load) for x in step.children]
        return not choices or len(body.free.difference(*(x.free for x in choices))) > 1
    shifts = any(isinstance(step, Apply) and step.op == "shr" for step in steps)
    packed = any(x.dtype in (DType.U8, DType.I8) or (shifts and x.dtype is DType.I32) for x in read)
    return packed and len(steps) <= _UNPACKING and all(x.role is Role.CONSTANT for x in read)


def contract(
    batch: Sequence[Index],
    rows: Sequence[Index],
    columns: Sequence[Index],
    depth: Sequence[Index],
    left: Callable[[Position, Position, Position], Scalar],
    right: Callable[[Position, Position, Position], Scalar],
    *,
    exact: bool = False,
    integers: bool = False,
    scale: Callable[[Position, Position], Scalar] | None = None,
    wanted: Callable[[Position], Scalar] | None = None,
    window: Window | None = None,
) -> Value:
    """A matrix product whose four axes are each a shape: the sum over depth of left(b, row, d) * right(b, column, d).

    The result has the shape (*batch, *rows, *columns) and its operands' widened dtype. It is fastest when the last
    axis of `depth` is contiguous in both operands. `exact` keeps it float32 at any precision. With `integers`,
    the operands are int8 and the result is float32. `scale` gives a factor for each column, without which no sum is
    ever stored. For integers it may also change with each 16 of the depth. A matrix of the batch that is not `wanted`
    is unspecified, and need not be worked out.
    """
    parts = (batch, rows, columns, depth)
    b, m, n, k = (Var(product(part), name) for part, name in zip(parts, "bmnk", strict=True))
    at_b, at_m, at_n, at_k = (unflatten(var, part) for var, part in zip((b, m, n, k), parts, strict=True))
    first, second = left(at_b, at_m, at_k), right(at_b, at_n, at_k)
    shape = (*batch, *rows, *columns)
    factor = scale(at_n, at_k) if scale else 1
    precision = DType.I8 if integers else DType.F32
    given = {first.dtype, second.dtype}
    if not integers:
        first, second = (unrounded(ops.cast(x, ops.computed_in(x.dtype))) for x in (first, second))
    if first.dtype is not precision or product(shape) == 0 or (known_le(k.extent, 4) and not integers):

        def element(at: Position) -> Scalar:
            place = dict(zip((b, m, n), at, strict=True))
            return ops.reduce("add", (k.extent,), lambda d: substitute(first * second * factor, place | {k: d[0]}))

        return settle(Value((b.extent, m.extent, n.extent), first.dtype, element)).reshape(shape)
    builder = current()
    if not (integers or exact):
        precision = own_precision(given)
    tensor = builder.temporary((b.extent, m.extent, n.extent), DType.F32)
    factor = ops.scalar(factor, DType.F32)
    inside, outside = (factor, UNSCALED) if k in factor.free else (UNSCALED, factor)
    stores = (Store(tensor, (b, m, n), RESULT * outside, wanted(at_b) if wanted else ops.TRUE),)
    builder.add(
        MatMul,
        axes=(b, m, n),
        k=k,
        a=first,
        b=second,
        scale=inside,
        stores=stores,
        precision=precision,
        exact=exact,
        window=window,
    )
    return stored(tensor).reshape(shape)


def own_precision(operands: set[DType]) -> DType:
    """With no precision asked for, a product of 16-bit operands goes to the matrix units, as it does in PyTorch.

    One operand is enough if the operator's result has its type: the other is then attention's weights, or levels.
    """
    builder = current()
    if builder.options.precision or builder.keep_fp32:
        return DType.F32
    results = {spec.dtype for spec in builder.results if spec}
    for half in operands & {DType.F16, DType.BF16}:
        if (operands == {half} or half in results) and builder.target.multiplying(half).fragment(DType.F16):
            return half
    return DType.F32


def softmax(x: Value, dim: int, *, safe: bool = False) -> Value:
    """Between two products, this becomes fused attention. With `safe`, a row that is all -inf gives zeros."""
    x = x.widened()
    if x.numel == 0:
        return x
    if x.rank == 0:
        return softmax(x.reshape((1,)), 0, safe=safe).reshape(())
    axes = variables(x.shape)
    tensor = current().temporary(x.shape, x.dtype)
    current().add(Softmax, axes=axes, along=axes[dim], logit=x[axes], safe=safe, stores=(Store(tensor, axes, RESULT),))
    return stored(tensor)


def scatter(
    base: Value | Spec, domain: Sequence[Index], write: Callable[[Position], tuple[Sequence[Index], Scalar, Scalar]]
) -> Value:
    """`base` with some elements overwritten, in place where nothing needs it any more.

    For each position of `domain`, `write` gives where to write, what, and whether to. No two may write one
    element. With a `Spec` for a base, every element must be written.
    """
    if product(base.shape) == 0:
        return settle(Value(base.shape, base.dtype, lambda _: ops.const(0, base.dtype)))
    if product(domain) == 0 and isinstance(base, Value):
        return base
    start = whole_tensor(base) if isinstance(base, Value) else None
    axes = variables(extent for extent in domain if extent != 1)
    remaining = iter(axes)
    index, value, guard = write(tuple(0 if extent == 1 else next(remaining) for extent in domain))
    tensor = current().temporary(base.shape, base.dtype)
    store = Store(tensor, tensor[index].index, ops.cast(value, base.dtype), guard, start)
    current().add(Loops, axes=axes, stores=(store,), pinned=True)
    return stored(tensor)


def tensor_behind(value: Value) -> Tensor | None:
    """The tensor that a value is, whole and unchanged, if it is one."""
    axes = variables(value.shape)
    body = value[axes]
    same = isinstance(body, Load) and body.tensor.shape == value.shape and body is body.tensor[axes]
    return body.tensor if same and isinstance(body, Load) else None


def whole_tensor(value: Value) -> Tensor:
    """A temporary or state of exactly this value's shape and contents."""
    tensor = tensor_behind(value)
    if tensor is None or tensor.role not in (Role.TEMPORARY, Role.STATE):
        tensor = current().temporary(value.shape, value.dtype)
        write(tensor, value)
    return tensor


def write(tensor: Tensor, value: Value) -> None:
    axes = variables(value.shape)
    body = ops.const(0, value.dtype) if value.numel == 0 else value[axes]
    current().add(Loops, axes=axes, stores=(Store(tensor, axes, body),))


def check(values: Value, failed: Callable[[Scalar], Scalar], message: str, bound: Index = 0) -> None:
    """Fails the call with an InputError if any of the values does. `message` may contain {value} and {bound}."""
    if values.numel == 0:
        return
    builder = current()
    axes = variables(values.shape)
    value = values[axes]
    fails = failed(value)
    if fails is not ops.FALSE:
        used = tuple(axis for axis in axes if axis in fails.free | value.free)
        builder.add(Check, axes=used, failed=fails, value=value, message=message, bound=bound)


def checked_index(indices: Value, extent: Index, *, wrap: bool) -> Callable[[Sequence[Index]], Index]:
    """Reads a tensor of indices into an axis. One out of range is clamped, and fails the call.

    With `wrap`, negative indices count from the end.
    """
    indices = indices if indices.dtype is DType.I64 else indices.to(DType.I32)
    low = -extent if wrap else 0
    if span := _exact_span(indices):
        for small, large in ((low, span[0]), (span[1], extent - 1)):
            require(small, large, f"an index is out of range for a size of {extent}, in {current().origin.op}")
    else:
        message = "index {value} is out of range for a size of {bound}"
        check(indices, lambda i: (i < low) | (i >= extent), message, extent)

    def at(position: Sequence[Index]) -> Index:
        # The check has the whole value, so its low word is enough here.
        i = ops.cast(indices[position], DType.I32)
        return ops.to_index(ops.where(i < 0, i + extent, i) if wrap else i, extent)

    return at


def _exact_span(indices: Value) -> tuple[Index, Index] | None:
    """The least and greatest of indices that are an `arange` or the like, which the host can check from the sizes."""
    if not known_le(1, indices.numel):
        return None
    index = ops.as_index(indices[variables(indices.shape)])
    if index is None:
        return None
    linear = all(
        is_size(product(atoms)) or (len(atoms) == 1 and isinstance(atoms[0], Var)) for atoms, _ in terms(index)
    )
    return extremes(index) if linear else None


def require(small: Index, large: Index, message: str) -> None:
    """Fails any call whose sizes, or positions that are data, do not have small <= large."""
    if not is_size(large - small):
        check(Value((), DType.BOOL, lambda _: ops.less(large, small)), lambda failed: failed, message)
    elif not known_le(small, large):
        current().conditions.append(Condition(large - small, message))


def require_equal(a: Index, b: Index, message: str) -> None:
    require(a, b, message)
    require(b, a, message)
