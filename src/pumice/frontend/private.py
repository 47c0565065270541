"""Every private name of PyTorch's that the compiler uses, as `private.is_fake(x)` and the like.

A name is looked up when it is first wanted, so a release that drops one breaks only what needs it, and says which.
"""

import pkgutil
from typing import Any

import torch

from pumice.errors import LoweringError

NAMES = {
    "DispatchKey": "torch._C:DispatchKey",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "PythonReferenceAnalysis": "torch.utils._sympy.reference:PythonReferenceAnalysis",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "decomposition_table": "torch._decomp:decomposition_table",
    "fake_implementations": "torch._subclasses.fake_impls:op_implementations_dict",
    "get_decompositions": "torch._decomp:get_decompositions",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "sympy_interp": "torch.utils._sympy.interp:sympy_interp",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise LoweringError(
            f"Pumice needs {NAMES[name].replace(':', '.')}, which PyTorch {torch.__version__} does not have. "
            "Install a release of PyTorch that Pumice's README lists, or a newer Pumice."
        ) from error
    return found


def schema(op: Any) -> Any:
    return op._schema


def forget_dispatch(op: Any) -> None:
    """Makes an operator look for its Python kernels again."""
    op._dispatch_cache.clear()


def version(tensor: torch.Tensor) -> int:
    """How often a tensor was changed in place."""
    return tensor._version


def base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def guards_code(program: torch.export.ExportedProgram) -> list[str]:
    """What export assumed of the inputs, as Python expressions. Unlike its symbolic guards, these are saved."""
    return program._guards_code
