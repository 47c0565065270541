"""Pumice has no backward pass. A gradient that would go through a program is an error, and is never left out."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NoReturn, Self

import torch

from pumice.errors import PumiceError
from pumice.frontend import private
from pumice.frontend.dynamo.source import Source


class Gradients:
    """Gives a history to all that has one in eager mode, so that only an actual backward pass fails."""

    def __init__(self, source: Source, mutated: Collection[int]) -> None:
        tensors = {at: x for at, x in enumerate(source.results) if isinstance(x, torch.Tensor)}
        self._results = {at: x for at, x in tensors.items() if not any(x is y for y in source.inputs)}
        self._sources = [at for at, x in enumerate(source.examples) if getattr(x, "requires_grad", False)]
        self._written = [at for at in mutated if _whole(source.inputs[at]).grad_fn]
        self._derived = [at for at, x in self._results.items() if x.grad_fn]
        views = [at for at, x in self._results.items() if self._sources and source.shares_memory(x)]
        self._detached = [at for at in views if at not in self._derived]
        # The host's views have the right gradient, unless the model gave them one of its own or cut it off.
        self._views_are_exact = not any(
            isinstance(node.target, private.HigherOrderOperator) or node.target is private.set_grad_enabled
            for node in source.module.graph.nodes
        )

    def if_inputs_overlap(self) -> Self:
        """What is written to one argument may then reach any result through another, unknown to Dynamo."""
        wary = copy.copy(self)
        if self._written:
            wary._derived = [at for at, x in self._results.items() if x.is_floating_point() or x.is_complex()]
            wary._detached = []
        return wary

    def refuse(self, arguments: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        if not (self._written or self._derived or self._detached):
            return results
        results = list(results)
        # One step leads to every source, or a pass that asks for only some gradients would leave it out.
        sources = [arguments[at] for at in self._sources]
        with torch.enable_grad():
            for at in self._written:
                sources = [_refused(arguments[at], *sources)]
            for at in self._derived:
                if not results[at].requires_grad:
                    sources = [_refused(_whole(results[at]), *sources)]
                elif not self._views_are_exact:
                    results[at] = results[at].view_as(results[at])
                    results[at].register_hook(_fail)
        for at in self._detached:
            results[at] = results[at].detach() if results[at].requires_grad else results[at]
        return results


def refuse_tangents(arguments: Sequence[Any]) -> None:
    """Dynamo does not notice forward-mode differentiation."""
    if private.in_dual_level():
        for x in arguments:
            if isinstance(x, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
                _fail()


def _whole(x: torch.Tensor) -> torch.Tensor:
    return x if (base := private.base(x)) is None else base


def _fail(*_: Any) -> NoReturn:
    raise PumiceError(
        "Pumice runs inference only, so its results have no gradients. Train with another backend, or call "
        ".detach() on the result if the gradient need not pass through the compiled model."
    )


class _Refusal(torch.autograd.Function):
    """Becomes the history of a tensor, and so of all its views."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        _fail()


_refused: Any = _Refusal.apply
