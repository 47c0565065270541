"""Gives a program's results the history that they would have had, in case a gradient is asked for after all."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from pumice.errors import PumiceError
from pumice.integrations.optimizing.calls import Call
from pumice.integrations.optimizing.survey import Survey


def sources_of(call: Call, survey: Survey) -> list[torch.Tensor]:
    """What a gradient could be asked of."""
    if not torch.is_grad_enabled():
        return []
    return list({id(x): x for x in (*call.tensors, *survey.tensors) if x.requires_grad}.values())


def with_history(
    results: Sequence[Any],
    constant: Collection[int],
    call: Call,
    survey: Survey,
    on_backward: Callable[[], None],
) -> list[Any]:
    """A backward pass makes the call once more, in PyTorch. `constant` numbers the results that no weight reaches."""
    constant = () if any(x.requires_grad for x in call.tensors) else constant
    inexact = (at for at, x in enumerate(results) if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex()))
    if not (derived := [at for at in inexact if at not in constant]):
        return list(results)
    sources = sources_of(call, survey)

    def again(aliases: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not survey.holds():
            raise PumiceError(
                "An optimized module was changed between its forward and backward passes. Call backward() before "
                "changing it, or call train() on it, so that PyTorch runs both."
            )
        on_backward()
        by_id = dict(zip(map(id, sources), aliases, strict=True))
        swaps = [(table, dict(table)) for module in survey.modules for table in _tables(module)]
        try:
            for table, before in swaps:
                table.update({name: by_id[id(x)] for name, x in before.items() if id(x) in by_id})
            leaves = call.in_pytorch(by_id.get(id(x), x) for x in call.leaves)[1]
        finally:
            for table, before in swaps:
                table.update(before)
        return [leaves[at] for at in derived]

    others = [x for x in call.tensors if not x.requires_grad and not x.is_inference()]
    linked = _Recomputed.apply(again, [results[at] for at in derived], others, *sources)  # type: ignore[no-untyped-call]
    replaced = dict(zip(derived, linked, strict=True))
    return [replaced.get(at, x) for at, x in enumerate(results)]


def _tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return vars(module)["_parameters"], vars(module)["_buffers"], vars(module)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, again: Any, results: list[Any], others: list[Any], *sources: torch.Tensor) -> Any:
        context.again, context.count = again, len(sources)
        context.save_for_backward(*sources, *others)  # PyTorch then objects if one is changed in place.
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            # The pass ends at these. It would otherwise go on into whatever made the arguments from the same weights.
            aliases = [x.view_as(x) for x in context.saved_tensors[: context.count]]
            pairs = zip(context.again(aliases), gradients, strict=True)
            reached = [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]
        if not reached:
            return (None,) * (3 + len(aliases))
        outputs, given = zip(*reached, strict=True)
        found = torch.autograd.grad(outputs, aliases, given, create_graph=is_differentiated, allow_unused=True)
        return None, None, None, *found
