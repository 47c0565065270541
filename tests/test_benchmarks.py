import json
import subprocess
import sys

import pytest
import torch

from benchmarks import report, seeded_gguf
from benchmarks.measure import is_right
from benchmarks.suite import FULL, Row, Variant
from tests.integrations.checkpoints import load

MACHINE = {"vulkan": "a device", "driver": "a driver", "torch": "2.13"}


def test_variants_are_written_as_they_are_read():
    texts = [text for item in FULL for text in item.partition("@")[2].split(",")]
    assert [str(Variant.parse(text)) for text in texts] == texts
    with pytest.raises(ValueError, match="fp16\\+fast"):
        Variant.parse("fp16+fast")


def test_wrong_outputs_are_caught():
    want = torch.randn(100, 8)
    swapped = want[[1, 0, *range(2, 100)]]
    assert is_right([want], [want], "fp32", ranked=False) and is_right([swapped], [want], "fp32", ranked=True)
    for got in (2 * want, swapped, want[:1], want * torch.nan):
        assert is_right([got], [want], "fp32", ranked=False) is False
    assert is_right([want.flip(0)], [want], "fp32", ranked=True) is False


def test_a_ratio_is_against_the_fastest_sound_peer_of_that_precision():
    peers = [("eager half", "fp16", 9.0, 1.0), ("graph half", "fp16", 3.0, 0.995), ("compile half", "fp16", 1.0, 0.5)]
    rows = [Row("minilm", "torch", n, p, ms, pinned_ms=ms, cosine=c, right=c == 1) for n, p, ms, c in peers]
    rows.append(Row("minilm", "torch", "graph fp32", "fp32", 2.0, pinned_ms=2.0, cosine=1.0, right=True))
    ours = Row("minilm", "pumice", "fp16", "fp16", 2.0, cosine=1.0, right=True, setup_s=1)
    assert "| 3.00 (graph half) | 1.50 |" in report.markdown(MACHINE, [ours, *rows])
    assert ">1.50<" in report.chart([ours, *rows])
    assert report.ratio(Row("minilm", "pumice", "fp16", "fp16", 2.0, right=False), rows) is None


@pytest.mark.slow
def test_a_model_that_fails_does_not_lose_the_others(tmp_path, request):
    results, profile = tmp_path / "results.json", tmp_path / "profile.txt"
    words = ["absent", "rife_warp", "--variants", "fp32", "--peers", "--json", results, "--profile", profile]
    command = [sys.executable, "-m", "benchmarks", *words]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "| rife_warp | fp32 |" in done.stdout, done.stderr
    absent, timed = json.loads(results.read_text())["rows"]
    assert "KeyError" in absent["error"] and timed["right"] and timed["ms"] > 0
    assert "grid_sampler" in profile.read_text()


@pytest.mark.parametrize("kind", seeded_gguf.KINDS)
def test_seeded_gguf_files_hold_ordinary_weights(tmp_path, kind):
    seeded_gguf.write(tmp_path / "model.gguf", "tiny", kind)
    weight = load(tmp_path / "model.gguf").model.lm_head.weight.read()
    assert abs(weight.mean()) < 0.003 and 0.01 < weight.std() < 0.04
