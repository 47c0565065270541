"""A step of training in mixed precision: `pumice.trainer` beside PyTorch on CUDA, eager and under torch.compile.

  python -m benchmarks.training
  python -m benchmarks.training bert --peers eager --profile 20
  python -m benchmarks.training --tiny      # only shows that it works

The weights are seeded, so nothing is downloaded. Each step goes from a batch on the host to its loss on the host. Every
contender has a process, and they prepare side by side and are then timed in turn. PyTorch gets autocast, its fused
optimizers and channels-last convolutions. Its memory is the peak that it allocates, and Pumice's is all that it holds.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
import traceback

MODELS = ("resnet", "bert", "lora")
_FIRST_STEPS = 4  # Their losses are shown. Dropout makes BERT's differ.


def build(name, tiny=False, layers=None):
    """The model, its loss function, a function that makes its optimizer, and a batch."""
    import torch
    import transformers as tf

    def loss_function(model, x, labels):
        return model(x, labels=labels).loss

    def adam(parameters, **options):
        return torch.optim.AdamW(parameters, 1e-4, **options)

    torch.manual_seed(0)
    if name == "resnet":
        small = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]} if tiny else {}
        model = tf.ResNetForImageClassification(tf.ResNetConfig(num_labels=1000, **small))
        images = torch.randn(4, 3, 16, 16) if tiny else torch.randn(32, 3, 224, 224)
        batch = images, torch.randint(1000, images.shape[:1])
        return model.train(), loss_function, lambda x, **options: torch.optim.SGD(x, 1e-3, 0.9, **options), batch
    small = {"vocab_size": 64, "hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 3} if tiny else {}
    if name == "bert":
        config = tf.BertConfig(num_hidden_layers=1 if tiny else layers or 12, **small)
        ids = torch.randint(config.vocab_size, (2, 8) if tiny else (16, 128))
        batch = ids, torch.randint(2, ids.shape[:1])
        return tf.BertForSequenceClassification(config).train(), loss_function, adam, batch
    import peft

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9} | small
    config = tf.LlamaConfig(
        num_hidden_layers=1 if tiny else layers or 30,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
        **sizes,
    )
    model = peft.get_peft_model(tf.LlamaForCausalLM(config), peft.LoraConfig(r=16, target_modules="all-linear"))
    ids = torch.randint(config.vocab_size, (2, 8) if tiny else (4, 256))
    return model.train(), loss_function, adam, (ids, ids)


def _on_pumice(model, loss_function, make_optimizer, batch, options):
    import pumice

    optimizer = make_optimizer([x for x in model.parameters() if x.requires_grad])
    step = pumice.trainer(model, loss_function, optimizer, batch, precision=options.precision, fallback="error")
    return step, lambda: pumice.report(step).memory.held


def _on_cuda(model, loss_function, make_optimizer, batch, options, compiled):
    import torch

    torch.backends.cudnn.benchmark = True
    layout = {"memory_format": torch.channels_last} if batch[0].dim() == 4 else {}
    model.cuda().to(**layout)
    optimizer = make_optimizer([x for x in model.parameters() if x.requires_grad], fused=True)
    scaler = torch.amp.GradScaler(enabled=options.precision == "fp16")
    forward = torch.compile(model, dynamic=False) if compiled else model

    def step(x, labels):
        with torch.autocast("cuda", torch.float16 if options.precision == "fp16" else torch.bfloat16):
            loss = loss_function(forward, x.cuda().to(**layout), labels.cuda())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach().cpu()

    def memory():
        torch.cuda.reset_peak_memory_stats()
        step(*batch)
        return torch.cuda.max_memory_allocated()

    return step, memory


def _slowest_kernels(step, batch, count):
    from pumice.cli.profile import render
    from pumice.cli.text import plain
    from pumice.runtime.profiling import profile

    table, totals = render(profile(step.program, batch, repeats=3), by_kernel=True)
    return "\n".join([*plain(table).splitlines()[: count + 2], totals])


def serve(connection, name, contender, options):
    """Says when it is ready, and is timed when it is told to."""
    try:
        from benchmarks.measure import latency

        *parts, batch = build(name, options.tiny)
        began = time.perf_counter()
        if contender == "pumice":
            step, memory = _on_pumice(*parts, batch, options)
        else:
            step, memory = _on_cuda(*parts, batch, options, compiled=contender == "compile")
        losses = [round(float(step(*batch)), 3) for _ in range(_FIRST_STEPS)]
        connection.send({"losses": losses, "seconds": time.perf_counter() - began})
        connection.recv()
        found = {"ms": latency(step, batch, runs=30, seconds=options.seconds), "bytes": memory()}
        if options.profile and contender == "pumice":
            found["kernels"] = _slowest_kernels(step, batch, options.profile)
        connection.send(found)
        connection.recv()  # Its context stays open, which keeps the GPU's clock up for those that follow.
    except Exception:
        connection.send({"error": traceback.format_exc(limit=-3)})


def _answer(connection, deadline):
    try:
        return connection.recv() if connection.poll(max(deadline - time.monotonic(), 0)) else {"error": "out of time"}
    except EOFError:
        return {"error": "its process ended"}


def measure(options):
    context, workers, rows = multiprocessing.get_context("spawn"), {}, {}
    deadline = time.monotonic() + options.patience
    try:
        for key in ((name, contender) for name in options.models for contender in ("pumice", *options.peers)):
            ours, theirs = context.Pipe()
            (process := context.Process(target=serve, args=(theirs, *key, options))).start()
            workers[key] = ours, process
            theirs.close()
        for key, (connection, process) in workers.items():
            rows[key] = _answer(connection, deadline)
            if "error" in rows[key]:
                process.kill()
        for key, (connection, _) in workers.items():
            if "error" not in (row := rows[key]):
                connection.send("time")
                row |= _answer(connection, time.monotonic() + 60)
            print(*key, row.get("error") or _LINE.format(megabytes=row["bytes"] / 2**20, **row), flush=True)
            print(row.get("kernels", ""), end="\n" * ("kernels" in row), flush=True)
    finally:
        for _, process in workers.values():
            process.kill()
    return rows


_LINE = "{ms:.2f} ms, {megabytes:,.0f} MiB, ready in {seconds:.0f} s, losses {losses}"


def summarize(rows, options):
    for peer in options.peers:
        pairs = {x: (rows[x, "pumice"], rows[x, peer]) for x in options.models}
        pairs = {name: pair for name, pair in pairs.items() if not any("error" in x for x in pair)}
        speeds = {name: theirs["ms"] / ours["ms"] for name, (ours, theirs) in pairs.items()}
        sizes = {name: ours["bytes"] / theirs["bytes"] for name, (ours, theirs) in pairs.items()}
        for what, ratios in (("speed", speeds), ("memory", sizes)) if pairs else ():
            each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
            print(
                f"Pumice's {what} over {peer}: {each}; geometric mean {statistics.geometric_mean(ratios.values()):.2f}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--peers", nargs="*", choices=["eager", "compile"], default=["eager", "compile"])
    parser.add_argument("--precision", choices=["bf16", "fp16"], default="bf16")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="print the N kernels that take longest")
    parser.add_argument("--seconds", type=float, default=2, help="the longest that one contender is timed")
    parser.add_argument("--patience", type=float, default=900, help="seconds, after which the unready are left out")
    parser.add_argument("--tiny", action="store_true", help="models of one layer")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Idle threads spin, and would slow the other processes.
    summarize(rows := measure(options), options)
    return any("error" in row for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
