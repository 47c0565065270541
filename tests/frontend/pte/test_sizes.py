"""Sizes that are 0 or 1 just when an input is at its bound, which is where tracing looks."""

from pathlib import Path

import pytest
import torch

import pumice
from pumice.frontend.pte.export import Rebuilt, export
from pumice.frontend.pte.link import link
from pumice.frontend.pte.model import Call, Method, Program, TensorValue, ValueList
from pumice.frontend.pte.storage import Storage


def padding_method(bound, by):
    """Pads a bounded [2, length] with zeros to [2, 32]."""
    x, y = TensorValue(torch.float32, (2, bound), (0, 1), True), TensorValue(torch.float32, (2, 32), (0, 1))
    zeros = TensorValue(torch.float32, (2, 31), (0, 1), True)
    values = (x, y, 1, 0, 32, 0, 0, ValueList((6, 5)), 2, ValueList((8, 5)), zeros, ValueList((0, 10)))
    calls = (Call("aten.sym_size.int", (0, 2, 3)), Call("executorch_prim.sub.Scalar", (4, 3, 5)))
    if by == "pad":
        calls += (Call("aten.constant_pad_nd.out", (0, 7, 6, 1, 1)),)
    else:
        calls += (Call("aten.full.out", (9, 6, 10, 10)), Call("aten.cat.out", (11, 2, 1, 1)))
    return Method("forward", values, calls, (0,), (1,), "", "")


@pytest.mark.parametrize("by", ["pad", "cat"])
@pytest.mark.parametrize("bound", [31, 32])
def test_padding_up_to_the_bound_leaves_the_length_free(bound, by):
    method = padding_method(bound, by)
    storage = Storage(Path("unused.pte"), Program((method,), {}))
    rebuilt = pumice.compile(export(Rebuilt(method, link(method, storage).routine, storage)), fallback="error")
    for length in (1, 7, bound):
        x = torch.randn(2, length)
        torch.testing.assert_close(rebuilt(x), (torch.nn.functional.pad(x, (0, 32 - length)),))
