"""Plans written by hand, for what the compiler would never produce, and to test the runtime apart from it."""

import dataclasses
import functools

import numpy as np

from pumice.kernels.toolchain import slang
from pumice.plan.dtypes import DType
from pumice.plan.model import (
    STATUS_BYTES,
    Block,
    Bundle,
    Check,
    Dispatch,
    HostCall,
    HostValue,
    If,
    Kernel,
    Method,
    Origin,
    Overflow,
    Placement,
    Plan,
    Segment,
    Space,
    Symbol,
    While,
    Window,
    blob_name,
    loop_symbols,
)
from pumice.plan.sizes import SizeOp
from pumice.plan.target import Target
from pumice.plan.tree import LEAF, positional_tree

TABLE = np.arange(10, 18, dtype=np.float32)
_HEAD = """
struct Sizes { int n; };
[[vk::push_constant]] Sizes sizes;
[shader("compute")] [numthreads(64, 1, 1)] void main(uint3 id: SV_DispatchThreadID) {
    for (int i = id.x; i < sizes.n; i += 64 * 64)
"""
_KERNELS = {
    "add": (["float a", "float b", "RW float c"], "c[i] = a[i] + b[i];"),
    "accumulate": (["float a", "RW float total"], "total[i] += a[i];"),
    "look_up": (
        ["int index", "float table", "RW float found", "RW uint status"],
        """{
            int at = index[i];
            if (uint(at) >= 8) { status[0] = 1; status[1] = at; status[2] = at >> 31; }
            found[i] = table[clamp(at, 0, 7)];
        }""",
    ),
    "narrow": (
        ["float a", "RW float b", "RW uint status"],
        "if ((b[i] = a[i]) > 65504) InterlockedMax(status[3], 0xFFFFFFFF - i);",
    ),
}
ADD, ACCUMULATE, LOOK_UP, NARROW = range(4)
BYTES = SizeOp("mul", ("n", 4))


@functools.cache
def _kernels():
    def declare(number, buffer):
        *writes, element, name = buffer.split()
        return f"[[vk::binding({number})]] {''.join(writes)}StructuredBuffer<{element}> {name};\n"

    sources = ["".join(map(declare, range(9), buffers)) + _HEAD + body + "}" for buffers, body in _KERNELS.values()]
    kernels, blobs = [], {}
    for name, source, module in zip(_KERNELS, sources, slang.compile_all(sources, (1, 3)), strict=True):
        code, text = np.frombuffer(module, np.uint8), np.frombuffer(source.encode(), np.uint8)
        blobs |= {blob_name(code): code, blob_name(text): text}
        kernels.append(Kernel(name, blob_name(code), blob_name(text), len(_KERNELS[name][0]), 1, 64))
    return tuple(kernels), blobs


def read(space, buffer=0, size=BYTES, offset=0):
    return Window(space, buffer, offset, size)


def write(space, buffer=0, size=BYTES, offset=0):
    return Window(space, buffer, offset, size, writes=True)


TWO_INPUTS = read(Space.INPUT, 0), read(Space.INPUT, 1)


def dispatch(kernel, *windows, n="n", barrier=False, **fields):
    groups = (SizeOp("min", (n, 64)), 1, 1)
    origins = (Origin(f"test.{list(_KERNELS)[kernel]}", "model.py:7"),)
    return Dispatch(kernel, windows, (n,), groups, barrier, origins=origins, **fields)


def method(name, dtypes, *stages, shape=("n",)):
    """The last value is the result, and those that no stage makes are the arguments."""
    made = {index for stage in stages for index in stage.outputs}
    inputs = tuple(index for index in range(len(dtypes)) if index not in made)
    values = tuple(HostValue("xyzw"[index], dtype, shape) for index, dtype in enumerate(dtypes))
    symbols = (Symbol("n", 0, None, 0, 0),) if "n" in shape else ()
    return Method(name, values, positional_tree(len(inputs)), inputs, LEAF, (len(dtypes) - 1,), stages, symbols)


def bundle(*methods):
    kernels, blobs = _kernels()
    table = TABLE.view(np.uint8)
    block = Block(table.size, (Placement(blob_name(table), 0),))
    plan = Plan(Target("by hand"), "fp32", kernels, (block,), (block,), methods)
    return Bundle((plan,), {**blobs, blob_name(table): table})


