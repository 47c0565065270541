"""`pumice.optimize` on models of `transformers`, `peft` and `sentence-transformers`."""

import copy
import re
import time

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import pumice
from tests.integrations.optimized import compilations, places, warm, warned
from tests.support import assert_matches

IDS = torch.arange(3, 15).reshape(2, 6)
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def pair(model, **options):
    return pumice.optimize(copy.deepcopy(model.eval()), **{"precision": "fp32", **options}), model


@torch.no_grad()
def test_a_model_gives_its_own_outputs_and_can_be_saved(tmp_path):
    fast, model = pair(transformers.BertModel(transformers.BertConfig(**SIZES)))
    with warned(0):
        for _ in range(2):
            got, wanted = (each(IDS, output_hidden_states=True) for each in (fast, model))
            assert type(got) is type(wanted)
            assert_matches((got.to_tuple(), got.pooler_output), (wanted.to_tuple(), wanted.pooler_output))
    fast.save_pretrained(tmp_path)
    assert_matches(transformers.BertModel.from_pretrained(tmp_path)(IDS)[0], wanted[0])
    assert places(fast) == {"BertModel": "device"} and len(compilations(fast)) == 1


@torch.no_grad()
def test_a_librarys_model_is_found_in_the_cache_with_no_export(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CHECK_PASSES", "0")
    exports, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: exports.append(1) or export(*args, **kwargs))
    unique = {**SIZES, "num_hidden_layers": 0, "never_seen": str(tmp_path) + str(time.time())}

    def traces(model, change=lambda model: None):
        fast, model = pair(model)
        exports.clear()
        for _ in range(2):
            assert_matches(fast(IDS).to_tuple(), model(IDS).to_tuple())
            change(fast), change(model)
        return len(exports)

    def bert(kind=transformers.BertModel, **settings):
        return kind(transformers.BertConfig(**unique, **settings))

    class Own(transformers.BertModel):
        pass

    assert traces(bert()) == 1
    assert traces(bert(), lambda model: model.pooler.dense.weight.mul_(2)) == 0
    assert traces(bert(layer_norm_eps=0.5)) == 1
    assert [traces(bert(Own)) for _ in range(2)] == [1, 1]
    monkeypatch.setattr(transformers.models.bert.modeling_bert.BertPooler, "forward", lambda self, x: x[:, 1])
    assert traces(bert()) == 1
    monkeypatch.setattr(torch.nn.functional, "layer_norm", lambda x, *_: x)
    assert traces(bert()) == 1


@torch.no_grad()
def test_adapters_of_peft_compile_once():
    peft = pytest.importorskip("peft")

    def config(rank):
        return peft.LoraConfig(r=rank, target_modules=["query", "value"], init_lora_weights=False)

    def add(model, name, rank):
        torch.manual_seed(rank)
        model.add_adapter(name, config(rank))
        model.set_adapter(name)

    model = transformers.BertModel(transformers.BertConfig(**SIZES, initializer_range=0.3))
    fast, model = pair(peft.get_peft_model(model, config(4)))
    assert_matches(fast(IDS)[0], last := model(IDS)[0])
    changes = (
        lambda each: add(each, "other", 8),
        lambda each: [x.set_scale("other", 0.3) for x in each.modules() if hasattr(x, "set_scale")],
        lambda each: each.base_model.disable_adapter_layers(),
        lambda each: (each.base_model.enable_adapter_layers(), each.merge_adapter()),
    )
    for change in changes:
        change(fast), change(model)
        wanted = model.eval()(IDS)[0]
        assert not torch.allclose(wanted, last, atol=1e-3)
        with warm(fast):
            assert_matches(fast.eval()(IDS)[0], last := wanted)


@pytest.mark.slow
@torch.no_grad()
def test_a_loop_of_the_users_keeps_its_cache():
    fast, model = pair(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)))

    def logits(each):
        cache = (first := each(IDS[:, :2])).past_key_values
        return [first.logits, *(each(IDS[:, n : n + 1], past_key_values=cache).logits for n in range(2, 6))]

    wanted = logits(model)
    assert_matches(logits(fast), wanted)
    with warm(fast):
        assert_matches(logits(fast), wanted)


@pytest.mark.slow
def test_generation_follows_adapters_and_weights():
    peft = pytest.importorskip("peft")
    config = transformers.LlamaConfig(**SIZES, initializer_range=0.5, eos_token_id=None, pad_token_id=0)
    fast, model = pair(transformers.LlamaForCausalLM(config))
    arguments = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 5}
    with warned(0):
        assert_matches(fast.generate(IDS, **arguments), last := model.generate(IDS, **arguments))

    def adapt(each):
        torch.manual_seed(1)
        each.add_adapter(peft.LoraConfig(target_modules=["v_proj"], lora_alpha=64, init_lora_weights=False))

    changes = (
        lambda each: each.lm_head.weight.data[last[0, -1]].neg_(),
        adapt,
        lambda each: each.disable_adapters(),
        lambda each: setattr(each.generation_config, "repetition_penalty", 5.0),
    )
    for change in changes:
        change(fast), change(model)
        wanted = model.generate(IDS, **arguments)
        assert not torch.equal(wanted, last)
        assert_matches(fast.generate(IDS, **arguments), last := wanted)
        with warm(fast):
            cache = fast.generate(IDS, **arguments, return_dict_in_generate=True).past_key_values
    with torch.no_grad():
        assert_matches(fast(last[:, -1:], past_key_values=cache).logits, model(last).logits[:, -1:], atol=1e-4)
    assert places(fast) == {"LlamaForCausalLM.generate": "device"} and len(compilations(fast)) == 1

    arguments = {"inputs_embeds": torch.randn(1, 3, 16), "max_new_tokens": 2}
    with warned(0):
        assert torch.equal(fast.generate(**arguments), model.generate(**arguments))
    assert places(fast) == {"LlamaForCausalLM": "device", "LlamaForCausalLM.generate": "split"}


