"""`pumice.optimize` on plain modules: the user's code goes on unchanged."""

import copy
import dataclasses
import gc
import inspect
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pumice
from pumice.vulkan import open_device
from tests.integrations.optimized import compilations, places, warm, warned
from tests.support import assert_matches

X = torch.linspace(-2, 2, 24).reshape(3, 8)
OFFSET = 0.0


class Net(nn.Module):
    """`body(self, x, ...)` is its forward pass."""

    def __init__(self, body=None):
        super().__init__()
        self.first, self.second, self.body = nn.Linear(8, 16), nn.Linear(16, 8), body
        self.settings, self.table, self.calls = {"gain": 1.0}, torch.ones(8), 0
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, *args, **kwargs):
        if self.body:
            return self.body(self, x, *args, **kwargs)
        return self.second(self.first(x).relu()) * self.settings["gain"] * self.table + OFFSET

    def both(self, x):
        return self.second(self.first(x).relu())


def pair(model, **options):
    model.eval()
    return pumice.optimize(copy.deepcopy(model), **{"precision": "fp32", **options}), model


@dataclasses.dataclass
class Answer:
    value: torch.Tensor
    note: str
    rows: int


class Cache:
    def __init__(self):
        self.seen = []


def test_arguments_and_results_keep_their_classes_and_identities():
    def body(self, x, *, cache, extra, note="none"):
        cache.seen.append(self.both(x))
        extra["sum"] = x.sum() + extra.pop("bias")
        return Answer(cache.seen[-1] * 2, note, x.shape[0]), cache, x

    fast, model = pair(Net(body))
    for _ in range(2):
        ours, theirs = ({"cache": Cache(), "extra": {"bias": torch.ones(())}, "note": "hello"} for _ in range(2))
        (answer, cache, same), (wanted, *_) = fast(X, **ours), model(X, **theirs)
        assert (type(answer), answer.note, answer.rows) == (Answer, "hello", 3)
        assert cache is ours["cache"] and same is X
        assert_matches((answer.value, cache.seen, ours["extra"]), (wanted.value, theirs["cache"].seen, theirs["extra"]))
    assert places(fast) == {"Net": "device"} and len(compilations(fast)) == 1


def test_what_varies_is_found_once():
    fast, model = pair(Net(lambda self, x, scale: self.both(x) * scale))
    for shape, scale in [((1, 4, 8), 1.0), ((1, 5, 8), 1.0), ((3, 2, 8), 0.5)]:
        assert_matches(fast(x := torch.randn(shape), scale), model(x, scale))
    reasons = ["the first call", "its inputs have other sizes", "a number among its arguments changed from 1.0 to 0.5"]
    assert [x.reason for x in compilations(fast)] == reasons
    for mode, shape, scale in [(torch.no_grad, (7, 1, 8), 0.0), (torch.inference_mode, (1, 9, 8), -3.0)]:
        wanted = model(x := torch.randn(shape), scale)
        with warm(fast), mode():
            assert_matches(fast(x, scale), wanted)
    assert "its inputs have other sizes" in str(pumice.report(fast))


@torch.no_grad()
def test_a_number_stays_a_constant_where_the_code_can_tell():
    fast, model = pair(Net(lambda self, x, scale: self.both(x) * (scale if isinstance(scale, float) else 1 - scale)))
    for scale in (1.0, 2.0, 3.0):
        assert_matches(fast(X, scale), model(X, scale))


def _replace_head(model):
    torch.manual_seed(1)
    model.second = nn.Linear(16, 8).eval()


CHANGES = {
    "in place": (lambda m: m.first.weight.mul_(2), 0),
    "through data": (lambda m: m.second.weight.data[3].add_(1), 0),
    "new data": (lambda m: setattr(m.first.bias, "data", torch.ones(16)), 0),
    "a state dict": (lambda m: m.load_state_dict({k: v / 2 for k, v in m.state_dict().items()}, assign=True), 0),
    "a new layer": (_replace_head, 0),
    "a setting": (lambda m: m.settings.update(gain=3.0), 1),
    "a loose tensor": (lambda m: m.table.mul_(2), 1),
    "a global": (lambda m: globals().update(OFFSET=5.0), 1),
}


