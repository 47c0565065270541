"""Where in the user's model an operator came from."""

import os
import re
import warnings
from collections.abc import Iterable

import torch
from torch import fx
from torch.export import ExportedProgram

from pumice.errors import LoweringError, PumiceWarning
from pumice.options import Options
from pumice.plan.model import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


def operator_name(target: object) -> str:
    if isinstance(target, torch._ops.OpOverload):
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


def _spellings(choice: object) -> tuple[str, str]:
    spelled = str(choice) if isinstance(choice, str | torch._ops.OpOverloadPacket) else operator_name(choice)
    spelled = spelled.replace("::", ".").removeprefix("torch.ops.")
    return spelled, f"aten.{spelled.rpartition('.')[2] if spelled.startswith('torch.') else spelled}"


def names_operator(choice: object, op: str) -> bool:
    """Whether a user's choice, such as torch.ops.aten.add, "aten.add.Tensor", "aten::add" or "add", means `op`."""
    return any(f"{op}.".startswith(f"{name}.") for name in _spellings(choice))


def names_origin(choice: object, origin: Origin) -> bool:
    """As `names_operator`, or the choice is the name of a module that the operator is in."""
    return (isinstance(choice, str) and f".{choice}." in f".{origin.module}.") or names_operator(choice, origin.op)


def check_choices(programs: Iterable[ExportedProgram], options: Options) -> None:
    """A misspelt name would otherwise do nothing, and say nothing."""
    for choice in options.host_ops:
        if not _is_operator(choice):
            raise LoweringError(f'host_ops names {choice!r}, which is no operator. Write it as "aten.gelu", say.')
    modules = [choice for choice in options.keep_fp32 if not _is_operator(choice)]
    origins = {origin_of(node) for program in programs for node in program.graph.nodes} if modules else set()
    for choice in modules:
        if not any(names_origin(choice, origin) for origin in origins):
            message = f"keep_fp32 names {choice!r}, which is neither an operator nor a module that this model runs."
            warnings.warn(message, PumiceWarning, stacklevel=3)


def _is_operator(choice: object) -> bool:
    for name in _spellings(choice):
        found: object = torch.ops
        for part in name.split("."):
            found = getattr(found, part, None) if part.isidentifier() else None
        if isinstance(found, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return True
    return False
