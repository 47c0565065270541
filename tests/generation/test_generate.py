"""`generate` and `forward` beside the library's own, in float32."""

import numpy as np
import pytest
import torch
import transformers

import pumice
from pumice.generation import decoder
from pumice.plan.steps import steps
from pumice.runtime.program import BoundMethod
from tests.generation.decoders import BATCH, CONTEXT, IDS, SINGLE, VOCABULARY, assert_generates_alike, llama


@pytest.fixture
def both():
    model, ours = llama()
    ours.reset()
    return model, ours


@pytest.fixture
def calls(monkeypatch):
    """The name and the length of each call of a method, but for those of steps that are queued ahead."""
    found, usual = [], BoundMethod.__call__

    def noted(method, sizes, *others):
        found.append((method.name, sizes.shape[2]))
        return usual(method, sizes, *others)

    monkeypatch.setattr(BoundMethod, "__call__", noted)
    return found


def tokens_taken(calls):
    return sum(length for name, length in calls if name in ("prompt", "step"))


def prompt_of(length):
    return torch.randint(3, VOCABULARY, (1, length))


class Streamer:
    def __init__(self, interrupts_at=None):
        self.got, self._interrupts_at = [], interrupts_at

    def put(self, tokens):
        if len(self.got) == self._interrupts_at:
            raise KeyboardInterrupt
        self.got.append(tokens.tolist())

    def end(self):
        self.got.append("end")


def odd_only(_ids, scores):
    return scores.masked_fill(torch.arange(scores.shape[1]) % 2 == 0, -torch.inf)


def ends_in_a_third(ids, _scores, **_):
    return ids[:, -1] % 3 == 0


