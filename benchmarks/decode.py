"""Times one step of a language model with a static cache, from a token on the host to its logits on the host.

Each contender gets a process. They all prepare at once, and then each is timed while the others sleep. Weights
are seeded noise, and each contender's logits are compared with those of float32 PyTorch on the CPU.

  python -m benchmarks.decode
  python -m benchmarks.decode smollm2:fp32:1024 smollm2:torch-graph:1024 --position 1000
"""

import argparse
import dataclasses
import gc
import json
import multiprocessing
import sys
import time
import traceback
import warnings
from pathlib import Path

SHAPES = {  # vocabulary, width, feed-forward width, layers, heads, key and value heads
    "smollm2": (49152, 576, 1536, 30, 9, 3),
    "llama1b": (128256, 2048, 8192, 16, 32, 8),
    "tiny": (96, 64, 96, 1, 4, 2),
}
OPTIONS = {
    "fp32": {},
    "fp16": {"precision": "fp16"},
    "int8": {"precision": "fp16", "quantize": "int8"},
    "int4": {"precision": "fp16", "quantize": "int4"},
}
PEERS = ("torch-compile", "torch-graph")  # Both in float16.
LEAST_COSINE = {"fp32": 0.999999, "int8": 0.99, "int4": 0.8}  # Noise quantizes far worse than trained weights do.
STANDARD = (
    "smollm2:torch-compile:256",
    "smollm2:torch-graph:256",
    "smollm2:fp16:256",
    "smollm2:fp16:4096",
    "smollm2:fp16:16384",
    "smollm2:fp32:256",
    "smollm2:int4:256",
    "llama1b:torch-graph:256",
    "llama1b:fp16:256",
    "llama1b:int4:256",
)


@dataclasses.dataclass
class Row:
    contender: str
    ms: float | None = None
    far_ms: float | None = None  # With the cache full.
    prompt_ms: float | None = None
    cosine: float | None = None
    weight_bytes: int | None = None
    prepare_seconds: float | None = None
    error: str | None = None


def seeded_model(name):
    import torch
    import transformers

    keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    config = transformers.LlamaConfig(**dict(zip(keys.split(), SHAPES[name], strict=True)), tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    model.to_empty(device="cpu").requires_grad_(False)
    model.lm_head.weight = model.model.embed_tokens.weight
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    # Drawing a billion numbers takes long, so each weight is a different stretch of the same noise.
    torch.manual_seed(0)
    noise = 0.02 * torch.randn((1 << 24) + 43)
    for number, weight in enumerate(model.parameters()):
        for start, piece in enumerate(weight.view(-1).split(1 << 23)):
            piece.copy_(noise[1009 * number + 101 * start :][: len(piece)] + (weight.dim() == 1))
    model.generation_config = transformers.GenerationConfig(use_cache=True, cache_implementation="static")
    return model.eval()


def pumice_step(model, kind, capacity, row):
    import torch
    from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

    import pumice

    length = torch.export.Dim("length", max=capacity - 1)
    exported = TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=capacity).export(
        input_ids=torch.tensor([[1, 2, 3]]),
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        strict=True,
    )
    program = pumice.compile(exported, fallback="error", **OPTIONS[kind])
    row.weight_bytes = program.report().weight_bytes
    return lambda tokens, positions: program(input_ids=tokens, cache_position=positions)


def torch_step(model, kind, capacity, row):
    import torch
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model.half().model.rotary_emb = type(model.model.rotary_emb)(model.config)  # Its frequencies stay float32.
    module = TorchExportableModuleWithStaticCache(model.cuda(), batch_size=1, max_cache_len=capacity)
    row.weight_bytes = 2 * sum(weight.numel() for weight in model.parameters())
    token, position = torch.zeros((1, 1), dtype=torch.int64).cuda(), torch.zeros(1, dtype=torch.int64).cuda()
    pinned = torch.empty((1, 1, model.config.vocab_size), dtype=torch.float16).pin_memory()

    def forward():
        return module(input_ids=token, cache_position=position)

    if kind == "torch-compile":
        torch._dynamo.mark_static_address(token)
        torch._dynamo.mark_static_address(position)
        replay = torch.compile(forward, mode="reduce-overhead", fullgraph=True)
        for _ in range(4):
            replay()
        if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
            row.error = "torch.compile did not use CUDA graphs, so this is not its best"
    else:
        forward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = forward()

        def replay():
            graph.replay()
            return logits

    def step(tokens, positions):
        if len(positions) > 1:
            return module(input_ids=tokens.cuda(), cache_position=positions.cuda()).cpu()
        token.copy_(tokens, non_blocking=True)
        position.copy_(positions, non_blocking=True)
        return pinned.copy_(replay())

    return step


