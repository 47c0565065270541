"""Runs AOTAutograd, which gives a functional ATen graph, and at run time unwraps tensor subclasses."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import fx

from pumice.errors import LoweringError
from pumice.frontend import private
from pumice.frontend.aten.bodies import bodies_may_write
from pumice.frontend.aten.custom import following_rules
from pumice.frontend.aten.derivatives import differentiable
from pumice.frontend.aten.operators import aten
from pumice.frontend.aten.predictions import corrected_predictions
from pumice.frontend.aten.recurrent import layers_kept_whole
from pumice.frontend.aten.writes import windows
from pumice.frontend.dynamo.source import Source, copy_of, nodes_within, storage_of

_RESULT = "pumice_result"
_OWN_GRADIENTS = ("autograd_function_apply", "register_hook")
_DIFFERENTIATING = ("_grad_increment_nesting", "_jvp_increment_nesting", "_make_dual", "grad", "backward")


def trace(
    source: Source,
    decompositions: Mapping[Any, Callable[..., Any]],
    compile_functional: Callable[[fx.GraphModule], Callable[..., Any]],
) -> Any:
    """A function of `source`'s arguments. The functional graph ends by writing to those that the model changes."""
    if devices := {str(x.device) for x in source.examples if isinstance(x, torch.Tensor)} - {"cpu"}:
        raise LoweringError(f"The model has tensors on {min(devices)}. Pumice does its own transfers: call .cpu().")
    module = _with_results_marked(source)

    def run_aot(table: Mapping[Any, Callable[..., Any]], whole_composites: bool = True) -> Any:
        with _decomposing(table, whole_composites) as table, _settings():
            return private.aot_module_simplified(
                module,
                _fakes(source),
                fw_compiler=lambda functional, _: private.make_boxed_func(compile_functional(functional)),
                decompositions=table,
                keep_inference_input_mutations=True,
            )

    with _explained("the model"):
        if _differentiates(module):
            return run_aot(decompositions, whole_composites=False)
        with suppress(_WriteThroughUnfold):
            return run_aot({**decompositions, aten.unfold_backward.default: _notice_unfold})
        _replace_unfolds(module)
        _replace_unfolds(source.module)  # For its backward pass.
        return run_aot(decompositions)


def joint_tracer(source: Source, decompositions: Mapping[Any, Callable[..., Any]]) -> Callable[..., Any]:
    """What traces the forward and backward passes together, now or later, and gives a function of the arguments.

    It takes what splits their graph in two, and what compiles each half.
    """
    module, fakes = _with_own_gradients_kept(source), _fakes(source, gradients=True)
    autocast = {"enabled": torch.is_autocast_enabled("cpu"), "dtype": torch.get_autocast_dtype("cpu")}
    grad = torch.is_grad_enabled()

    def run_aot(split: Callable[..., Any], *compilers: Callable[[fx.GraphModule], Callable[..., Any]]) -> Any:
        forward, backward = (lambda graph, _, f=f: private.make_boxed_func(f(graph)) for f in compilers)
        with (
            _explained("the model's backward pass"),
            torch.set_grad_enabled(grad),
            torch.autocast("cpu", **autocast),  # type: ignore[arg-type]
            differentiable(),
            _decomposing(decompositions, whole_composites=False) as table,
            _settings(),
            private.functorch_config.patch(donated_buffer=True, backward_pass_autocast="off"),
            # No program overwrites what was saved. Only an empty list says so, and lets a graph be retained.
            mock.patch.object(private.graph_compile, private.donated_buffers.__name__, return_value=[]),
        ):
            return private.aot_module_simplified(
                module,
                fakes,
                fw_compiler=forward,
                bw_compiler=backward,
                partition_fn=split,
                decompositions=table,
                keep_inference_input_mutations=True,
            )

    return run_aot


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (LoweringError, private.RestartAnalysis, *private.graph_break_errors):
        raise
    except Exception as error:
        raise LoweringError(f"PyTorch could not trace {what}. {type(error).__name__}: {error}") from error


def result_number(node: object) -> int | None:
    """Which of Dynamo's results an output of the functional graph is. The result itself is that node's argument."""
    return node.meta.get("custom", {}).get(_RESULT) if isinstance(node, fx.Node) else None


def argument_number(placeholder: fx.Node) -> int | None:
    """Which of Dynamo's arguments an input of the functional graph is, or is a part of."""
    description = placeholder.meta.get("desc")
    while isinstance(description, private.SubclassGetAttrAOTInput):
        description = description.base
    return description.idx if isinstance(description, private.PlainAOTInput) else None


def _differentiates(module: fx.GraphModule) -> bool:
    return any(getattr(node.target, "__name__", node.target) in _DIFFERENTIATING for node in nodes_within(module))


