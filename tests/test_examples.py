"""The examples, on published weights, against transformers."""

import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import torch
import transformers

from examples import embed, generate, transcribe
from tests.support import require

pytestmark = pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")


@pytest.mark.network
def test_embed_finds_lines_by_meaning(tmp_path, capsys):
    filler = [f"Invoice {n} is overdue." + " Please pay." * (n % 3) for n in range(31)]
    lines = ["Volcanic rock can be light enough to float.", "", *filler, "The cat sleeps on the sofa."]
    (file := tmp_path / "notes é.txt").write_text("\n".join(lines), encoding="utf-8")
    embed.main([str(file), "a napping pet", "buoyant stone", "--top", "1"])
    _, pet, _, stone = capsys.readouterr().out.splitlines()
    assert pet.endswith(f"line 34: {lines[-1]}") and stone.endswith(f"line 1: {lines[0]}")


@pytest.mark.slow
@pytest.mark.network
def test_embeddings_of_any_length_match_pytorch():
    embedder = embed.Embedder("sentence-transformers/all-MiniLM-L6-v2", fallback="error")
    texts = ["More than fits. " * 200, "", "Short."]
    with torch.no_grad():
        want = torch.cat([embedder.model(*embedder.tokenize([text])) for text in texts])
    torch.testing.assert_close(embedder(texts), want, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("rate", "width", "channels"),
    [(8000, "PCM_U8", 1), (16_000, "PCM_16", 1), (44_100, "PCM_24", 2), (48_000, "PCM_32", 6), (22_050, "FLOAT", 2)],
)
def test_wav_files_of_any_kind_become_16_khz_mono(tmp_path, rate, width, channels):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    soundfile.write(tmp_path / "a.wav", np.outer(tone(rate), gains), rate, width, format="WAVEX")
    np.testing.assert_allclose(transcribe.read_audio(tmp_path / "a.wav")[99:-99], tone(16_000)[99:-99], atol=0.02)


@pytest.mark.parametrize(
    ("example", "contents", "message"),
    [
        (embed, None, "Cannot read"),
        (embed, b"\xff\xfe\x00", "as UTF-8"),
        (embed, b"\n \n", "no text"),
        (transcribe, None, "No such file"),
        (transcribe, b"not a sound", "as audio"),
    ],
)
def test_a_bad_file_gets_a_message(tmp_path, example, contents, message):
    if contents:
        (tmp_path / "file").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        example.main([str(tmp_path / "file")])


@pytest.mark.slow
@pytest.mark.network
def test_whisper_gives_the_transcript_of_transformers(tmp_path):
    require(shutil.which("espeak-ng"), "espeak-ng")
    name = "openai/whisper-tiny"
    transcriber = transcribe.Transcriber(name, fallback="error")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    processor = transformers.WhisperProcessor.from_pretrained(name)
    # The second recording fills the window, and finds the state that the first one left.
    for sentence, samples in [
        ("Today is very good, so we will walk.", None),
        ("Thank you very much.", transcribe.WINDOW),
    ]:
        subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "speech.wav", sentence], check=True)
        audio = transcribe.read_audio(tmp_path / "speech.wav")
        audio = torch.cat([audio, torch.zeros(transcribe.WINDOW)])[: samples or len(audio)]
        features = processor(audio.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
        want = processor.decode(model.generate(features)[0], skip_special_tokens=True).strip()
        assert "very" in want
        assert transcriber(audio) == want


@pytest.fixture(scope="module")
def small_chat_model(tmp_path_factory):
    """SmolLM2's tokenizer and chat template, on a model of random weights that compiles in seconds."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.network
@pytest.mark.parametrize("published", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_chat_of_two_turns_streams_the_replies_of_transformers(small_chat_model, published, capsys):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct" if published else small_chat_model
    turns = ["What is the capital of France?", "And of Italy?"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(name), []
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=10, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})

    with pytest.raises(SystemExit, match="larger --capacity"):
        generate.main([*turns, "Too long. " * 50, "--model", name, "--max-tokens", "10", "--capacity", "128"])
    assert capsys.readouterr().out == "".join(message["content"] + "\n" for message in messages[1::2])