@torch.no_grad()
def test_changes_to_the_model_are_noticed(monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 0.0)
    fast, model = pair(Net())
    fast(X)
    for name, (change, compiles) in CHANGES.items():
        before = len(compilations(fast))
        change(fast), change(model)
        assert_matches(fast(X), model(X))
        assert len(compilations(fast)) == before + compiles, name
    assert compilations(fast)[1].reason == "settings['gain'] changed"


@torch.no_grad()
def test_one_row_of_a_long_table_is_noticed_and_optimize_finds_the_rest():
    fast, model = pair(nn.Sequential(nn.Embedding(20_000, 16), nn.Linear(16, 8)))
    ids = torch.tensor([[5, 12_345]])
    fast(ids)
    for each in (fast, model):
        each[0].weight.data[12_345] = 1.0
    assert_matches(fast(ids), model(ids))
    for each in (fast, model):
        each[0].weight.data[5, 9] += 1
    assert_matches(pumice.optimize(fast, precision="fp32")(ids), model(ids))
    assert len(compilations(fast)) == 1
    with warned(0), pytest.raises(IndexError):
        fast(torch.tensor([[5, 20_000]]))
    with warm(fast):
        fast(ids)


@torch.no_grad()
def test_it_is_still_the_same_module():
    fast, model = pair(Net())
    fast(X)
    assert type(fast) is Net and repr(fast) == repr(model) and list(fast.state_dict()) == list(model.state_dict())
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        twin.second.bias += 1
        assert_matches(twin(X), model(X) + 1)
        assert places(twin) == {"Net": "device"}
    assert_matches(torch.export.export(fast, (X,)).module()(X), model(X))
    assert_matches(torch.compile(fast, backend="eager", fullgraph=True)(X), model(X))
    with pumice.compile(fast, (X,)) as program:
        assert_matches(program(X), model(X))
        assert pumice.report(program).memory.held >= program.report().weight_bytes == pumice.report(fast).weight_bytes
    with warm(fast), ThreadPoolExecutor(3) as pool:
        results = list(pool.map(fast, [X] * 6))
    assert_matches(results, [model(X)] * 6)


@torch.no_grad()
def test_hooks_see_real_tensors_on_every_call():
    (fast, model), seen = pair(Net()), []
    fast.register_forward_hook(lambda module, args, result: result + 1)
    assert_matches(fast(X), model(X) + 1)
    with warned(1, "first has a hook"), fast.first.register_forward_hook(lambda module, args, x: seen.append(x)):
        assert_matches([fast(X), fast(X)], [model(X) + 1] * 2)
    assert_matches(seen, [model.first(X)] * 2)
    assert places(fast) == {"Net": "split", "first": "device", "second": "device"}
    with warm(fast):
        fast(X)
    assert places(fast)["Net"] == "device" and len(seen) == 2


def _count(self, x):
    self.calls += 1
    return self.both(x) * self.calls


OBSTACLES = {
    "reads the values of a tensor at test_optimize.py": lambda self, x: self.both(x) * (2 if x.sum() > 0 else 3),
    "changes self.calls": _count,
    "changes total": lambda self, x: self.both(x) + self.total.add_(1),
    "draws random numbers": lambda self, x: self.both(x) + torch.randn_like(x),
    "from Python's or NumPy's generator": lambda self, x: self.both(x) + random.random(),
}


@torch.no_grad()
@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_one_program_is_split_with_one_warning(reason):
    fast, model = pair(Net(OBSTACLES[reason]))
    for x, expecting in ((X + 1, warned(1, f"Net runs in pieces.*{reason}")), (X - 1, warm(fast))):
        torch.manual_seed(1), random.seed(1)
        wanted = model(x)
        torch.manual_seed(1), random.seed(1)
        with expecting:
            assert_matches(fast(x), wanted)
    assert_matches((fast.calls, fast.total), (model.calls, model.total))
    assert places(fast) == {"Net": "split", "first": "device", "second": "device"}
    with pytest.raises(pumice.LoweringError, match=f"Net cannot be compiled: .*{reason}"):
        pumice.optimize(model, fallback="error")(X)


