"""Models with an encoder, against the library's own generate and forward."""

import pytest
import torch
import transformers

import pumice
from pumice.generation.attending import Attending
from pumice.integrations.transformers.model import cache_field
from tests.integrations.encoder_decoders import FAMILIES, PAIRS, assert_generates_alike, compiled, pair, sources, tiny

STEPS = {"max_new_tokens": 8}
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
LABELS = torch.tensor([[7, 21, 4, 9, 1], [30, 8, 1, -100, -100], [5, 5, 44, 12, 1]])


@pytest.fixture
def t5():
    return pair("t5")


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, *PAIRS])
def test_the_same_tokens_and_logits(family):
    model = tiny(family)
    ours, batch = compiled(model), sources(model)
    assert len({*map(tuple, assert_generates_alike(model, ours, **batch, **STEPS).tolist())}) > 1
    assert_generates_alike(model, ours, **sources(model, (5,)), **STEPS)
    assert_generates_alike(model, ours, **batch, **STEPS, num_beams=3)
    want, got = (x(**batch, labels=LABELS) for x in (model, ours))
    for name in ("logits", "loss"):
        torch.testing.assert_close(got[name], want[name], **CLOSE)


@pytest.mark.parametrize("lengths", [(9, 4, 7), (1,), (140, 70)], ids=["padded", "one token", "every bucket"])
def test_sources_of_any_size(t5, lengths):
    model, ours = t5
    tokens = assert_generates_alike(model, ours, **sources(model, lengths), **STEPS)
    want, got = (x(**sources(model, lengths), decoder_input_ids=tokens) for x in t5)
    for name in ("logits", "encoder_last_hidden_state"):
        torch.testing.assert_close(got[name], want[name], **CLOSE)
    assert len(ours.programs) == 2 and not pumice.report(ours).host_ops


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"eos_token_id": 48},
        {"repetition_penalty": 2.0, "min_new_tokens": 6, "eos_token_id": 48},
        {"suppress_tokens": [5, 36], "begin_suppress_tokens": [11, 27]},
        {"forced_bos_token_id": 70, "forced_eos_token_id": 1, "bad_words_ids": [[36], [1]]},
        {"decoder_input_ids": torch.tensor([[2, 8, 9], [2, 3, 4], [2, 8, 9]])},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
    ids="-".join,
)
def test_only_tokens_come_back(t5, arguments, monkeypatch):
    monkeypatch.delattr(Attending.__base__, "logits")
    monkeypatch.delattr(pumice.DeviceTensor, "torch")
    assert_generates_alike(*t5, **sources(t5[0]), **STEPS, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "use_cache": False},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[5, 48]]},
        {"forced_eos_token_id": 1, "min_new_tokens": 8},
    ],
    ids="-".join,
)
def test_what_needs_the_logits(t5, arguments):
    assert_generates_alike(*t5, **sources(t5[0]), **STEPS, **arguments)


def test_a_row_does_not_take_over_the_cache_of_another_source(t5):
    model, ours = t5
    batch, prefixes = sources(model, (9, 4)), torch.tensor([[2, 8, 9], [2, 3, 4]])
    output = ours(**batch, decoder_input_ids=prefixes[:, :2])
    cache = output[cache_field(output)]
    cache.reorder_cache(torch.tensor([1, 0]))
    got = ours(**batch, decoder_input_ids=prefixes.flip(0)[:, 2:], past_key_values=cache).logits
    torch.testing.assert_close(got, model(**batch, decoder_input_ids=prefixes.flip(0)).logits[:, 2:], **CLOSE)


def test_a_source_that_is_changed_in_place_is_encoded_again(t5):
    batch = sources(t5[0])
    before = assert_generates_alike(*t5, **batch, **STEPS)
    batch["input_ids"][:, :4] = 17
    assert assert_generates_alike(*t5, **batch, **STEPS).tolist() != before.tolist()


def test_labels_give_the_loss(t5):
    want, got = (x(**sources(t5[0]), labels=LABELS) for x in t5)
    torch.testing.assert_close(got.loss, want.loss, **CLOSE)


