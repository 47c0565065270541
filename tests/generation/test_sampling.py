"""The samplers, on a network whose logits are chosen by the first token of the prompt."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from pumice.compiler import build_captured, decompositions
from pumice.generation.decoder import Decoder, Sequences
from pumice.generation.methods import capture_methods
from pumice.generation.settings import Settings
from pumice.options import Options
from pumice.runtime import Program
from tests.generation.decoders import VOCABULARY

FILTERS = {
    "top-k": Settings(top_k=5, temperature=2.0),
    "the longest shortlist": Settings(top_k=64, temperature=50.0),
    "all of them": Settings(top_k=20, top_p=0.7, min_p=0.3, temperature=1.5),
    "top-k and top-p": Settings(top_k=12, top_p=0.6, temperature=3.0),
    "a large top-k and top-p": Settings(top_k=70, top_p=0.15, temperature=4.0),
    "a large top-k": Settings(top_k=66, temperature=1e4),
    "top-p": Settings(top_p=0.4, temperature=0.5),
    "a tiny top-p": Settings(top_p=1e-9),
    "min-p": Settings(min_p=0.4),
    "more than there are": Settings(top_k=10**6, temperature=0.3),
}
QUICK = ("top-k", "the longest shortlist", "all of them", "top-k and top-p", "a large top-k and top-p")


def logits():
    """Both signs; the best in one group, at both ends, and scattered; and some that cannot be."""
    scores = 3 * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0)) - 10
    scores[[0, 1, 2, 3, VOCABULARY - 1]] = torch.tensor([0.3, 0.7, -0.2, 0.0, 0.9])
    scores[1000:1400] = -torch.inf
    return scores


def filtered(settings):
    """As the library does it."""
    warpers = [transformers.TemperatureLogitsWarper(settings.temperature)]
    warpers += [transformers.TopKLogitsWarper(settings.top_k)] if settings.top_k else []
    warpers += [transformers.TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []
    scores = logits().double()[None]
    for warper in (*warpers, transformers.MinPLogitsWarper(settings.min_p)):
        scores = warper(None, scores)
    return scores[0]


class Table(torch.nn.Module):
    def __init__(self):
        super().__init__()
        allowed = [logits().masked_fill(filtered(x).isinf(), -torch.inf) for x in FILTERS.values()]
        self.register_buffer("rows", torch.stack([logits(), *allowed]))

    def forward(self, feed):
        first = torch.where(feed.start == 0, feed.tokens[:, 0], feed.recall("first", (), torch.int64))
        feed.retain("first", first)
        return self.rows[first][:, None]


@pytest.fixture(scope="module")
def draws():
    options = Options(fallback="error")
    methods = capture_methods(Table(), decompositions(options), 64, in_chunks=False)
    decoder = Decoder(Program(build_captured([*methods.values()], options).bundle), 64, rewinds=False)

    def draws(row, settings, rows, count):
        prompt, found = Sequences.of(np.full((rows, 1), row), np.zeros(1, int), True), []
        settings = replace(settings, draws=True, seed=7)
        decoder.generate(prompt, count, settings, prompt.tokens, lambda tokens, _: found.append(tokens) or True)
        return np.stack(found, 1)

    return draws


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in FILTERS])
def test_the_filters_pass_the_tokens_that_the_librarys_do(draws, name):
    """A token's variate depends on no filter. So the same one wins among logits that were filtered beforehand."""
    settings, row = FILTERS[name], 1 + list(FILTERS).index(name)
    allowed = int(filtered(settings).isfinite().sum())
    plain = Settings(temperature=settings.temperature, top_k=64 if allowed <= 64 else 0)
    shape = (8, 60) if settings.top_k in range(1, 65) else (4, 10 if name in QUICK else 50)
    got = draws(0, settings, *shape)
    assert got.tolist() == draws(row, plain, *shape).tolist()
    assert len(np.unique(got)) >= min(allowed, 4)


@pytest.mark.parametrize("name", ["top-k", "all of them", pytest.param("min-p", marks=pytest.mark.slow)])
def test_tokens_come_as_often_as_they_should(draws, name):
    got, chances = draws(0, FILTERS[name], 10 if FILTERS[name].top_k else 8, 60), filtered(FILTERS[name]).softmax(0)
    expected = got.size * chances.numpy()
    counts = np.bincount(got.ravel(), minlength=VOCABULARY)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()
    for first, second in ((got[1:], got[:-1]), (got[:, 1:], got[:, :-1])):  # Neither rows nor steps go together.
        assert abs((first == second).mean() - chances.square().sum()) < 0.08