@torch.no_grad()
def test_a_product_that_is_left_on_the_cpu_is_warned_of():
    fast, model = pair(Net(lambda self, x, generator: F.linear(x, self.first.weight)))
    with warned(1, "Net runs on the CPU, since it is given a Generator"):
        assert_matches([fast(X, torch.Generator()) for _ in range(2)], [model(X, None)] * 2)
    assert places(fast) == {"Net": "cpu"}


@torch.no_grad()
def test_bad_arguments_raise_pytorchs_error_and_spoil_nothing():
    fast, model = pair(Net())
    with warned(0), pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.ones(3, 9))
    assert_matches(fast(X), model(X))
    assert places(fast) == {"Net": "device"}


@torch.no_grad()
def test_encode_and_decode_are_entry_points():
    class Coder(Net):
        def encode(self, x):
            return self.first(x) @ self.first.weight

    fast, model = pair(Coder())
    fast.encode(X)
    wanted = model.encode(X)
    with warm(fast):
        assert_matches(fast.encode(X), wanted)


def test_gradients_are_pytorchs():
    fast, model = pair(Net(lambda self, x: (self.both(x), self.both(x).detach())))
    assert [x.requires_grad for x in fast(X)] == [True, False]
    for each in (fast, model):
        each(each(X)[0])[0].square().sum().backward()
    assert "being trained" in pumice.report(fast).parts[0].reason
    assert_matches([x.grad for x in fast.parameters()], [x.grad for x in model.parameters()])


def test_training_and_then_inference():
    fast, model = pair(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), fallback="error")
    for each in (fast, model) * 3:
        each.zero_grad()
        each.train()(X).sin().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert places(fast) == {"Sequential": "device"} and len(pumice.report(fast).parts[0].compilations) == 2
    with torch.no_grad():
        assert_matches(fast.eval()(X), model.eval()(X))
    assert places(fast) == {"Sequential": "device"}


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_overflow_widens_the_part_and_runs_it_again(dtype):
    model = Net(lambda self, x: self.both(x.mul_(2)).tanh()).eval()
    model.first.weight *= 1e3
    model.second.weight *= 1e-3 * 8
    wide = copy.deepcopy(model.to(dtype)).float()
    fast = pumice.optimize(model)
    with warned(0):
        for scale, precision in [(1e-2, "fp16"), (1e2, "fp32")]:
            ours, theirs = (X * scale).to(dtype), (X * scale).to(dtype).to(torch.float32, copy=True)
            assert_matches((fast(ours), ours), (wide(theirs).to(dtype), theirs.to(dtype)), precision="fp16")
            assert pumice.report(fast).parts[0].precision == precision
    assert "widened" in pumice.report(fast).parts[0].reason


@torch.no_grad()
def test_parts_take_turns_within_the_memory(monkeypatch):
    class Pipeline:
        def __init__(self):
            self.stages = [nn.Linear(1024, 1024).eval() for _ in range(3)]

        def __call__(self, x):
            for stage in self.stages:
                x = stage(x)
            return x

    x, device = torch.randn(2, 1024), open_device()
    wanted = (pipeline := Pipeline())(x)
    pumice.optimize(pipeline, precision="fp32")(x)
    assert 12.5e6 < pumice.report(pipeline).weight_bytes < 12.7e6
    pumice.optimize(pipeline, precision="fp32", fallback="error")
    gc.collect()
    monkeypatch.setenv("PUMICE_MEMORY_MEGABYTES", str(limit := device.allocated_bytes / 1e6 + 10))
    for _ in range(2):
        assert_matches(pipeline(x), wanted)
        assert pumice.report(pipeline).memory.held <= limit * 1e6
    assert len(compilations(pipeline)) == 3 and "to make room" in str(pumice.report(pipeline))

    whole = pumice.optimize(nn.Sequential(*pipeline.stages).eval(), precision="fp32")
    with warned(1, "in pieces.*too large for the device"):
        assert_matches(whole(x), wanted)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pumice.optimize(torch.relu), "use pumice.compile"),
        (lambda: pumice.optimize(Net(), precison="fp16"), "no option 'precison'"),
        (lambda: pumice.optimize(Net(), precision="half"), "not known"),
        (lambda: pumice.report(Net()), "has not been optimized"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(pumice.PumiceError, match=message):
        call()
