"""`pumice chat`. A conversation takes any model that generates, so most cases give it PyTorch's."""

import io
import re
import signal
import sys

import pytest
import tokenizers
import torch
import transformers

import pumice
from pumice.integrations.transformers.conversation import Answer, Conversation
from tests.integrations.checkpoints import tiny

TEMPLATE = (
    "{% for x in messages %}<{{ x.role }}>{{ x.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture
def tokenizer():
    """A token for each byte."""
    pieces = tokenizers.pre_tokenizers.ByteLevel
    words = ["<user>", "<assistant>", "</s>", "<end>", *sorted(pieces.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pieces(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(words[:4])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)


@pytest.fixture
def model(tokenizer):
    """It says only letters and signs."""
    model = tiny("llama", vocab_size=len(tokenizer), num_hidden_layers=1, pad_token_id=None)
    model.lm_head.weight[:4] = model.lm_head.weight[4 + 94 :] = 0
    return model


def replies(model, tokenizer, turns):
    """For pairs of a text and the length of its answer."""
    messages = []
    for text, length in turns:
        messages.append({"role": "user", "content": text})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
        tokens = model.generate(prompt, max_new_tokens=length, do_sample=False)[0, prompt.shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(tokens)})
    return [x["content"] for x in messages[1::2]]


def test_a_chat_survives_a_long_turn_and_an_interrupt(command, model, tokenizer, monkeypatch):
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Hello\n\n{'Too long. ' * 9}\nStop\nGo on"))
    put = Answer.put

    def interrupting(answer, tokens):
        if answer.prompt_tokens == 22 and len(answer.tokens) == 1:
            signal.raise_signal(signal.SIGINT)
        put(answer, tokens)

    monkeypatch.setattr(Answer, "put", interrupting)
    _, out, err = command("chat", "model", "--temperature", 0, "--max-new-tokens", 6, "--precision", "fp32")
    assert out.splitlines() == replies(model, tokenizer, [("Hello", 6), ("Stop", 2), ("Go on", 6)])
    assert re.findall(r"\[(\d) tokens, cut short, [\d.,]+ tokens/s", err) == ["6", "2", "6"]
    assert "error: That turn has 93 tokens, and the context holds 64" in err


def test_a_chat_needs_a_tokenizer(command, model):
    model.save_pretrained("model")
    assert "model has no tokenizer" in command("chat", "model", status=1).err


def test_a_full_context_forgets_the_earliest_turns(model, tokenizer):
    conversation = Conversation(model, tokenizer, 40)
    for text in ("First", "Second"):
        conversation.answer(text, print, 0, 6)
    with pytest.warns(pumice.PumiceWarning, match="earliest turns are forgotten"):
        conversation.answer("Third", print, 0, 6)
    assert [x["content"] for x in conversation.messages[::2]] == ["Second", "Third"]


def test_an_answer_ends_with_the_token_that_the_template_puts_after_one(model, tokenizer):
    model.generation_config.sequence_bias = [[[tokenizer.convert_tokens_to_ids("<end>")], 99.0]]
    answer = Conversation(model, tokenizer, 64).answer("Hello", print, 0.5)
    assert (answer.text, len(answer.tokens), answer.is_cut) == ("", 1, False)


def test_a_model_with_no_template_continues_the_text(model, tokenizer):
    tokenizer.chat_template = None
    want = model.generate(tokenizer("Once", return_tensors="pt").input_ids, max_new_tokens=5)[0]
    assert "Once" + Conversation(model, tokenizer, 64).answer("Once", print, 0, 5).text == tokenizer.decode(want)


def test_a_character_of_several_tokens_is_written_whole(tokenizer):
    written = []
    answer = Answer(tokenizer, written.append, 0)
    for token in (0, *tokenizer.encode("a 軽石")):
        answer.put(torch.tensor([token]))
    answer.end()
    assert list(filter(None, written)) == ["a", " ", "軽", "石"]
