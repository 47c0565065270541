"""PyTorch on CUDA as a peer, in each of its usual modes. Every contender takes and returns CPU tensors."""

import copy
import itertools
import os

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from benchmarks.measure import cosine

os.environ.setdefault("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # Its checks of values wait for the GPU.
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class OnCuda(nn.Module):
    """A copy of a module on the GPU at 'fp32', 'half' or 'autocast' precision; floats go in and out as fp32."""

    def __init__(self, module, precision):
        super().__init__()
        self.module, self.precision = copy.deepcopy(module).cuda(), precision
        if precision != "fp32":
            for weight in self.module.parameters():
                if weight.ndim in _CHANNELS_LAST:
                    weight.data = weight.data.to(memory_format=_CHANNELS_LAST[weight.ndim])
            for layer in self.module.modules():  # Under autocast, this casts once what it would cast on every call.
                if precision == "half" or isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)):
                    layer.half()

    def forward(self, *inputs):
        if self.precision == "half":
            inputs = [x.half() if x.is_floating_point() else x for x in inputs]
        with torch.autocast("cuda", torch.float16, enabled=self.precision == "autocast", cache_enabled=False):
            outputs = tree_leaves(self.module(*inputs))
        return [y.float() if y.is_floating_point() else y for y in outputs]


def graphed(model, static):
    """Captures model(*static) as a CUDA graph. Python that waits for the GPU can't be captured: export it away."""
    try:
        torch.cuda.set_sync_debug_mode("error")
        model(*static)
    except RuntimeError:
        torch.cuda.set_sync_debug_mode("default")
        model = torch.export.export(model, tuple(static)).module()
        torch.cuda.set_sync_debug_mode("error")
        model(*static)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = model(*static)

    def replay(*_, keep_alive=model):
        graph.replay()
        return outputs

    return replay


def compiled(model, static):
    torch._dynamo.reset()  # Past its recompile limit, Dynamo silently runs a model uncompiled.
    for x in static:
        torch._dynamo.mark_static_address(x)
    return torch.compile(model, mode="reduce-overhead", dynamic=False)


@torch.no_grad()
def host_to_host(model, inputs, prepare=None):
    """Wraps a GPU model to take and return CPU tensors. The outputs are pinned, and the next call overwrites them."""
    static = [x.cuda() for x in inputs]
    outputs = None if prepare is compiled else model(*static)
    model = prepare(model, static) if prepare else model
    for _ in range(3):
        outputs = [torch.empty(y.shape, dtype=y.dtype, pin_memory=True) for y in model(*static)]

    @torch.no_grad()
    def call(*inputs):
        for there, here in zip(static, inputs, strict=True):
            there.copy_(here, non_blocking=True)
        for here, there in zip(outputs, model(*static), strict=True):
            here.copy_(there, non_blocking=True)
        torch.cuda.current_stream().synchronize()
        return outputs

    call(*inputs)
    return call


def in_fp32(module, inputs):
    """A reference for what would take the CPU minutes."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    outputs = [y.cpu() for y in OnCuda(module, "fp32")(*(x.cuda() for x in inputs))]
    torch.cuda.empty_cache()
    return outputs


def microseconds(replay, repeats=5):
    """The least time that the GPU takes for a captured graph, without that of launching it."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(500_000)  # So that all the replays are queued before the first starts.
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * min(start.elapsed_time(end) for start, end in itertools.pairwise(events))


def contenders(module, inputs, want, modes, precisions):
    """Yields (name, precision, a callable or the error that kept it from being one)."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    forms = ["fp32"] * ("fp32" in precisions) + ["half", "autocast"] * ("fp16" in precisions)
    models = {form: OnCuda(module, form) for form in forms}

    def attempt(mode, form):
        try:
            call = host_to_host(models[form], inputs, {"eager": None, "graph": graphed, "compile": compiled}[mode])
        except Exception as error:
            call = error
        return f"{mode} {form}", "fp32" if form == "fp32" else "fp16", call

    def error(form):
        call = attempt("eager", form)[2]
        return 2 if isinstance(call, Exception) else 1 - cosine(call(*inputs), want)

    for mode in modes:
        if mode != "compile":
            yield from (attempt(mode, form) for form in forms)
        elif "fp16" in precisions:  # One form: .half(), unless it fails or is clearly less accurate than autocast.
            yield attempt(mode, "half" if error("half") <= max(1e-3, 3 * error("autocast")) else "autocast")
