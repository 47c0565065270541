"""What a program takes and gives back."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import pumice
from pumice.errors import InputError
from pumice.runtime import DeviceTensor
from tests.support import as_module, assert_matches, check, run_python

Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Box:
    inside: torch.Tensor
    label: torch.Tensor | None = None


torch.export.register_dataclass(Box, serialized_type_name="tests.Box")


class Scaled(nn.Module):
    def forward(self, x, y, scale=1.0, *, shift=None):
        return (x + y) * scale + shift["by"][0]


@pytest.fixture(scope="module")
def scaled():
    rows = Dim("rows", min=2, max=9)
    arguments = (torch.ones(4, 3), torch.ones(4, 3), 2.0), {"shift": {"by": [torch.ones(3)]}}
    shapes = {"x": {0: rows}, "y": {0: rows}, "scale": None, "shift": {"by": [None]}}
    return pumice.compile(torch.export.export(Scaled(), *arguments, dynamic_shapes=shapes))


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


X = torch.arange(12.0).reshape(4, 3)
SHIFT = {"by": [torch.ones(3)]}


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.T.contiguous().T,
        lambda x: torch.cat([x, x])[4:],
        lambda x: torch.stack([x, x], -1)[..., 1],
        lambda x: torch.complex(x, -x).conj().imag,
        lambda x: torch._neg_view(-x),
        lambda x: x.clone().requires_grad_(),
        nn.Parameter,
        lambda x: x.numpy(),
        lambda x: np.asfortranarray(x.numpy()),
        lambda x: x.numpy().astype(">f4"),
        lambda x: x.flip(0).numpy()[::-1],
        lambda x: np.frombuffer(b"\0" + x.numpy().tobytes(), "f4", offset=1).reshape(4, 3),
        lambda x: OnlyDLPack(x.numpy()),
    ],
)
def test_any_form_of_tensor_gives_the_same_kind_back(scaled, form):
    scaled(X, X, shift=SHIFT)  # From here on, plain tensors take the short way.
    x = form(X)
    result = scaled(x, x, shift={"by": [np.ones(3, "f4")]})
    assert type(result) is (torch.Tensor if isinstance(x, torch.Tensor) else np.ndarray)
    np.testing.assert_array_equal(np.asarray(result), (X * 4 + 1).numpy(), strict=True)


def test_arguments_go_by_position_or_name_and_constants_may_be_left_out(scaled):
    want = (X + 1) * 2 + 1
    assert_matches(scaled(X, torch.ones(4, 3), 2, shift=SHIFT), want)
    assert_matches(scaled(shift={"by": (torch.ones(3),)}, y=torch.ones(4, 3), x=X), want)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, r"takes 4 arguments \(x, y, scale, shift\), but was not given 'y'"),
        ((X, X, 2.0, X, X), {}, "5 positional arguments"),
        ((X, X), {"x": X}, "'x' twice"),
        ((X, X), {"mask": X}, "'mask', which it was not compiled with"),
        ((X, X, 3.0), {}, "'scale' was fixed at 2.0 .* but is 3.0"),
        ((X, X), {"shift": {"to": [X]}}, r"'shift' must be a dict with exactly \['by'\], not a dict with \['to'\]"),
        ((X, X), {"shift": {"by": X}}, "must be a tuple or list of 1, not a Tensor"),
        ((X, X.tolist()), {}, "'y' must be a torch tensor or a NumPy array, not list"),
        ((X, None), {}, "not NoneType"),
        ((X, X.double()), {}, r"'y' has dtype float64, but the program takes float32. Call .to\(torch.float32\)"),
        ((X, np.ones((4, 3))), {}, r"Call .astype\(np.float32\)"),
        ((X, X.int()), {}, "has dtype int32"),
        ((X, X.to("meta")), {}, r"on the device meta. Call .cpu\(\)"),
        ((X, X.to_sparse()), {}, "sparse"),
        ((X, np.ma.array(X.numpy())), {}, "masked array"),
        ((X[0], X), {}, r"'x' has shape \(3,\), but the program takes \(\w+, 3\)"),
        ((X, X[:, :2]), {}, "'y' has shape .* Dimension 1 must be 3, not 2. To take other sizes, declare them"),
        ((X, X[:3]), {}, r"Dimension 0 must be \d, not \d \(\w+ = \d, from dimension 0 of '[xy]'\)"),
        ((torch.ones(10, 3),) * 2, {}, "has size 10 in dimension 0, but the program was compiled for . to 9"),
    ],
)
def test_bad_arguments_are_named_and_do_no_harm(scaled, args, kwargs, message):
    with pytest.raises(InputError, match=message):
        scaled(*args, **{"shift": SHIFT, **kwargs})
    assert_matches(scaled(X, X, shift=SHIFT), X * 4 + 1)


def test_a_derived_size_must_be_whole():
    program = check(lambda x: x.reshape(-1, 2).sum(1), torch.ones(8), dynamic_shapes=[{0: 2 * Dim("half", max=9)}])
    with pytest.raises(InputError, match="size 7 in dimension 0.* to 18, in steps of 2"):
        program(torch.ones(7))


def nested(box, pair):
    total = box.inside + pair.low
    return {"box": Box(total), 3: [Pair(pair.high * 2, None), "text", 1.5], "best": total.max(0)}


def test_nested_arguments_and_results_before_and_after_saving(tmp_path):
    arguments = (Box(X), Pair(X + 1, X + 2))
    program = pumice.compile(as_module(nested), arguments)
    program.save(tmp_path / "m.pumice")
    for each in (program, pumice.load(tmp_path / "m.pumice")):
        result = each(*arguments)
        assert_matches(result, nested(*arguments))
        assert (type(result["box"]), type(result[3][0])) == (Box, Pair)
        with pytest.raises(InputError, match="Box with exactly"):
            each(Box(X, X), arguments[1])

    code = """
