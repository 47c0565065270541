"""Adds a kernel whose body is written in Slang. `docs/custom-operators.md` says what the body sees."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pumice.ir import ops
from pumice.ir.algebra import unflatten
from pumice.ir.graph import Store, Tensor
from pumice.ir.handwritten import READ_AT, WRITE_AT, Array, Code, Handwritten, assigned
from pumice.ir.index import INT32_MAX, Index, Var
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.builder import Spec, check, current, require, settle, whole_tensor
from pumice.lowering.core.value import Value, generate, stored
from pumice.plan.dtypes import DType
from pumice.plan.target import SOFTWARE_LOOP_LIMIT

_LOOP = re.compile(r"\b(for|while)\s*\(")
# Once a thread has used up its rounds, each later loop stops after one. No compiler can see that this one has two.
_CANARY = """
watched_body();
int bits = 0;
for (int left = 2 + loops_were_cut[0]; left > 0; left--) bits = 2 * bits + 1;
if (bits != 3) loops_were_cut[0] = 1;
"""


def handwritten(
    code: Code,
    *,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Spec | Value],
    numbers: Mapping[str, Operand | Sequence[Operand]] | None = None,
    groups: Index | None = None,
    threads: Index = 0,
    rounds: Index | None = None,
) -> list[Value]:
    """The outputs, once so many whole workgroups, or else so many threads, have run the body.

    An output that is a `Value` starts as that. What the body leaves unwritten of a `Spec` is unspecified. `rounds` is
    how often one thread goes round its loops. Without it, a software driver that cuts them short is caught in the act.
    """
    builder = current()
    if rounds is None and builder.target.software and _LOOP.search(code.header + code.body):
        watched = replace(code, header=f"{code.header}\nvoid watched_body()\n{{\n{code.body}\n}}", body=_CANARY)
        flagged = {**outputs, "loops_were_cut": generate((1,), DType.I32, lambda _: 0)}
        *results, flag = handwritten(
            watched, inputs=inputs, outputs=flagged, numbers=numbers, groups=groups, threads=threads, rounds=0
        )
        message = f"a thread went round its loops over {SOFTWARE_LOOP_LIMIT} times, which a software Vulkan driver "
        check(flag, lambda x: x > 0, message + "does not do; use a GPU, or more threads")
        return results

    threads = threads if groups is None else groups * code.workgroup
    require(threads, INT32_MAX - code.workgroup, f"{builder.origin.op} needs more threads than 32 bits can count")
    filled = {name: x for name, x in outputs.items() if 0 not in x.shape}
    if threads == 0 or not filled:
        return [x if isinstance(x, Value) else _zeros(x) for x in outputs.values()]
    stores = {name: _store(number, x) for number, (name, x) in enumerate(outputs.items()) if name in filled}
    named = {name: [*map(_number, x)] if isinstance(x, Sequence) else _number(x) for name, x in (numbers or {}).items()}
    builder.add(
        Handwritten,
        axes=(Var(threads),),
        stores=tuple(stores.values()),
        code=code,
        inputs=tuple(_array(name, x) for name, x in inputs.items()),
        elements=tuple(map(_element, inputs.values())),
        outputs=tuple(_array(name, x) for name, x in outputs.items()),
        names=tuple((name, len(x) if isinstance(x, list) else None) for name, x in named.items()),
        numbers=tuple(each for x in named.values() for each in (x if isinstance(x, list) else [x])),
        rounds=0 if rounds is None else rounds,
        exact=True,
    )
    return [stored(stores[name].tensor) if name in stores else _zeros(x) for name, x in outputs.items()]


def _zeros(like: Spec | Value) -> Value:
    return generate(like.shape, like.dtype, lambda _: 0)


def _array(name: str, x: Spec | Value) -> Array:
    return Array(name, x.shape, ops.computed_in(x.dtype))


def _element(x: Value) -> Scalar:
    x = settle(x).widened()
    return ops.const(0, x.dtype) if x.numel == 0 else x[unflatten(ops.to_index(READ_AT, x.numel), x.shape)]


def _store(number: int, x: Spec | Value) -> Store:
    base = whole_tensor(x) if isinstance(x, Value) else None
    builder = current()
    tensor = Tensor(f"t{len(builder.nodes)}_{number}", x.shape, x.dtype, origin=builder.origin)
    place = tensor[unflatten(ops.to_index(WRITE_AT, tensor.numel), x.shape)]
    value = ops.cast(assigned(number, ops.computed_in(x.dtype)), x.dtype)
    return Store(
        tensor, place.index, value, ops.apply("le", 0, WRITE_AT) & ops.apply("lt", WRITE_AT, tensor.numel), base
    )


def _number(x: Operand) -> Scalar:
    if isinstance(x, Scalar):
        return ops.cast(x, ops.computed_in(x.dtype))
    if isinstance(x, bool | float):
        return ops.const(x, DType.BOOL if isinstance(x, bool) else DType.F32)
    return ops.scalar(x, DType.I64 if isinstance(x, int) and abs(x) > INT32_MAX else DType.I32)