def contend(contender, position, pipe):
    """Prepares and reports, waits for its turn, then times itself and reports again."""
    row, start = Row(contender), time.monotonic()
    gc.disable()  # Tracing makes millions of objects, and a collection would also spoil a timing.
    try:
        import torch

        from benchmarks import measure

        warnings.filterwarnings("ignore", "While compiling, we found certain side effects")
        torch.set_grad_enabled(False)
        name, kind, capacity = contender.split(":")
        model = seeded_model(name)
        tokens, positions = torch.randint(model.config.vocab_size, (1, position + 1)), torch.arange(position + 1)
        want = model(tokens, use_cache=False, logits_to_keep=1).logits
        step = (torch_step if kind in PEERS else pumice_step)(model, kind, int(capacity), row)
        prompt, last = (tokens[:, :-1], positions[:-1]), (tokens[:, -1:], positions[-1:])
        step(*prompt)
        row.cosine = measure.cosine([step(*last)], [want])
        if row.cosine < LEAST_COSINE.get(kind, 0.999):
            row.error = "wrong logits"
        row.prepare_seconds = round(time.monotonic() - start)
        pipe.send(row)
        pipe.recv()
        measure.latency(step, last, runs=100, seconds=0.2)
        row.ms = measure.latency(step, last, runs=300, seconds=0.5)
        row.far_ms = measure.latency(step, (last[0], torch.tensor([int(capacity) - 1])), seconds=0.2)
        if kind not in PEERS:
            row.prompt_ms = measure.latency(step, prompt, runs=20, seconds=0.2)
    except Exception as error:
        traceback.print_exc()
        row.error = f"{type(error).__name__}: {error}".splitlines()[0]
    pipe.send(row)
    pipe.recv()


def receive(pipe, contender, seconds):
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else Row(contender, error="out of time")
    except EOFError:
        return Row(contender, error="its process died")


def line(row):
    if row.ms is None:
        return f"| {row.contender} | {row.error} |"
    rates = f"{1e3 / row.ms:.0f} | {row.weight_bytes / row.ms / 1e6:.0f}"
    others = " | ".join("" if ms is None else f"{ms:.3f}" for ms in (row.far_ms, row.prompt_ms))
    return f"| {row.contender} | {row.ms:.3f} | {rates} | {others} | {row.cosine:.6f} {row.error or ''}|"


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.decode", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    choices = f"MODEL is one of {', '.join(SHAPES)}; KIND is one of {', '.join((*OPTIONS, *PEERS))}"
    parser.add_argument("contenders", nargs="*", default=STANDARD, metavar="MODEL:KIND:CAPACITY", help=choices)
    parser.add_argument("--position", type=int, default=100, help="tokens in the cache before the timed step")
    parser.add_argument("--prepare-seconds", type=float, default=1800, help="give up on what is not ready by then")
    parser.add_argument("--json", type=Path, help="write the measurements here")
    arguments = parser.parse_args()

    context, running = multiprocessing.get_context("spawn"), {}
    for contender in arguments.contenders:
        ours, theirs = context.Pipe()
        process = context.Process(target=contend, args=(contender, arguments.position, theirs))
        process.start()
        theirs.close()
        running[contender] = process, ours
    try:
        deadline = time.monotonic() + arguments.prepare_seconds
        rows = {name: receive(pipe, name, deadline - time.monotonic()) for name, (_, pipe) in running.items()}
        for name in (name for name, row in rows.items() if row.prepare_seconds is None):
            running[name][0].kill()
        print("| contender | ms a step | tokens/s | weights read, GB/s | ms, cache full | prompt ms | cosine |")
        print("| --- " * 7 + "|")
        for name, (_, pipe) in running.items():
            if rows[name].prepare_seconds is not None:
                pipe.send("time")
                rows[name] = receive(pipe, name, 120)
            print(line(rows[name]), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(list(map(dataclasses.asdict, rows.values())), indent=1))
    finally:
        for process, _ in running.values():
            process.kill()
    return any(row.error for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
