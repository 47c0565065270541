import gc
import importlib.util
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pumice
from pumice.frontend.dynamo import backend
from pumice.frontend.weight_watch import WeightWatch
from tests.support import assert_matches, require


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """A weak reference to each program that the backend compiles."""
    made, compile_program = [], pumice.compile

    def recording(*arguments, **options):
        program = compile_program(*arguments, **{"fallback": "error", **options})
        made.append(weakref.ref(program))
        return program

    torch._dynamo.reset()
    monkeypatch.setattr(pumice, "compile", recording)
    return made


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).eval()


def test_weights_are_compiled_in_once_and_new_sizes_share_a_program(programs):
    compiled = torch.compile(model := mlp(), backend=backend)
    for batch in (3, 3, 5, 9, 200, 5):
        assert_matches(compiled(x := torch.randn(batch, 8)), model(x))
    assert len(programs) == 2  # Dynamo's static graph, then its dynamic one.
    assert len(programs[1]().plan.methods[0].inputs) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data[3, 5].add_(1),
        lambda layer: setattr(layer.weight, "data", torch.randn(16, 8)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(16, 8))),
    ],
    ids=["in place", "through data", "new data", "new parameter"],
)
def test_changed_weights_are_noticed(change, mode):
    with mode():
        compiled, x = torch.compile(model := mlp(), backend=backend), torch.randn(3, 8)
        compiled(x)
        change(model[0])
        assert_matches(compiled(x), model(x))


def test_a_large_weight_that_changes_behind_pytorchs_back_is_noticed():
    weights = [torch.randn(600, 600).T, torch.randn(600, 600).bfloat16()]
    watch = WeightWatch(weights, list)
    assert watch.changed(weights) == []
    weights[1].data.mul_(2)
    assert watch.changed(weights) == [1]


@torch.no_grad()
def test_a_weight_that_keeps_changing_becomes_an_input(programs):
    compiled, x = torch.compile(model := mlp(), backend=backend), torch.randn(3, 8)
    for _ in range(8):
        model[2].bias.add_(1)
        assert_matches(compiled(x), model(x))
    assert len(programs) == 4


@torch.no_grad()
def test_modules_that_share_a_graph_keep_their_own_programs_while_they_live(programs):
    apply, models, x = torch.compile(lambda model, x: model(x), backend=backend), [mlp(), mlp()], torch.randn(3, 8)
    for number in (0, 1, 0, 1):
        assert_matches(apply(models[number], x), models[number](x))
    del models[1]
    gc.collect()
    assert [program() is not None for program in programs] == [True, False]


def branching(x, scale, count):
    y = F.relu(x) * scale
    if y.sum() > 4:
        return y[:count].cumsum(0), y.shape[0] + count
    return -y, count


def test_graph_breaks_and_changing_numbers():
    compiled = torch.compile(branching, backend=backend)
    for size, scale, count in [(4, 0.01, 2), (6, 9.0, 3), (9, 7.5, 4), (12, 9.0, 5)]:
        assert_matches(compiled(x := torch.rand(size) + 0.5, scale, count), branching(x, scale, count))


def writes_through_views(x):
    y = x * 2
    row, wide, part = y[1], y[0].expand(2, -1), x[1:, 1]
    torch._dynamo.graph_break()
    row.add_(1)
    part.zero_()
    return y, wide + 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_stay_views_across_a_graph_break(dynamic):
    ours = torch.randn(5, 4)
    theirs = ours.clone()
    got = torch.compile(writes_through_views, backend=backend, dynamic=dynamic)(ours[1:])
    assert_matches((got, ours), (writes_through_views(theirs[1:]), theirs))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x) * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mutated_buffer_shows_in_the_module(mode, programs):
    with mode():
        compiled = torch.compile(model := Counter(), backend=backend)
        for calls in (1, 2, 3):
            assert compiled(torch.ones(3)).tolist() == [2 * calls] * 3 and model.total.tolist() == [calls] * 3
    assert len(programs) == 1


def test_options_reach_the_compiler(programs):
    model, x = mlp(), torch.randn(3, 8)
    assert_matches(torch.compile(model, backend=backend, options={"precision": "fp16"})(x), model(x), precision="fp16")
    assert programs[0]().plan.precision == "fp16"
    torch._dynamo.reset()
    with pytest.raises(pumice.LoweringError, match="fp8"):
        torch.compile(model, backend=backend, options={"precision": "fp8"})(x)


def test_kernels_name_the_users_lines(programs):
    torch.compile(lambda x: x.sin(), backend=backend)(torch.randn(3))
    (dispatch,) = programs[0]().plan.methods[0].stages[0].dispatches
    assert "test_dynamo.py" in dispatch.origins[0].source


def test_gradients_get_a_clear_message():
    result = torch.compile(mlp(), backend=backend)(torch.randn(3, 8))
    with pytest.raises(pumice.PumiceError, match="inference only"):
        result.sum().backward()


def test_a_bad_index_is_an_input_error_and_the_next_call_is_right(programs):
    compiled = torch.compile(model := nn.Embedding(5, 4), backend=backend, dynamic=True)
    compiled(torch.tensor([0, 1]))
    with pytest.raises(pumice.InputError, match="7"):
        compiled(torch.tensor([0, 7, 2]))
    assert_matches(compiled(ids := torch.tensor([4, 1, 3])), model(ids))


@pytest.mark.network
def test_a_hugging_face_pipeline(programs):
    from transformers import pipeline

    embed = pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["A short one.", "A somewhat longer sentence than that.", "And a third length too."]
    want = [torch.tensor(embed(text)) for text in texts]
    embed.model.compile(backend=backend, dynamic=True)
    assert_matches([torch.tensor(embed(text)) for text in texts], want, atol=1e-4)
    assert len(programs) == 1


@pytest.mark.network
@pytest.mark.slow
def test_a_sentence_transformer(programs):
    require(importlib.util.find_spec("sentence_transformers"), "sentence-transformers")
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["A short one.", "A somewhat longer sentence than that."]
    want = model.encode(texts, convert_to_tensor=True)
    model.compile(backend=backend)
    assert_matches(model.encode(texts, convert_to_tensor=True), want)
    assert programs
