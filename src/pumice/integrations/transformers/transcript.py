"""The host's share of a generation that the device drives: padding, the streamer, and criteria that need Python."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pumice.generation.decoder import Decoder, Integers, Sequences
from pumice.generation.settings import Settings
from pumice.integrations.transformers.processors import left_to_host, penalised


class Transcript:
    def __init__(
        self, prompt: Sequences, processors: Any, criteria: Any, config: Any, streamer: Any, context: int
    ) -> None:
        self._prompt, self._processors, self._streamer = prompt, processors, streamer
        self._criteria, limit = left_to_host(criteria)
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad = int(config._pad_token_tensor) if pads else None
        self._tokens = np.empty((prompt.rows, max(int(min(limit, context)), prompt.length + 1)), np.int64)
        self._tokens[:, : prompt.length], self._length = prompt.tokens, prompt.length
        self._finished, self._any_finished = np.zeros(prompt.rows, np.bool_), False

    @property
    def has_ended(self) -> bool:
        return self._length == self._tokens.shape[1] or (self._any_finished and bool(self._finished.all()))

    @property
    def ids(self) -> torch.Tensor:
        return torch.from_numpy(self._tokens[:, : self._length])

    @property
    def sequences(self) -> Sequences:
        return self._prompt.followed_by(self._tokens[:, self._prompt.length : self._length].astype(np.int32))

    def run(self, decoder: Decoder, settings: Settings, is_sound: Callable[[], bool]) -> None:
        """Goes on to the end, or to the decoder's turning point, or until a token cannot be trusted."""
        end, sequences = self._tokens.shape[1], self.sequences
        if decoder.turning is not None and self._length <= decoder.turning:
            end = min(end, decoder.turning + 1)
        settings = replace(settings, least_new=settings.least_new - (self._length - self._prompt.length))
        seen = penalised(sequences.tokens, self._processors)
        decoder.generate(sequences, end - self._length, settings, seen, lambda *new: is_sound() and self._add(*new))

    def _add(self, tokens: Integers, stops: NDArray[np.bool_]) -> bool:
        """This is on the path of every token."""
        column = self._tokens[:, self._length]
        column[:] = tokens
        if self._any_finished and self._pad is not None:
            column[self._finished] = self._pad
        self._length += 1
        for criterion in self._criteria:
            stops = stops | np.asarray(criterion(self.ids, None), np.bool_)
        if stops.any():
            self._finished |= stops
            self._any_finished = True
        if self._streamer is not None:
            self._streamer.put(torch.from_numpy(column.copy()))
        return not self.has_ended
