"""Blobs that are made as they are read reach the device whole, by every route."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import pumice
from pumice.plan.streams import Streamed
from pumice.runtime.courier import courier_of
from pumice.vulkan import open_device
from pumice.vulkan.memory import Buffer, Memory, Range
from tests.support import assert_matches


def streamed(data, rng):
    """Every piece comes in the same memory."""

    def pieces():
        shared = np.empty_like(data)
        for start, stop in itertools.pairwise(sorted([0, *rng.integers(data.size + 1, size=3), data.size])):
            shared[: stop - start] = data[start:stop]
            yield shared[: stop - start]

    return Streamed(data.size, pieces)


def test_pieces_of_any_length_land_at_their_offsets_with_zeros_between(route):
    rng, device, want = np.random.default_rng(0), open_device(), np.zeros(1 << 19, np.uint8)
    place = Range(Buffer(device, want.size, Memory.DEVICE), 0, want.size)
    for _ in range(10):
        want[:], contents = 0, []
        for start, stop in np.sort(rng.integers(want.size, size=12)).reshape(-1, 2).tolist():
            data = want[start:stop] = rng.integers(1, 256, stop - start, np.uint8)
            contents.append((start, streamed(data, rng) if rng.random() < 0.7 else data))
        courier_of(device).write(place, contents[::-1])
        assert (courier_of(device).read(place) == want).all()


@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_weights_that_only_the_device_has_are_kept_and_saved(route, storage, tmp_path):
    model, x = nn.Linear(256, 200).eval(), torch.randn(2, 256)
    program = pumice.compile(model, (x,), storage=storage)
    with torch.no_grad():
        program.load_state_dict({"bias": model.bias.normal_()}, strict=False)
        want = model(x)
        model.weight.zero_()
    program.save(tmp_path / "model")
    assert_matches([program(x), pumice.load(tmp_path / "model")(x)], [want, want])
