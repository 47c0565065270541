"""Looking back at the nodes that made a value, for the few lowerings that can then do much less work."""

from pumice.ir import ops
from pumice.ir.graph import Loops, Role, Tensor
from pumice.ir.index import Var, free
from pumice.ir.rewrite import substitute
from pumice.ir.scalar import Apply, Load, Scalar
from pumice.lowering.core.builder import current
from pumice.lowering.core.value import Value
from pumice.plan.dtypes import DType
from pumice.weights.questions import Values, question


def writer(tensor: Tensor) -> Loops | None:
    """The loops that write a tensor and nothing else, if that is how it is made."""
    if tensor.role is not Role.TEMPORARY:
        return None
    node = next((node for node in reversed(current().nodes) if tensor in node.writes), None)
    return node if isinstance(node, Loops) and len(node.stores) == 1 else None


def definition(load: Load) -> Scalar | None:
    """The expression that a load stands for."""
    node = writer(load.tensor)
    if node is None or not node.is_definition:
        return None
    return substitute(node.stores[0].value, dict(zip(node.axes, load.index, strict=True)))


def counts_up(indices: Value) -> bool:
    """Whether a vector is sure to be `start + arange(n)`, whatever the start."""
    var = Var(indices.numel)

    def counts(value: Scalar | None) -> bool:
        if value is None or value.dtype not in (DType.I32, DType.I64):
            return False
        if (index := ops.as_index(value)) is not None:
            return var not in free(index - var)
        if isinstance(value, Load):
            return _is_run(value, var) if value.tensor.role is Role.CONSTANT else counts(definition(value))
        if not isinstance(value, Apply) or value.op not in ("add", "cast"):
            return False
        varying = [operand for operand in value.operands if var in operand.free]
        return len(varying) == 1 and counts(varying[0])

    return counts(indices[var,])


def _is_run(load: Load, var: Var) -> bool:
    data = load.tensor.data
    return data is not None and len(data.shape) == 1 and var not in free(load.index[0] - var) and _is_rising(data)


@question(safe=(False,))
def _is_rising(values: Values) -> bool:
    return bool((values.whole().diff() == 1).all())
