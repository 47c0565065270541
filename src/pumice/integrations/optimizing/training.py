"""A part that is being trained runs through `torch.compile`, which follows its buffers, hooks and random numbers."""

import functools
import time
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pumice import collecting, progress
from pumice.compiler import build_captured, decompositions
from pumice.frontend import dynamo, private
from pumice.frontend.capture import Captured
from pumice.frontend.dynamo.graphs import Compiler
from pumice.integrations.optimizing import precision
from pumice.options import Options
from pumice.runtime import Program, Report
from pumice.runtime.report import Compilation
from pumice.vulkan import open_device

_MOST_TRACES = 64  # Of one function, past which Dynamo would leave it to the CPU. Layers of one class count together.


def _call(model: nn.Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(model, method)(*args, **kwargs)


class Training:
    def __init__(self, module: nn.Module, method: str, options: Options) -> None:
        self._module, self._method, self._given = module, method, options
        self.programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self.compilations: list[Compilation] = []
        self.has_run = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with private.dynamo_config.patch(recompile_limit=_MOST_TRACES):
            result = self._compiled(self._module, self._method, args, kwargs)
        self.has_run = True
        return result

    def forget(self) -> None:
        """The next call compiles again, with the frozen weights as they are then."""
        vars(self).pop("_compiled", None)

    @property
    def precision(self) -> str:
        return self._options.precision or ""

    @property
    def description(self) -> str:
        host_ops = len(Report.together([*self.programs]).host_ops)
        on_host = f", with {host_ops} of their operators on the host" if host_ops else ""
        return f"it is being trained, and has {len(self.programs)} programs{on_host}"

    @functools.cached_property
    def _options(self) -> Options:
        options = precision.for_training(self._given, open_device(self._given.device).target)
        inner = (x.removeprefix("model.") for x in options.keep_fp32 if isinstance(x, str))  # As Dynamo names them.
        return replace(options, keep_fp32=(*options.keep_fp32, *inner), dynamic_shapes=None)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        """Dynamo keeps its graphs with a function's code, which is this part's own so that they go when it does."""
        options, owner = self._options, weakref.ref(self)

        def compile_captured(captured: Captured, changes: Mapping[str, Any]) -> Program:
            started = time.perf_counter()
            with progress.task("Compiling for training"), collecting.seldom():
                program = Program(build_captured([captured], replace(options, **changes)).bundle, options.device)
            if training := owner():
                training.programs.add(program)
                training.compilations.append(Compilation("it is being trained", "", time.perf_counter() - started))
            return program

        compiler = Compiler(decompositions(options), compile_captured, options.precision, trains=True)
        function = types.FunctionType(_call.__code__.replace(), globals())
        dynamic = None if self._given.dynamic_shapes is None else bool(self._given.dynamic_shapes)
        return torch.compile(function, backend=lambda *traced: dynamo.compiled(compiler, *traced), dynamic=dynamic)
