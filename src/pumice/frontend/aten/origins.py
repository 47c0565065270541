"""Where in the user's model an operator came from."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.traceback import NodeSource

from pumice.errors import LoweringError, PumiceWarning
from pumice.frontend import private
from pumice.options import Options
from pumice.plan.model import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep

# Of what autocast leaves in float32, on CUDA or on the CPU, these come to products.
_NEVER_AUTOCAST = re.compile(
    r"\b(cdist|_euclidean_dist|tensordot|bilinear|v?dot|linalg_(?!matmul|multi_dot|vecdot)\w+)\b"
)


def operator_name(target: object) -> str:
    if isinstance(target, private.OpOverload):
        return str(target)
    module = getattr(target, "__module__", None) or ""
    return f"{module.lstrip('_')}.{getattr(target, '__name__', target)}"


def origin_of(node: fx.Node) -> Origin:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith((_PYTORCH, "<eval_with_key>"))] or frames
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    source = f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""
    mutating = operator_name(node.target).startswith("torch.ops.higher_order.auto_functionalized")
    return Origin(operator_name(node.args[0] if mutating else node.target), source, modules[-1] if modules else "")


def spelled(choice: object) -> str:
    """A module or an operator that a user has named, as text that means the same."""
    return str(choice) if isinstance(choice, str | private.OpOverloadPacket) else operator_name(choice)


def _spellings(choice: object) -> tuple[str, str]:
    name = spelled(choice).replace("::", ".").removeprefix("torch.ops.")
    return name, f"aten.{name.rpartition('.')[2] if name.startswith('torch.') else name}"


def names_operator(choice: object, op: str) -> bool:
    """Whether a user's choice, such as torch.ops.aten.add, "aten.add.Tensor", "aten::add" or "add", means `op`."""
    return any(f"{op}.".startswith(f"{name}.") for name in _spellings(choice))


def names_origin(choice: object, origin: Origin) -> bool:
    """As `names_operator`, or the choice is the name of a module that the operator is in."""
    return (isinstance(choice, str) and f".{choice}." in f".{origin.module}.") or names_operator(choice, origin.op)


def stays_fp32(node: fx.Node, choices: Iterable[object]) -> bool:
    """Whether `keep_fp32` names the operator, or autocast would leave what the model called there as it is."""
    origin, result = origin_of(node), node.meta.get("val")
    called = (origin.op, str(node.meta.get("original_aten")), *traced_from(node.meta.get("from_node") or ()))
    dtype = result.dtype if isinstance(result, torch.Tensor) else torch.bool
    # Inside `torch.autocast`, a product is still float32 only where the model has turned it off.
    in_region = "wrap_with_autocast" in called or "within_autocast" in node.meta.get("custom", {})
    left_alone = dtype.is_complex or (in_region and dtype is torch.float32) or any(map(_NEVER_AUTOCAST.search, called))
    return left_alone or any(names_origin(choice, origin) for choice in choices)


def traced_from(sources: Iterable[NodeSource]) -> Iterator[str]:
    for source in sources:
        yield source.target
        yield from traced_from(source.from_node)


def check_choices(programs: Iterable[ExportedProgram | fx.GraphModule], options: Options) -> None:
    """A misspelt name would otherwise do nothing, and say nothing."""
    for choice in options.host_ops:
        if not _is_operator(choice):
            raise LoweringError(f'host_ops names {choice!r}, which is no operator. Write it as "aten.gelu", say.')
    modules = [choice for choice in options.keep_fp32 if not _is_operator(choice)]
    origins = {origin_of(node) for program in programs for node in program.graph.nodes} if modules else set()
    for choice in modules:
        if not any(names_origin(choice, origin) for origin in origins):
            message = f"keep_fp32 names {choice!r}, which is neither an operator nor a module that this model runs."
            warnings.warn(message, PumiceWarning, stacklevel=4)


def _is_operator(choice: object) -> bool:
    for name in _spellings(choice):
        found: object = torch.ops
        for part in name.split("."):
            found = getattr(found, part, None) if part.isidentifier() else None
        if isinstance(found, private.OpOverload | private.OpOverloadPacket):
            return True
    return False