ON_THE_DEVICE = {
    "greedy": {"max_new_tokens": 12},
    "one token": {"max_new_tokens": 1},
    "max_length": {"max_length": 11},
    "a configuration": {"generation_config": transformers.GenerationConfig(max_new_tokens=4)},
    "a penalty": {"max_new_tokens": 12, "repetition_penalty": 1.7},
    "a reward": {"max_new_tokens": 12, "repetition_penalty": 0.1},
    "a criterion": {"max_new_tokens": 12, "stopping_criteria": [ends_in_a_third]},
    "no cache": {"max_new_tokens": 3, "use_cache": False},
    "the best of one": {"max_new_tokens": 4, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
}
THROUGH_THE_LOGITS = {
    "beams": {"max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 2},
    "beams and no cache": {"max_new_tokens": 3, "num_beams": 2, "use_cache": False},
    "a processor": {"max_new_tokens": 5, "logits_processor": [odd_only]},
    "n-grams": {"max_new_tokens": 8, "repetition_penalty": 0.1, "no_repeat_ngram_size": 2},
    "a processor and no cache": {"max_new_tokens": 3, "logits_processor": [odd_only], "use_cache": False},
}


@pytest.mark.parametrize("inputs", [SINGLE, BATCH], ids=["single", "padded"])
@pytest.mark.parametrize("case", ON_THE_DEVICE | THROUGH_THE_LOGITS)
def test_the_same_tokens(both, calls, case, inputs):
    assert_generates_alike(*both, **inputs, **(ON_THE_DEVICE | THROUGH_THE_LOGITS)[case])
    assert any(name == "logits" for name, _ in calls) == (case in THROUGH_THE_LOGITS)


@pytest.mark.parametrize("least", [{}, {"min_new_tokens": 3}, {"min_length": 12}, {"min_new_tokens": 2}])
def test_rows_stop_one_by_one_and_are_streamed(both, least):
    free = both[0].generate(**BATCH, max_new_tokens=6)[:, 7:]
    stops, streams = [int(free[0, 2]), int(free[1, 0]), int(free[2, 4])], [Streamer(), Streamer()]
    results = [
        model.generate(**BATCH, max_new_tokens=9, eos_token_id=stops, streamer=streamer, **least).tolist()
        for model, streamer in zip(both, streams, strict=True)
    ]
    assert results[0] == results[1]
    assert streams[0].got == streams[1].got
    assert least or len(results[0][0]) <= 12


def test_right_padding_and_positions_of_the_callers(both):
    ids, mask = (x.flip(1) for x in BATCH.values())
    assert_generates_alike(*both, input_ids=ids, attention_mask=mask, max_new_tokens=4)
    assert_generates_alike(*both, **SINGLE, position_ids=3 * torch.arange(7)[None], max_new_tokens=4)


def test_guessing_ahead_and_guidance_drive_forward(both):
    ids = IDS[:1].repeat(1, 2)
    assert_generates_alike(*both, inputs=ids, max_new_tokens=8, prompt_lookup_num_tokens=3, repetition_penalty=0.1)
    assert_generates_alike(*both, inputs=ids, max_new_tokens=3, guidance_scale=2.0)


def test_scores_and_a_cache_come_back(both):
    asked = {"max_new_tokens": 3, "return_dict_in_generate": True}
    want, got = (model.generate(**BATCH, **asked, output_scores=True) for model in both)
    torch.testing.assert_close(got.scores, want.scores, atol=1e-4, rtol=1e-4)
    first = both[1].generate(**SINGLE, **asked)
    assert type(first) is type(want)
    more = torch.cat((first.sequences, IDS[:1, :2]), 1)
    got = both[1].generate(more, past_key_values=first.to_tuple()[-1], max_new_tokens=3)
    assert got.tolist() == both[0].generate(more, max_new_tokens=3).tolist()


def test_forward_gives_the_logits_and_the_loss(both, monkeypatch):
    model, ours = both
    monkeypatch.setattr(decoder, "CHUNK_TOKENS", 9)
    want, real = model(**BATCH).logits, BATCH["attention_mask"].bool()
    torch.testing.assert_close(ours(**BATCH).logits[real], want[real], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours(IDS, labels=IDS).loss, model(IDS, labels=IDS).loss)
    _, cache = ours(IDS[:1, :4], return_dict=False)
    ours(IDS[2:])
    torch.testing.assert_close(ours(IDS[:1, 4:], past_key_values=cache).logits, want[:1, 4:], atol=1e-4, rtol=1e-4)


def test_the_cache_grows_and_a_later_turn_reuses_it(both, calls, monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK_TOKENS", 64)
    for name in ("_LEAST_CAPACITY", "_FEW_STEPS", "_RESERVED_STEPS"):
        monkeypatch.setattr(decoder, name, 4)
    first = assert_generates_alike(*both, inputs=prompt_of(120), max_new_tokens=14)
    assert [call for call in calls if call[0] == "prompt"] == [("prompt", 64), ("prompt", 56)]
    before = both[1].report().state_bytes
    for kept, taken in ((134, 6), (100, 5)):
        calls.clear()
        assert_generates_alike(*both, inputs=torch.cat((first[:, :kept], prompt_of(5)), 1), max_new_tokens=3)
        assert tokens_taken(calls) == taken
    assert_generates_alike(*both, inputs=prompt_of(2).repeat(40, 1) + torch.arange(40)[:, None] % 3, max_new_tokens=3)
    assert both[1].report().state_bytes > before


def test_a_seed_repeats_a_draw(both):
    def drawn(seed):
        torch.manual_seed(seed)
        return [both[1].generate(**SINGLE, do_sample=True, max_new_tokens=6, num_return_sequences=2) for _ in range(2)]

    first, second = drawn(1)
    assert torch.equal(torch.stack(drawn(1)), torch.stack((first, second)))
    assert len({tuple(row.tolist()) for row in (*first, *second, *drawn(2)[0])}) == 6


def test_an_interrupt_leaves_the_model_usable(both, calls):
    prompt = prompt_of(70)
    with pytest.raises(KeyboardInterrupt):
        both[1].generate(prompt, max_new_tokens=9, streamer=Streamer(interrupts_at=4))
    calls.clear()
    assert_generates_alike(*both, inputs=torch.cat((prompt, IDS[:1]), 1), max_new_tokens=9)
    assert tokens_taken(calls) == 7


def test_the_end_of_the_context(both, calls):
    model, ours = both
    prompt = prompt_of(CONTEXT + 5)
    with pytest.warns(pumice.PumiceWarning, match=f"stopped at {CONTEXT} tokens"):
        got = ours.generate(prompt[:, : CONTEXT - 3], max_new_tokens=9)
    assert got.tolist() == model.generate(prompt[:, : CONTEXT - 3], max_new_tokens=3).tolist()
    for call in (ours, lambda ids: ours.generate(ids, max_new_tokens=1)):
        with pytest.raises(pumice.InputError, match=f"the model has one of {CONTEXT}"):
            call(prompt)
    calls.clear()
    assert_generates_alike(*both, inputs=prompt[:, :200], max_new_tokens=2)
    assert tokens_taken(calls) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": IDS + VOCABULARY}, f"out of range for a size of {VOCABULARY}"),
        ({"input_ids": IDS - 1}, "token -1 is out of range"),
        ({"input_ids": IDS + (1 << 32)}, "out of range"),
        ({"input_ids": IDS.float()}, "must be integers"),
        ({"input_ids": IDS[:, :0]}, "not empty"),
        ({"input_ids": IDS, "attention_mask": torch.ones(3, 5)}, "does not fit"),
        ({"inputs_embeds": torch.zeros(1, 3, 32)}, "inputs_embeds cannot be served"),
        ({"input_ids": IDS, "output_hidden_states": True}, "output_hidden_states cannot be served"),
    ],
)
def test_bad_arguments(both, arguments, message):
    for call in (both[1], lambda **given: both[1].generate(**given, max_new_tokens=2)):
        with pytest.raises(pumice.InputError, match=message):
            call(**arguments)
    assert_generates_alike(*both, **SINGLE, max_new_tokens=2)


def test_what_would_change_only_the_source_says_so(both):
    assert both[1].to("cpu").eval() is both[1]
    with pytest.warns(pumice.PumiceWarning, match="stays as it is"):
        both[1].half()
    with pytest.raises(pumice.PumiceError, match="on the device already"):
        both[1].load_state_dict({})
    assert both[0].dtype is torch.float32


def test_a_saved_file_loads(both, tmp_path):
    both[1].save(tmp_path / "model.pumice")
    loaded = pumice.load(tmp_path / "model.pumice")
    assert loaded.methods == ("defaults", "prompt", "step", "load", "logits", "choose")
    assert loaded.method("defaults")()[1].tolist() == [CONTEXT, decoder.CHUNK_TOKENS, 0]
    assert loaded.report().kernels < both[1].report().kernels


def test_a_criterion_may_not_call_the_model(both):
    with pytest.raises(pumice.InputError, match="its own streamer or stopping criterion"):
        both[1].generate(**SINGLE, max_new_tokens=3, stopping_criteria=[lambda ids, _: both[1](ids)])
    assert_generates_alike(*both, **SINGLE, max_new_tokens=2)


def test_a_step_takes_five_barriers_a_layer_and_the_best_token_two(both):
    def barriers(name):
        runner, sizes = both[1].decoder.program.method(name).runner.sized([np.empty((0, 1, 1, 1, 256, 1), np.int32)])
        return sum(step.barrier for step in steps(runner.method.stages[0].dispatches, sizes))

    assert barriers("step") <= 5 * both[0].config.num_hidden_layers + 4
    assert barriers("take_best") <= 2
    assert not both[1].report().host_ops
