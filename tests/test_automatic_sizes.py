"""`dynamic_shapes=True`: every dimension that can vary does."""

import pytest
import torch
from torch import nn

import pumice
from tests.support import assert_matches


def serves(model, arguments, example, *others, **options):
    """`arguments` makes a tuple or a dict from some sizes."""
    program = pumice.compile(model, arguments(*example), dynamic_shapes=True, fallback="error", **options)
    for sizes in (example, *others):
        given = arguments(*sizes)
        args, kwargs = ((), given) if isinstance(given, dict) else (given, {})
        with torch.no_grad():
            assert_matches(program(*args, **kwargs), model(*args, **kwargs), atol=1e-4)
    return program


def tensors(*shapes):
    return tuple(map(torch.randn, shapes))


def halved(x):
    return nn.functional.avg_pool1d(nn.functional.avg_pool1d(x, 2), 2).transpose(1, 2).reshape(x.shape[0], -1)


def scaled(x):
    return x + 1 if max([x.shape[0] / 3, x.shape[1] / 3]) * x.numel() <= 1 << 31 else x


MODELS = {  # The model; the shapes of the example and of other calls; how many variants it needs.
    "ones": (lambda x: x.sum(1), [[(1, 1)], [(4, 5)], [(1, 7)]], 0),
    "equal sizes": (lambda x, y: x @ y, [[(4, 4), (4, 4)], [(2, 3), (3, 5)], [(1, 1), (1, 1)]], 0),
    "one channel": (nn.Conv1d(1, 2, 1).eval(), [[(1, 1, 1)], [(4, 1, 9)]], 0),
    "a 1 that broadcasts": (lambda x, y: x + y, [[(1, 4), (1, 1)], [(5, 2), (5, 1)], [(5, 2), (1, 1)]], 1),
    # PyTorch 2.11's export asks more of a pooled length, and so takes variants.
    "a derived 1": (halved, [[(2, 2, 4)], [(2, 3, 21)], [(1, 2, 5)]], 0 if torch.__version__ >= "2.13" else None),
    "a slice of 1": (lambda x: x[1:] * 2, [[(1,)], [(6,)], [(2,)]], None),
    "empty": (lambda x, y: torch.cat([x, y]), [[(0, 2), (1, 2)], [(5, 3), (2, 3)]], 0),
    "square": (lambda x: x + 1 if x.shape[0] == x.shape[1] else x - 1, [[(4, 4)], [(4, 5)], [(6, 6)], [(1, 1)]], None),
    "one special size": (lambda x: x + 1 if x.shape[0] == 6 else x - 1, [[(6,)], [(7,)], [(1,)]], 1),
    "a multiple": (lambda x: x - 1 if x.shape[0] % 8 else x + 1, [[(16,)], [(19,)], [(64,)], [(1,)]], 1),
    "no multiple": (lambda x: x - 1 if x.shape[0] % 8 else x + 1, [[(19,)], [(64,)]], 1),
    "the larger of two floats": (scaled, [[(4, 6)], [(9, 2)]], 0),
    "a threshold": (lambda x: x - 1 if x.shape[0] > 9 else x + 1, [[(4,)], [(99,)]], 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_size_is_served(name):
    model, calls, variants = MODELS[name]
    program = serves(model, tensors, *calls)
    assert variants in (None, len(program.plan.methods[0].variants))


def test_nested_and_keyword_inputs():
    def model(pair, *, scale, **more):
        return {"sum": (pair[0] + pair[1]).sum(1) * scale + more["extra"]["bias"] * more["flag"]}

    def arguments(n, m):
        return {"pair": tensors((n, m), (n, m)), "extra": {"bias": torch.randn(n)}, "scale": 2, "flag": True}

    serves(model, arguments, (1, 3), (4, 2))


def test_what_weights_fix_or_bound_is_refused_clearly():
    table, layer = torch.randn(10, 4), nn.Linear(4, 4).eval()
    program = serves(lambda x: layer(x) + table[: x.shape[1]], tensors, [(1, 4, 4)], [(3, 10, 4)], [(2, 1, 4)])
    for shape, message in [((1, 11, 4), "11 in dimension 1.* 1 to 10"), ((1, 4, 5), "Dimension 2 must be 4, not 5")]:
        with pytest.raises(pumice.InputError, match=message):
            program(torch.randn(shape))


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.hook = nn.Identity(), None

    def forward(self, x):
        self.hook = self.hook or self.layer.register_forward_hook(lambda *given: given[-1] + 1)
        return self.layer(x) * (2 if x.shape[0] == 1 else 3)


@pytest.mark.filterwarnings("ignore::pumice.PumiceWarning")
def test_a_hook_that_is_installed_once_is_not_doubled_by_tracing_again():
    program = serves(Hooked().eval(), tensors, [(4,)], [(1,)])
    assert program(torch.zeros(1)) == 2


def text(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(99, (batch, length)), "attention_mask": mask.long()}


def images(**constants):
    return lambda batch, *size: {"pixel_values": torch.randn(batch, 3, *size), **constants}


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
TRANSFORMERS = {  # The configuration, the arguments, and the sizes of the example and of other calls.
    "Bert": (
        SMALL | {"max_position_embeddings": 40},
        lambda *x: text(*x) | {"output_hidden_states": True},
        [(1, 8), (3, 40), (2, 1)],
    ),
    "Llama": (SMALL | {"num_key_value_heads": 1, "use_cache": False}, text, [(2, 2), (1, 70), (3, 1)]),
    "ViT": (
        SMALL | {"image_size": 32, "patch_size": 8},
        images(interpolate_pos_encoding=True),
        [(1, 32, 32), (2, 48, 24), (3, 16, 64), (2, 40, 40)],
    ),
    "ResNet": (
        {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "layer_type": "basic"},
        images(),
        [(1, 32, 32), (2, 64, 70), (1, 17, 33)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    transformers = pytest.importorskip("transformers")
    settings, arguments, sizes = TRANSFORMERS[name]
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**settings))
    serves(model.eval(), arguments, *sizes)


@pytest.mark.slow
def test_whispers_encoder():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20, "num_mel_bins": 8}
    encoder = transformers.WhisperModel(transformers.WhisperConfig(**sizes)).eval().encoder
    program = serves(encoder, lambda batch: tensors((batch, 8, 40)), (1,), (3,))
    with pytest.raises(pumice.InputError, match="must be 40, not 38"):
        program(torch.randn(1, 8, 38))


@pytest.mark.slow
def test_a_unet():
    unet = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )

    def arguments(batch, height, width, tokens):
        return torch.randn(batch, 4, height, width), torch.tensor(5), torch.randn(batch, tokens, 16)

    serves(unet.eval(), arguments, (1, 8, 8, 7), (2, 16, 12, 3), (1, 9, 8, 7), (2, 8, 11, 1))


@pytest.mark.slow
def test_a_vaes_decoder():
    vae = pytest.importorskip("diffusers").AutoencoderKL(
        block_out_channels=(8, 8),
        norm_num_groups=4,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    serves(vae.eval().decode, tensors, [(1, 4, 8, 8)], [(2, 4, 5, 11)])
