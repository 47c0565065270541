"""The history of results that come from a program for inference.

Such a program saves nothing, and a model is often called with gradients on that nobody goes on to ask for. If somebody
does, the call is made again for training. Where that cannot be, the backward pass is an error, and is never left out.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from pumice.errors import PumiceError
from pumice.frontend import private
from pumice.frontend.dynamo.source import Source, whole_of

Again = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def repeatable(
    results: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], others: Sequence[torch.Tensor], again: Again
) -> Sequence[torch.Tensor]:
    """The results, with a history. Its backward pass has `again` make them from aliases of the sources.

    PyTorch objects then if one of those, or of the `others`, has been changed in place.
    """
    with torch.enable_grad():
        linked: Sequence[torch.Tensor] = _Repeat.apply(again, results, others, *sources)  # type: ignore[no-untyped-call]
    return linked


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, again: Again, results: Any, others: Any, *sources: torch.Tensor) -> Any:
        context.again, context.are_parameters = again, [isinstance(x, nn.Parameter) for x in sources]
        context.save_for_backward(*sources, *others)
        context.set_materialize_grads(False)
        return tuple(x.detach() for x in results)  # A view could not be changed in place afterwards.

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        refuse_second_derivative()
        # The pass ends at these. It would otherwise call the sources' hooks, and go on into whatever made them.
        sources = zip(context.saved_tensors, context.are_parameters, strict=False)
        aliases = [nn.Parameter(x.detach()) if is_one else x.detach().requires_grad_() for x, is_one in sources]
        with torch.enable_grad():
            pairs = zip(context.again(aliases), gradients, strict=True)
        reached = [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]
        if not reached:
            return (None,) * (3 + len(aliases))
        outputs, given = zip(*reached, strict=True)
        return None, None, None, *torch.autograd.grad(outputs, aliases, given, allow_unused=True)


class Histories:
    """Which of a graph's results, and of the arguments that it changes, have a history in eager mode."""

    def __init__(self, source: Source, mutated: Collection[int]) -> None:
        tensors = {at: x for at, x in enumerate(source.results) if isinstance(x, torch.Tensor)}
        self._results = {at: x for at, x in tensors.items() if not any(x is y for y in source.inputs)}
        self.sources = [at for at, x in enumerate(source.examples) if getattr(x, "requires_grad", False)]
        self.written = [at for at in mutated if whole_of(source.inputs[at]).grad_fn]
        self.derived = [at for at, x in self._results.items() if x.grad_fn]
        self._views = [at for at, x in self._results.items() if self.sources and source.shares_memory(x)]
        self.are_apart = not set(self._views).intersection(self.derived)

    def detach(self, results: Sequence[Any]) -> list[Any]:
        """The host makes views with their history, which the model may have cut off."""
        cut = [at for at in self._views if at not in self.derived and results[at].requires_grad]
        return [x.detach() if at in cut else x for at, x in enumerate(results)] if cut else list(results)

    def refuse(self, arguments: Sequence[Any], results: Sequence[Any], reason: str, *, overlap: bool) -> list[Any]:
        """If arguments `overlap`, what is written to one may reach any result through another, unknown to Dynamo."""
        derived = self.derived
        if overlap and self.written:
            derived = [at for at, x in self._results.items() if x.is_floating_point() or x.is_complex()]
        results = list(results) if derived is not self.derived else self.detach(results)
        # One step leads to every source, or a pass that asks for only some gradients would leave it out.
        sources = [arguments[at] for at in self.sources]
        with torch.enable_grad():
            for at in self.written:
                sources = [_refused(reason, arguments[at], *sources)]
            for at in derived:
                if results[at].requires_grad:
                    results[at] = results[at].view_as(results[at])
                    results[at].register_hook(lambda _: _fail(reason))
                else:
                    sources = [_refused(reason, whole_of(results[at]), *sources)]
        return results


def refuse_tangents(arguments: Sequence[Any]) -> None:
    """Dynamo does not notice forward-mode differentiation."""
    if private.in_dual_level():
        for x in arguments:
            if isinstance(x, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
                raise PumiceError("Pumice has no forward-mode differentiation. Use backward(), or another backend.")


def refuse_second_derivative() -> None:
    """Within a backward pass, gradients are on only if it is itself to be differentiated."""
    if torch.is_grad_enabled():
        raise PumiceError(
            "Pumice gives no second derivative, so a backward pass through a compiled model cannot have "
            "create_graph=True. For a gradient penalty or the like, call the model as it was before it was compiled."
        )


def _fail(reason: str) -> NoReturn:
    raise PumiceError(
        f"No gradient can pass through this compiled model. {reason} Call .detach() on its result if none need pass."
    )


class _Refusal(torch.autograd.Function):
    """Becomes the history of a tensor, and so of all its views."""

    @staticmethod
    def forward(context: Any, reason: str, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        context.reason = reason
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        _fail(context.reason)


_refused: Any = _Refusal.apply