import sys, numpy, pumice
x = numpy.ones((4, 3), "f4")
result = pumice.load(sys.argv[1])({"inside": x}, (x, x))
low, high = pair = result[3][0]
print(result["box"].inside.sum(), result["box"][0].shape, low is pair.low, high, "torch" in sys.modules)
"""
    assert run_python(code, tmp_path / "m.pumice").strip() == "24.0 (4, 3) True None False"


def test_a_hugging_face_output_keeps_its_class(tmp_path):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    program = check(lambda x: outputs.BaseModelOutputWithPooling(last_hidden_state=x + 1, pooler_output=x[0] * 2), X)
    program.save(tmp_path / "m.pumice")
    result = pumice.load(tmp_path / "m.pumice")(X)
    assert type(result) is outputs.BaseModelOutputWithPooling
    assert_matches((result.last_hidden_state, result[1], result.attentions), (X + 1, X[0] * 2, None))


def test_no_result_shares_memory_with_an_argument_or_another_result():
    x = np.ones(3, np.float32)
    results = pumice.compile(as_module(lambda x: (x, x + 1, x + 1)), (torch.ones(3),))(x)
    x += 10
    results[1][:] = 0
    assert [result.tolist() for result in results] == [[1] * 3, [0] * 3, [2] * 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64, torch.bool, torch.float16, torch.int64])
def test_every_dtype_passes_in_and_out(dtype):
    x = torch.view_as_complex(torch.randn(3, 5, 2)) if dtype.is_complex else torch.randn(3, 5).relu().to(dtype)
    program = check(lambda x: x.flip(0), x, more_inputs=[(x.T.contiguous().T,)])
    assert_matches(program(x.conj()), x.conj().flip(0).resolve_conj())
    assert_matches(program(program.upload(x)).torch(), x.flip(0))


def test_float32_arrays_stand_for_bfloat16():
    x = torch.tensor([1.00390625, 1.01171875, -3.3e38, 3.4e38, float("nan"), 0.1])
    program = pumice.compile(as_module(lambda x: x.flip(0)), (x.bfloat16(),))
    np.testing.assert_array_equal(program(x.numpy()), x.bfloat16().flip(0).float().numpy(), strict=True)


@pytest.fixture(scope="module")
def mutating():
    return pumice.compile(as_module(lambda x, index: x.add_(1)[index]), (X.clone(), torch.zeros(2, dtype=torch.int64)))


@pytest.mark.parametrize("form", [torch.clone, lambda x: x.T.clone().T, lambda x: x.numpy().astype(">f4"), "upload"])
def test_a_mutated_argument_is_written_back_only_on_success(mutating, form):
    x = mutating.upload(X) if form == "upload" else form(X)
    with pytest.raises(InputError, match="7"):
        mutating(x, np.array([0, 7]))
    np.testing.assert_array_equal(x, X)
    result = mutating(x, np.array([0, 3]))
    assert isinstance(result, DeviceTensor) == (form == "upload")
    np.testing.assert_array_equal(x, X + 1)
    np.testing.assert_array_equal(result, X[[0, 3]] + 1)


@pytest.mark.parametrize("x", [np.broadcast_to(X.numpy(), (4, 3)), torch.ones(3).expand(4, 3)])
def test_a_mutated_argument_must_be_writable(mutating, x):
    with pytest.raises(InputError, match="changed by the model, but cannot be written"):
        mutating(x, np.array([0, 1]))


def test_a_mutated_argument_may_not_overlap_another():
    program = check(lambda x, y: x.add_(1) + y, torch.ones(4), torch.ones(4))
    memory = torch.ones(8)
    with pytest.raises(InputError, match="shares memory with"):
        program(memory[:4], memory[3:7])
    assert program(memory[::2], memory[1::2]).tolist() == [3] * 4


def test_a_method_is_chosen_by_name():
    exported = {name: torch.export.export(as_module(getattr(torch, name)), (X,)) for name in ("neg", "abs")}
    program = pumice.compile(exported)
    assert_matches(program.method("neg")(X), -X)
    for use in (lambda: program(X), lambda: program.method("exp")):
        with pytest.raises(InputError, match="one of: neg, abs"):
            use()