@contextmanager
def _decomposing(decompositions: Mapping[Any, Callable[..., Any]], whole_composites: bool) -> Iterator[Any]:
    """Gives the table to trace with. As in export, the composite operators that it leaves out can be kept whole.

    They have no derivatives then.
    """
    with ExitStack() as stack:
        decompositions = stack.enter_context(following_rules(decompositions))
        if whole_composites:
            stack.enter_context(layers_kept_whole())
            composites, decompositions = private.split_decompositions(dict(decompositions))
            stack.enter_context(private.override_composites(composites))
        yield decompositions


@contextmanager
def _settings() -> Iterator[None]:
    # The second has nothing to do here, but refuses a checkpoint around attention.
    changes = {"unlift_effect_tokens": True, "remat_using_tags_for_fwd_loss_bwd_graph": False}
    with (
        corrected_predictions(),
        private.functorch_config.patch(
            {name: x for name, x in changes.items() if hasattr(private.functorch_config, name)}
        ),
        bodies_may_write(),
        # That pass computes floats on the device in float64, and has Dynamo compile in those that it cannot.
        mock.patch.object(private.graph_compile, private.tensorify.__name__),
    ):
        yield


class _WriteThroughUnfold(Exception):
    """Functionalization undoes `unfold` as a gradient would: it zeroes what no window covers."""


def _notice_unfold(*_: object) -> NoReturn:
    raise _WriteThroughUnfold


def _replace_unfolds(module: fx.GraphModule) -> None:
    for node in nodes_within(module):
        if node.target in ("unfold", torch.Tensor.unfold, torch.ops.aten.unfold, aten.unfold.default):
            node.op, node.target = "call_function", _unfold


def _unfold(x: torch.Tensor, dimension: int, size: int, step: int) -> torch.Tensor:
    """PyTorch itself refuses a write through windows that overlap."""
    return x.unfold(dimension, size, step) if step < size else windows(x, dimension, size, step)


def _with_results_marked(source: Source) -> fx.GraphModule:
    """Each result goes through a copy that bears its number, and that `partition` takes out again.

    So AOTAutograd also leaves alone the views that the host makes. It would make them again, cut off from autograd.
    """
    module = copy_of(source.module)
    for node in list(module.graph.nodes):
        if isinstance(node.target, private.HigherOrderOperator) and node.target.name() == "register_hook":
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)  # It wants a tensor that needs a gradient, and none will come.
    output = module.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    with module.graph.inserting_before(output):
        for at, example in enumerate(source.results):
            if storage_of(example) and not any(example is x for x in source.inputs):
                results[at] = module.graph.call_method("clone", (results[at],))
                results[at].meta["custom"] = {_RESULT: at}
    output.args = (tuple(results),)
    module.recompile()
    return module


def _with_own_gradients_kept(source: Source) -> fx.GraphModule:
    """AOTAutograd would make a view again from its base, past any hook or custom function, so it becomes a copy."""
    module = copy_of(source.module)
    called = {
        node.target.name() for node in nodes_within(module) if isinstance(node.target, private.HigherOrderOperator)
    }
    if called.isdisjoint(_OWN_GRADIENTS):
        return module
    output = module.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    with module.graph.inserting_before(output):
        for at, x in enumerate(source.results):
            if storage_of(x) and x.grad_fn and source.shares_memory(x) and not any(x is y for y in source.inputs):
                results[at] = module.graph.call_method("clone", (results[at],))
    output.args = (tuple(results),)
    module.recompile()
    return module


def _fakes(source: Source, *, gradients: bool = False) -> list[Any]:
    """Without `gradients` none needs one, so that no backward pass is traced, and nothing is saved for one.

    None shares memory either, since Dynamo would use the graph for arguments that do not.
    """
    context, seen, fakes = private.TracingContext.get(), set(), []
    with context.fake_mode:
        for x in source.examples:
            if isinstance(x, torch.Tensor):
                sizes = context.tensor_to_context.get(x)
                named = {"symbolic_context": sizes, "source": sizes.tensor_source} if sizes else {"static_shapes": True}
                x = context.fake_mode.from_tensor(x, trace=False, **named)
                if (storage := storage_of(x)) and storage in seen:
                    x = _with_history_of(x, _elsewhere(x)) if gradients else _elsewhere(x)
                seen.add(storage)
                x = x.detach() if x.requires_grad and not gradients else x
            fakes.append(x)
    return fakes


def _with_history_of(x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Only a tensor that is no leaf may be changed in place."""
    if x.is_leaf:
        return other.requires_grad_(x.requires_grad)
    with torch.enable_grad():
        return other.copy_(torch.empty_like(other, requires_grad=True))


def _elsewhere(x: torch.Tensor) -> torch.Tensor:
    reach = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
    memory = x.new_empty(torch.sym_max(x.storage_offset() + reach + 1, 0))
    moved = memory.as_strided(x.shape, x.stride(), x.storage_offset())
    moved = moved.conj() if x.is_conj() else moved
    return (private.neg_view(moved) if x.is_neg() else moved).detach()
