"""The arguments of a model's `forward`, as a decoder takes them."""

from collections.abc import Mapping
from typing import Any

import torch

from pumice.errors import InputError
from pumice.generation.decoder import Sequences
from pumice.integrations.transformers.caches import History

_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "return_dict"}


class UnsupportedArgument(InputError):
    """The library's model takes it, but a decoder's program does not."""


def refuse_others(given: Mapping[str, Any], cache_name: str) -> None:
    for name, value in given.items():
        if name == cache_name and not (value is None or isinstance(value, History)):
            raise UnsupportedArgument(
                f"{name} is a {type(value).__name__}, but the cache is on the device. Pass none, or one that this "
                "model returned: a common prefix is reused either way."
            )
        if name not in _UNDERSTOOD and name != cache_name and value is not None and value is not False:
            raise UnsupportedArgument(
                f"{name} cannot be served: the compiled model takes token ids, with their mask and positions, and "
                "gives logits. For more, load the model with transformers, and give it to pumice.optimize."
            )


def check_ids(ids: Any) -> None:
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or ids.is_floating_point() or not ids.numel():
        found = f"{ids.dtype} of shape {tuple(ids.shape)}" if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise InputError(f"input_ids must be integers of the shape (sequences, tokens), and not empty. It is {found}.")


def sequences_of(ids: Any, given: Mapping[str, Any], past: Sequences | None, *, counts_by_mask: bool) -> Sequences:
    """The past and then the ids. Positions that are not `given` skip padding only if the model `counts_by_mask`."""
    check_ids(ids)
    (rows, length), start = ids.shape, past.length if past else 0
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    mask = torch.ones(rows, start + length) if mask is None else mask
    if not isinstance(mask, torch.Tensor) or mask.dim() != 2:
        raise UnsupportedArgument("attention_mask must be a tensor of two dimensions: the model makes the rest itself.")
    if positions is None:
        counted = (mask != 0).cumsum(1)[:, start:].sub(1).clamp(0)
        positions = counted if counts_by_mask else torch.arange(start, start + length)[None]
    fits = mask.shape == (rows, start + length) and positions.shape in ((rows, length), (1, length))
    if not fits or (past and past.rows != rows):
        raise InputError(
            f"input_ids has the shape {tuple(ids.shape)}, after {start} tokens in the cache. That does not fit an "
            f"attention_mask of {tuple(mask.shape)} and position_ids of {tuple(positions.shape)}."
        )
    own = Sequences.of(ids.cpu().numpy(), positions.cpu().numpy(), (mask[:, start:] != 0).cpu().numpy())
    return past.joined(own) if past else own
