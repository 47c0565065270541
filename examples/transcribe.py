"""Turns speech in a WAV file into text, with Whisper.

The program has two methods that share state on the GPU. `encode` takes up to 30 seconds of samples and leaves the
keys and values of what it heard. `decode` takes tokens, adds them to its own cache, and scores the next one.
"""

import argparse
import sys

import soundfile
import soxr
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim, export

import pumice

RATE = 16_000
WINDOW = 30 * RATE


class CachedLayer(nn.Module):
    """A stock decoder layer, with its keys and values in buffers."""

    def __init__(self, layer, config):
        super().__init__()
        self.layer, self.heads = layer, config.decoder_attention_heads
        for name, length in (("heard", config.max_source_positions), ("said", config.max_target_positions)):
            for part in ("keys", "values"):
                self.register_buffer(f"{name}_{part}", torch.zeros(self.heads, length, config.d_model // self.heads))

    def by_head(self, x):
        return x.unflatten(1, (self.heads, -1)).transpose(0, 1)

    def attend(self, attention, x, keys, values, mask=None):
        mixed = F.scaled_dot_product_attention(self.by_head(attention.q_proj(x)), keys, values, mask)
        return attention.out_proj(mixed.transpose(0, 1).flatten(1))

    def hear(self, states):
        self.heard_keys.copy_(self.by_head(self.layer.encoder_attn.k_proj(states)))
        self.heard_values.copy_(self.by_head(self.layer.encoder_attn.v_proj(states)))

    def forward(self, x, positions):
        layer = self.layer
        normed = layer.self_attn_layer_norm(x)
        self.said_keys.index_copy_(1, positions, self.by_head(layer.self_attn.k_proj(normed)))
        self.said_values.index_copy_(1, positions, self.by_head(layer.self_attn.v_proj(normed)))
        earlier = torch.arange(self.said_keys.shape[1]) <= positions[:, None]
        x = x + self.attend(layer.self_attn, normed, self.said_keys, self.said_values, earlier)
        x = x + self.attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), self.heard_keys, self.heard_values)
        return x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))


class Whisper(nn.Module):
    def __init__(self, model, features):
        super().__init__()
        self.model = model.model
        self.layers = nn.ModuleList(CachedLayer(layer, model.config) for layer in self.model.decoder.layers)
        self.register_buffer("filters", torch.from_numpy(features.mel_filters).float().T)
        self.register_buffer("window", torch.hann_window(400))

    def encode(self, audio):
        spectrum = torch.stft(
            F.pad(audio, (0, WINDOW - audio.shape[0])), 400, 160, window=self.window, return_complex=True
        )
        mel = (self.filters @ spectrum[:, :-1].abs().square()).clamp(min=1e-10).log10()
        mel = (torch.maximum(mel, mel.max() - 8) + 4) / 4
        states = self.model.encoder(mel[None]).last_hidden_state[0]
        for layer in self.layers:
            layer.hear(states)

    def decode(self, tokens, positions):
        decoder = self.model.decoder
        x = decoder.embed_tokens(tokens) + F.embedding(positions, decoder.embed_positions.weight)
        for layer in self.layers:
            x = layer(x, positions)
        return F.linear(decoder.layer_norm(x[-1:]), decoder.embed_tokens.weight)[0]


class Method(nn.Module):
    """Export traces only `forward`. Buffers of one name are one buffer in the program."""

    def __init__(self, whisper, name):
        super().__init__()
        self.whisper, self.name = whisper, name

    def forward(self, *inputs):
        return getattr(self.whisper, self.name)(*inputs)


class Transcriber:
    def __init__(self, name, **options):
        model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
        processor = transformers.WhisperProcessor.from_pretrained(name)
        self.tokenizer, self.rules = processor.tokenizer, model.generation_config
        self.capacity = model.config.max_target_positions
        whisper = Whisper(model, processor.feature_extractor).eval()
        samples, length = {0: Dim("samples", max=WINDOW)}, {0: Dim("length", max=self.capacity)}
        tokens = (torch.arange(3), torch.arange(3))
        methods = {
            "encode": export(Method(whisper, "encode").eval(), (torch.zeros(RATE),), dynamic_shapes=((samples,),)),
            "decode": export(Method(whisper, "decode").eval(), tokens, dynamic_shapes=((length, length),)),
        }
        self.program = pumice.compile(methods, **options)

    def scores(self, tokens, start):
        return self.program.method("decode")(torch.tensor(tokens[start:]), torch.arange(start, len(tokens)))

    def __call__(self, audio):
        """Greedy decoding of one window, in the language that Whisper hears."""
        self.program.method("encode")(audio)
        rules = self.rules
        tokens = [rules.decoder_start_token_id]
        if rules.is_multilingual:
            languages = list(rules.lang_to_id.values())
            tokens += [languages[self.scores(tokens, 0)[languages].argmax()], rules.task_to_id["transcribe"]]
        tokens.append(rules.no_timestamps_token_id)
        start, banned = 0, rules.suppress_tokens + rules.begin_suppress_tokens
        while tokens[-1] != rules.eos_token_id and len(tokens) < self.capacity:
            scores = self.scores(tokens, start)
            scores[banned] = -torch.inf
            start, banned = len(tokens), rules.suppress_tokens
            tokens.append(int(scores.argmax()))
        return self.tokenizer.decode(tokens, skip_special_tokens=True).strip()


def read_audio(path):
    """As Whisper wants it: one channel of floats at 16 kHz."""
    with open(path, "rb") as file:
        samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return torch.from_numpy(soxr.resample(samples.mean(1), rate, RATE))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a WAV file of any rate, width and number of channels")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    args = parser.parse_args(arguments)
    try:
        audio = read_audio(args.file)
    except OSError as error:
        sys.exit(f"Cannot read {args.file}: {error.strerror}.")
    except soundfile.LibsndfileError as error:
        sys.exit(f"Cannot read {args.file} as audio: {error.error_string} Convert it to WAV first.")
    if not len(audio):
        sys.exit(f"{args.file} has no samples.")
    transcribe = Transcriber(args.model, precision=args.precision)
    for window in audio.split(WINDOW):
        print(transcribe(window), flush=True)


if __name__ == "__main__":
    main()
