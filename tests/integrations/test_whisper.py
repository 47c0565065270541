"""Whisper's own way of generating, over our encoder and decoder."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers

import pumice
from examples.transcribe import RATE, read_audio
from pumice.generation.attending import Attending
from pumice.generation.rules import Situation
from pumice.integrations.transformers.encoders import Encoder
from pumice.integrations.transformers.whisper import timed
from tests.integrations.encoder_decoders import FIRST_TIMESTAMP, FRAMES, assert_generates_alike, pair, sources, tiny
from tests.support import require

THRESHOLDS = {"logprob_threshold": -1.3, "compression_ratio_threshold": 1.1, "no_speech_threshold": 0.002}


@pytest.fixture
def whisper():
    return pair("whisper")


def recordings(*windows):
    features = torch.randn(len(windows), 8, int(max(windows) * FRAMES), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(features.shape[2]) < torch.tensor(windows)[:, None] * FRAMES
    return {"input_features": features, "attention_mask": mask.long()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"task": "translate", "prompt_ids": torch.tensor([57, 8, 9, 12])},
        {"return_timestamps": True, "max_new_tokens": 40, **recordings(*[1] * 8)},
        {"return_timestamps": True, **recordings(2.5, 1.2, 3)},
        {"return_timestamps": True, "condition_on_prev_tokens": True, **recordings(2.5, 1.2, 3)},
    ],
    ids=["plain", "prompt", "timestamps", "long", "conditioned"],
)
def test_only_tokens_come_back(whisper, arguments, monkeypatch):
    monkeypatch.delattr(Attending.__base__, "logits")
    monkeypatch.delattr(pumice.DeviceTensor, "torch")
    assert_generates_alike(*whisper, **sources(whisper[0]) | arguments, language="de")


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"num_beams": 3, "return_timestamps": True},
        {"return_timestamps": True, "repetition_penalty": 1.5},
        {"return_timestamps": True, "temperature": (0.0, 0.4, 0.8), **THRESHOLDS, **recordings(2.5, 1.2)},
        {"return_timestamps": True, "temperature": 0.0, "num_beams": 2, **THRESHOLDS, **recordings(2)},
    ],
    ids=["languages", "beams", "penalty", "fallback", "silence"],
)
def test_what_needs_the_logits(whisper, arguments):
    results = []
    for model in whisper:
        torch.manual_seed(0)
        results.append(model.generate(**sources(model) | arguments).tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("made", range(6))
def test_the_rule_for_timestamps_is_the_librarys(made):
    """For any tokens so far, and logits that lean to timestamps or to words."""
    config, begin, rows = tiny("whisper").generation_config, 3, 300
    words, stamps = torch.randint(50, (rows, 12)), torch.randint(FIRST_TIMESTAMP, 96, (rows, 12)).sort(1).values
    tokens = torch.where(torch.rand(rows, 12) < 0.5, words, stamps)
    logits = torch.randn(rows, 96) + 3 * torch.randn(rows, 1) * (torch.arange(96) >= FIRST_TIMESTAMP)
    want = transformers.WhisperTimeStampLogitsProcessor(config, begin)(tokens[:, : begin + made], logits)
    parameters = begin, FIRST_TIMESTAMP, config.eos_token_id, FIRST_TIMESTAMP + config.max_initial_timestamp_index
    assert torch.equal(timed(logits, Situation(tokens, torch.tensor(begin + made), torch.tensor(parameters))), want)


@pytest.mark.slow
def test_a_window_is_encoded_once(whisper, monkeypatch):
    runs, find = [], Encoder._program
    monkeypatch.setattr(Encoder, "_program", lambda self, source: runs.append(source) or find(self, source))
    whisper[1].reset()
    whisper[1].generate(**recordings(1), temperature=(0.0, 0.5), force_unique_generate_call=True, **THRESHOLDS)
    assert len({*runs}) == 1


@pytest.mark.slow
def test_scores_come_back_by_request(whisper):
    want, got = (x.generate(**sources(x), return_dict_in_generate=True, output_scores=True) for x in whisper)
    torch.testing.assert_close((got.sequences, got.scores), (want.sequences, want.scores), atol=2e-4, rtol=2e-4)


@pytest.mark.slow
def test_features_of_another_length_are_named(whisper):
    with pytest.raises(pumice.InputError, match=rf"input_features of the shape \(1, 8, 20\).*length {FRAMES}"):
        whisper[1].generate(torch.zeros(1, 8, 20))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [recordings(1, 0.7), {"num_beams": 2, **recordings(1)}, {"condition_on_prev_tokens": True, **recordings(2.5, 2)}],
    ids=["batch", "beams", "long"],
)
def test_the_time_of_each_token(whisper, arguments, monkeypatch):
    model, ours = whisper
    monkeypatch.setattr(model.config, "_attn_implementation", "sdpa")  # The library leaves it changed.
    arguments = arguments | {"return_timestamps": True, "return_token_timestamps": True}
    got = ours.generate(**arguments)
    assert model.config._attn_implementation == "sdpa"
    torch.testing.assert_close(got, model.generate(**arguments))


@pytest.mark.slow
@pytest.mark.network
def test_whisper_tiny(tmp_path):
    require(shutil.which("espeak-ng"), "espeak-ng")
    audio = np.zeros(36 * RATE, np.float32)
    said = {0: "Today is very good, so we will walk.", 24: "Good morning.", 32: "Thank you very much."}
    for second, words in said.items():
        subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "speech.wav", words], check=True)
        speech = read_audio(tmp_path / "speech.wav")
        audio[second * RATE :][: len(speech)] = speech
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    ours = pumice.from_pretrained(name, precision="fp32", fallback="error")
    processor = transformers.AutoProcessor.from_pretrained(name)
    settings = {"sampling_rate": RATE, "truncation": False, "return_attention_mask": True, "return_tensors": "pt"}
    short, long = processor(audio[: 5 * RATE], **settings), processor(audio, **settings)

    assert "very good" in processor.decode(assert_generates_alike(model, ours, **short)[0])
    timed = {"return_timestamps": True, "return_token_timestamps": True}
    torch.testing.assert_close(ours.generate(**short, **timed), model.generate(**short, **timed))
    whole = assert_generates_alike(model, ours, **long, return_timestamps=True)
    assert "very much" in processor.decode(whole[0])

    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor, "device": "cpu"}
    pipes = (transformers.pipeline("automatic-speech-recognition", x, **parts) for x in (model, ours))
    want, got = (pipe(audio[: 5 * RATE], return_timestamps=True) for pipe in pipes)
    assert got == want
