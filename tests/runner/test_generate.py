"""`pumice-run --generate` on a saved language model."""

import numpy as np
import pytest
import torch

import pumice
from tests.generation.decoders import BATCH, CONTEXT, IDS, SINGLE, VOCABULARY, llama
from tests.runner.conftest import INPUT_ERROR, USAGE_ERROR


def test_it_gives_the_tokens_of_python(run):
    _, model = llama()
    free = model.generate(**BATCH, max_new_tokens=4, repetition_penalty=1.3)[:, 7:]
    settings = {"eos_token_id": [int(free[0, 3]), int(free[1, 0])], "min_new_tokens": 1, "repetition_penalty": 1.3}
    model.save(run.model, **settings)
    long = torch.randint(3, VOCABULARY, (1, CONTEXT - 4))
    padded = np.where(IDS == 0, -1, IDS)
    run(padded, "--generate", "9", "-o", "batch", "--then", long[0].numpy(), "--generate", "9", "-o", "long")
    want = model.generate(**BATCH, max_new_tokens=9, **settings)[:, 7:].numpy()
    assert run.outputs("batch")[0].tolist() == np.hstack((padded, want)).tolist()
    assert run.printed.splitlines()[: want.shape[1]] == [" ".join(map(str, column)) for column in want.T]
    assert run.outputs("long")[0].tolist() == model.generate(long, max_new_tokens=4, **settings)[0].tolist()


@pytest.mark.slow
def test_the_cache_grows_and_a_seed_draws_as_in_python(run_both_ways):
    run, (_, model) = run_both_ways, llama()
    settings = {"do_sample": True, "top_p": 0.9, "min_new_tokens": 270}
    model.save(run.model, **settings)
    run(IDS[:1].int().numpy(), "--generate", "270", "--seed", str(int(torch.randint(1 << 62, ()))), "-o", "drawn")
    torch.manual_seed(0)
    assert run.outputs("drawn")[0].tolist() == model.generate(**SINGLE, max_new_tokens=270, **settings).tolist()


def test_refusals(run):
    _, model = llama()
    with pytest.raises(pumice.FileFormatError, match="NoRepeatNGram"):
        model.save(run.model, no_repeat_ngram_size=2)
    model.save(run.model)
    bad = np.ones(CONTEXT, np.int64), np.array([VOCABULARY]), np.zeros(3, np.float32), np.zeros((1, 0), np.int64)
    run("--keep-going", *[x for ids in bad for x in ("--then", ids, "--generate", "2")][1:], status=INPUT_ERROR)
    for message in (f"context is {CONTEXT}", f"index {VOCABULARY} is out of range", "must be integers"):
        assert message in run.printed
    assert "--generate N" in run(IDS.numpy(), status=USAGE_ERROR).printed
