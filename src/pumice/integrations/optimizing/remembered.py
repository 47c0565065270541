"""Finds a part's program in the cache before any export, which is most of a warm start.

That is by its facts, its call and the code that it can reach. Code of the user's could read anything else besides, so
this is only for the libraries' own models. Any other is exported, and found by its graph.
"""

import functools
import json
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from pumice import cache
from pumice.compilations import is_wanted
from pumice.compilations.modules import key_of_objects
from pumice.compiler import build_captured, build_described
from pumice.frontend.capture import Captured
from pumice.integrations.optimizing.calls import Call
from pumice.integrations.optimizing.forms import Outcome
from pumice.integrations.optimizing.survey import Itself, Survey
from pumice.integrations.optimizing.tracing import PREFIX, Findings, Request
from pumice.options import Options
from pumice.runtime.handover import Binding
from pumice.weights.codec import Unwritable
from pumice.weights.references import in_memory

_KIND = "programs"
_LIBRARIES = ("transformers", "diffusers")
_TRUSTED = frozenset({*_LIBRARIES, "torch", "builtins", "collections"})
_PLUMBING = ("transformers.utils", "diffusers.utils", "huggingface_hub")  # Their globals differ between processes.
# Where a checkpoint came from, and which of its settings were left out, in no fixed order.
_PROVENANCE = re.compile(r"name_or_path|_commit_hash|_use_default_values")


class Outdated(Exception):
    """A program that was never traced in this process does not suit the weights that it is to take."""


Capture = Callable[[], tuple[Sequence[Captured], Findings]]
Build = Callable[[], Binding]


def prepared(
    call: Call, survey: Survey, request: Request, options: Options, capture: Capture
) -> tuple[Build, Findings]:
    """What compiles the call, or fetches it. `capture` is called only if that needs a trace, and never afterwards."""
    try:
        key = _key(call, survey, request) if is_wanted(options) else None
    except Unwritable:
        key = None
    capture = functools.cache(capture)
    entry = cache.read(_KIND, key) if key else None
    if entry is None or (findings := _decoded(entry)) is None:
        findings = capture()[1]
        if not key or (entry := _encoded(findings)) is None:
            return lambda: build_captured(capture()[0], options), findings
        cache.write(_KIND, key, entry)
    held = [capture]

    def methods() -> Sequence[Captured]:
        if not held:  # The module may be another by now.
            raise Outdated
        captured, fresh = held[0]()
        assert fresh == findings, "two traces of one model differ"
        return captured

    def build() -> Binding:
        references = {PREFIX + name: in_memory(weight) for name, weight in survey.weights.items()}
        binding = build_described(lambda: description, references, methods, options, in_memory=True)
        held.clear()
        return binding

    description = cache.key(str(key), entry)
    return build, findings


def _key(call: Call, survey: Survey, request: Request) -> str:
    facts = {path: fact for path, fact in survey.facts.items() if not _PROVENANCE.search(path)}
    code = set(_code_in((call.form, *facts.values())))
    owners = {_package(x.__module__) for x in code}
    if not owners <= _TRUSTED or _is_patched({base for x in code if isinstance(x, type) for base in x.__mro__}):
        raise Unwritable("code that is not a library's")
    if not all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in survey.tensors):
        raise Unwritable("a tensor of a subclass")
    versions = [sys.modules[name].__version__ for name in _LIBRARIES if name in owners]
    settings = sorted(x for x in os.environ.items() if x[0].startswith(tuple(f"{x.upper()}_" for x in _LIBRARIES)))
    given = call.kind, call.numbers, [(tuple(x.shape), x.stride()) for x in call.tensors]
    gradients = torch.is_grad_enabled() and [x.requires_grad for x in survey.weights.values()]
    method = call.method, getattr(type(survey.module), call.method, None)  # One that replaces it is among the facts.
    asked = repr((request.dynamic, sorted(request.lifted), request.slots, request.widened))
    objects = versions, settings, facts, method, _attention(facts), given, gradients, asked
    return key_of_objects(*objects, ignored=("__doc__",), versioned=_PLUMBING)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_patched(classes: Iterable[type]) -> bool:
    """PyTorch is known by its version alone, so a function of the user's in place of its own would not show."""
    places = [torch.nn.functional, *(x for x in classes if _package(x.__module__) == "torch")]
    functions = (x for place in places for x in vars(place).values() if isinstance(x, types.FunctionType))
    homes = {_package(x.__globals__.get("__name__")) for x in functions}
    return bool(homes - sys.stdlib_module_names - _TRUSTED - {"typing_extensions"})


def _code_in(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _code_in(value)
        elif isinstance(value, Itself):
            yield value.value if isinstance(value.value, types.FunctionType) else type(value.value)
        elif isinstance(value, type | types.FunctionType):
            yield value


def _attention(facts: dict[str, Any]) -> list[Any]:
    """A model of `transformers` finds these by name as it runs."""
    if not (names := {x for path, x in facts.items() if path.endswith("_attn_implementation_internal")}):
        return []
    library = sys.modules["transformers"]
    tables = library.AttentionInterface(), library.AttentionMaskInterface()
    return [function for table in tables for name, function in sorted(table.items()) if repr(name) in names]


def _encoded(findings: Findings) -> bytes | None:
    def named(x: object) -> dict[str, str]:
        if isinstance(x, type):
            return {"module": x.__module__, "name": x.__qualname__}
        if isinstance(x, torch.dtype):
            return {"module": "torch", "name": str(x).removeprefix("torch.")}
        return {"device": str(x)} if isinstance(x, torch.device) else {"module": "", "name": ""}

    entry = json.dumps([findings.outcomes, findings.constant], default=named).encode()
    return entry if repr(_decoded(entry)) == repr(findings) else None


def _decoded(entry: bytes) -> Findings | None:
    """It imports nothing. None if a class is not there to be had."""

    def value(x: Any) -> Any:
        if isinstance(x, dict) and "device" in x:
            return torch.device(x["device"])
        if isinstance(x, dict):
            name = x["name"].split(".")
            return types.NoneType if name == ["NoneType"] else functools.reduce(getattr, name, sys.modules[x["module"]])
        return tuple(map(value, x)) if isinstance(x, list) else x

    try:
        outcomes, constant = value(json.loads(entry))
    except (KeyError, AttributeError):
        return None
    return Findings(tuple(Outcome(*x) for x in outcomes), constant)
