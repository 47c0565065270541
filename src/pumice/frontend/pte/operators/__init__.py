"""What each operator in a .pte file means in ATen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pumice.errors import LoweringError
from pumice.frontend.pte.operators import aten, fused, quantized  # noqa: F401  (they fill the table)
from pumice.frontend.pte.operators.registry import MEANINGS

# The compiler checks sizes against their bounds and indices against their ranges, which is all these assert.
_ASSERTIONS = ("aten._assert_scalar", "aten._assert_tensor_metadata", "aten.sym_constrain_range_for_size")


@dataclass(frozen=True)
class Operator:
    compute: Callable[[Sequence[Any], torch.dtype], Any]
    """Takes the arguments and the first result's dtype. Gives the results, then the new values of ``mutates``."""
    mutates: tuple[int, ...] = ()
    is_cast: bool = False


def qualified(name: str) -> tuple[str, str]:
    """Split a name into the operator and its overload. A blob leaves out the namespace of those it has not wrapped."""
    *operator, overload = name.split(".")
    if not operator:
        return f"executorch_prim.{overload}", "Scalar"
    if len(operator) == 1:
        known = (f"{namespace}.{operator[0]}" for namespace in ("llama", "et_vk"))
        return next((name for name in known if name in MEANINGS), f"aten.{operator[0]}"), overload
    return ".".join(operator), overload


def is_assertion(name: str) -> bool:
    return qualified(name)[0] in _ASSERTIONS


def resolve(name: str) -> Operator:
    operator, overload = qualified(name)
    if meaning := MEANINGS.get(operator):
        return Operator(lambda arguments, _: meaning.function(*arguments), meaning.mutates, operator in aten.CASTS)
    if operator.startswith("aten.") and (found := aten.find(operator.removeprefix("aten."), overload)):
        return Operator(found, (0,) if found.in_place else ())
    raise LoweringError(
        f"Pumice does not know the operator {name!r}. If it is a custom operator, export the model without it; "
        "or compile the model itself with pumice.compile(model, example_inputs)."
    )
