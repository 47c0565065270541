"""How `scripts/vendors` judges a driver. The real ones are fetched and run by the script itself."""

import contextlib
import os
import sys

import pytest
import torch

from pumice.diagnostics.cases import Case
from vendors.compilers import Compiler
from vendors.survey import survey

DRIVER = """
import json, os, sys
print(json.dumps([json.dumps({"name": "Fragile", "driver": "1"}), []]), flush=True)
for line in sys.stdin:
    if json.loads(json.loads(line)[0])["name"] == os.environ["CRASHES_ON"]:
        print("assertion failed", file=sys.stderr, flush=True)
        os.abort()
    print(json.dumps({"VGPRs": 256, "Spilled VGPRs": 9}), flush=True)
"""
CASES = {
    "product": Case(lambda: (torch.mm, torch.ones(9, 9), torch.ones(9, 9))),
    "negation": Case(lambda: (torch.neg, torch.ones(9))),
    "negation again": Case(lambda: (torch.neg, torch.ones(9))),
}


class Fragile:
    cores = None

    def __init__(self, crashes_on):
        self.crashes_on = crashes_on

    def python(self):
        return [sys.executable, "-c", DRIVER], {**os.environ, "CRASHES_ON": self.crashes_on}


def findings(crashes_on):
    with contextlib.closing(Compiler(Fragile(crashes_on))) as compiler:
        return [
            (x.workload, x.kernel.name, x.crash, x.spills, x.fails) for x in survey(CASES, {"x": compiler}, None, 1)
        ]


@pytest.fixture(autouse=True)
def no_stored_statistics(monkeypatch, tmp_path):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))


def test_a_crash_names_its_kernel_and_the_rest_are_built():
    negation = ("negation", "pointwise", "", 9, False)
    assert findings("matmul") == [("product", "matmul", "Aborted. assertion failed", 0, True), negation]
    # The crash is not remembered, and the result is. A product must not spill, though pointwise work may.
    assert findings("pointwise") == [("product", "matmul", "", 9, True), negation]
