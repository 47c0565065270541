"""`pumice chat`: turns from standard input, and answers to standard output. All else goes to standard error."""

import contextlib
import importlib
import io
import itertools
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from pumice import progress
from pumice.cli import parameters
from pumice.cli.text import counted, notice, printable
from pumice.errors import InputError
from pumice.integrations import requiring, starting
from pumice.options import Options

if TYPE_CHECKING:
    from pumice.integrations.transformers.conversation import Answer, Conversation


def chat(
    model: Annotated[str, Argument(help="A name on the Hugging Face Hub, a folder, or a .gguf file.")],
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy. By default, the model's own.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="In one answer; by default 4096.")] = None,
    quantize: Annotated[parameters.Quantizations | None, Option(help="Weights that are not packed yet.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_length: Annotated[int | None, Option(min=2, help="Tokens of context; by default the model's own.")] = None,
    precision: Annotated[parameters.Precisions | None, Option(help="By default, 16 bits.")] = None,
    device: parameters.Device = None,
) -> None:
    """Talk to a language model. Each line is a turn. Ctrl-C stops an answer, and Ctrl-D ends the chat."""
    if temperature is not None and not math.isfinite(temperature):
        raise BadParameter("It must be a finite number.", param_hint="--temperature")
    options = Options(device=device, **parameters.given(quantize=quantize, precision=precision))
    conversation = _opened(model, options, max_length, system)
    for text in filter(str.strip, _turns()):
        try:
            with _interruptible() as write:
                answer = conversation.answer(text, write, temperature, max_new_tokens)
        except InputError as error:
            notice(f"error: {error}")
        else:
            print(flush=True)
            notice(_speed(answer))


def _opened(name: str, options: Options, max_length: int | None, system: str | None) -> "Conversation":
    notice(f"Loading {name} ...")
    with starting(options):
        with progress.task("Importing"), requiring("pumice chat"):
            from pumice.integrations.transformers import conversation, loading, model
        files = loading.find(name)
        with loading.quiet():
            tokenizer = files.tokenizer()  # First, so that no long wait ends in this error.
        pretrained = loading.load(files, options, max_length)
        if pretrained.model.main_input_name != "input_ids":
            raise InputError(
                f"{name} takes {pretrained.model.main_input_name}, and no text. Use pumice.from_pretrained."
            )
        generative = model.generative(pretrained)
    if not tokenizer.chat_template and not pretrained.config.is_encoder_decoder:
        notice(f"{name} has no chat template, so it continues what you write.")
    return conversation.Conversation(generative, tokenizer, generative.max_length, system)


def _turns() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It gives `input` editing and a history.
    notice(f"Ctrl-C stops an answer. {'Ctrl-Z and Enter' if sys.platform == 'win32' else 'Ctrl-D'} ends the chat.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        yield from map(input, itertools.repeat("> "))
    print()


@contextlib.contextmanager
def _interruptible() -> Iterator[Callable[[str], None]]:
    """A way to write an answer, at which Ctrl-C takes effect: between two tokens. A second one does so at once."""
    presses: list[int] = []

    def press(number: int, _frame: Any) -> None:
        presses.append(number)
        if len(presses) > 1:
            raise KeyboardInterrupt

    def write(text: str) -> None:
        # A model's words are no terminal codes.
        print("\t".join(map(printable, text.split("\t"))) if sys.stdout.isatty() else text, end="", flush=True)
        if presses:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, press))
        yield write


def _speed(answer: "Answer") -> str:
    count = counted(len(answer.tokens), "token") + (", cut short" if answer.is_cut else "")
    if not answer.tokens:
        return f"[{count}]"
    start, first, *later = answer.times
    rate = len(later) / (later[-1] - first) if later else 1 / (first - start)
    return f"[{count}, {rate:,.1f} tokens/s; {first - start:.2f} s for a prompt of {answer.prompt_tokens:,}]"
