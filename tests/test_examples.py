"""The examples, on published weights, against transformers."""

import re
import shutil
import subprocess

import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers

from examples import embed, finetune, generate, transcribe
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
        (finetune, None, "Cannot read"),
        (finetune, b" ", "no text"),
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
def test_transcribe_prints_what_was_said_and_when(tmp_path, capsys):
    require(shutil.which("espeak-ng"), "espeak-ng")
    subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "speech.wav", "Thank you very much."], check=True)
    transcribe.main([str(tmp_path / "speech.wav")])
    assert re.fullmatch(r"\[  0\.00 to   [1-3]\.\d\d\] Thank you very much\.\n", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.network
def test_generate_streams_the_reply_of_transformers(capsys):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(name), [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=10)[0, prompt["input_ids"].shape[1] :]
    generate.main([question, "--max-tokens", "10", "--precision", "fp32"])
    assert capsys.readouterr().out == tokenizer.decode(reply, skip_special_tokens=True) + "\n"


@pytest.mark.slow
@pytest.mark.network
def test_finetune_learns_a_text_and_saves_the_adapter(tmp_path, capsys):
    (file := tmp_path / "notes.txt").write_text(text := "Pumice is a rock that trains on any GPU.")
    finetune.main([str(file), "-o", str(tmp_path), "--steps", "7", "--batch", "1", "--quantize", "int4"])
    first, last = map(float, re.search(r"from ([\d.]+) to (\d+\.\d+)", capsys.readouterr().out).groups())
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(model.name_or_path)(text, return_tensors="pt").input_ids
    assert max(last, finetune.next_token_loss(model, ids)) < 0.8 * first
