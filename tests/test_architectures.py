"""Models that nothing was tuned for, unchanged and with random weights. Each must run wholly on the GPU."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import pumice

STACK = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = STACK | {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
VISION = STACK | {"image_size": 32, "patch_size": 8}
SPEECH = STACK | {
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
PAIRED = {
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 48),
    "d_model": 32,
    "use_cache": False,
}


def text(batch=2, length=12):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -3:] = 0
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask}


def translation():
    return text() | {"decoder_input_ids": torch.randint(3, 99, (2, 5))}


def image(batch=2):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def captioned():
    return text() | image()


def sound(batch=2, length=400):
    return {"input_values": torch.randn(batch, length)}


def spectrogram():
    return {"input_values": torch.randn(2, 40, 32)}


# A model type of transformers, its configuration and its inputs.
PUBLISHED = {
    "albert": (TEXT | {"embedding_size": 16}, text),
    "roberta": (TEXT, text),
    "deberta-v2": (TEXT | {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}, text),
    "mpnet": (TEXT, text),
    "modernbert": (TEXT | {"num_hidden_layers": 2, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}, text),
    "gpt2": (TEXT | {"use_cache": False}, text),
    "bloom": ({"vocab_size": 99, "hidden_size": 32, "n_layer": 1, "n_head": 2, "use_cache": False}, text),
    "gpt_neox": (TEXT | {"use_cache": False}, text),
    "qwen3": (DECODER, text),
    "gemma2": (DECODER | {"num_hidden_layers": 2, "sliding_window": 4}, text),
    "phi3": (DECODER, text),
    "mixtral": (DECODER | {"num_local_experts": 4}, text),
    "mamba": ({"vocab_size": 99, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 1, "use_cache": False}, text),
    "t5": ({"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "use_cache": False}, translation),
    "bart": (PAIRED | {"vocab_size": 99}, translation),
    "clip": ({"text_config": TEXT, "vision_config": VISION, "projection_dim": 16}, captioned),
    "siglip_vision_model": (VISION, image),
    "dinov2": (VISION | {"image_size": 48}, image),
    "beit": (VISION | {"use_relative_position_bias": True}, image),
    "swin": ({"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}, image),
    "convnextv2": ({"num_stages": 2, "hidden_sizes": [16, 24], "depths": [1, 1]}, image),
    "segformer": ({"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [16, 32]}, image),
    "regnet": ({"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "groups_width": 8}, image),
    "poolformer": ({"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [16, 32]}, image),
    "wav2vec2": (SPEECH, sound),
    "wavlm": (SPEECH, sound),
    "wav2vec2-conformer": (SPEECH | {"conv_depthwise_kernel_size": 7}, sound),
    "audio-spectrogram-transformer": (STACK | {"max_length": 40, "num_mel_bins": 32}, spectrogram),
}
OTHER_SIZES = {text: ((3, 7), (1, 21)), sound: ((1, 333),), image: ((3,),)}
DYNAMIC = {"roberta", "deberta-v2", "gpt2", "qwen3", "gemma2", "mixtral", "wav2vec2", "convnextv2"}
QUICK = {"deberta-v2", "swin", "wav2vec2"}


class Published(nn.Module):
    def __init__(self, kind, settings):
        super().__init__()
        self.model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
        # Freshly made weights are so small, and so many are zero, that a wrong branch would barely show.
        for parameter in self.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)

    def forward(self, inputs):
        return [x for x in self.model(**inputs).values() if isinstance(x, torch.Tensor)]


class UNet(nn.Module):
    """A diffusion model's blocks: a time embedding, group norms, attention over pixels and a skip connection."""

    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 32, 3, 2, 1)
        self.time, self.norm = nn.Linear(16, 32), nn.GroupNorm(4, 32)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.up, self.last = nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.Conv2d(64, 3, 1)

    def forward(self, x, step):
        angles = step[:, None] * torch.exp(-torch.arange(8) / 2)
        skip = F.silu(self.first(x))
        h = self.norm(self.down(skip) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None])
        pixels = h.flatten(2).mT
        h = h + self.attention(pixels, pixels, pixels, need_weights=False)[0].mT.reshape(h.shape)
        return self.last(torch.cat([self.up(h), F.interpolate(h, scale_factor=2), skip], 1))


