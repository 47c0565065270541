"""Where in the user's model an operator came from."""

import os
import re

import torch
from torch import fx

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
    return Origin(operator_name(node.target), source, modules[-1] if modules else "")


def names_operator(choice: object, op: str) -> bool:
    """Whether a user's choice, such as torch.ops.aten.add, "aten.add.Tensor", "aten::add" or "add", means `op`."""
    spelled = operator_name(choice) if not isinstance(choice, str | torch._ops.OpOverloadPacket) else str(choice)
    spelled = spelled.replace("::", ".").removeprefix("torch.ops.")
    return any(f"{op}.".startswith(f"{name}.") for name in (spelled, f"aten.{spelled.rpartition('torch.')[2]}"))
