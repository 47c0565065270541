"""Stock language models with a static cache: one program takes the prompt and then each token."""

import copy

import pytest
import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

import pumice
from pumice.plan.sizes import evaluate
from tests.support import assert_matches, check

pytestmark = pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")

CAPACITY = 200
SMALL = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.1}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def exported(model, capacity):
    model.generation_config = transformers.GenerationConfig(use_cache=True, cache_implementation="static")
    length = torch.export.Dim("length", max=capacity - 1)
    return TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=capacity).export(
        input_ids=torch.tensor([[1, 2, 3]]),
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        strict=True,
    )


def seeded(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms start as ones, which would hide their weights.
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def feed(program, tokens, start, end):
    return program(input_ids=tokens[:, start:end], cache_position=torch.arange(start, end))


def assert_decodes(program, model, cuts, precision="fp32"):
    tokens = torch.randint(model.config.vocab_size, (1, cuts[-1]))
    with torch.no_grad():
        want = model(tokens, use_cache=False).logits
    got = torch.cat([feed(program, tokens, start, end) for start, end in zip([0, *cuts], cuts, strict=False)], 1)
    assert_matches(got, want, precision=precision)


@pytest.fixture(scope="module")
def llama():
    model = seeded(transformers.LlamaConfig(**SMALL, **HEADS, tie_word_embeddings=True))
    source = exported(copy.deepcopy(model), CAPACITY)
    return model, source, pumice.compile(source, fallback="error")


def dispatches_at(program, length):
    (method,) = program.plan.methods
    (segment,), (symbol,) = method.stages, method.symbols
    return [x for x in segment.dispatches if evaluate(x.guard, {symbol.name: length})]


@pytest.mark.parametrize("cuts", [(7, 8, 9, 10), (1, 2, 70, 71, 197, 198, 199, CAPACITY), (3, 4)])
def test_prompts_and_steps_give_the_logits_of_one_pass(llama, cuts):
    model, _, program = llama
    assert_decodes(program, model, cuts)


def test_half_precision(llama):
    model, source, full = llama
    program = pumice.compile(source, precision="fp16", fallback="error")
    assert_decodes(program, model, (9, 10, 11), "fp16")
    assert program.report().state_bytes < 0.51 * full.report().state_bytes


def test_a_cache_that_is_also_read_exactly_stays_float32():
    class Cached(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(1, 1, 8, 16))
            self.register_buffer("values", torch.zeros(1, 1, 8, 16))

        def forward(self, x, position):
            self.keys.index_copy_(2, position, x)
            self.values.index_copy_(2, position, x)
            return torch.nn.functional.scaled_dot_product_attention(x, self.keys, self.values), self.values * 1

    x = torch.randn(1, 1, 2, 16)
    program = check(Cached(), x, torch.tensor([1, 4]), precision="fp16")
    assert torch.equal(program(x, torch.tensor([2, 3]))[1][:, :, 2:4], x)
    assert program.report().state_bytes == (2 + 4) * 8 * 16


def test_a_step_takes_five_barriers_a_layer(llama):
    model, _, program = llama
    step = dispatches_at(program, 1)
    assert sum(x.barrier for x in step) <= 5 * model.config.num_hidden_layers + 2
    assert not any("matmul" in program.plan.kernels[x.kernel].name for x in step)
    assert any("matmul" in program.plan.kernels[x.kernel].name for x in dispatches_at(program, 2))


def test_a_prompt_writes_its_cache_from_the_projections(llama):
    model, _, program = llama
    assert sum(x.barrier for x in dispatches_at(program, 9)) <= 7 * model.config.num_hidden_layers + 3


def test_weights_and_caches_are_held_once_and_never_copied(llama):
    model, _, program = llama
    (segment,) = program.plan.methods[0].stages
    cache = 4 * CAPACITY * model.config.num_key_value_heads * model.config.head_dim
    report = program.report()
    assert report.weight_bytes < 1.02 * 4 * sum(x.numel() for x in model.parameters())
    assert report.state_bytes < 1.02 * 2 * model.config.num_hidden_layers * cache
    assert not segment.late_checks
    sizes = {program.plan.methods[0].symbols[0].name: 1}
    assert sum(evaluate(size, sizes) for size in segment.arenas) < cache


@pytest.mark.parametrize(("start", "count"), [(CAPACITY, 1), (CAPACITY - 2, 3), (-1, 1), (1 << 40, 1)])
def test_writing_past_the_cache_fails_and_changes_nothing(llama, start, count):
    _, _, program = llama
    tokens = torch.randint(SMALL["vocab_size"], (1, CAPACITY))
    feed(program, tokens, 0, CAPACITY - 1)
    before = feed(program, tokens, CAPACITY - 1, CAPACITY)
    with pytest.raises(pumice.InputError, match=f"out of range for a size of {CAPACITY}.*cache_position"):
        program(input_ids=tokens[:, :count], cache_position=torch.arange(start, start + count))
    assert torch.equal(feed(program, tokens, CAPACITY - 1, CAPACITY), before)


def test_a_saved_program_decodes(llama, tmp_path):
    model, _, program = llama
    program.save(tmp_path / "llama.pumice")
    assert_decodes(pumice.load(tmp_path / "llama.pumice"), model, (5, 6, 7))


@pytest.mark.slow
def test_the_module_itself_compiles_from_an_example_of_one_token(llama):
    model, _, from_export = llama
    cached = copy.deepcopy(model)
    cached.generation_config = transformers.GenerationConfig(use_cache=True, cache_implementation="static")
    cached = TorchExportableModuleForDecoderOnlyLM(cached, batch_size=1, max_cache_len=CAPACITY).model.eval()
    length = torch.export.Dim("length", max=CAPACITY - 1)
    example = {"input_ids": torch.tensor([[1]]), "cache_position": torch.arange(1)}
    program = pumice.compile(cached, example, dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}})
    assert_decodes(program, model, (5, 6, 7))
    assert len(dispatches_at(program, 1)) == len(dispatches_at(from_export, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"head_dim": 32}),
        ("gemma2", {"head_dim": 32}),
        ("gpt_neox", {"num_key_value_heads": 4}),
        ("phi", {}),
        ("olmo2", {}),
    ],
)
def test_other_families(family, settings):
    model = seeded(transformers.AutoConfig.for_model(family, **SMALL | HEADS | settings, eos_token_id=1))
    assert_decodes(pumice.compile(exported(copy.deepcopy(model), CAPACITY), fallback="error"), model, (7, 8, 9))


@pytest.mark.slow
@pytest.mark.network
def test_smollm2_gives_the_greedy_tokens_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    chat = [{"role": "user", "content": "Why does pumice float?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    want = model.generate(tokens, max_new_tokens=32, do_sample=False)
    program = pumice.compile(exported(model, 256), fallback="error")
    start = 0
    while tokens.shape[1] < want.shape[1]:
        logits = feed(program, tokens, start, tokens.shape[1])
        start, tokens = tokens.shape[1], torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
    assert tokens.tolist() == want.tolist()


@pytest.mark.slow
def test_a_step_and_a_prompt_share_packed_weights_and_rotate_in_their_projections(llama):
    (plan,) = pumice.compile(llama[1], quantize="int8", targets=["android15"]).bundle.plans
    blobs = [x.blob for block in plan.weights for x in block.contents]
    step = [x for x in plan.segments[0].dispatches if evaluate(x.guard, {plan.methods[0].symbols[0].name: 1})]
    rotating = [plan.kernels[x.kernel].name for x in step if any("neg" in origin.op for origin in x.origins)]
    assert set(rotating) == {"matvec"} and len(set(blobs)) == len(blobs)
