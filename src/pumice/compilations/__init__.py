"""Keeps compilations on disk, by their graphs, options and targets. One serves any weights that answer it alike."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from pumice import cache
from pumice.compilations.keys import key_of, source_files
from pumice.frontend.capture import Captured
from pumice.ir.graph import Tensor
from pumice.options import Options
from pumice.plan.model import HostCall, Method, leaves
from pumice.weights import codec
from pumice.weights.binding import Compiled
from pumice.weights.evaluation import Evaluator
from pumice.weights.questions import rechecked

_KIND = "programs"
_ENTRIES = 4  # For one key, each for weights that answer differently.


def compiled_once(
    compile_afresh: Callable[[], Compiled],
    methods: Sequence[Captured],
    constants: Mapping[fx.Node, Any],
    states: Mapping[fx.Node, Tensor],
    options: Options,
    evaluator: Evaluator,
    *,
    has_gpu: bool,
) -> Compiled:
    """`compile_afresh` must depend on the other arguments alone. `has_gpu` says where weights are quantized."""
    try:
        wanted = key_of(methods, constants, states, options) if is_wanted(options) else None
    except codec.Unwritable:
        wanted = None
    if wanted is None:
        return compile_afresh()
    entries = Entries(f"{wanted} {has_gpu}")
    if known := entries.find(lambda _: evaluator):
        return _with_own_trees(known, methods)
    entries.add(compiled := compile_afresh())
    return compiled


class Entries:
    """The compilations of one key, each for weights that answer differently."""

    def __init__(self, key: str) -> None:
        self._names = [cache.key(key, str(number)) for number in range(_ENTRIES)]
        self._vacant: list[str] = []

    def find(self, evaluator_for: Callable[[Compiled], Evaluator]) -> Compiled | None:
        for name in self._names:
            if (entry := cache.read(_KIND, name)) is None:
                self._vacant.append(name)
                continue
            known = codec.from_entry(entry)
            # Exactly, since code that is merely safe for these weights may be slower than their own.
            if (assumptions := rechecked(known.assumptions, evaluator_for(known), exactly=True)) is not None:
                return replace(known, assumptions=assumptions)
        return None

    def add(self, compiled: Compiled) -> None:
        stages = (stage for plan in compiled.plans for method in plan.all_methods for stage in leaves(method.stages))
        if not any(isinstance(stage, HostCall) and stage.function for stage in stages):
            with contextlib.suppress(codec.Unwritable):
                source_files()  # An edit while compiling must not poison the cache.
                cache.write(_KIND, (self._vacant or self._names[-1:])[0], codec.to_bytes(compiled))


def is_wanted(options: Options) -> bool:
    """Tuning reads and adds to timings, and the two variables ask to watch the compiler at work."""
    watched = os.environ.get("PUMICE_DEBUG") or os.environ.get("PUMICE_CHECK_PASSES") == "1"
    return os.environ.get("PUMICE_CACHE_PROGRAMS") != "0" and cache.limit() > 0 and not (watched or options.tune)


def _with_own_trees(compiled: Compiled, methods: Sequence[Captured]) -> Compiled:
    """Only these know how to take apart and build the classes of this process."""

    def restored(method: Method, own: Captured) -> Method:
        variants = tuple(restored(variant, own) for variant in method.variants)
        return replace(method, arguments=own.arguments, results=own.results, variants=variants)

    return replace(
        compiled, plans=tuple(replace(x, methods=tuple(map(restored, x.methods, methods))) for x in compiled.plans)
    )
