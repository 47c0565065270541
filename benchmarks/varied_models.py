"""Models from vision, speech, video and graphs, which have layers that the heavy ones lack. Weights are seeded."""

import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

from benchmarks.zoo import Fields, with_batch_statistics


class VideoBlock(nn.Module):
    """A residual block of R3D."""

    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        first, second = _normed(inputs, outputs, 3, stride, 1), _normed(outputs, outputs, 3, 1, 1)
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = _normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


class GraphConvolution(nn.Linear):
    def forward(self, x, sources, targets):
        ones = torch.ones_like(targets, dtype=x.dtype)
        scale = torch.ones_like(x[:, 0]).index_add(0, targets, ones).rsqrt()[:, None]
        own = super().forward(x) * scale
        return own.index_add(0, targets, own[sources]) * scale


class GraphAttention(nn.Linear):
    def __init__(self, inputs, outputs, heads=4):
        super().__init__(inputs, outputs)
        self.ends = nn.Parameter(torch.randn(2, heads, outputs // heads) / 8)

    def forward(self, x, sources, targets):
        own = super().forward(x).unflatten(1, self.ends.shape[1:])
        sending, receiving = (own * self.ends[:, None]).sum(-1)
        scores = F.leaky_relu(sending[sources] + receiving[targets], 0.2)
        peaks = torch.zeros_like(sending).scatter_reduce(0, targets[:, None].expand_as(scores), scores, "amax")
        weights = (scores - peaks[targets]).exp().to(own.dtype)
        sums = torch.ones_like(sending, dtype=own.dtype).index_add(0, targets, weights)
        return (own.index_add(0, targets, own[sources] * weights[..., None]) / sums[..., None]).flatten(1)


class GraphNetwork(nn.Module):
    def __init__(self, kind, width=256):
        super().__init__()
        self.layers = nn.ModuleList(kind(inputs, width) for inputs in (32, width, width))
        self.head = nn.Linear(width, 8)

    def forward(self, x, edges):
        for layer in self.layers:
            x = F.relu(layer(x, *edges))
        return self.head(x)


def _normed(*sizes):
    return nn.Sequential(nn.Conv3d(*sizes, bias=False), nn.BatchNorm3d(sizes[1]))


def _freshened(model):
    """The library's own start mutes some models, and zeroes their tables of positions."""
    for layer in model.modules():
        if isinstance(layer, (nn.Linear, nn.modules.conv._ConvNd)):
            layer.reset_parameters()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.005 * torch.randn_like(parameter))
    return model


def _swin():
    return Fields(tf.SwinModel(tf.SwinConfig()), "pooler_output"), (torch.randn(16, 3, 224, 224),)


def _segformer():
    config = tf.SegformerConfig(hidden_sizes=[64, 128, 320, 512], depths=[3, 4, 6, 3], num_labels=19)
    return Fields(_freshened(tf.SegformerForSemanticSegmentation(config)), "logits"), (torch.randn(2, 3, 512, 512),)


def _sam_encoder():
    model = _freshened(tf.SamVisionModel(tf.SamVisionConfig()))
    return Fields(model, "last_hidden_state"), (torch.randn(1, 3, 1024, 1024),)


def _efficientnet():
    config = tf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280)
    model = _freshened(tf.EfficientNetModel(config))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.ones_(layer.weight)
    with_batch_statistics(model, torch.randn(2, 3, 224, 224))
    return Fields(model, "pooler_output"), (torch.randn(16, 3, 224, 224),)


def _depth_anything():
    model = _freshened(tf.DepthAnythingForDepthEstimation(tf.DepthAnythingConfig()))
    nn.init.ones_(model.head.conv3.bias)  # A rectifier follows.
    return Fields(model, "predicted_depth"), (torch.randn(1, 3, 518, 518),)


def _wav2vec2():
    return Fields(tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config()), "logits"), (torch.randn(1, 480_000),)


def _conformer():
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048, "num_hidden_layers": 8}
    model = tf.Wav2Vec2BertForCTC(tf.Wav2Vec2BertConfig(**sizes, vocab_size=32))
    return Fields(model, "logits"), (torch.randn(2, 750, 160),)


def _hifigan():
    return _freshened(tf.SpeechT5HifiGan(tf.SpeechT5HifiGanConfig())), (torch.randn(1, 800, 80),)


def _videomae():
    model = tf.VideoMAEForVideoClassification(tf.VideoMAEConfig(num_labels=400))
    return Fields(model, "logits"), (torch.randn(1, 16, 3, 224, 224),)


def _r3d():
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    model = nn.Sequential(_normed(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3)), nn.ReLU())
    model.extend([*map(VideoBlock, widths, widths[1:]), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(512, 400)])
    return with_batch_statistics(model, torch.randn(2, 3, 8, 32, 32)), (torch.randn(4, 3, 16, 112, 112),)


def _on_a_graph(kind):
    return GraphNetwork(kind), (torch.randn(50_000, 32), torch.randint(50_000, (2, 500_000)))


MODELS = {
    "swin": _swin,
    "segformer": _segformer,
    "sam_encoder": _sam_encoder,
    "efficientnet": _efficientnet,
    "depth_anything": _depth_anything,
    "wav2vec2": _wav2vec2,
    "conformer": _conformer,
    "hifigan": _hifigan,
    "videomae": _videomae,
    "r3d": _r3d,
    "gcn": lambda: _on_a_graph(GraphConvolution),
    "gat": lambda: _on_a_graph(GraphAttention),
}
