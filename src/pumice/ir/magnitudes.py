"""Estimates how large a graph's values are, to within a few powers of two, from its constants alone.

An estimate only chooses where halves are not even tried. Whatever does become a half is still tested as it runs.
"""

import math

from pumice.ir.chained import ChainedProduct
from pumice.ir.contents import LARGEST_HALF, size_of
from pumice.ir.graph import RESULT, Attention, Graph, MatMul, Node, Role, Tensor
from pumice.ir.index import is_size
from pumice.ir.index_ranges import typical
from pumice.ir.scalar import Apply, Const, IndexValue, Load, Reduce, Scalar
from pumice.ir.scalar_bounds import as_extremum, bounds
from pumice.plan.dtypes import DType

WIDE = 1e20
"""Stands for values that may be of any size."""

HUGE = 1e8
"""An estimate this large comes from WIDE or from a mask, and not from the ordinary growth of activations."""

PACKED_LEVEL = 8.0
"""The size of a quantized weight before it is scaled."""

_FARTHEST = 1e100
_INTEGERS = {DType.I8: 64.0, DType.U8: 64.0, DType.I16: 4096.0, DType.U32: 2.0**24}


class Magnitudes:
    """`given` is that of inputs and state. Nodes are entered in their order."""

    def __init__(self, given: float = 1.0) -> None:
        self._given = given
        self._tensors: dict[Tensor, float] = {}

    def __getitem__(self, tensor: Tensor) -> float:
        if tensor.role is Role.CONSTANT and tensor.dtype.is_float:
            return size_of(tensor)
        return self._tensors.get(tensor, self._given) if tensor.dtype.is_float else _INTEGERS.get(tensor.dtype, 1.0)

    def enter(self, node: Node, result: float = 1.0) -> None:
        """`result` is that of a template."""
        for store in node.stores:
            kept = self._tensors.get(store.base, 0.0) if store.base else 0.0
            self._tensors[store.tensor] = max(self.of(store.value, result), kept)

    def of(self, value: Scalar, result: float = 1.0) -> float:
        found: dict[Scalar, float] = {}
        for step, (low, high) in bounds(value).items():
            limit = max(-low, high)
            # A sigmoid is about one however large its argument is, though its denominator is not.
            squashed = isinstance(step, Apply) and step.op in ("div", "fast_div") and limit <= LARGEST_HALF
            estimate = result if step is RESULT else limit if squashed else self._of_step(step, found)
            found[step] = min(estimate, limit, _FARTHEST)
        return found[value]

    def _of_step(self, step: Scalar, found: dict[Scalar, float]) -> float:
        match step:
            case Const():
                return abs(step.value) if math.isfinite(step.value) else 0.0
            case Load():
                return self[step.tensor]
            case IndexValue():
                return abs(typical(step.index)) if is_size(step.index) else 1.0
            case Reduce(kind="add"):
                return found[step.body] * typical(step.var.extent)
            case Apply(dtype=dtype) if dtype.is_float:
                return _of_operation(step, found)
            case Reduce(kind="min" | "max"):
                return found[step.body]
        return _INTEGERS.get(step.dtype, 1.0)


def _of_operation(step: Apply, found: dict[Scalar, float]) -> float:
    op, arguments = as_extremum(step)
    sizes = [found[x] for x in arguments]
    match op, arguments:
        case "level", _:
            return PACKED_LEVEL
        case ("min" | "max", [limited, Const() as limit] | [Const() as limit, limited]):
            raises = (limit.value > 0) == (op == "max")
            return max(sizes) if raises else found[limited]
        case ("pow", [_, Const() as power]) if sizes[0]:
            return math.exp(min(power.value * math.log(sizes[0]), math.log(_FARTHEST)))
    match op, sizes:
        case "select", [_, a, b]:
            return max(a, b)
        case "mul", [a, b]:
            return a * b
        case "mad", [a, b, c]:
            return max(a * b, c)
        case "div" | "fast_div", [a, b]:
            return a / b if b else 1.0
        case "sqrt", [x]:
            return math.sqrt(x)
        case "rsqrt", [x]:
            return 1 / math.sqrt(x) if x else 1.0
        case "exp" | "fast_exp" | "pow", [x, *_]:
            return max(x, 1.0)
        case "log" | "log2" | "log10" | "cos" | "normal_cdf" | "atan2" | "bitcast", _:
            return 1.0
    return max(sizes)


def bounded_results(graph: Graph) -> set[Tensor]:
    """What is of an ordinary size however large the inputs and products are, as the result of a norm is."""
    magnitudes = Magnitudes(WIDE)
    for node in graph.nodes:
        magnitudes.enter(node, WIDE if isinstance(node, MatMul | Attention | ChainedProduct) else 1.0)
    return {x for x in graph.writer if magnitudes[x] < HUGE}
