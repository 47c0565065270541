"""The logits processors that forbid tokens by the length of the sequences alone.

The device needs to know only which tokens, and at which lengths. The processors themselves are asked.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from pumice.generation.rules import MOST_LENGTHS, TAKE_ALLOWED, Ruled, numbers_of
from pumice.generation.settings import Settings

# The lengths at which each forbids other tokens than usual.
_LENGTHS: dict[type, Callable[[Any], Sequence[int]]] = {
    transformers.SuppressTokensLogitsProcessor: lambda _: (),
    transformers.NoBadWordsLogitsProcessor: lambda _: (),
    transformers.SuppressTokensAtBeginLogitsProcessor: lambda x: (x.begin_index,),
    transformers.ForcedBOSTokenLogitsProcessor: lambda _: (1,),
    transformers.ForcedEOSTokenLogitsProcessor: lambda x: (x.max_length - 1,),
}


def split_bans(processors: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """Those, and the rest."""
    bans, rest = list[Any](), list[Any]()
    for processor in processors:
        is_ban = type(processor) in _LENGTHS and all(len(x) == 1 for x in getattr(processor, "sequence_bias", ()))
        (bans if is_ban and getattr(processor, "eos_token_id", torch.ones(1)).numel() == 1 else rest).append(processor)
    return bans, rest


def ruled(
    settings: Settings,
    bans: Sequence[Any],
    length: int,
    vocabulary: int,
    rule: str = TAKE_ALLOWED,
    parameters: Sequence[int] = (),
) -> Settings | str:
    """The settings with the bans, after a prompt of this length. Or else what needs the logits on the host."""
    lengths = sorted({x for ban in bans for x in _LENGTHS[type(ban)](ban) if x >= length})
    if settings.draws or len(lengths) > MOST_LENGTHS:
        return "do_sample" if settings.draws else type(bans[0]).__name__

    def forbidden(at: int) -> NDArray[np.bool_]:
        scores = torch.zeros(1, vocabulary)
        for ban in bans:
            scores = ban(torch.zeros(1, at, dtype=torch.int64), scores)
        found: NDArray[np.bool_] = scores[0].isneginf().numpy()
        return found

    special = {at: forbidden(at) for at in lengths}
    for at, tokens in special.items():
        # The library lets a forced stop override the least length, which the device applies last.
        is_early = at < max(settings.least_length, length + settings.least_new)
        if is_early and np.isin(np.flatnonzero(~tokens), settings.stops).all():
            return "min_length"
    usual = next(at for at in range(length, length + MOST_LENGTHS + 1) if at not in special)
    return Ruled(**asdict(settings), rule=rule, numbers=numbers_of(forbidden(usual), special, parameters))
