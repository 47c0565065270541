"""A decoder's program as a file that generates by itself. `runner/tools/generate.c` is its other half."""

import os
from dataclasses import replace

import numpy as np

from pumice.errors import FileFormatError
from pumice.generation.decoder import CHUNK_TOKENS, Decoder
from pumice.generation.settings import Settings
from pumice.plan.container import write_bundle
from pumice.plan.dtypes import DType
from pumice.plan.model import Bundle, HostCall, HostValue, If, Method, Plan, Stage, While, blob_name
from pumice.plan.tree import positional_tree, tuple_tree


def save(decoder: Decoder, settings: Settings, pad: int, path: str | os.PathLike[str]) -> None:
    """The method that suits the settings becomes `choose`, and `defaults` gives what `load` and a host need."""
    if decoder.is_tight:
        raise FileFormatError("This model cannot be saved: it needs a cache of another size for every token.")
    chunk = CHUNK_TOKENS if "prompt" in decoder.program.methods else 1
    limits = np.array([min(decoder.context, decoder.turning or decoder.context), chunk, pad], np.int32)
    arrays = {"settings": settings.words().view(np.uint8), "limits": limits.view(np.uint8)}
    values = tuple(HostValue(name, DType.I32, (x.size // 4,), blob=blob_name(x)) for name, x in arrays.items())
    defaults = Method("defaults", values, positional_tree(0), (), tuple_tree(2), (0, 1), ())

    def for_hosts(plan: Plan) -> Plan:
        kept = [method for method in plan.methods if method.name in ("load", "prompt", "step", "logits")]
        (choose,) = (replace(method, name="choose") for method in plan.methods if method.name == settings.method)
        return _without_spare_kernels(replace(plan, methods=(defaults, *kept, choose)))

    bundle = decoder.program.bundle
    write_bundle(
        Bundle(tuple(map(for_hosts, bundle.plans)), {**bundle.blobs, **{blob_name(x): x for x in arrays.values()}}),
        path,
    )


def _without_spare_kernels(plan: Plan) -> Plan:
    """A runner builds all that a file has."""
    used = sorted({dispatch.kernel for segment in plan.segments for dispatch in segment.dispatches})
    numbers = {old: new for new, old in enumerate(used)}

    def stage(old: Stage) -> Stage:
        if isinstance(old, If):
            return replace(old, then=tuple(map(stage, old.then)), otherwise=tuple(map(stage, old.otherwise)))
        if isinstance(old, While):
            return replace(old, body=tuple(map(stage, old.body)))
        if isinstance(old, HostCall):
            return old
        return replace(old, dispatches=tuple(replace(x, kernel=numbers[x.kernel]) for x in old.dispatches))

    def method(old: Method) -> Method:
        return replace(old, stages=tuple(map(stage, old.stages)), variants=tuple(map(method, old.variants)))

    return replace(plan, kernels=tuple(plan.kernels[n] for n in used), methods=tuple(map(method, plan.methods)))
