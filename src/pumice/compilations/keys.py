"""Everything that a compilation depends on, apart from the answers that its weights give, as one name.

What cannot be described in full raises `Unwritable`, and is not cached.
"""

import dataclasses
import functools
import operator
import os
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx

from pumice import cache
from pumice.frontend import private
from pumice.frontend.aten.origins import operator_name, origin_of, stays_fp32
from pumice.frontend.aten.shapes import SYMBOLIC
from pumice.frontend.capture import Captured
from pumice.ir.graph import Tensor
from pumice.kernels.toolchain import libslang
from pumice.options import Options
from pumice.weights.codec import Unwritable
from pumice.weights.recipes import Recipe
from pumice.weights.references import in_memory

_PACKAGE = Path(__file__).parent.parent
_PLAIN = (bool, int, float, complex, str, Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)


def key_of(
    methods: Sequence[Captured], constants: Mapping[fx.Node, Any], states: Mapping[fx.Node, Tensor], options: Options
) -> str:
    """`constants` has the recipe of each stored tensor. The options' targets are resolved."""
    describe = _Describer()
    parts = [compiler_key(options)]
    for method in (each for general in methods for each in (general, *general.variants)):
        parts.append(describe(method.module))
        held = [
            (x, name, constants[x], x in states and (states[x].name, states[x].data))
            for x, (name, _) in method.stored.items()
        ]
        names = tuple(variant.name for variant in method.variants)
        rest = {f.name: getattr(method, f.name) for f in dataclasses.fields(method)}
        parts.append(describe(rest | {"module": None, "source": None, "stored": held, "variants": names}))
    return cache.key(*parts)


def compiler_key(options: Options) -> str:
    """Of all that is not the model."""
    # These two are spent by now: on the graphs, and on the targets.
    chosen = dataclasses.replace(options, dynamic_shapes=None, device=None)
    return cache.key(_compiler(), _Describer()(chosen))


def _compiler() -> str:
    versions = (sys.version, torch.__version__, torch.version.git_version, sympy.__version__, np.__version__)
    settings = sorted(x for x in os.environ.items() if x[0].startswith("PUMICE_") and "_CACHE_" not in x[0])
    return repr((versions, libslang.version(), torch.get_default_dtype(), settings, _contents(source_files())))


def source_files() -> tuple[Path, ...]:
    files = tuple(sorted(path for path in _PACKAGE.rglob("*.*") if path.suffix in (".py", ".slang") and path.is_file()))
    if not files or any(path.stat().st_mtime_ns >= cache.STARTED for path in files):
        raise Unwritable("the code that is running may not be that of the files")
    return files


@functools.lru_cache(1)
def _contents(files: tuple[Path, ...]) -> str:
    return cache.key(*(part for path in files for part in (path.relative_to(_PACKAGE).as_posix(), path.read_bytes())))


class _Describer:
    """Gives equal text only for things that compile alike."""

    def __init__(self) -> None:
        self._expressions: dict[tuple[int, Any], str] = {}

    def __call__(self, x: Any) -> str:
        if x is None or x is Ellipsis or isinstance(x, _PLAIN):
            return repr(x)
        if isinstance(x, fx.Node):
            return f"%{x.name}"
        if isinstance(x, tuple | list):
            return f"{type(x).__name__}({','.join(map(self, x))})"
        if isinstance(x, SYMBOLIC):
            return f"{type(x).__name__}({self._symbolic(x.node.expr, x.node.shape_env)},{x.node.hint})"
        if isinstance(x, torch.Tensor):
            return self._tensor(x)
        if isinstance(x, Recipe):
            return f"{x.key}:{x.replaceable}"
        if isinstance(x, Mapping):
            return self(list(x.items()))
        if isinstance(x, set | frozenset):
            return self(sorted(map(self, x)))
        if isinstance(x, slice):
            return f"slice{self((x.start, x.stop, x.step))}"
        if isinstance(x, sympy.Basic):
            return str(sympy.srepr(x))
        if isinstance(x, fx.GraphModule):
            return "\n".join(self._nodes(x))
        if dataclasses.is_dataclass(x):
            fields = (getattr(x, field.name) for field in dataclasses.fields(x) if field.compare)
            return f"{type(x).__qualname__}({','.join(map(self, fields))})"
        return _operator(x)

    def _nodes(self, module: fx.GraphModule) -> Iterator[str]:
        for node in module.graph.nodes:
            target = operator.attrgetter(node.target)(module) if node.op == "get_attr" else node.target
            bindings = {symbol: repr(path) for symbol, path in (node.meta.get("unbacked_bindings") or {}).items()}
            noted = node.meta.get("val"), bindings, origin_of(node), stays_fp32(node, ())
            yield self((node, node.op, target, node.args, node.kwargs, noted))

    def _tensor(self, x: torch.Tensor) -> str:
        if x.layout is not torch.strided or x.is_quantized:
            raise Unwritable("a sparse or quantized tensor")
        values = None if private.is_fake(x) else in_memory(x).digest
        return self((x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg(), values))

    def _symbolic(self, expr: Any, environment: Any) -> str:
        if (key := (id(environment), expr)) not in self._expressions:
            symbols = sorted(expr.free_symbols, key=str)
            known = [(str(environment.var_to_range.get(x)), str(environment.backed_var_to_val.get(x))) for x in symbols]
            self._expressions[key] = self((expr, known))
        return self._expressions[key]


def _operator(x: Any) -> str:
    """By name, if that says what it does."""
    if isinstance(x, private.OpOverload):
        return f"{private.schema(x)}{sorted(map(str, x.tags))}"
    if isinstance(x, private.OpOverloadPacket):
        return str(x)
    is_function = isinstance(x, types.FunctionType | types.BuiltinFunctionType | private.HigherOrderOperator)
    if is_function and (name := operator_name(x)).partition(".")[0] in ("operator", "math", "builtins", "torch"):
        return name
    raise Unwritable(type(x).__name__)
