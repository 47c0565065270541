"""Real .pte files, compiled and run on the device against the results of the models they were exported from."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import pumice
from pumice.errors import PumiceWarning
from pumice.frontend import pte

SAMPLES = Path(__file__).parent / "samples"
REFUSED = {"ambiguous_input", "xnnpack_refused"}
CONTROL_FLOW = {"branch", "branches_and_loops"}
TOLERANCES = {"force_fp16": 5e-3}
WARNINGS = {
    "mutable_buffer": "every call starts from their initial values",
    "mutable_buffer_host": "start as zeros",
    "cache_on_host": "start as zeros",
    "state_shared": "start as zeros",
}


def calls(name):
    """Each recorded call in order, as (method, inputs, outputs)."""
    arrays = np.load(SAMPLES / f"{name}.npz")
    for label in dict.fromkeys(key.partition(".")[0] for key in arrays):
        inputs, outputs = (
            [torch.from_numpy(arrays[key]) for key in arrays if key.startswith(f"{label}.{side}")]
            for side in ("in", "out")
        )
        yield label.partition("@")[0], inputs, outputs


def compiled(name, **options):
    """Compiles a sample, which must warn if and only if its file has lost something."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = pumice.compile(SAMPLES / f"{name}.pte", fallback="error", **options)
    said = [str(w.message) for w in caught if w.category is PumiceWarning and ".pte" in str(w.message)]
    assert [WARNINGS.get(name, "no warning") in text for text in said] == [True] * (name in WARNINGS), said
    return program


def assert_replays(program, name, tolerance):
    for method, inputs, outputs in calls(name):
        results = pytree.tree_leaves(program.method(method)(*inputs))
        for result, output in zip(results, outputs, strict=True):
            torch.testing.assert_close(result, output, rtol=0, atol=tolerance if output.is_floating_point() else 0)


@pytest.mark.parametrize("name", sorted({path.stem for path in SAMPLES.glob("*.pte")} - REFUSED - {"nested"}))
def test_sample_runs_in_as_few_segments_as_can_be(name):
    program = compiled(name)
    assert not program.report().host_ops
    assert (program.report().segments == len(program.methods)) == (name not in CONTROL_FLOW)
    assert_replays(program, name, TOLERANCES.get(name, 1e-4))


def test_decomposed_attention_is_one_kernel_again():
    kernels = [kernel.name for kernel in compiled("attention").plan.kernels]
    assert kernels.count("attention") == 2  # The sample has a plain one and a causal one.


def test_half_precision_blob_compiles_in_half_precision():
    assert_replays(compiled("force_fp16", precision="fp16"), "force_fp16", 5e-3)


def test_nested_and_keyword_arguments_keep_their_structure():
    program = compiled("nested")
    [(_, (a, b, scale), (total, *parts))] = calls("nested")
    torch.testing.assert_close(program([a, b], True, scale=scale), {"sum": total, "parts": parts})
    assert list(program.methods) == ["forward"]


def test_mutated_input_is_written_back():
    [(_, (x, y), _)] = calls("mutated_input")
    expected = x + y
    compiled("mutated_input")(x, y)
    torch.testing.assert_close(x, expected)


def test_state_on_the_host_carries_over_and_resets():
    program = compiled("mutable_buffer_host")
    [(_, (x,), (first,))] = calls("mutable_buffer_host")
    program(x)
    assert not torch.allclose(program(x), first)
    program.reset()
    torch.testing.assert_close(program(x), first)


def test_swallowed_state_behaves_as_the_warning_says():
    program = compiled("mutable_buffer")
    assert_replays(program, "mutable_buffer", 1e-4)
    assert_replays(program, "mutable_buffer", 1e-4)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("dynamic_shapes", [(5, 11, 16)]),  # Over the bound.
        ("dynamic_shapes", [(3, 11, 8)]),  # Under the bound, but a weight fixes it.
        ("dynamic_derived", [(3,), (3,), (6,), (8,)]),  # The second is one longer than the first.
        ("dynamic_derived", [(3,), (4,), (6,), (9,)]),  # The last is a multiple of 4.
        ("dynamic_image", [(1, 3, 2, 8)]),  # Smaller than the kernel.
    ],
)
def test_sizes_that_the_operators_rule_out_are_refused(name, shapes):
    with pytest.raises(pumice.InputError):
        compiled(name)(*map(torch.zeros, shapes))


def test_writing_past_the_cache_is_refused():
    _, (q, k, v, _), _ = next(calls("cache_in_blob"))
    with pytest.raises(pumice.InputError):
        compiled("cache_in_blob")(q, k, v, torch.tensor([10]))


def test_methods_share_their_common_layer():
    encode, decode = (set(pte.load(SAMPLES / "two_methods.pte")[name].constants) for name in ("encode", "decode"))
    assert len(encode & decode) == 2


@pytest.mark.parametrize(("name", "bits"), [("linear_int4", 4), ("linear_int8", 8), ("int4_embedding", 4)])
def test_quantized_weights_stay_packed(name, bits):
    graph = pte.load(SAMPLES / f"{name}.pte")["forward"].graph
    nodes = graph.find_nodes(op="call_function", target=torch.ops.pumice.dequantize.default)
    assert {node.args[4] for node in nodes} == {bits}
    in_half_precision = 2 * sum(node.meta["val"].numel() for node in nodes)
    assert sum(block.size for block in compiled(name).plan.weights) < in_half_precision


def test_description_lists_blobs_and_host_calls():
    [method] = pte.describe(SAMPLES / "dynamic_shapes.pte").methods
    assert (method.name, method.inputs) == ("forward", ("float32[<=4, <=32, <=16]",))
    assert (method.blobs, method.host_calls) == (1, 1)
    assert "aten.linear.default" in method.steps[0].operators
    assert method.steps[1] == pte.Step(None, ("aten.mean.out",))
    assert pte.describe(SAMPLES / "xnnpack_refused.pte").methods[0].steps == (pte.Step("XnnpackBackend", ()),)