def published(test):
    return pytest.mark.slow(pytest.mark.network(test))


@published
def test_sentences_of_any_length_and_number_compile_twice():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    batches = [["A rock."], ["Pumice floats on water."], ["One.", "Two words.", "Three more words here."], ["So"] * 5]
    wanted = [model.encode(batch) for batch in batches]
    pumice.optimize(model)
    with warned(0):
        for batch, vectors in zip(batches, wanted, strict=True):
            np.testing.assert_allclose(model.encode(batch), vectors, atol=2e-3)
    with warm(model):
        model.encode(["Something else entirely, and rather longer than the rest.", "No."])
    assert len(compilations(model)) == 2


def _vit():
    return transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")


def _detr():
    """Its backbone is published under the names of timm, which is not needed for the same network."""
    name, backbone = "facebook/detr-resnet-50", transformers.ResNetConfig(out_features=["stage4"])
    kinds = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    renamings = {
        r"layer(\d)\.(\d)\.": lambda x: f"encoder.stages.{int(x[1]) - 1}.layers.{x[2]}.",
        r"model\.(conv|bn)1\.": lambda x: f"model.embedder.embedder.{kinds[x[1]]}.",
        r"\.(conv|bn)(\d)\.": lambda x: f".layer.{int(x[2]) - 1}.{kinds[x[1]]}.",
        r"downsample\.(\d)\.": lambda x: f"shortcut.{kinds[x[1]]}.",
    }
    state = safetensors.torch.load_file(transformers.utils.cached_file(name, "model.safetensors"))
    for pattern, renaming in renamings.items():
        state = {re.sub(pattern, renaming, key) if "backbone" in key else key: x for key, x in state.items()}
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    kind = transformers.DetrForObjectDetection
    model, outcome = kind.from_pretrained(None, config=config, state_dict=state, output_loading_info=True)
    assert not outcome["missing_keys"]
    return model


@published
@torch.no_grad()
@pytest.mark.parametrize(("load", "fields"), [(_vit, ["logits"]), (_detr, ["logits", "pred_boxes"])])
def test_published_vision_models_agree(load, fields):
    model = load()
    pixels = torch.nn.functional.interpolate(torch.randn(1, 3, 7, 7), size=224, mode="bilinear")
    wanted = model(pixel_values=pixels)
    with warned(0):
        got = pumice.optimize(model)(pixel_values=pixels)
    for field in fields:
        assert (got[field] - wanted[field]).norm() < 0.01 * wanted[field].norm()
    assert list(places(model).values()) == ["device"] and not pumice.report(model).host_ops


@published
@torch.no_grad()
def test_a_published_model_answers_questions():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = pumice.optimize(transformers.AutoModelForQuestionAnswering.from_pretrained(name))
    inputs = tokenizer("What does pumice float on?", "Pumice is so light that it floats on water.", return_tensors="pt")
    found = model(**inputs)
    assert tokenizer.decode(inputs.input_ids[0, found.start_logits.argmax() : found.end_logits.argmax() + 1]) == "water"
    with warm(model):
        model(**inputs)


@published
def test_speech_becomes_the_same_text():
    pipe = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    times = np.arange(16_000, dtype=np.float32) / 16_000
    sound, settings = np.sin(2 * np.pi * 220 * times**2) / 4, {"max_new_tokens": 5, "num_beams": 1, "language": "en"}
    wanted = pipe(sound, generate_kwargs=dict(settings))
    with warned(0):
        assert pumice.optimize(pipe)(sound, generate_kwargs=dict(settings)) == wanted
    features = pipe.feature_extractor(sound, sampling_rate=16_000, return_tensors="pt")  # That is no module's work.
    with warm(pipe):
        tokens = pipe.model.generate(**features, **settings)
    assert pipe.tokenizer.decode(tokens[0], skip_special_tokens=True) == wanted["text"]
    assert places(pipe) == {"model.generate": "device"}


@published
def test_a_published_pipeline_agrees():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    pipe = transformers.pipeline("text-classification", name, device="cpu")
    (wanted,) = pipe("It is a rock, I suppose.")
    (got,) = pumice.optimize(pipe)("It is a rock, I suppose.")
    assert got == {"label": wanted["label"], "score": pytest.approx(wanted["score"], abs=5e-3)}
    assert places(pipe) == {"model": "device"}
