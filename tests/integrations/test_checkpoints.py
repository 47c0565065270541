"""Models whose weights stay in their files: how those are found, and when a compilation is found again."""

import json
import os
import shutil
import sys

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import pumice
from pumice.frontend.constants.deferred import Deferred, zeros
from pumice.integrations.transformers import loading
from pumice.integrations.transformers.pretrained import Pretrained
from tests.integrations.checkpoints import TOKENS, load, program_of, tiny
from tests.support import assert_matches, run_python


def eager(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits.detach()


@pytest.fixture
def folder(tmp_path):
    tiny("llama", num_hidden_layers=1, tie_word_embeddings=True).to(torch.bfloat16).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def edit(folder, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


@pytest.mark.parametrize(
    ("model_type", "dtype", "pickled"),
    [
        ("qwen3_moe", torch.bfloat16, False),  # Its experts are stacked as it loads.
        ("mixtral", torch.float16, False),  # And its keys are renamed.
        ("gpt2", torch.float32, True),
        ("gemma3_text", torch.bfloat16, True),
    ],
)
def test_every_weight_is_a_recipe(tmp_path, model_type, dtype, pickled):
    model = tiny(model_type).to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="1GB" if pickled else "40KB")
    if pickled:
        (tmp_path / "model.safetensors").unlink()
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    ours = load(tmp_path).model
    assert all(isinstance(x, Deferred) for x in ours.parameters())
    assert len(list(ours.parameters())) == len(list(model.parameters()))
    assert_matches(ours(TOKENS).logits, eager(tmp_path))


@pytest.mark.slow
def test_stacked_experts_are_quantized_as_they_are_in_memory(tmp_path):
    tiny("qwen3_moe", num_hidden_layers=1).to(torch.bfloat16).save_pretrained(tmp_path)
    ours = load(tmp_path, quantize="int4", precision="fp32")
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    deferred, plain = program_of(ours), program_of(Pretrained(whole, ours.options))
    assert deferred.report().weight_bytes == plain.report().weight_bytes < whole.num_parameters()
    assert_matches(deferred(TOKENS), plain(TOKENS))


def test_a_deferred_tensor_is_read_but_never_changed(folder):
    weight = load(folder).model.lm_head.weight
    assert isinstance(view := torch.cat([weight.T[3:], 2 * weight.T]).half(), Deferred)
    assert torch.equal(view.read(), torch.cat([weight.read().T[3:], 2 * weight.read().T]).half())
    with pytest.raises(pumice.PumiceError, match="would change a weight"):
        weight.mul_(2)


def test_deferred_zeros_are_each_their_own_state():
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Buffer(zeros((3,))), torch.nn.Buffer(zeros((3,)))

        def forward(self, x):
            return self.first.add_(x) + 10 * self.second.add_(1)

    program = pumice.compile(Counts().eval(), (torch.ones(3),))
    assert [program(torch.full((3,), 2.0))[0] for _ in range(2)] == [12, 24]


def test_a_warm_start_exports_nothing_and_reads_the_files_as_they_are(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("PUMICE_CHECK_PASSES")
    monkeypatch.setenv("PUMICE_UNIQUE", str(tmp_path))  # No earlier run has left an entry.
    builds = []

    def check(source, count):
        program = program_of(load(source), builds)
        assert_matches(program(TOKENS), eager(source), 0.02, 0.02)
        assert len(builds) == count
        return program

    first = check(folder, 1)
    check(shutil.copytree(folder, tmp_path / "copy"), 1)

    # Other weights, in the same file, which keeps its size and its time.
    tiny("llama", num_hidden_layers=1, tie_word_embeddings=True).to(torch.bfloat16).save_pretrained(tmp_path / "other")
    status = (file := folder / "model.safetensors").stat()
    file.write_bytes((tmp_path / "other" / file.name).read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not torch.equal(check(folder, 1)(TOKENS), first(TOKENS))

    # And some that break an assumption: halves cannot hold them.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    model.model.layers[0].mlp.down_proj.weight.mul_(1e7)
    model.save_pretrained(tmp_path / "large")
    check(tmp_path / "large", 2)


CHANGES = {
    "a setting": lambda model, patch: patch.setattr(model.config, "rms_norm_eps", 0.5),
    "an attribute": lambda model, patch: patch.setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "a buffer": lambda model, patch: model.model.rotary_emb.inv_freq.mul_(2),
    "a layer": lambda model, patch: patch.setattr(model.model.layers[0].mlp, "act_fn", torch.nn.ReLU()),
    "a hook": lambda model, patch: model.model.norm.register_forward_hook(lambda *args: None),
    "a method": lambda model, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x),
    "a function": lambda model, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: x),
    "a helper": lambda model, patch: patch.setattr(
        transformers.DynamicCache, "update", lambda *args: None, raising=False
    ),
    "PyTorch's own": lambda model, patch: patch.setattr(torch.nn.Linear, "forward", lambda self, x: x),
}


def test_whatever_changes_a_trace_changes_the_key(folder):
    before = load(folder)._key(1)
    assert load(folder)._key(1) == before != load(folder)._key(2)
    for what, change in CHANGES.items():
        with pytest.MonkeyPatch.context() as patch:
            change((pretrained := load(folder)).model, patch)
            assert pretrained._key(1) != before, what


@pytest.mark.slow
def test_another_process_has_the_same_key(folder):
    code = "import sys; from tests.integrations.checkpoints import load; print(load(sys.argv[1])._key(1))"
    assert len({run_python(code, folder, PYTHONHASHSEED=seed) for seed in "12"}) == 1


def test_a_file_that_changes_under_a_model_is_an_error(folder):
    weight = load(folder).model.lm_head.weight
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(pumice.FileFormatError, match="has changed since it was loaded"):
        weight.read()


DAMAGE = {
    "model.safetensors is not a safetensors file, or is damaged": lambda x: os.truncate(x / "model.safetensors", 9000),
    "a Git LFS pointer": lambda x: (x / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
    "has no weights": lambda x: (x / "model.safetensors").unlink(),
    "has no config.json": lambda x: (x / "config.json").unlink(),
    "is a PEFT adapter": lambda x: (x / "adapter_config.json").touch(),
    "as JSON": lambda x: os.truncate(x / "config.json", 50),
    "does not exist": shutil.rmtree,
    "has the architecture 'lemur'": lambda x: edit(x, model_type="lemur"),
    "a bert model, which does not generate": lambda x: edit(x, model_type="bert"),
    "was quantized with awq": lambda x: edit(x, quantization_config={"quant_method": "awq"}),
    "lacks model.layers.1.input_layernorm.weight": lambda x: edit(x, num_hidden_layers=2),
    "whose settings call for": lambda x: edit(x, intermediate_size=32),
    'its weights need .* GB.* Even with quantize="int4"': lambda x: edit(x, vocab_size=10**7, hidden_size=2**20),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_folder_is_refused(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(pumice.PumiceError, match=message):
        load(folder)


def test_a_model_that_does_not_fit_is_told_what_would(folder, monkeypatch):
    edit(folder, vocab_size=10**7, tie_word_embeddings=False)
    monkeypatch.setenv("PUMICE_MEMORY_MEGABYTES", "1000")
    with pytest.raises(pumice.DeviceError, match=r'need 2.6 GB.* has 1.0 GB.* fit with quantize="int4" \(844.8 MB\)\.'):
        load(folder)


def test_a_folder_without_a_tokenizer_says_so(folder):
    with pytest.raises(pumice.FileFormatError, match="has no tokenizer"):
        loading.find(folder).tokenizer()


@pytest.mark.parametrize("package", ["transformers", "gguf"])
def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch, package):
    for name in [name for name in sys.modules if name.startswith(f"pumice.integrations.{package}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(pumice.integrations, package, raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(pumice.PumiceError, match=rf"needs {package}. Run `pip install transformers gguf`"):
        pumice.from_pretrained(tmp_path / "model.gguf")