class GraphAttention(nn.Module):
    """A softmax over each node's incoming edges."""

    def __init__(self):
        super().__init__()
        self.project, self.score = nn.Linear(8, 16), nn.Linear(32, 1)

    def forward(self, x, edges):
        h, (source, target) = self.project(x), edges
        scores = F.leaky_relu(self.score(torch.cat([h[source], h[target]], 1)))[:, 0]
        peaks = scores.new_zeros(len(x)).scatter_reduce(0, target, scores, "amax", include_self=False)
        weights = (scores - peaks[target]).exp()
        weights = weights / weights.new_zeros(len(x)).index_add(0, target, weights)[target]
        return F.elu(torch.zeros_like(h).index_add(0, target, weights[:, None] * h[source]))


class Recommender(nn.Module):
    """Bags of categories, and the products of every pair of features."""

    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(50, 8, mode=mode) for mode in ("sum", "mean", "max"))
        self.dense, self.top = nn.Linear(5, 8), nn.Linear(6, 1)

    def forward(self, dense, categories, offsets):
        features = torch.stack([self.dense(dense), *(bag(categories, offsets) for bag in self.bags)], 1)
        rows, columns = torch.triu_indices(4, 4, 1)
        return self.top((features @ features.mT)[:, rows, columns]).sigmoid()


class PointCloud(nn.Module):
    """A convolution over each point's nearest neighbours."""

    def __init__(self):
        super().__init__()
        self.edge = nn.Sequential(nn.Conv2d(6, 16, 1), nn.BatchNorm2d(16), nn.LeakyReLU())

    def forward(self, points):
        nearest = torch.cdist(points, points).topk(4, largest=False).indices
        neighbours = points[torch.arange(len(points))[:, None, None], nearest]
        centres = points[:, :, None].expand_as(neighbours)
        return self.edge(torch.cat([neighbours - centres, centres], -1).permute(0, 3, 1, 2)).amax(-1)


WRITTEN = {
    UNet: lambda: (torch.randn(2, 3, 16, 16), torch.tensor([3.0, 40.0])),
    GraphAttention: lambda: (torch.randn(30, 8), torch.randint(30, (2, 100))),
    Recommender: lambda: (torch.randn(3, 5), torch.randint(50, (11,)), torch.tensor([0, 4, 4])),
    PointCloud: lambda: (torch.randn(2, 20, 3),),
}
LEAST_COSINE = {"fp32": 0.999999, "fp16": 0.999}
LARGEST_ERROR = {"fp32": 1e-4, "fp16": 5e-2}  # As a share of the largest value.
PRECISIONS = ["fp32", pytest.param("fp16", marks=pytest.mark.slow)]


def assert_runs_whole(model, calls, precision, **options):
    program = pumice.compile(model.eval(), calls[0], precision=precision, fallback="error", **options)
    assert program.report().segments == 1
    for inputs in calls:
        with torch.no_grad():
            expected = pytree.tree_leaves(model(*inputs))
        for got, want in zip(pytree.tree_leaves(program(*inputs)), expected, strict=True):
            assert got.shape == want.shape
            assert F.cosine_similarity(got.flatten().double(), want.flatten().double(), 0) > LEAST_COSINE[precision]
            assert (got - want).abs().max() < LARGEST_ERROR[precision] * want.abs().max()
    return program


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", [k if k in QUICK else pytest.param(k, marks=pytest.mark.slow) for k in PUBLISHED])
def test_published(kind, precision):
    torch.manual_seed(0)
    settings, inputs = PUBLISHED[kind]
    calls, shapes = [(inputs(),)], None
    if kind in DYNAMIC:
        calls += [(inputs(*sizes),) for sizes in OTHER_SIZES[inputs]]
        shapes = (dict.fromkeys(inputs(), dict.fromkeys(range(len(OTHER_SIZES[inputs][0])), Dim.DYNAMIC)),)
    assert_runs_whole(Published(kind, settings), calls, precision, dynamic_shapes=shapes)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model", WRITTEN)
def test_written_by_hand(model, precision):
    torch.manual_seed(0)
    assert_runs_whole(model(), [WRITTEN[model]()], precision)


def test_dynamic_sizes_do_not_undo_fusion():
    def dispatches(shapes):
        norm = nn.Sequential(nn.RMSNorm(32), nn.SiLU(), nn.LayerNorm(32))
        return assert_runs_whole(norm, [(torch.randn(2, 5, 32),)], "fp32", dynamic_shapes=shapes).report().dispatches

    assert dispatches(({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)) == dispatches(None) == 1
