"""Several methods, state, and files that are damaged or lack a part."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from torch import nn

import pumice
from tests.delegate.lowered import OURS, agrees, contents, exported, from_edge, in_one_step, loaded, partitioner
from tests.support import assert_matches

pytestmark = pytest.mark.slow
both_ways = pytest.mark.parametrize("lower", [in_one_step, from_edge])
WIDTH = 256


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.register_buffer("total", torch.ones(1, WIDTH))

    def add(self, x):
        self.total.add_(self.layer(x))
        return self.total.sum()

    def read(self, x):
        return self.layer(x).tanh() + self.total

    def store(self, x):
        self.total.copy_(x * 2)

    def swap(self, x):
        self.store(x)
        return x.sum()


class Method(nn.Module):
    def __init__(self, model, name):
        super().__init__()
        self.model, self.name = model, name

    def forward(self, x):
        return getattr(self.model, self.name)(x)


def methods(model, *names):
    return {name: exported(Method(model, name), torch.randn(1, WIDTH)) for name in names}


def follows(program, model, *names):
    for name in names:
        x = torch.randn(1, WIDTH)
        with torch.no_grad():
            assert_matches(program.load_method(name).execute([x]), [getattr(model, name)(x)], atol=1e-4)


def twin(model):
    other = Memory()
    other.load_state_dict(model.state_dict())
    return other


@both_ways
def test_methods_share_weights_and_state_but_loaded_files_do_not(lower):
    model, writers = Memory(), ("swap", "store") if lower is in_one_step else ("swap",)
    file = lower(methods(model, "add", "read", *writers))
    assert [contents(file, name) for name in ("add", "read")] == [([OURS], [])] * 2
    assert len(file.buffer) < 1.5 * WIDTH * WIDTH * 4
    first, second = (loaded(file.buffer), twin(model)), (loaded(file.buffer), twin(model))
    follows(*first, "add", "add")
    follows(*second, "read", "add", "read")
    for writer in writers:
        follows(*first, "read", writer, "read", "add")


def test_state_is_shared_beside_another_data_file(tmp_path):
    model = Memory()
    programs = methods(model, "add", "read") | {"other": exported(nn.Linear(4, 4), torch.randn(1, 4))}
    chosen = {"add": [partitioner()], "read": [partitioner()], "other": []}
    lowered = to_edge_transform_and_lower(programs, partitioner=chosen)
    file = lowered.to_executorch(ExecutorchBackendConfig(external_constants=True))
    file.write_tensor_data_to_file(str(tmp_path))
    (data,) = tmp_path.glob("*.ptd")
    follows(loaded(file, data_path=data), twin(model), "add", "read", "add")


def test_methods_that_cannot_share_state_say_so():
    chosen = {"add": [partitioner()], "read": [partitioner(precision="fp16")]}
    with pytest.warns(pumice.PumiceWarning, match="each keep their own model.total"):
        to_edge_transform_and_lower(methods(Memory(), "add", "read"), partitioner=chosen)
    with pytest.warns(pumice.PumiceWarning, match="model.total is inside a Pumice blob in one method"):
        in_one_step(methods(Memory(), "add", "read"), partitioner(operator_blocklist=["sum"]))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.full((6, 4), 0.5))
        self.register_buffer("calls", torch.tensor([3.0]))

    def forward(self, x, position):
        self.rows[position] = x
        self.calls += 1
        return (self.rows.sum(0).tanh() * self.calls).cos(), self.calls


@pytest.mark.parametrize(
    ("blocked", "wanted"), [([], ([OURS], [])), (["tanh"], ([OURS, OURS], ["copy_", "tanh"]))], ids=["whole", "split"]
)
def test_mutable_buffers(blocked, wanted):
    """In the split model, `rows` stays inside a blob, and `calls` is left to ExecuTorch with its first value."""
    model, calls = Cache(), [(torch.randn(1, 4), torch.tensor([n])) for n in (0, 4, 2)]
    file = in_one_step(exported(model, *calls[0]), partitioner(operator_blocklist=blocked))
    assert contents(file) == wanted
    agrees(file, model, *calls)


def test_a_refused_call_changes_nothing(capfd):
    model, good = Cache(), (torch.randn(1, 4), torch.tensor([1]))
    program = loaded(in_one_step(exported(model, *good), partitioner(), XnnpackPartitioner()))
    with pytest.raises(RuntimeError):
        program.load_method("forward").execute([good[0], torch.tensor([6])])
    assert "out of" in capfd.readouterr().err
    assert_matches(program.load_method("forward").execute(good), [*model(*good)])


def test_the_program_in_a_data_file(tmp_path):
    model, x = nn.Linear(4, 4), torch.randn(1, 4)
    file = in_one_step(exported(model, x), partitioner(external_constants_max_data_bytes=1 << 20))
    file.write_tensor_data_to_file(str(tmp_path))
    (data,) = tmp_path.glob("*.ptd")
    assert_matches(loaded(file, data_path=data).load_method("forward").execute([x]), [model(x).detach()])
    with pytest.raises(RuntimeError):
        loaded(file).load_method("forward")


def test_a_damaged_blob_is_an_error(capfd):
    model, x = nn.Linear(4, 4), torch.randn(1, 4)
    file = in_one_step(exported(model, x))
    data, blob = file.buffer, file.executorch_program.backend_delegate_data[0].data
    reference, compiled = data.index(blob), data.index(b'{"__metadata__"') - 8
    places = [*range(reference, reference + len(blob)), *range(compiled, len(data), 211), len(data) - 1]
    for place in places:
        with pytest.raises(RuntimeError):
            loaded(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]).load_method("forward")
        assert "damaged" in capfd.readouterr().err
    agrees(file, model, (x,))
