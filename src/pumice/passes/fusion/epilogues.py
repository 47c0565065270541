"""The second half of fusion: a pointwise node joins the kernel that made its input, as more stores of that kernel.

It may do so through any reshape and permutation. Its own axes are then worked out from the producer's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pumice.ir import ops
from pumice.ir.algebra import flatten, unflatten
from pumice.ir.bindings import fits_bindings
from pumice.ir.graph import Graph, Loops, Node, Tensor
from pumice.ir.index import Atom, Div, Index, Mod, Var, polynomial, product, terms, total
from pumice.ir.rewrite import Rewriter
from pumice.ir.scalar import Fold, Reduce, Scalar, walk
from pumice.plan.target import Target

_MOST_STEPS = 2500
_MOST_TEMPLATE_STEPS = 600  # A template repeats its epilogue for every element that a thread holds.


@dataclass(frozen=True)
class _Made:
    """A tensor that some kernel writes once at each of its positions."""

    value: Scalar
    position: Callable[[Sequence[Index]], Index]  # From an index of the tensor to that position, flattened.


@dataclass(eq=False)
class _Kernel:
    node: Node
    position: int  # In the order of running.
    depth: int  # The longest chain of kernels before it.
    read: bool = False  # Whether another kernel reads it, after which it cannot be moved.


def merge_epilogues(graph: Graph, target: Target) -> Graph:
    writer: dict[Tensor, _Kernel] = {}
    made: dict[Tensor, _Made] = {}
    kernels: list[_Kernel] = []
    for position, node in enumerate(graph.nodes):
        producers = sorted({writer[x] for x in node.reads if x in writer}, key=lambda x: -x.position)
        # The end of the longest chain is best, since the other producers can then run beside that chain.
        hosts = sorted((x for x in producers if x is producers[0] or not x.read), key=lambda x: -x.depth)
        kernel = next(
            (x for x in hosts if x.depth >= producers[0].depth and _join(node, x, writer, made, target)), None
        )
        if kernel is None:
            kernel = _Kernel(node, position, 0)
            kernels.append(kernel)
            for store in node.stores:
                if store.index == node.axes and store.guard is ops.TRUE and not store.base:
                    made[store.tensor] = _Made(store.value, partial(flatten, shape=store.tensor.shape))
        elif kernel is not producers[0]:
            kernel.position = position
        for other in producers:
            if other is not kernel:
                other.read, kernel.depth = True, max(kernel.depth, other.depth + 1)
        writer.update(dict.fromkeys(node.writes, kernel))
    return graph.with_nodes(kernel.node for kernel in sorted(kernels, key=lambda x: x.position))


def _join(
    node: Node, kernel: _Kernel, writer: dict[Tensor, _Kernel], made: dict[Tensor, _Made], target: Target
) -> bool:
    producer = kernel.node
    if not isinstance(node, Loops) or not node.is_definition:
        return False
    (store,) = node.stores
    shared = [load for load in node.loads if writer.get(load.tensor) is kernel]
    extents = [axis.extent for axis in producer.axes]
    if any(load.tensor not in made for load in shared) or product(extents) != store.tensor.numel:
        return False
    if any(isinstance(step, Reduce | Fold) for step in walk(store.value)):
        return False
    position, *others = {made[load.tensor].position(load.index) for load in shared}
    axes = None if others else invert(position, node.axes, producer.position)
    if axes is None:
        return False
    moved = store.rewritten(Rewriter(axes | {load: made[load.tensor].value for load in shared}))
    origins = tuple(dict.fromkeys(producer.origins + node.origins))
    joined = producer.replace(stores=(*producer.stores, moved), origins=origins)
    steps = sum(1 for _ in walk(*(x.value for x in joined.stores)))
    if steps > (_MOST_TEMPLATE_STEPS if producer.operands else _MOST_STEPS) or not fits_bindings(joined, target):
        return False
    kernel.node = joined
    made[store.tensor] = _Made(moved.value, lambda at: Rewriter(dict(zip(node.axes, at, strict=True))).index(position))
    return True


@dataclass(frozen=True)
class _Digit:
    """axis // unit % extent"""

    axis: Var
    unit: Index
    extent: Index


def invert(position: Index, axes: Sequence[Var], value: Index) -> dict[Var | Scalar, Index | Scalar] | None:
    """The axes at which `position` equals `value`, if it is a number written with each of their digits once."""
    scales: dict[Atom, Index] = {}
    for atoms, coefficient in terms(position):
        varying = [atom for atom in atoms if not atom.is_size]
        if len(varying) != 1:
            return None
        scales[varying[0]] = scales.get(varying[0], 0) + polynomial({atoms[:-1]: coefficient})
    by_scale = {scale: _digit(atom) for atom, scale in scales.items()}
    digits: list[_Digit] = []
    scale: Index = 1
    while (digit := by_scale.pop(scale, None)) is not None:
        digits.insert(0, digit)
        scale *= digit.extent
    if len(digits) != len(scales) or not all(_tiles(axis, digits) for axis in axes):
        return None
    values = unflatten(value, [digit.extent for digit in digits])
    rewrite = Rewriter()
    return {
        axis: rewrite.index(
            total(x * digit.unit for x, digit in zip(values, digits, strict=True) if digit.axis is axis)
        )
        for axis in axes
    }


def _digit(atom: Index) -> _Digit | None:
    match atom:
        case Var():
            return _Digit(atom, 1, atom.extent)
        case Div(left=Var() as axis, right=unit) if axis.extent % unit == 0:
            return _Digit(axis, unit, axis.extent // unit)
        case Mod(left=inner, right=extent) if whole := _digit(inner):
            return _Digit(whole.axis, whole.unit, extent) if whole.extent % extent == 0 else None
    return None


def _tiles(axis: Var, digits: Sequence[_Digit]) -> bool:
    own = [digit for digit in digits if digit.axis is axis]
    by_unit = {digit.unit: digit for digit in own}
    unit: Index = 1
    for _ in own:
        if unit not in by_unit:
            return False
        unit *= by_unit.pop(unit).extent
    return unit == axis.extent
