"""`pumice.optimize` on pipelines of `diffusers`, with LoRAs and textual inversion."""

import copy

import numpy as np
import pytest
import torch

import pumice
from tests.integrations.optimized import compilations, places, warm, warned
from tests.support import assert_matches
from tests.targets import shrunken

diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")

from examples import draw as example  # noqa: E402
from tests.integrations import tiny_pipelines as tiny  # noqa: E402

slow = pytest.mark.slow


def pair(make, **options):
    plain, draw = tiny.build(make)
    return pumice.optimize(tiny.build(make)[0], **options), plain, draw


@pytest.mark.parametrize(
    "make",
    [
        tiny.dit,
        *(
            pytest.param(x, marks=slow)
            for x in (tiny.text_to_image, tiny.image_to_image, tiny.controlnet, tiny.xl, tiny.flux)
        ),
    ],
)
def test_a_pipeline_agrees_and_leaves_no_product_on_the_cpu(make):
    fast, plain, draw = pair(make)
    wanted = draw(plain)
    with warned(0):
        assert_matches(draw(fast), wanted, precision="fp16")
    with warm(fast):
        assert_matches(draw(fast), wanted, precision="fp16")
    assert "cpu" not in places(fast).values() and not pumice.report(fast).host_ops


@slow
def test_a_third_size_compiles_nothing():
    fast, plain, draw = pair(tiny.text_to_image, precision="fp32")
    for sizes in ({}, {"height": 24, "width": 16}):
        assert_matches(draw(fast, **sizes), draw(plain, **sizes), atol=1e-3)
    wanted = draw(plain, **(sizes := {"height": 16, "width": 32, "num_images_per_prompt": 2}))
    with warm(fast):
        assert_matches(draw(fast, **sizes), wanted, atol=1e-3)


def lora_for(pipe, rank, seed, size=0.3):
    torch.manual_seed(seed)
    state = {}
    for name, targets in (("unet", ["to_q", "to_v", "conv1"]), ("text_encoder", ["q_proj", "v_proj"])):
        model = peft.inject_adapter_in_model(
            peft.LoraConfig(r=rank, target_modules=targets), copy.deepcopy(getattr(pipe, name))
        )
        factors = {key.replace(".default", ""): x for key, x in model.state_dict().items() if "lora_" in key}
        state |= {f"{name}.{key}": size * torch.randn_like(x) for key, x in factors.items()}
    return state


@slow
def test_loras_and_new_words_compile_nothing_after_the_first():
    fast, plain, draw = pair(tiny.text_to_image, precision="fp32")
    first, second = lora_for(plain, 4, 1), lora_for(plain, 4, 2, size=0.1)
    for pipe in (fast, plain):
        pipe.load_lora_weights(dict(first), adapter_name="first")
    assert_matches(draw(fast), last := draw(plain), atol=1e-3)
    steps = [
        (lambda pipe: None, {"cross_attention_kwargs": {"scale": 0.5}}),
        (lambda pipe: pipe.set_adapters("first", 0.25), {}),
        (lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="second"), {}),
        (lambda pipe: pipe.set_adapters(["first", "second"], [0.7, -0.6]), {}),
        (lambda pipe: pipe.disable_lora(), {}),
        (lambda pipe: (pipe.enable_lora(), pipe.fuse_lora()), {}),
        (lambda pipe: (pipe.unfuse_lora(), pipe.delete_adapters("first")), {}),
        (lambda pipe: pipe.unload_lora_weights(), {}),
    ]
    for number, (change, arguments) in enumerate(steps):
        change(fast), change(plain)
        wanted = draw(plain, **arguments)
        assert (wanted - last).abs().max() > 3e-3, f"step {number} shows nothing"
        with warm(fast):
            assert_matches(draw(fast, **arguments), last := wanted, atol=1e-3)
    for pipe in (fast, plain):
        pipe.load_textual_inversion({"<rock>": torch.linspace(-1, 1, 16)})
    assert_matches(draw(fast, prompt="a <rock>"), draw(plain, prompt="a <rock>"), atol=1e-3)
    assert [x.reason.partition(" ")[0] for x in compilations(fast.text_encoder)][1:] == [
        "embeddings.token_embedding.weight"
    ]
    assert len(compilations(fast.unet)) == 1


@slow
@torch.no_grad()
def test_a_vae_decodes_an_image_whose_activations_outgrow_a_buffer():
    plain = tiny.vae().eval()
    fast = pumice.optimize(
        copy.deepcopy(plain), precision="fp32", targets=shrunken(buffer_range=1 << 16, allocation=1 << 16)
    )
    with warned(0):
        for side in (8, 32):  # The larger has tensors of two buffers.
            latents = torch.randn(1, 4, side, side)
            assert_matches(fast.decode(latents).sample, plain.decode(latents).sample, atol=1e-4)
    assert places(fast)["decoder"] == "device"


@slow
def test_the_example_draws_what_diffusers_does(tmp_path, capsys):
    plain, _ = tiny.build(tiny.text_to_image)
    plain.save_pretrained(tmp_path)
    arguments = ["a rock", "--model", str(tmp_path), "--steps", "2", "--report", "-o", str(tmp_path / "rock.png")]
    example.main(arguments)
    wanted = plain("a rock", num_inference_steps=2, generator=torch.Generator().manual_seed(0)).images[0]
    np.testing.assert_allclose(np.float32(example.Image.open(tmp_path / "rock.png")), np.float32(wanted), atol=3)
    printed = capsys.readouterr()
    assert "Drawing" in printed.err and "16 by 16" in printed.out
    with pytest.raises(SystemExit, match="Cannot draw: .*missing.png"):
        example.main([*arguments, "--image", str(tmp_path / "missing.png")])
