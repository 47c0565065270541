"""PyTorch's operators change from release to release."""

import pytest
import torch

import pumice
from pumice.lowering.core import registry
from pumice.lowering.core.registry import aten, lowers
from tests.support import as_module, assert_matches

MISSING = {"aten.cholesky.default is missing", "aten._upsample_lanczos2d_aa is missing"}  # From 2.14, and in 2.11.


@pytest.fixture
def library(monkeypatch):
    """Adds operators as a later release might, and forgets what the test registers."""
    before = dict(registry.LOWERINGS)
    monkeypatch.setattr(registry, "LEFT_OUT", [])
    with torch.library._scoped_library("aten", "FRAGMENT") as scoped:
        yield scoped
    registry.LOWERINGS.clear()
    registry.LOWERINGS.update(before)


def define(library, schema, function, key="CompositeExplicitAutograd"):
    library.define(schema)
    library.impl(schema.partition("(")[0], function, key)


def run(function):
    x = torch.arange(6.0)
    program = pumice.compile(as_module(function), (x,))
    assert_matches(program(x), function(x))
    return [host.reason for host in program.report().host_ops]


def test_every_operator_that_is_named_is_lowered_once():
    assert set(registry.LEFT_OUT) <= MISSING


def test_a_missing_operator_is_skipped(library):
    before = dict(registry.LOWERINGS)
    lowers(aten.dropped, aten.dropped.default, aten.flip.dropped)(lambda x: x)
    assert before == registry.LOWERINGS and len(registry.LEFT_OUT) == 3
    with pytest.raises(pumice.LoweringError, match="has no aten.dropped"):
        aten.dropped(torch.ones(1))


def test_a_new_operator_goes_to_its_decomposition(library):
    define(library, "tripled(Tensor self) -> Tensor", lambda x: x * 3, "CompositeImplicitAutograd")
    assert run(torch.ops.aten.tripled) == []


@pytest.mark.filterwarnings("ignore::pumice.PumiceWarning")
def test_a_new_overload_goes_to_the_host(library):
    define(library, "copied(Tensor self) -> Tensor", torch.clone)
    define(library, "copied.twice(Tensor self) -> Tensor", lambda x: x * 2)
    lowers(aten.copied)(lambda x: x)
    assert run(lambda x: aten.copied.default(x) + aten.copied.twice(x)) == ["has no GPU lowering"]


@pytest.mark.filterwarnings("ignore::pumice.PumiceWarning")
def test_a_new_argument_goes_to_the_host_only_where_it_is_used(library):
    schema = "moved(Tensor self, int shift=0, *, float gain=1.0) -> Tensor"
    define(library, schema, lambda x, shift=0, gain=1.0: x * gain + shift)
    lowers(aten.moved)(lambda x: x)
    reasons = run(lambda x: aten.moved(x) + aten.moved(x, 2) + aten.moved(x, gain=3.0))
    assert [reason.split(",")[0] for reason in reasons] == ["is given shift", "is given gain"]
