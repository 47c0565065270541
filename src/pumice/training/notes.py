"""Watches each operator while a step is traced, to say on its nodes what PyTorch's tracer does not."""

import os
import sys
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.constants.folding import DRAW

_PUMICE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, _PUMICE, "<")


class Notes(private.TorchDispatchMode):  # type: ignore[misc]
    """A node gets the user's line and module. One of the backward pass gets those of the operator that it undoes."""

    supports_higher_order_operators = True

    def __init__(self, graph: fx.Graph, modules: Mapping[int, str], trained: Mapping[int, str]) -> None:
        """Modules and the real parameters are known by their ids."""
        super().__init__()
        self._graph, self._modules, self._trained = graph, modules, trained
        self._by_derivative: dict[int, dict[str, Any]] = {}
        self.has_loss = False
        self.checkpoints = False  # Whether the model runs parts of itself again for the backward pass.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else Dynamo would give up on `torch.cond` for the rest of the process."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        derivative, differentiable = private.running_derivative(), torch.is_grad_enabled()
        if derivative is not None and differentiable and not self.has_loss:
            raise LoweringError(
                "the loss is made from a gradient, so training needs a second derivative, which Pumice does not take. "
                "Detach that gradient, or train this model with PyTorch."
            )
        self.checkpoints |= derivative is not None and differentiable
        self._refuse_real_parameters(args)
        if derivative is None or differentiable:
            notes = self._whereabouts()
            self._by_derivative.setdefault(private.next_derivative() - 1, notes)
        else:
            notes = self._by_derivative.get(derivative, {})
            notes = notes | {"custom": {**notes.get("custom", {}), "backward": True}}
        last = next(iter(reversed(self._graph.nodes)))
        result = op(*args, **kwargs or {})
        while (last := last.next).op != "root":
            last.meta.update(notes)
            if torch.Tag.nondeterministic_seeded in getattr(last.target, "tags", ()):
                last.meta[DRAW] = _ticket()
        return result

    def _refuse_real_parameters(self, args: Any) -> None:
        for x in pytree.tree_leaves(args):
            if id(x) in self._trained:
                raise LoweringError(
                    f"the loss reaches {self._trained[id(x)]} by a way that cannot be traced, such as a tuple or a "
                    "hook's closure. Read it from the model that loss_function is given."
                )

    def _whereabouts(self) -> dict[str, Any]:
        notes: dict[str, Any] = {"custom": {"within_autocast": True}} if _is_in_autocast() else {}
        frame: FrameType | None = sys._getframe(2)
        while frame and "nn_module_stack" not in notes:
            code = frame.f_code
            if "stack_trace" not in notes and not code.co_filename.startswith(_LIBRARIES):
                notes["stack_trace"] = f'File "{code.co_filename}", line {frame.f_lineno}'
            if code.co_name == "forward" and (name := self._modules.get(id(frame.f_locals.get("self")))):
                notes["nn_module_stack"] = {name: (name, "")}
            frame = frame.f_back
        return notes


def line_of(error: BaseException) -> str:
    """The user's last, or else PyTorch's in a module."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if not x.filename.startswith(_LIBRARIES) or x.name == "forward"] or frames
    return f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}"


def _is_in_autocast() -> bool:
    """Also where the model has turned it off, as around a rotary embedding."""
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return depth > 1


def _ticket() -> int:
    """A real draw. Checkpointing puts the generator back to draw the same numbers again, and so gets the same one."""
    with private.disable_current_modes():
        return int(torch.randint(1 << 62, (), device="cpu"))
