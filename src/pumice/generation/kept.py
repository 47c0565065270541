"""Tensors that stay on the device from call to call, and whose shapes follow the sizes of each call.

Methods know one by its name, and see the start of its memory in whatever shape they give it. That memory grows at its
end. So a tensor whose first axis is the position keeps its contents as it gets longer.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pumice.ir import ops
from pumice.ir.graph import Loops, Role, Store, Tensor
from pumice.ir.index import Index, variables
from pumice.ir.scalar import Operand, Scalar
from pumice.lowering.core.builder import current, scatter
from pumice.lowering.core.value import Position, Value, stored, torch_dtype
from pumice.plan.dtypes import DType
from pumice.weights.recipes import filled


class Kept:
    """One of them, in the method that is being lowered. The first method to name it decides its dtype."""

    def __init__(self, name: str, shape: Sequence[Index], dtype: DType) -> None:
        builder = current()
        dtype = builder.states[name].dtype if name in builder.states else dtype
        tensor = next((x for x in builder.updates if x.grows and x.name == name), None)
        if tensor is None:
            tensor = Tensor(name, tuple(shape), dtype, Role.STATE, filled((1,), 0, torch_dtype(dtype)), grows=True)
            builder.states.setdefault(name, tensor)
            builder.updates[tensor] = stored(tensor)
        self._tensor, self._updates = tensor, builder.updates

    @property
    def value(self) -> Value:
        """With what this method has written so far."""
        return self._updates[self._tensor]

    def assign(self, value: Value) -> None:
        self._updates[self._tensor] = Value(self._tensor.shape, self._tensor.dtype, lambda at: self._stored(value[at]))

    def write(self, domain: Sequence[Index], element: Callable[[Position], tuple[Sequence[Index], Operand]]) -> None:
        """For each position of the domain, `element` says where to write what. Nothing is checked."""
        self.write_some(domain, lambda at: (*element(at), ops.TRUE))

    def write_some(
        self, domain: Sequence[Index], element: Callable[[Position], tuple[Sequence[Index], Operand, Scalar]]
    ) -> None:
        """`element` also says whether to."""

        def converted(at: Position) -> tuple[Sequence[Index], Scalar, Scalar]:
            place, value, wanted = element(at)
            return place, self._stored(value), wanted

        self._updates[self._tensor] = scatter(self.value, domain, converted)

    def _stored(self, value: Operand) -> Scalar:
        dtype = self._tensor.dtype
        narrows = isinstance(value, Scalar) and value.dtype is DType.F32 and dtype is DType.F16
        return ops.narrow(ops.scalar(value, DType.F32)) if narrows else ops.scalar(value, dtype)


def declared() -> list[Tensor]:
    """All that the methods so far have named, each as the first saw it."""
    return [x for x in current().states.values() if x.grows]


def written_out(shape: Sequence[Index], elements: Callable[[Position], Sequence[Scalar]]) -> list[Value]:
    """Some temporaries of one shape, which one dispatch works out, and those that read them do not."""
    builder, axes = current(), variables(shape)
    values, stores = elements(tuple(0 if axis.extent == 1 else axis for axis in axes)), []
    for number, value in enumerate(values):
        tensor = builder.temporary(shape, value.dtype)
        stores.append(Store(replace(tensor, name=f"{tensor.name}_{number}"), axes, value))
    builder.add(Loops, axes=axes, stores=tuple(stores), pinned=True)
    return [stored(store.tensor) for store in stores]
