"""Kernels for `Handwritten` nodes: a structure for each tensor, a name for each number, and a main around the body."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pumice.errors import LoweringError
from pumice.ir import ops
from pumice.ir.algebra import ceil_div, known_multiple
from pumice.ir.graph import Store
from pumice.ir.handwritten import READ_AT, WRITE_AT, Array, Handwritten, assigned
from pumice.ir.index import product, total
from pumice.ir.scalar import Const, Placeholder, Scalar
from pumice.kernels.codegen.builder import KernelBuilder
from pumice.kernels.codegen.spelling import literal, type_name
from pumice.kernels.codegen.storage import decode
from pumice.kernels.launch import Launch
from pumice.kernels.toolchain.slang import AUTHOR
from pumice.plan.dtypes import DType
from pumice.plan.target import Target

_ATOMICS = ("add", "min", "max", "and", "or", "xor")
_WORK = 64  # For each element and each thread. What the body does is not known.


@dataclass(frozen=True)
class AsWritten:
    """The only way to run such a node."""


def generate_handwritten(node: Handwritten, target: Target) -> Launch:
    code, threads, kernel = node.code, node.size, KernelBuilder(node, target)
    if code.workgroup > target.limits.invocations:
        raise LoweringError(
            f"{code.author or code.name} has workgroups of {code.workgroup} threads, but {target.name} allows only "
            f"{target.limits.invocations}. Make them smaller."
        )
    for array, element in zip(node.inputs, node.elements, strict=True):
        kernel.function(f"get_{array.name}", (READ_AT,), [element])
        _define_structure(kernel, array)
    for number, array in enumerate(node.outputs):
        stores = node.stores_of(number)
        kernel.store_function(f"set_{array.name}", (WRITE_AT, assigned(number, array.dtype)), stores)
        _define_reading_back(kernel, array, stores)
        _define_structure(kernel, array, writable=True, members=[*_atomics(kernel, array, stores)])
    declarations = [*_numbers(kernel, node), *(f"static Tensor_{x.name} {x.name};" for x in node.inputs + node.outputs)]
    types = (f"typealias {x.name}_t = {type_name(x.dtype)};" for x in node.inputs + node.outputs)
    whole = known_multiple(threads, code.workgroup)
    lines = (
        f"{AUTHOR}{code.author}" if code.author else "",
        '[shader("compute")] [numthreads(INVOCATIONS, 1, 1)]',
        "void main(uint3 id: SV_GroupID, uint3 local: SV_GroupThreadID)\n{",
        "    int group = group_index(id), thread = group * INVOCATIONS + int(local.x);",
        f"    if (group >= GROUPS{'' if whole else f' || thread >= {kernel.size(threads)}'}) return;",
        "    given::group_id = group;\n    given::local_id = int(local.x);\n    given::thread_id = thread;",
        f"    given::thread_count = {kernel.size(threads)};\n    given::group_count = GROUPS;",
        "    given::kernel_body();\n    report_overflows();\n}",
        "namespace given\n{\nstatic const int WORKGROUP = INVOCATIONS;",
        "static int group_id, local_id, thread_id, group_count, thread_count;",
        *types,
        *declarations,
        f"{code.header}\nvoid kernel_body()\n{{\n{code.body}\n}}\n}}",
    )
    kernel.define("\n".join(filter(None, lines)))
    kernel.loops(node.rounds)
    width = target.subgroup_size
    launch = kernel.finish(
        code.name,
        groups=ceil_div(threads, code.workgroup),
        invocations=code.workgroup,
        subgroups="Wave" in code.header + code.body
        and bool(width and code.workgroup % width == 0 and code.workgroup <= target.most_threads),
        flops=_WORK * (threads * (1 + node.rounds) + total(product(x.shape) for x in node.inputs + node.outputs)),
    )
    return replace(launch, narrowest_stores=tuple((x, 0) for x in node.writes))  # An image cannot be read back.


def _define_structure(
    kernel: KernelBuilder, array: Array, *, writable: bool = False, members: Sequence[str] = ()
) -> None:
    name, shape, rank = array.name, array.shape, len(array.shape)

    def subscript(count: int, position: str) -> str:
        setter = f" set {{ set_{name}({position}, newValue); }}" if writable else ""
        parameters = ", ".join(f"int i{dim}" for dim in range(count))
        accessors = f"get {{ return get_{name}({position}); }}{setter}"
        return f"__subscript({parameters}) -> {type_name(array.dtype)} {{ {accessors} }}"

    def by_dim(function: str, sizes: Sequence[str]) -> str:
        choices = "".join(f"dim == {dim} || dim == {dim - rank} ? {size} : " for dim, size in enumerate(sizes))
        return f"int {function}(int dim) {{ return {choices}1; }}"

    strides, numel = [kernel.size(product(shape[dim + 1 :])) for dim in range(rank)], product(shape)
    lines = [
        f"static const int rank = {rank};",
        f"static const int numel = {numel};"
        if isinstance(numel, int)
        else f"property int numel {{ get {{ return {kernel.size(numel)}; }} }}",
        by_dim("size", [*map(kernel.size, shape)]),
        by_dim("stride", strides),
        subscript(1, "i0"),
        *([subscript(rank, " + ".join(f"i{dim} * ({x})" for dim, x in enumerate(strides)))] if rank > 1 else []),
        *members,
    ]
    kernel.define("\n    ".join([f"struct Tensor_{name}\n{{", *lines]) + "\n};")


def _define_reading_back(kernel: KernelBuilder, array: Array, stores: Sequence[Store]) -> None:
    """Through the very view that stores use, since a driver may take two views for separate memory."""
    body = kernel.emitter((WRITE_AT,))
    for store in stores:
        with body.block(f"if ({body.values([store.guard])[0]})"):
            words = kernel.storage.as_written(store.tensor, f"({body.index(store.index[0])})")
            body.line(f"return {decode(store.tensor.dtype, words)};")
    body.line(f"return {literal(ops.const(0, array.dtype))};")
    kernel.define(f"{type_name(array.dtype)} get_{array.name}(int p0)\n{{\n{body.text}\n}}")


def _atomics(kernel: KernelBuilder, array: Array, stores: Sequence[Store]) -> Iterator[str]:
    """Methods that give the element's old value. Floats have none: their sums would depend on the threads' order."""
    if array.dtype not in (DType.I32, DType.U32) or any(store.tensor.dtype is not array.dtype for store in stores):
        return
    kind, value = type_name(array.dtype), Placeholder("value", array.dtype)
    for name in _ATOMICS:
        body = kernel.emitter((WRITE_AT, value))
        body.line("uint old = 0;")
        for store in stores:
            with body.block(f"if ({body.values([store.guard])[0]})"):
                (word,) = kernel.storage.as_written(store.tensor, f"({body.index(store.index[0])})")
                body.line(_atomic(name, word, signed=array.dtype is DType.I32))
        yield f"{kind} atomic_{name}(int p0, {kind} p1)\n    {{\n{body.text}\n    return {kind}(old);\n    }}"


def _atomic(name: str, word: str, *, signed: bool) -> str:
    if not signed or name not in ("min", "max"):
        return f"Interlocked{name.capitalize()}({word}, uint(p1), old);"
    # Memory is unsigned words, which are in another order.
    swap = f"InterlockedCompareExchange({word}, seen, uint({name}(int(seen), p1)), old);"
    return f"uint seen; do {{ seen = old; {swap} }} while (old != seen);"


def _numbers(kernel: KernelBuilder, node: Handwritten) -> Iterator[str]:
    """Those that are known now are constants, which may size an array or a loop."""
    counter, remaining = itertools.count(), iter(node.numbers)

    @functools.cache
    def spelled(value: Scalar) -> str:
        if isinstance(value, Const):
            return literal(value)
        kernel.function(name := f"number{next(counter)}", (), [value])
        return f"{name}()"

    for name, count in node.names:
        values = [*itertools.islice(remaining, 1 if count is None else count)]
        if values:
            widest = max((x.dtype for x in values), key=lambda dtype: (dtype.is_float, dtype.itemsize))
            known = all(isinstance(x, Const) for x in values) and widest.itemsize < 8  # Wider ones are made of words.
            kind = "const " * known + type_name(widest)
            texts = ", ".join(spelled(ops.cast(x, widest)) for x in values)
            yield f"static {kind} {name} = {texts};" if count is None else f"static {kind} {name}[] = {{{texts}}};"
