"""PyTorch's structured control flow, as the branches and loops of `core.control`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from pumice.ir import ops
from pumice.ir.index import Expr, Index, Symbol
from pumice.ir.scalar import Scalar
from pumice.lowering.core import control
from pumice.lowering.core.builder import check, require_equal
from pumice.lowering.core.control import Values
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.sizes import Sizes
from pumice.lowering.core.value import Complex, Declined, Value, generate
from pumice.plan.dtypes import DType


@dataclass(frozen=True)
class Site:
    """A higher-order operator that is being lowered."""

    node: fx.Node
    sizes: Sizes
    values: Mapping[fx.Node, Any]  # A body's input has its new value here, once the body has written to it.
    run: Callable[[fx.GraphModule, Sequence[Any]], list[Any]]  # An integer may be given as a tensor that holds it.


def cond(site: Site, predicate: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Any) -> list[Any]:
    """Where the two sides differ in a size or an integer, PyTorch has made a symbol, which the side that runs binds."""
    sizes, examples = site.sizes, pytree.tree_leaves(site.node.meta["val"])
    tensors = [x for x in examples if isinstance(x, torch.Tensor)]
    traced = [n for x in examples for n in (x.shape if isinstance(x, torch.Tensor) else [x]) if x is not None]
    unknown = {sizes.index(n) for n in list(filter(sizes.is_fresh, traced))}

    def side(module: fx.GraphModule) -> Values:
        results, unread = site.run(module, operands), set(unknown)
        found = [n for x in results for n in (x.shape if isinstance(x, Value | Complex) else [x]) if x is not None]
        for own, number in zip(found, traced, strict=True):
            if not isinstance(number, int | torch.SymInt):
                raise Declined("gives a number that is no integer")
            if (size := sizes.index(number)) in unread and isinstance(size, Symbol):
                unread.remove(control.read_size(ops.scalar(own, DType.I64), size))
            elif own != size:
                _require_equal(own, size)
        return _parts([x for x in results if isinstance(x, Value | Complex)])

    shapes = [sizes.shape(x) for x in tensors for _ in range(1 + x.is_complex())]
    given = site.node.kwargs.get("pred", site.node.args[0])
    holds = _truth(predicate) if isinstance(predicate, Value) else sizes.truth(given, predicate)
    results = iter(_joined(control.branch(holds, lambda: side(if_true), lambda: side(if_false), shapes), tensors))
    return [next(results) if isinstance(x, torch.Tensor) else x if x is None else sizes.number(x) for x in examples]


def _require_equal(own: Index | Scalar, size: Index) -> None:
    message = f"a branch gives {own}, where the model needs {size}"
    if isinstance(own, Scalar):
        check(Value((), own.dtype, lambda _: own), lambda n: ~ops.eq(n, ops.scalar(size, own.dtype)), message)
    else:
        require_equal(own, size, message)


def while_loop(site: Site, test: fx.GraphModule, body: fx.GraphModule, initial: Any, shared: Any) -> list[Any]:
    def holds(carried: Values) -> Scalar:
        (result,) = site.run(test, [*_joined(carried, initial), *shared])
        return _truth(result)

    def turn(carried: Values) -> Values:
        return _parts(site.run(body, [*_joined(carried, initial), *shared]))

    return _joined(control.loop(_parts(initial), holds, turn), initial)


def scan(site: Site, body: fx.GraphModule, initial: Any, inputs: Any, shared: Any) -> list[Any]:
    stacked: list[Any] = []

    def turn(number: Index, carried: Values) -> tuple[Values, Values]:
        rows = [x.reindex(x.shape[1:], lambda at: (number, *at)) for x in _parts(inputs)]
        results = site.run(body, [*_joined(carried, initial), *_joined(rows, inputs), *shared])
        stacked.extend(results[len(initial) :])
        return _parts(results[: len(initial)]), _parts([x for x in stacked if x is not None])

    final, stacks = control.repeat(inputs[0].shape[0], _parts(initial), turn)
    return [*_joined(final, initial), *_joined(stacks, stacked)]


def map_rows(site: Site, body: fx.GraphModule, inputs: Any, shared: Any) -> list[Any]:
    return scan(site, body, (), inputs, shared)


def _truth(x: Any) -> Scalar:
    return ops.scalar(x[(0,) * x.rank] if isinstance(x, Value) else x, DType.BOOL)


def _parts(items: Sequence[Any]) -> list[Value]:
    """As real tensors: two for a complex one, and one of no dimensions for an integer."""

    def parts(x: Any) -> Values:
        if isinstance(x, Value | Complex):
            return [x] if isinstance(x, Value) else [x.real, x.imag]
        if not isinstance(x, int | Expr | Scalar):
            raise Declined("carries something that kernels cannot hold")
        return [generate((), DType.I64, lambda _: x)]

    return [part for x in items for part in parts(x)]


def _joined(parts: Values, like: Sequence[Any]) -> list[Any]:
    """Undoes `_parts`, but for integers. `like` may also be what PyTorch traced."""
    rest = iter(parts)

    def joined(x: Any) -> Any:
        if isinstance(x, Complex) or (isinstance(x, torch.Tensor) and x.is_complex()):
            return Complex(next(rest), next(rest))
        return None if x is None else next(rest)

    return list(map(joined, like))


@lowers(aten._assert_async.default, aten._assert_async.msg)
def assert_true(x: Value, message: str = "an assertion failed") -> None:
    check(x.to(DType.BOOL), operator.invert, message.replace("{", "(").replace("}", ")"))
