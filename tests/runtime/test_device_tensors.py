"""A DeviceTensor's operators, with those of a torch tensor as the judge."""

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import pumice
from pumice.eager import programs
from tests.support import assert_matches, run_python

torch.manual_seed(0)
X, Y, I = torch.randn(3, 4, 5), torch.rand(4, 5) + 0.5, torch.tensor([[2, -1], [0, 1]])  # noqa: E741

# Each is given the three on the device, and then on the host.
QUICK = [
    "x[1], x[-1, 2, 3], x[:2], x[:, 1:4:2, None], x[..., -2:], x[2:1], x[None, ..., 0], x[np.int64(1)], list(y)",
    "x[i], x[:, i], x[i, :, I], x[1, :, [0, 4]], x[:, i, i[0]], x[i[0, 0]], x[[]], x[:, None, I.numpy()], x[True]",
    "x[x > 0], x[:, Y > 1], x[X[:, 0, 0] > 9], x[False]",
    "x.reshape(-1, 5), x.view((60,)), x.flatten(1), x[:1].squeeze(), x.unsqueeze(-1), x.unflatten(1, (2, 2))",
    "x.transpose(0, 2), x.permute(1, 2, 0), y.T, x.mT, y.expand(2, 4, 5), x.chunk(2, 1), x[0, 0, 0].reshape(1, 1)",
    "x + y, x + Y, Y + x, x + 2, 0.5 + x, x + y[0, 0], x[:, :1] + y, x[0, 0, 0] + 1, x[:0] + 1, x + np.float32(3)",
    "x @ y.T, x @ y[0], y[0] @ x.mT, Y @ x.mT, y[0] @ y[1], x[..., :0] @ y.T[:0]",
    "len(x), x.ndim, x.size(1), x.numel(), x[1, 2, 3].item(), int(i[0, 0]), i.tolist(), float(y[0, 0]), x.cpu()",
]
SLOW = [
    "x - y, 1 - x, Y - x, x * y, 3 * x, x / y, 2 / y, Y / y, y**2, 2**x, y**x, Y**y, x**3, -x, abs(x), +x",
    "x // y, x % y, 7 // y, 7 % y, Y // y, Y % y, i // 2, i % 3, i / 2, i * 0.5, i + True, i**2, -3 - i",
    "x < y, x >= 0, Y > x, 0 == i, I != i, i <= 0.5, (x > 0) & (y > 1), ~(x > 0) | True, i ^ 5, I & i, i << 2",
    "x.half() * 1e-3, x.half() + y, x.half() * y[0, 0], x.half() > 0.1, x.bfloat16()[1], x.long(), (x > 0)[:, 1]",
    "i.to(torch.uint8) / 300, i.to(torch.uint8) + 255, i.int() + i[0, 0], x * torch.tensor(2.0, dtype=torch.float64)",
    "(x * 1j)[:, 1], x.double()[i], x.reshape(3, 2, 2, 5, 1).permute(3, 2, 4, 1, 0)[None].expand(2, 5, 2, 1, 2, 3)",
    "x.sum(), x.sum(1), x.mean((0, 2), keepdim=True), x[:0].sum(0), (x > 0).sum(), (x > 2).any(), (x > -1).all(1)",
    "x.argmax(), x.argmin(-1), x.max(), tuple(x.min(1)), x.max(y), x.amax((1, 2)), x.softmax(1), y.log_softmax(-1)",
    "x.exp(), y.sqrt(), x.clamp(-1, 0.5), x.clamp(max=y), x.isnan(), x.round(), i @ i, x.half() @ y.half().T",
]


@pytest.mark.parametrize("code", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_as_in_pytorch(code):
    def results(move):
        return eval(code, globals(), {"np": np, "x": move(X), "y": move(Y), "i": move(I)})

    got = results(pumice.upload)
    assert code.startswith("len") or all(isinstance(x, pumice.DeviceTensor) for x in pytree.tree_leaves(got))
    assert_matches(pytree.tree_map_only(pumice.DeviceTensor, pumice.DeviceTensor.cpu, got), results(torch.clone))


def test_an_array_on_the_left_leaves_the_result_on_the_device():
    assert_matches((Y.numpy() + pumice.upload(Y)).cpu(), Y + Y)


def test_other_sizes_and_numbers_compile_nothing():
    compiled = []
    for size in (7, 1, 300):
        x = torch.randn(size + 1, size, 2)
        assert_matches((pumice.upload(x)[1:, :, 1] + size).cpu(), x[1:, :, 1] + size)
        compiled.append(programs._program.cache_info().misses)
    assert len(set(compiled)) == 1


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("x[3]", IndexError, "index 3 is out of bounds"),
        ("x[:, pumice.upload(I + 2)]", IndexError, "index 4 is out of range for a size of 4.$"),
        ("x[0, 0, 0, 0]", IndexError, "too many indices"),
        ("x[Y]", IndexError, "not float32"),
        ("x[Y > 0]", IndexError, r"mask of shape \[4, 5\]"),
        ("x[[0, 1], [0, 1, 2]]", IndexError, "cannot be broadcast"),
        ("x.reshape(7)", RuntimeError, "cannot take that shape"),
        ("x + I", RuntimeError, "broadcast"),
        ("x @ Y", RuntimeError, "5"),
        ("x @ Y.T.double()", RuntimeError, "not float32 and float64"),
        ("x & 1", RuntimeError, "not implemented"),
        ("bool(x)", RuntimeError, "not one number"),
        ("x.to('cuda')", RuntimeError, "cannot be moved"),
    ],
)
def test_a_mistake_is_an_input_error_and_of_pytorchs_kind(code, kind, message):
    with pytest.raises(kind, match=message) as caught:
        eval(code, globals(), {"x": pumice.upload(X)})
    assert isinstance(caught.value, pumice.InputError)


def test_without_the_compiler():
    printed = run_python("""
import sys
sys.modules["torch"] = None
import numpy, pumice
x = pumice.upload(numpy.arange(6)).reshape(2, -1)
print(len(x), x.tolist())
try:
    x + 1
except pumice.LoweringError as error:
    print(error)
""")
    assert "2 [[0, 1, 2], [3, 4, 5]]" in printed
    assert "needs the compiler, and so the package torch" in printed
