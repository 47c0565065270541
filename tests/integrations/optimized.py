"""What the tests of `pumice.optimize` share."""

import contextlib
import re
import warnings

import torch

import pumice

_PRODUCT = re.compile(r"aten::(.*mm|matmul|linear|.*conv.*|.*attention.*|.*rnn.*)")


def compilations(thing):
    return [x for part in pumice.report(thing).parts for x in part.compilations]


def places(thing):
    return {part.name: part.place for part in pumice.report(thing).parts}


@contextlib.contextmanager
def warm(thing):
    """Nothing is compiled, nothing is warned of, and PyTorch's profiler sees no product."""
    before = compilations(thing)
    with warned(0), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    assert not (fresh := [x for x in compilations(thing) if x not in before]), fresh
    assert not (products := {x.name for x in profile.events() if _PRODUCT.fullmatch(x.name)}), products


@contextlib.contextmanager
def warned(times, match=""):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    ours = [str(x.message) for x in caught if x.category is pumice.PumiceWarning]
    ours = [message for message in ours if "software driver" not in message]
    assert len(ours) == times, ours
    assert all(re.search(match, message) for message in ours), ours
