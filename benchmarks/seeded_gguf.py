"""Writes a Llama of a published shape as a GGUF file, with seeded noise for weights and no tokenizer."""

from typing import NamedTuple

import gguf
import numpy as np


class Shape(NamedTuple):
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    tied: bool


SHAPES = {
    "tiny": Shape(512, 256, 512, 2, 4, 2, False),
    "1b": Shape(128256, 2048, 8192, 16, 32, 8, True),  # Llama 3.2
    "8b": Shape(128256, 4096, 14336, 32, 32, 8, False),  # Llama 3.1
}
# Where a block's halves are, and values for them that centre its weights on zero, about 0.02 wide.
_SCALES = {"Q4_K": (0, [2**-13, 7.5 * 2**-13]), "Q6_K": (208, [2**-16]), "Q4_0": (0, [2**-8]), "Q8_0": (0, [2**-12])}
KINDS = ("F16", *_SCALES)
_NOISE_BYTES = 1 << 24


def _noise(kind):
    """Blocks, of which each tensor is a different stretch. Drawing gigabytes would take longer than all the timing."""
    random, size = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    count = _NOISE_BYTES // size | 1
    if kind == "F16":
        return (0.02 * random.standard_normal((count, 1), np.float32)).astype(np.float16).view(np.uint8)
    blocks, (start, scales) = random.integers(256, size=(count, size), dtype=np.uint8), _SCALES[kind]
    blocks[:, start : start + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
    return blocks


def _tensors(shape):
    vocabulary, width, inner, layers, heads, key_heads, tied = shape
    keys = width // heads * key_heads
    yield "token_embd", (vocabulary, width)
    for layer in (f"blk.{number}" for number in range(layers)):
        yield from ((f"{layer}.{name}_norm", (width,)) for name in ("attn", "ffn"))
        for name, rows in (("q", width), ("k", keys), ("v", keys), ("output", width)):
            yield f"{layer}.attn_{name}", (rows, width)
        for name, extents in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
            yield f"{layer}.ffn_{name}", extents
    yield "output_norm", (width,)
    if not tied:
        yield "output", (vocabulary, width)


def write(path, name, kind):
    shape, matrix = SHAPES[name], gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(8192)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_rope_dimension_count(shape.width // shape.heads)
    writer.add_layer_norm_rms_eps(1e-5)
    noise, weights = _noise(kind), gguf.GGML_QUANT_SIZES[matrix][0]
    tensors = dict(_tensors(shape))
    for tensor, extents in tensors.items():
        count = int(np.prod(extents))
        size, own = (4 * count, None) if len(extents) == 1 else (count // weights * noise.shape[1], matrix)
        writer.add_tensor_info(f"{tensor}.weight", extents, np.dtype(np.float32), size, own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    (file,), start = writer.fout, 0
    for extents in tensors.values():
        writer.write_padding(file, file.tell())
        left = 0 if len(extents) == 1 else int(np.prod(extents)) // weights
        if not left:
            file.write(np.ones(extents, np.float32))
        while left:
            file.write(stretch := noise[start : start + left])
            start, left = (start + len(stretch)) % len(noise), left - len(stretch)
    writer.close()
