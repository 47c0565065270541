"""Sizes that depend on data.

One with a bound stays on the device: kernels read it there, and the host only makes room. Any other is read back, and
what follows is recorded for its value. `passes/graph/extents.py` names the bounded ones that had better be read too.
"""

from pumice.ir import ops
from pumice.ir.graph import Count, HostForm, Loops, Role, Store, Tensor
from pumice.ir.index import INT32_MAX, Counted, Index, Symbol
from pumice.ir.index_ranges import hint, longest
from pumice.ir.scalar import Const, Scalar
from pumice.lowering.core import functions as fn
from pumice.lowering.core.builder import check, current
from pumice.lowering.core.control import read_size
from pumice.lowering.core.value import Value
from pumice.plan.dtypes import DType

_USUAL = 256  # To plan for, where nothing says more.
_MOST_USUAL = 4096  # A bound whose size is read is no sign of what that will be.


def single(value: Scalar) -> Value:
    return Value((), value.dtype, lambda _: value)


def measured(count: Scalar, most: Index) -> Index:
    """A number of elements as a size. It is sure to be from 0 to `most`."""
    return _size(ops.cast(count, DType.I32), 0, longest(most), most)


def measured_within(value: Scalar, low: int | None = 0, high: int | None = None) -> Index:
    """Any integer as a size. One that is outside the bounds, or past 32 bits, fails the call."""
    value, least = ops.cast(value, DType.I64), -INT32_MAX if low is None else max(low, -INT32_MAX)
    greatest = INT32_MAX if high is None else min(high, INT32_MAX)
    check(single(value), lambda n: n < least, f"the data gives a size of {{value}}, but the least is {least}")
    limit = "that 32-bit positions allow" if greatest == INT32_MAX else "that the model allows"
    check(single(value), lambda n: n > greatest, f"the data gives a size of {{value}}, past the {greatest} {limit}")
    bounded = least > -INT32_MAX and greatest < INT32_MAX
    # Kernels that come after a check still run if it fails.
    return _size(ops.cast(fn.clamp(value, least, greatest), DType.I32), least, greatest, greatest if bounded else None)


def _size(count: Scalar, low: int, high: int, most: Index | None) -> Index:
    if low == high or isinstance(count, Const):
        return count.value if isinstance(count, Const) else low
    builder = current()
    operator = builder.origin.op.split(".")[:2][-1].strip("_").replace("local_scalar_dense", "item")
    name = f"{operator}{len(builder.measured)}"
    usual, label = _USUAL if most is None else hint(most), f"the size from {builder.origin}"
    if most is None or name in builder.read or builder.is_nested:
        builder.measured.append(Symbol(name, low, high, min(max(min(usual, _MOST_USUAL), low), high)))
        return read_size(count, builder.measured[-1], label)
    tensor = Count(name, (1,), DType.I32, origin=builder.origin)
    builder.measured.append(size := Counted(name, low, high, min(max(usual, low), high), most, tensor))
    # The host learns it with the results, whose shapes it may be part of, and then tests the conditions on it.
    told = Tensor(label, (), DType.I32, Role.OUTPUT, host=HostForm(DType.I32, (), True, size))
    builder.add(Loops, axes=(), stores=(Store(tensor, (0,), count), Store(told, (), count)), pinned=True)
    return size
