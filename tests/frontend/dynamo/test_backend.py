import gc
import importlib.util
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pumice
from pumice.frontend.dynamo import backend
from pumice.frontend.weight_watch import WeightWatch
from tests.support import assert_matches, require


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
    assert "test_backend.py" in dispatch.origins[0].source


def test_names_of_modules_reach_keep_fp32(recwarn):
    model, x = nn.Sequential(mlp()), torch.randn(3, 8)
    compiled = torch.compile(model, backend=backend, options={"precision": "fp16", "keep_fp32": "0"})
    assert_matches(compiled(x), model(x))
    assert not [warning for warning in recwarn if "keep_fp32" in str(warning.message)]


def test_a_composite_operator_stays_whole(programs):
    x, options = torch.randn(1, 2, 3, 8), {"host_ops": "scaled_dot_product_attention"}
    compiled = torch.compile(F.scaled_dot_product_attention, backend=backend, options=options)
    assert_matches(compiled(x, x, x), F.scaled_dot_product_attention(x, x, x))
    assert programs[0]().plan.methods[0].stages[0].origin.op == "aten.scaled_dot_product_attention.default"


def test_a_call_keeps_neither_its_input_nor_its_model():
    apply, model, x = torch.compile(lambda model, x: model(x), backend=backend), mlp(), torch.randn(3, 8)
    apply(model, x)
    references = [weakref.ref(x), weakref.ref(model[0].weight)]
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_threads_share_a_program(programs):
    compiled, inputs = torch.compile(model := mlp(), backend=backend), list(torch.randn(16, 3, 8))
    compiled(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_matches(list(pool.map(compiled, inputs)), list(map(model, inputs)))
    assert len(programs) == 1


def test_a_seed_repeats_a_draw():
    compiled, x = torch.compile(lambda x: (F.dropout(x), torch.randn_like(x)), backend=backend), torch.ones(64)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(torch.stack([*compiled(x), *compiled(x)]))
    assert torch.equal(draws[0], draws[1])
    assert len(torch.cat(draws[1:]).unique(dim=0)) == 8


@torch._dynamo.config.patch(allow_rnn=True)
def test_a_recurrent_layer_draws_nothing(programs):
    layer, x, state = nn.GRU(3, 4), torch.randn(2, 2, 3), torch.get_rng_state()
    assert_matches(torch.compile(lambda x: layer(x)[0], backend=backend)(x), layer(x)[0])
    assert programs and torch.equal(state, torch.get_rng_state())


class Tagged(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


def test_a_weight_of_a_subclass(programs):
    model, x = mlp(), torch.randn(3, 8)
    model[0].weight = Tagged(model[0].weight.data)
    assert_matches(torch.compile(model, backend=backend)(x), model(x))
    assert len(programs[0]().plan.methods[0].inputs) == 1


@torch.no_grad()
def test_weights_that_torchao_wraps(programs):
    pytest.importorskip("torchao")
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := mlp(), Int8WeightOnlyConfig())
    assert_matches(torch.compile(model, backend=backend)(x := torch.randn(3, 8)), model(x))
    assert len(programs[0]().plan.methods[0].inputs) == 1


def test_tensors_on_another_device_are_refused():
    with pytest.raises(pumice.LoweringError, match="tensors on meta"):
        torch.compile(torch.sin, backend=backend)(torch.ones(3, device="meta"))


def test_a_bad_index_is_an_input_error_and_the_next_call_is_right(programs):
    compiled = torch.compile(model := nn.Embedding(5, 4), backend=backend, dynamic=True)
    compiled(torch.tensor([0, 1]))
    with pytest.raises(pumice.InputError, match="7"):
        compiled(torch.tensor([0, 7, 2]))
    assert_matches(compiled(ids := torch.tensor([4, 1, 3])), model(ids))


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_seeded_generation_is_eagers(cache, programs):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, eos_token_id=None, **sizes)).eval()

    def generate():
        torch.manual_seed(0)
        return model.generate(torch.tensor([[3, 4, 9]]), max_new_tokens=8, do_sample=True, cache_implementation=cache)

    want = generate()
    model.forward = torch.compile(model.forward, backend=backend)
    assert_matches(generate(), want)
    assert 1 <= len(programs) <= 3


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
