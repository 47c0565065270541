"""PyTorch's structured control flow. What is lowered here never goes back to the host to decide."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import fx

from pumice.ir import ops
from pumice.ir.graph import HostCall
from pumice.lowering.core.builder import check, current, settle
from pumice.lowering.core.registry import aten, lowers
from pumice.lowering.core.value import Complex, Declined, Value
from pumice.lowering.ops.views import joined
from pumice.plan.dtypes import DType

RunBody: TypeAlias = Callable[[fx.GraphModule, Sequence[Any]], list[Any]]


def cond(run: RunBody, predicate: Any, if_true: fx.GraphModule, if_false: fx.GraphModule, operands: Any) -> list[Any]:
    """Both branches are computed and one is selected. Checks fire only in the branch that is taken."""
    builder = current()
    outer, first = builder.active, len(builder.nodes)
    taken = ops.scalar(predicate[(0,) * predicate.rank] if isinstance(predicate, Value) else predicate, DType.BOOL)
    branches = []
    for module, active in ((if_true, taken), (if_false, ~taken)):
        builder.active = outer & active
        branches.append(run(module, operands))
    builder.active = outer
    # The host would run it for the branch that is not taken too, on values that it may refuse.
    if call := next((node for node in builder.nodes[first:] if isinstance(node, HostCall)), None):
        raise Declined(f"has {call.origins[0].op} in a branch, which {call.reason}")

    def choose(a: Any, b: Any) -> Any:
        if isinstance(a, Complex):
            return Complex(choose(a.real, b.real), choose(a.imag, b.imag))
        if not isinstance(a, Value) or a.shape != b.shape:
            raise Declined("has branches whose results differ in shape")
        return settle(Value(a.shape, a.dtype, lambda at: ops.where(taken, a[at], b[at])))

    return [choose(a, b) for a, b in zip(*branches, strict=True)]


@lowers(aten._assert_async.default, aten._assert_async.msg)
def assert_true(x: Value, message: str = "an assertion failed") -> None:
    check(x.to(DType.BOOL), operator.invert, message.replace("{", "(").replace("}", ")"))


def scan(run: RunBody, body: fx.GraphModule, initial: Sequence[Any], inputs: Sequence[Any], shared: Any) -> list[Any]:
    """Written out step by step, so the number of steps must be known."""
    steps = inputs[0].shape[0]
    if not isinstance(steps, int) or not steps or not all(isinstance(x, Value) for x in inputs):
        raise Declined("is not over real tensors with a fixed, positive number of steps")
    carried, collected = list(initial), []
    for step in range(steps):
        rows = [x.reindex(x.shape[1:], lambda at, step=step: (step, *at)) for x in inputs]
        results = run(body, [*carried, *rows, *shared])
        carried = results[: len(carried)]
        collected.append([x.reshape((1, *x.shape)) for x in results[len(carried) :]])
    return [*carried, *(settle(joined(pieces, 0)) for pieces in zip(*collected, strict=True))]


def map_rows(run: RunBody, body: fx.GraphModule, inputs: Sequence[Any], shared: Any) -> list[Any]:
    return scan(run, body, (), inputs, shared)


_FORMS: dict[str, Callable[..., list[Any]]] = {"cond": cond, "scan": scan, "map_impl": map_rows}


def lower(name: str, run: RunBody, args: Sequence[Any]) -> list[Any]:
    """Any of PyTorch's higher-order operators."""
    if name in _FORMS:
        return _FORMS[name](run, *args)
    if name.startswith("auto_functionalized"):
        raise Declined("is a custom operator")
    raise Declined("loops for as long as its data says" if name == "while_loop" else "has no GPU lowering")
