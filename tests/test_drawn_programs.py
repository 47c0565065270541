"""A few of the programs of `python -m fuzz`, and proof that such programs find a miscompile."""

import inspect

import pytest

from fuzz.trial import Verdict, run
from pumice.ir import verify
from pumice.passes.fusion import legality
from pumice.passes.graph import orientation


# 2018 cuts the parts of a dynamic product to fit. In 1409 a window crosses the borders of parts, with four bindings.
@pytest.mark.parametrize("seed", [*range(10), 2018, pytest.param(1409, marks=pytest.mark.slow)])
def test_drawn_program(seed):
    result = run(seed)
    assert not result.verdict.fails, str(result)


def _transpose_paired_products(monkeypatch):
    source = inspect.getsource(orientation._oriented)
    exec(source.replace("node.paired or ", ""), scope := dict(vars(orientation)))
    monkeypatch.setattr(orientation, "_oriented", scope["_oriented"])


def _join_a_product_with_two_writers(monkeypatch):
    for rule in "_can_hand_over", "_can_move":
        monkeypatch.setattr(legality.Fuser, rule, lambda *_: True)


# A change to the steps draws other programs. New seeds are found by running a few hundred with the fault put in.
@pytest.mark.parametrize(("seed", "spoil"), [(279, _transpose_paired_products), (56, _join_a_product_with_two_writers)])
def test_a_miscompile_is_found_by_the_rules_and_by_its_values(monkeypatch, seed, spoil):
    assert run(seed).verdict is Verdict.RIGHT
    spoil(monkeypatch)
    assert "InvalidGraph" in run(seed).detail
    monkeypatch.setattr(verify, "RULES", ())
    assert run(seed).verdict is Verdict.WRONG
