"""`pumice.register`: checks what it is given, and keeps it as rules for tracing."""

import linecache
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.aten.custom import RULES, Rule
from pumice.ir.handwritten import Code
from pumice.lowering.ops.user_kernels import UserKernel, traced_as

_WORKGROUP = 128
_OWN_NAMES = {"thread_id", "thread_count", "local_id", "group_id", "group_count", "WORKGROUP"}


def register(op: object, decomposition: Any, slang: Any, settings: Mapping[str, Any]) -> None:
    """`settings` are those of a kernel, each None unless it was given."""
    caller = sys._getframe(2)
    file, line = caller.f_code.co_filename, caller.f_lineno
    place = f"{os.path.basename(file)}:{line}"
    overloads = _overloads(op)
    if (decomposition is None) == (slang is None):
        raise LoweringError(f"To register {op}, give either decomposition= or slang=.")
    if slang is not None:
        texts = [_located(x, file, line) for x in (slang, settings["header"] or "")]
        names = {x: f"the kernel for {x} that was registered at {place}" for x in overloads}
        rules = [Rule(x, _kernel(x, name, *texts, **settings), name) for x, name in names.items()]
    elif given := [name for name, value in settings.items() if value is not None]:
        raise LoweringError(f"{given[0]}= goes with slang=, and means nothing for a decomposition.")
    elif not callable(decomposition):
        raise LoweringError(f"The decomposition of {op} is a {type(decomposition).__name__}. Give a function.")
    else:
        rules = [Rule(x, decomposition, f"the decomposition of {x} that was registered at {place}") for x in overloads]
    RULES.update({rule.op: rule for rule in rules})
    if "pumice.frontend.dynamo" in sys.modules:  # Dynamo keeps what it has compiled, and has no guard for this.
        torch.compiler.reset()


def _overloads(op: object) -> list[Any]:
    """A packet stands for its overloads that change nothing, if it has any, and never for TorchScript's own."""
    if isinstance(op, private.CustomOpDef):
        return [private.operator_of(op)]
    if isinstance(op, private.OpOverload):
        return [op]
    if not isinstance(op, private.OpOverloadPacket):
        raise LoweringError(
            f"Cannot register {op!r}, which is no operator. Give one such as torch.ops.my.op, or a function that "
            "torch.library.custom_op has decorated. Other functions are traced, and need no registering."
        )
    overloads = [x for name in op.overloads() if private.has_kernel((x := getattr(op, name)).name())]
    return [x for x in overloads if not private.schema(x).is_mutable] or overloads


def _located(source: object, file: str, line: int) -> str:
    """The text, after a directive by which Slang's errors name the user's own file and line."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and re.fullmatch(r"[^\n;]*\.slang", source)):
        try:
            return f'#line 1 "{os.path.basename(source)}"\n{Path(source).read_text(encoding="utf-8")}'
        except (OSError, UnicodeError) as error:
            raise LoweringError(f"Cannot read the kernel in {source}: {error}.") from None
    if not isinstance(source, str):
        raise LoweringError(f"Slang is given as text or as a path, and not as a {type(source).__name__}.")
    if not source.strip():
        return ""
    text, name = "".join(linecache.getlines(file)), os.path.basename(file)
    starts = [text.count("\n", 0, found.start()) + 1 for found in re.finditer(re.escape(source), text)]
    if not starts:  # It was put together at run time.
        return f'#line 1 "the text given at {name}:{line}"\n{source}'
    return f'#line {min(starts, key=lambda start: abs(start - line))} "{name}"\n{source}'


def _kernel(op: Any, name: str, body: str, declarations: str, /, **settings: Any) -> Callable[..., Any]:
    threads, groups, initial = settings["threads"], settings["groups"], settings["initial"]
    workgroup = _WORKGROUP if settings["workgroup"] is None else settings["workgroup"]
    count = threads if groups is None else groups
    faults = {
        "is empty": not body,
        "has both threads= and groups=. Give one": threads is not None and groups is not None,
        f"has {count!r} for its threads or groups. Give an integer, or a function of the operator's arguments": not (
            count is None or callable(count) or (isinstance(count, int) and count >= 0)
        ),
        f"has workgroup={workgroup!r}. Give a positive integer": not isinstance(workgroup, int) or workgroup < 1,
        f"has initial={initial!r}. Give a number": not isinstance(initial, int | float | None),
        "has a barrier, which every thread of a workgroup must reach. Say how many workgroups there are with groups=": (
            groups is None and "GroupSync" in body + declarations
        ),
        "includes another file, whose changes the cache would not see. Give that as header=": bool(
            re.search(r"^\s*(#\s*include|__include|import)\b", f"{body}\n{declarations}", re.M)
        ),
        "has an entry point. Give only the statements of its body: Pumice writes the bindings and main": bool(
            re.search(r"\[\s*(numthreads|shader)\b|\[\[vk::", body + declarations)
        ),
    }
    if fault := next(filter(faults.get, faults), None):
        raise LoweringError(f"{name} {fault}.")
    code = Code(private.schema(op).name.rpartition(":")[2], body, declarations, workgroup, name)
    return traced_as(UserKernel(op, code, _outputs(op, name, settings["outputs"]), groups is not None, initial), count)


def _outputs(op: Any, name: str, given: Any) -> tuple[str, ...]:
    schema = private.schema(op)
    if any(str(x.type) != "Tensor" or (x.alias_info and not x.alias_info.is_write) for x in schema.returns):
        raise LoweringError(f"{name} can give only new tensors, each by itself, but the operator is {schema}.")
    fresh = [x for x in schema.returns if not x.alias_info]
    usual = [x.name or ("out" if len(fresh) == 1 else f"out{number}") for number, x in enumerate(fresh)]
    names = tuple(usual if given is None else [given] if isinstance(given, str) else given)
    if len(names) != len(fresh) or not all(isinstance(x, str) and x.isidentifier() for x in names):
        raise LoweringError(f"{name} needs {len(fresh)} names in outputs=, and not {given!r}.")
    taken = [*names, *(x.name for x in schema.arguments), *_OWN_NAMES]
    if twice := next((x for x in taken if taken.count(x) > 1), None):
        raise LoweringError(f"{name} would have two things named {twice}. Rename the argument, or use outputs=.")
    if not fresh and not schema.is_mutable:
        raise LoweringError(f"{name} could have no effect, since the operator neither gives nor changes a tensor.")
    return names