def with_plan(original, **changes):
    return Bundle((dataclasses.replace(original.plans[0], **changes),), original.blobs)


def twice_plus(*, barrier=True, flops=0):
    """(x + y) + x, through the arena."""
    x, y = TWO_INPUTS
    first = dispatch(ADD, x, y, write(Space.ARENA), flops=flops)
    second = dispatch(ADD, read(Space.ARENA), x, write(Space.OUTPUT), barrier=barrier, flops=flops)
    return method("forward", [DType.F32] * 3, Segment((0, 1), (2,), (BYTES,), (first, second)))


def steered():
    """`twice_plus` on both sides of a branch, one of which first has a loop of no turns."""
    plain = twice_plus()
    loop = While(0, (Segment((), (3,), (), ()),), 3, Origin("test.loop"))
    values = (*plain.values, HostValue("more", DType.I32, (), number=True))
    return dataclasses.replace(plain, values=values, stages=(If("n", (loop, *plain.stages), plain.stages),))


def looped(*loops):
    """x + y, in runs that start at the sum of the loops' starts."""
    starts, counts = zip(*map(loop_symbols, range(len(loops))), strict=True)
    start = SizeOp("add", (0, *starts))
    count = SizeOp("min", (counts[-1], SizeOp("add", ("n", SizeOp("mul", (-1, start))))))
    place = {"offset": SizeOp("mul", (start, 4)), "size": SizeOp("mul", (count, 4))}
    windows = read(Space.INPUT, 0, **place), read(Space.INPUT, 1, **place), write(Space.OUTPUT, **place)
    add = dispatch(ADD, *windows, n=count, loops=loops, guard=SizeOp("le", (1, "n")))
    return method("forward", [DType.F32] * 3, Segment((0, 1), (2,), (), (add,)))


def _look_up(n, size):
    windows = (read(Space.INPUT, size=size), read(Space.WEIGHTS, size=32), write(Space.OUTPUT, size=size))
    return dispatch(LOOK_UP, *windows, write(Space.STATUS, size=STATUS_BYTES), n=n)


_RANGE = (Check("The index {value} is outside a table of {bound}.", 8),)


def look_up():
    """TABLE[x], with a check on the device."""
    return method("look_up", [DType.I32, DType.F32], Segment((0,), (1,), (), (_look_up("n", BYTES),), _RANGE))


def accumulate(*, flops=0):
    """state += x; return state + x. The state starts as TABLE."""
    x = read(Space.INPUT, size=32)
    update = dispatch(ACCUMULATE, x, write(Space.STATE, size=32), n=8, flops=flops)
    show = dispatch(ADD, read(Space.STATE, size=32), x, write(Space.OUTPUT, size=32), n=8, barrier=True, flops=flops)
    return method("accumulate", [DType.F32] * 2, Segment((0,), (1,), (), (update, show)), shape=(8,))


def accumulate_then_look_up(*, segments):
    """state += x; return TABLE[y]. So its check comes after the state was written."""
    update = dispatch(ACCUMULATE, read(Space.INPUT, segments % 2, 32), write(Space.STATE, size=32), n=8)
    if segments == 1:
        stages = [Segment((1, 0), (2,), (), (update, _look_up(8, 32)), _RANGE, late_checks=True)]
    else:
        stages = [Segment((0,), (), (), (update,)), Segment((1,), (2,), (), (_look_up(8, 32),), _RANGE)]
    return method("both", [DType.F32, DType.I32, DType.F32], *stages, shape=(8,))


def overflowing():
    """x, through two segments, in which each of four elements is a site of its own."""
    layers = (Overflow(Origin("aten.mm.default", "model.py:3", name), (name, "head")) for name in "abc")
    sites = (Overflow(Origin("aten.exp.default"), ("aten.exp",)), *layers)
    copy = dispatch(NARROW, read(Space.INPUT), write(Space.OUTPUT), write(Space.STATUS, size=STATUS_BYTES))
    return method("forward", [DType.F32] * 3, *(Segment((n,), (n + 1,), (), (copy,), overflows=sites) for n in (0, 1)))


def on_host(op, result=DType.F32):
    """op(x)"""
    call = HostCall(Origin(op, "model.py:9"), "it was asked for", positional_tree(1), (0,), (1,))
    return method("on_host", [DType.F32, result], call)