@pytest.mark.slow
def test_the_encoder_alone_and_its_result(t5):
    model, ours = t5
    batch = sources(model)
    want, got = (x.get_encoder()(*batch.values()) for x in t5)
    torch.testing.assert_close(got.to_tuple(), want.to_tuple(), **CLOSE)
    mask = {"attention_mask": batch["attention_mask"]}
    assert_generates_alike(model, ours := compiled(model), encoder_outputs=got, **mask, **STEPS)
    assert_generates_alike(model, ours, inputs_embeds=model.shared(batch["input_ids"]), **mask, **STEPS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": None, "decoder_input_ids": LABELS[:1]}, "input_ids must be a tensor of integers"),
        ({"input_ids": torch.zeros(1, 0, dtype=torch.int64)}, "not empty"),
        ({"attention_mask": torch.ones(1, 2)}, "attention_mask must have the shape of input_ids"),
        ({"input_ids": torch.tensor([[3, 96]])}, "96"),
        ({"decoder_input_ids": LABELS.abs() % 96}, "has 3 rows, but the encoder was given 1"),
        ({"decoder_input_ids": None}, "needs decoder_input_ids or labels"),
        ({"output_attentions": True}, "output_attentions cannot be served"),
        ({"decoder_inputs_embeds": torch.zeros(1, 1, 32)}, "decoder_inputs_embeds cannot be served"),
    ],
)
def test_bad_input_is_named_and_the_model_goes_on(t5, arguments, message):
    model, ours = t5
    with pytest.raises(pumice.InputError, match=message):
        ours(**{"input_ids": LABELS[:1], "decoder_input_ids": LABELS[:1]} | arguments)
    assert_generates_alike(model, ours, **sources(model), **STEPS)


def test_save_says_what_to_do(t5, tmp_path):
    with pytest.raises(pumice.FileFormatError, match=r"has an encoder.*pumice\.compile"):
        t5[1].save(tmp_path / "model.pumice")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_checkpoint_of_images_needs_no_pooler(tmp_path):
    model = tiny("trocr")
    model.encoder.pooler = None
    model.save_pretrained(tmp_path)
    ours = pumice.from_pretrained(tmp_path, precision="fp32", fallback="error")
    assert_generates_alike(model, ours, **sources(model), **STEPS)
    assert ours.decoder.config.vocab_size == 96
    with pytest.raises(pumice.InputError, match=r"does not take pixel_values of the shape \(1, 3, 8, 8\)"):
        ours.generate(torch.zeros(1, 3, 8, 8))


@pytest.mark.slow
def test_an_overflow_in_the_encoder_moves_both_halves_to_bfloat16(tmp_path):
    model = tiny("t5")
    # Values that are large for one token alone, which no estimate from the weights foresees.
    block = model.encoder.block[0].layer[0]
    model.shared.weight[:, 0], model.shared.weight[5, 0] = 0, 100
    block.layer_norm.weight[0], block.SelfAttention.v.weight[0, 0] = 300, 300
    block.SelfAttention.q.weight[:, 0] = block.SelfAttention.k.weight[:, 0] = 0
    model.save_pretrained(tmp_path)
    ours, given = pumice.from_pretrained(tmp_path, fallback="error"), {"decoder_input_ids": LABELS[:1]}
    ours(LABELS[:1], **given)
    assert pumice.report(ours).precision == "fp16"
    with pytest.warns(pumice.PumiceWarning, match="goes on in bfloat16"):
        ours.generate(LABELS[2:], **STEPS)
    assert pumice.report(ours).precision == "bf16"
    want, got = (x(LABELS[2:], **given).logits for x in (model, ours))
    assert (got - want).norm() < 0.06 * want.norm()


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("precision", ["fp32", None])
def test_flan_t5(precision):
    name = "google/flan-t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    ours = pumice.from_pretrained(name, precision=precision, fallback="error")
    texts = ["translate English to German: How old are you?", "summarize: " + "Pumice is a rock that floats. " * 3]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    assert_generates_alike(model, ours, **batch, max_new_tokens=10)
