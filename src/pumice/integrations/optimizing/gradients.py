"""Gives a program's results the history that they would have had, in case a gradient is asked for after all."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from pumice.errors import PumiceError
from pumice.frontend.dynamo.gradients import repeatable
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
    train: Callable[..., Any],
) -> list[Any]:
    """A backward pass makes the call once more, to `train`. `constant` numbers the results that no weight reaches."""
    constant = () if any(x.requires_grad for x in call.tensors) else constant
    inexact = (at for at, x in enumerate(results) if torch.is_tensor(x) and (x.is_floating_point() or x.is_complex()))
    if not (derived := [at for at in inexact if at not in constant]):
        return list(results)
    sources = sources_of(call, survey)

    def again(aliases: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if not survey.holds():
            raise PumiceError(
                "An optimized module was changed between its forward and backward passes. Call backward() before "
                "changing it, or call train() on it, so that its forward pass saves what is needed."
            )
        by_id = dict(zip(map(id, sources), aliases, strict=True))
        swaps = [(table, dict(table)) for module in survey.modules for table in _tables(module)]
        try:
            for table, before in swaps:
                table.update({name: by_id[id(x)] for name, x in before.items() if id(x) in by_id})
            leaves = call.in_pytorch((by_id.get(id(x), x) for x in call.leaves), train)[1]
        finally:
            for table, before in swaps:
                table.update(before)
        return [leaves[at] for at in derived]

    others = [x for x in call.tensors if not x.requires_grad and not x.is_inference()]
    linked = repeatable([results[at] for at in derived], sources, others, again)
    replaced = dict(zip(derived, linked, strict=True))
    return [replaced.get(at, x) for at, x in enumerate(results)]


def _tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    return vars(module)["_parameters"], vars(module)["_buffers"], vars(module)
