"""Which of the library's logits processors and stopping criteria the device can stand in for."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from pumice.generation.settings import MOST_STOPS, Settings

_IN_ORDER = {
    transformers.RepetitionPenaltyLogitsProcessor: lambda x: {"penalty": x.penalty},
    transformers.MinLengthLogitsProcessor: lambda x: {"least_length": x.min_length},
    transformers.MinNewTokensLengthLogitsProcessor: lambda x: {"least_new": x.prompt_length_to_skip + x.min_new_tokens},
    transformers.TemperatureLogitsWarper: lambda x: {"temperature": x.temperature},
    transformers.TopKLogitsWarper: lambda x: {"top_k": x.top_k},
    transformers.TopPLogitsWarper: lambda x: {"top_p": x.top_p},
    transformers.MinPLogitsWarper: lambda x: {"min_p": x.min_p},
}


def on_device(processors: Iterable[Any], criteria: Iterable[Any], config: Any, length: int) -> Settings | str:
    """Their settings for a prompt of this length, or else the name of what needs the logits on the host."""
    ends = (x.eos_token_id for x in criteria if type(x) is transformers.EosTokenCriteria)
    stops = tuple(sorted({token for tokens in ends for token in _tokens(tokens)}))
    if len(stops) > MOST_STOPS or not all(0 <= token < 1 << 31 for token in stops):
        return "eos_token_id"
    found: dict[str, Any] = {}
    remaining = iter(_IN_ORDER)
    for processor in processors:
        plain = (
            getattr(processor, "min_tokens_to_keep", 1) == 1
            and getattr(processor, "filter_value", -math.inf) == -math.inf
        )
        if (
            type(processor) not in remaining
            or not plain
            or _tokens(getattr(processor, "eos_token_id", stops)) != {*stops}
        ):
            return type(processor).__name__
        found |= _IN_ORDER[type(processor)](processor)
    found["least_new"] = found.get("least_new", 0) - length
    return Settings(stops=stops, draws=bool(config.do_sample), **found)


def penalised(tokens: NDArray[np.int32], processors: Iterable[Any]) -> NDArray[np.int32]:
    """The tokens, with -1 for those that the penalty passes over."""
    ignored = next((x for each in processors if (x := getattr(each, "prompt_ignore_length", None)) is not None), 0)
    return np.where(np.arange(tokens.shape[1]) < np.asarray(ignored).reshape(-1, 1), -1, tokens)


def left_to_host(criteria: Iterable[Any]) -> tuple[Sequence[Any], float]:
    """Those that must see the tokens, and the length at which the rest stop."""
    limits = [x.max_length for x in criteria if type(x) is transformers.MaxLengthCriteria]
    known = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
    return [x for x in criteria if type(x) not in known], min(limits, default=math.inf)


def _tokens(given: Any) -> set[int]:
    return set(torch.as_tensor(given).flatten().tolist())
