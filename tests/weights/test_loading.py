"""load_state_dict, and what a program keeps of its model."""

import copy
import gc
import importlib.util
import threading
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import pumice
from pumice import compiler
from tests.support import assert_matches, require

X = torch.randn(2, 96, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def compilations(monkeypatch):
    """Has an item for each time that kernels were planned."""
    calls, plan = [], compiler._Compilation.plan
    monkeypatch.setattr(compiler._Compilation, "plan", lambda *args: calls.append(1) or plan(*args))
    return calls


class Adapted(nn.Module):
    """As it starts, it has zeros, ones and equal layers, none of which a checkpoint has."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(96, 96)
        self.first.bias.data.zero_()
        self.second = copy.deepcopy(self.first)
        self.norm, self.batch = nn.LayerNorm(96), nn.BatchNorm1d(96)
        self.a, self.b = nn.Parameter(torch.randn(96, 8) / 10), nn.Parameter(torch.zeros(8, 96))
        self.eval()

    def forward(self, x):
        return self.batch(self.second(self.norm(self.first(x) + x @ self.a @ self.b)))


def trained(model):
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) if "var" in name else torch.randn_like(tensor) / 10)
    return model


def saved(program, path):
    program.save(path)
    return path.read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16"},
        {"quantize": "int4"},
        *(pytest.param(x, marks=pytest.mark.slow) for x in ({"quantize": "int8"}, {"storage": "texture"})),
    ],
    ids=str,
)
def test_other_weights_need_no_compilation_and_give_what_one_would(options, compilations, tmp_path):
    program, other = pumice.compile(Adapted(), (X,), **options), trained(Adapted())
    forward, compiled = program.method(), len(compilations)
    assert program.load_state_dict(other.state_dict()) == ([], [])
    assert len(compilations) == compiled
    assert program.verify(X).ok
    fresh = pumice.compile(other, (X,), **options)
    assert_matches(forward(X), fresh(X), precision=options.get("precision"))
    if "precision" not in options:  # There, a weight of zeros may have been kept in float32.
        assert saved(program, tmp_path / "a") == saved(fresh, tmp_path / "b")


class Placed(nn.Module):
    def __init__(self, places):
        super().__init__()
        self.register_buffer("places", torch.tensor(places))

    def forward(self, x):
        return torch.zeros_like(x).index_copy(1, self.places, x[:, :3])


class Masked(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.register_buffer("first", torch.ones(700, 96).triu())
        self.register_buffer("second", second(self.first))

    def forward(self, x):
        return x @ self.first.T - x.square() @ self.second.T


def scaled(factor):
    layers = nn.Sequential(nn.Linear(96, 96, bias=False), nn.Linear(96, 96, bias=False))
    layers[0].weight.data *= factor
    layers[1].weight.data /= factor
    return layers


RELIED_ON = {
    "distinct places": (lambda: Placed([0, 5, 2]), lambda: Placed([4, 1, 4]), {}),
    "uniform places": (lambda: Placed([3, 3, 3]), lambda: Placed([3, 1, 2]), {}),
    "equal masks": (lambda: Masked(torch.clone), lambda: Masked(torch.neg), {}),
    "a broadcast buffer": (lambda: Masked(lambda x: x[:1].expand(700, 96)), lambda: Masked(torch.neg), {}),
    "the range of halves": (lambda: scaled(1), lambda: scaled(1e-7), {"precision": "fp16"}),
    "the range of scales": (lambda: scaled(1), lambda: scaled(1e-5), {"quantize": "int8"}),
}


@pytest.mark.parametrize(("old", "new", "options"), RELIED_ON.values(), ids=RELIED_ON)
def test_it_compiles_again_where_a_rewrite_relied_on_values(old, new, options, compilations):
    program, other = pumice.compile(old().eval(), (X,), **options), new().eval()
    compiled = len(compilations)
    program.load_state_dict(other.state_dict())
    assert len(compilations) == compiled + 1
    assert (program(X) - other(X)).norm() < (0.02 if options else 1e-5) * other(X).norm()


def test_what_is_refused_leaves_the_old_weights(tmp_path):
    model = Adapted()
    program, good = pumice.compile(model, (X,)), trained(Adapted()).state_dict()
    (tmp_path / "text").write_text("no tensors here")
    for state, message in [
        ({k: v for k, v in good.items() if k != "b"}, "lacks b. Pass strict=False"),
        ({f"module.{k}": v for k, v in good.items()}, r"Is module.a meant to be a\?|has no module.a"),
        (good | {"b": torch.zeros(8, 95)}, r"b has the shape \[8, 95\], but .* \[8, 96\]"),
        (good | {"b": good["b"].double()}, "b has the dtype torch.float64"),
        (good | {"b": good["b"].to("meta")}, "b is on the meta device"),
        (good | {"b": good["b"].to_sparse()}, "b is torch.sparse_coo"),
        (good | {"b": [1.0]}, "b must be a torch tensor or a NumPy array"),
        (model, r"Call .state_dict\(\)"),
    ]:
        with pytest.raises(pumice.InputError, match=message):
            program.load_state_dict(state)
    for name, message in [("text", "not a safetensors file"), ("absent", "Cannot read")]:
        with pytest.raises(pumice.FileFormatError, match=message):
            program.load_state_dict(tmp_path / name)
    assert_matches(program(X), model(X))
    program.save(tmp_path / "model")
    with pytest.raises(pumice.PumiceError, match="loaded from a file"):
        pumice.load(tmp_path / "model").load_state_dict(good)


def test_arrays_and_files_serve_as_state_dicts(tmp_path):
    program, first, second = pumice.compile(Adapted(), (X,)), trained(Adapted()), trained(Adapted())
    program.load_state_dict({name: np.flip(np.flip(x.numpy()).copy()) for name, x in first.state_dict().items()})
    assert_matches(program(X), first(X))
    safetensors.torch.save_file(second.state_dict(), tmp_path / "second")
    program.load_state_dict(tmp_path / "second")
    assert program.verify(X).ok
    (tmp_path / "second").write_bytes(b"")
    assert_matches(program(X), second(X))


@pytest.mark.parametrize("targets", [None, ["android", "local"]])
def test_later_edits_reach_neither_a_program_nor_its_file_nor_a_partial_load(targets, tmp_path):
    model = trained(Adapted())
    original, program = copy.deepcopy(model), pumice.compile(model, (X,), targets=targets)
    twin, before = pumice.compile(model, (X,)), saved(program, tmp_path / "before")
    for tensor in model.state_dict().values():
        tensor.data.zero_()
    assert saved(program, tmp_path / "after") == before
    want = original(X)
    assert_matches(program(X), want)

    part = {"b": torch.randn(8, 96), "batch.weight": torch.randn(96), "other": torch.ones(1)}
    assert program.load_state_dict(part, strict=False) == tuple(original.load_state_dict(part, strict=False))
    part["b"].zero_()
    assert_matches(program(X), original(X))
    assert_matches(twin(X), want)
    program.close()
    program.save(tmp_path / "loaded")
    assert_matches(pumice.load(tmp_path / "loaded")(X), original(X))


class Merged(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.change = nn.Parameter(torch.randn(96, 96)), nn.Parameter(torch.randn(96, 96))

    def forward(self, x):
        return x @ (self.base + self.change)


def test_a_large_tensor_that_is_needed_again_must_not_have_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("pumice.runtime.program._KEPT_AFTER_CLOSING", 0)
    model = Merged().eval()
    program, change = pumice.compile(model, (X,)), torch.randn(96, 96)
    program.load_state_dict({"change": change}, strict=False)
    want = X @ (model.base + change)
    before = saved(program, tmp_path / "open")
    model.base.data.neg_()
    with pytest.raises(pumice.InputError, match="needs base as it was given"):
        program.load_state_dict({"change": -change}, strict=False)
    assert_matches(program(X), want, atol=1e-4)
    program.close()
    with pytest.raises(pumice.InputError, match="needs base as it was given"):
        program.save(tmp_path / "closed")
    model.base.data.neg_()
    assert saved(program, tmp_path / "closed") == before


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(100, 64), nn.Linear(64, 100, bias=False)
        self.head.weight = self.table.weight
        self.eval()

    def forward(self, tokens):
        return self.head(self.table(tokens))


def test_tied_weights_are_one_under_either_name():
    tokens, other = torch.tensor([3, 77]), Tied()
    program = pumice.compile(Tied(), (tokens,))
    assert program.report().weight_bytes == other.head.weight.nbytes
    for name in other.state_dict():
        program.load_state_dict({name: other.head.weight.normal_()})
        assert_matches(program(tokens), other(tokens), atol=1e-4)
    untied = {name: torch.randn(100, 64) for name in other.state_dict()}
    other.load_state_dict(untied)
    with pytest.warns(pumice.PumiceWarning, match="one tensor in the model"):
        program.load_state_dict(untied)
    assert_matches(program(tokens), other(tokens), atol=1e-4)


class Viewing(nn.Linear):
    def __init__(self):
        super().__init__(96, 96)
        self.transposed, self.columns = self.weight.data.T, self.weight.data[1:, 2::3]
        self.register_buffer("row", self.weight.data[5], persistent=False)
        self.eval()

    def forward(self, x):
        return (super().forward(x) @ self.transposed.T + self.row)[:, 1:] @ self.columns


def test_attributes_that_are_views_of_a_weight_follow_it():
    model, other = Viewing(), Viewing()
    program = pumice.compile(model, (X,))
    program.load_state_dict(other.state_dict())
    assert_matches(program(X), other(X))


def test_weights_that_torchao_quantized_are_taken_if_they_were_quantized_alike():
    require(importlib.util.find_spec("torchao"), "torchao")
    from torchao import quantization as ao

    def quantized(dtype):
        model = nn.Sequential(nn.Linear(96, 16)).eval()
        ao.quantize_(model, ao.IntxWeightOnlyConfig(dtype, ao.PerGroup(32)))
        return model

    program, other = pumice.compile(quantized(torch.int4), (X,)), quantized(torch.int4)
    assert program.load_state_dict(other.state_dict()) == ([], [])
    assert_matches(program(X), other(X))
    assert program.verify(X).ok
    with pytest.raises(pumice.InputError, match=r"0.weight is not quantized as"):
        program.load_state_dict(quantized(torch.int8).state_dict())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(96, 96, bias=False)
        self.register_buffer("total", torch.zeros(96))
        self.register_buffer("cache", torch.zeros(96, 96), persistent=False)
        self.eval()

    def forward(self, x):
        self.total += x.sum(0)
        self.cache[:2] = x
        self.cache.copy_(self.cache.roll(2, 0))
        return self.layer(x), x @ self.cache, self.total.clone()


@pytest.mark.parametrize(("precision", "factor"), [("fp32", 1), ("fp16", 1e-6)], ids=["bound", "compiled again"])
def test_named_state_starts_again_and_the_rest_carries_on(precision, factor, tmp_path):
    model = Counting()
    program, close = pumice.compile(model, (X,), precision=precision), {"precision": precision, "atol": 0.05}
    assert_matches(program(X), model(X), **close)
    state = {"layer.weight": torch.randn(96, 96) * factor, "total": torch.randn(96)}
    model.load_state_dict(state)
    program.load_state_dict(state)
    first = Counting()
    first.load_state_dict(state)
    state["total"].zero_()
    assert_matches(program(X), model(X), **close)
    assert program.verify(X).ok
    program.reset()
    program.save(tmp_path / "model")
    want = first(X)
    assert_matches([program(X), pumice.load(tmp_path / "model")(X)], [want, want], **close)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x), torch.rand_like(x)


def test_random_numbers_carry_on():
    program = pumice.compile(Noisy(96, 8).eval(), (X,))
    draws = [program(X)[1] for _ in range(2)]
    program.reset()
    program(X)
    program.load_state_dict(Noisy(96, 8).state_dict())
    assert torch.equal(program(X)[1], draws[1]) and not torch.equal(*draws)


def test_methods_of_different_models_have_their_names_before_their_own():
    old, new = (nn.ModuleDict({name: nn.Linear(96, 8) for name in ("actor", "critic")}) for _ in range(2))
    program = pumice.compile({name: torch.export.export(module, (X,)) for name, module in old.items()})
    program.load_state_dict(new.state_dict())
    assert_matches([program.method(name)(X) for name in new], [module(X) for module in new.values()])


def test_calls_from_another_thread_see_whole_checkpoints():
    models = [trained(Adapted()) for _ in range(2)]
    program, results = pumice.compile(models[0], (X,)), []
    caller = threading.Thread(target=lambda: results.extend(program(X) for _ in range(200)))
    caller.start()
    for number in range(6):
        program.load_state_dict(models[number % 2].state_dict())
    caller.join()
    wanted = [model(X) for model in models]
    assert len(results) == 200
    assert all(any(torch.allclose(got, want, atol=1e-4) for want in wanted) for got in results)


def test_a_program_keeps_its_source_until_it_is_let_go(tmp_path):
    model = Adapted()
    program, want = pumice.compile(model, (X,)), model(X)
    memory = weakref.ref(model.first.weight.untyped_storage())
    del model
    gc.collect()
    assert program.verify(X).ok
    program.drop_source()
    gc.collect()
    assert memory() is None
    program.save(tmp_path / "model")
    assert_matches([program(X), pumice.load(tmp_path / "model")(X)], [want, want])
    with pytest.raises(pumice.PumiceError, match="source"):
        program.verify(X)
