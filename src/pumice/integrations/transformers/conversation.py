"""Turns of text with a language model. Its cache keeps what earlier turns had in common with this one."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jinja2
import torch

from pumice.errors import InputError, PumiceWarning

_MOST_TOKENS = 4096  # In an answer, unless the user says otherwise.
_LEAST_ROOM = 64  # With less for an answer, old turns are forgotten.
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"


@dataclass
class Answer:
    """It is the streamer of the call that makes it."""

    tokenizer: Any
    write: Callable[[str], None]
    prompt_tokens: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # When the prompt went in, and when each token came.
    is_cut: bool = False
    _shown: tuple[int, int] = (0, 0)  # The last tokens that were written. How a word is spelled depends on them.

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1:
            self.tokens += tokens.flatten().tolist()
            self._show(whole=False)

    def end(self) -> None:
        self._show(whole=True)

    def _show(self, *, whole: bool) -> None:
        start, stop = self._shown
        before, now = (
            self.tokenizer.decode(x, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for x in (self.tokens[start:stop], self.tokens[start:])
        )
        # A character may take several tokens.
        new = now[len(before) :] if whole or not now.endswith("\N{REPLACEMENT CHARACTER}") else ""
        if new:
            self._shown, self.text = (stop, len(self.tokens)), self.text + new
        self.write(new)


class Conversation:
    def __init__(self, model: Any, tokenizer: Any, context: int, system: str | None = None) -> None:
        """`context` is the most tokens that the model takes."""
        self._model, self._tokenizer, self._context = model, tokenizer, context
        self._system = [{"role": "system", "content": system}] if system else []
        self.messages: list[dict[str, str]] = []
        self._ends = self._ends_of_turn()

    def answer(
        self, text: str, write: Callable[[str], None], temperature: float | None = None, most_tokens: int | None = None
    ) -> Answer:
        """`write` gets the text as it comes. An interrupt keeps what has come, and an error forgets the turn."""
        most_tokens = most_tokens or _MOST_TOKENS
        messages, prompt = self._fitted([*self.messages, {"role": "user", "content": text}], most_tokens)
        room = self._context - (1 if self._model.config.is_encoder_decoder else len(prompt))
        settings: dict[str, Any] = {"max_new_tokens": min(most_tokens, room)}
        if self._ends:
            settings |= {"eos_token_id": self._ends, "pad_token_id": self._ends[0]}
        if temperature is not None:
            settings |= {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        answer, tokens = Answer(self._tokenizer, write, len(prompt)), torch.tensor([prompt])
        try:
            self._model.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=answer, **settings)
            answer.is_cut = not answer.tokens or answer.tokens[-1] not in self._ends
        except KeyboardInterrupt:
            answer.is_cut = True
        self.messages = [*messages, {"role": "assistant", "content": answer.text}]
        return answer

    def _fitted(self, messages: list[dict[str, str]], most_tokens: int) -> tuple[list[dict[str, str]], list[int]]:
        """The messages that the context has room for, and their tokens."""
        room = min(most_tokens, _LEAST_ROOM, self._context // 4)
        for first in range(0, len(messages), 2):
            if len(prompt := self._prompt(messages[first:])) + room <= self._context:
                break
        if len(prompt) >= self._context:
            raise InputError(
                f"That turn has {len(prompt):,} tokens, and the context holds {self._context:,} with the answer. "
                "It is left out of the conversation."
            )
        if first:
            message = f"The context of {self._context:,} tokens is full, so the earliest turns are forgotten."
            warnings.warn(message, PumiceWarning, stacklevel=3)
        return messages[first:], prompt

    def _prompt(self, messages: list[dict[str, str]]) -> list[int]:
        if self._model.config.is_encoder_decoder:
            text, plain = messages[-1]["content"], True
        elif plain := not self._tokenizer.chat_template:  # Such a model only continues a text.
            text = "".join(x["content"] + "\n" * (x["role"] == "assistant") for x in (*self._system, *messages))
        else:
            text = self._rendered([*self._system, *messages], add_generation_prompt=True)
        return list(self._tokenizer(text, add_special_tokens=plain, verbose=False)["input_ids"])

    def _rendered(self, messages: list[dict[str, str]], **options: bool) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from error

    def _ends_of_turn(self) -> list[int]:
        """A GGUF file often names only the end of a text, so the template is asked what follows an answer."""
        named = self._model.generation_config.eos_token_id
        ends = [*(named if isinstance(named, list) else [named]), self._tokenizer.eos_token_id]
        if self._tokenizer.chat_template:
            turn = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
            _, found, after = self._rendered([*self._system, *turn]).rpartition(_MARK)
            following = self._tokenizer(after.strip() if found else "", add_special_tokens=False)["input_ids"][:1]
            ends += [x for x in following if x in self._tokenizer.added_tokens_decoder]
        return list(dict.fromkeys(x for x in ends if x is not None))
