"""The backend of `torch.compile(model, backend="pumice")`.

AOTAutograd turns Dynamo's graph into a functional ATen graph (`aot`). What computes tensors becomes a program, and
the host keeps what concerns Python's numbers and PyTorch's memory (`partition`). A graph through which a gradient
passes is a pair of programs (`training`). `graphs` chooses between the two for each call.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

import pumice
from pumice.compiler import decompositions
from pumice.errors import LoweringError
from pumice.frontend.capture import Captured
from pumice.frontend.dynamo.graphs import Compiler, Graph
from pumice.options import Options


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Sequence[Any]]:
    """`options` are those of `pumice.compile`. PyTorch's "max-autotune" modes mean `tune=True`."""
    tuning = {"tune": True} if mode and mode.startswith("max-autotune") else {}
    given = {**tuning, **(options or {})}

    def compile_captured(captured: Captured, changes: Mapping[str, Any]) -> Any:
        return pumice.compile(captured, **{**given, **changes})

    try:
        table = decompositions(Options(host_ops=pumice._several(given.get("host_ops"))))
    except LoweringError as error:
        return partial(_refuse, error)
    return compiled(Compiler(table, compile_captured, given.get("precision")), graph, example_inputs)


def compiled(compiler: Compiler, graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Sequence[Any]]:
    """With its first argument given, a backend."""
    try:
        return Graph(compiler, graph, examples, partial(compiled, compiler)).call
    except LoweringError as error:
        return partial(_refuse, error)


def _refuse(error: LoweringError, *_: Any) -> Any:
    """Dynamo would wrap an error of the backend's in one of its own. One from the call reaches the user as it is."""
    raise error
