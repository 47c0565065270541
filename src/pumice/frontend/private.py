"""Every private name of PyTorch's that the compiler uses, as `private.is_fake(x)` and the like.

A name is looked up when it is first wanted, so a release that drops one breaks only what needs it, and says which.
"""

import copy
import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch

from pumice.errors import LoweringError

NAMES = {
    "CapturedTraceback": "torch.fx.proxy:CapturedTraceback",
    "CustomOpDef": "torch._library.custom_ops:CustomOpDef",
    "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
    "DispatchKey": "torch._C:DispatchKey",
    "DynamoError": "torch._dynamo.exc:TorchDynamoException",
    "FakeImplCtx": "torch._library.fake_impl:FakeImplCtx",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "FunctionalBody": "torch._higher_order_ops.auto_functionalize:FunctionalCallableWithEpilogue",
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "FunctionalTensorMode": "torch._subclasses.functional_tensor:FunctionalTensorMode",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "LocalSource": "torch._dynamo.source:LocalSource",
    "Mod": "torch.utils._sympy.functions:Mod",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "PlainAOTInput": "torch._functorch._aot_autograd.descriptors:PlainAOTInput",
    "PythonMod": "torch.utils._sympy.functions:PythonMod",
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
    "PythonReferenceAnalysis": "torch.utils._sympy.reference:PythonReferenceAnalysis",
    "RestartAnalysis": "torch._dynamo.exc:RestartAnalysis",
    "SubclassGetAttrAOTInput": "torch._functorch._aot_autograd.descriptors:SubclassGetAttrAOTInput",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "TracingContext": "torch._guards:TracingContext",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "aot_module_simplified": "torch._functorch.aot_autograd:aot_module_simplified",
    "bound_sympy": "torch.utils._sympy.value_ranges:bound_sympy",
    "buffer_registration_hooks": "torch.nn.modules.module:_global_buffer_registration_hooks",
    "check": "torch:_check",
    "call_on_copies": "torch._higher_order_ops.auto_functionalize:auto_functionalized_dense",
    "call_on_copies_v2": "torch._higher_order_ops.auto_functionalize:auto_functionalized_v2_dense",
    "decomposition_table": "torch._decomp:decomposition_table",
    "disable_current_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "disabled_torch_function": "torch._C:_disabled_torch_function_impl",
    "dispatch_functionalize": "torch._subclasses.functional_tensor:dispatch_functionalize",
    "donated_buffers": "torch._functorch._aot_autograd.graph_compile:collect_bw_donated_buffer_idxs",
    "dynamo_config": "torch._dynamo:config",
    "enter_autocast": "torch.amp.autocast_mode:_enter_autocast",
    "exit_autocast": "torch.amp.autocast_mode:_exit_autocast",
    "exporting": "torch._export.utils:_compiling_state_context",
    "fake_implementations": "torch._subclasses.fake_impls:op_implementations_dict",
    "functorch_config": "torch._functorch.config",
    "get_decompositions": "torch._decomp:get_decompositions",
    "global_forward_hooks": "torch.nn.modules.module:_global_forward_hooks",
    "global_forward_pre_hooks": "torch.nn.modules.module:_global_forward_pre_hooks",
    "graph_break_errors": "torch._dynamo.exc:exceptions_allowed_to_be_fallback",
    "graph_compile": "torch._functorch._aot_autograd.graph_compile",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "ignore_backends": "torch.export._trace:_ignore_backend_decomps",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "is_wrapper": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "map_with_shapes": "torch.export.dynamic_shapes:_tree_map_with_path",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "neg_view": "torch:_neg_view",
    "non_strict_utils": "torch._export.non_strict_utils",
    "override_composites": "torch.export.exported_program:_override_composite_implicit_decomp",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "split_decompositions": "torch.export.exported_program:_split_decomp_table_to_cia_and_python_decomp",
    "sympy_interp": "torch.utils._sympy.interp:sympy_interp",
    "tensor_min_max": "torch._export.non_strict_utils:_tensor_min_max",
    "tensor_metadata": "torch.fx.experimental.proxy_tensor:_extract_tensor_metadata",
    "tensorify": "torch._functorch._aot_autograd.graph_compile:tensorify_python_scalars",
    "transforms_are_active": "torch._C:_are_functorch_transforms_active",
    "verifier": "torch._export.verifier",
    "wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise LoweringError(
            f"Pumice needs {NAMES[name].replace(':', '.')}, which PyTorch {torch.__version__} does not have. "
            "Install a release of PyTorch that Pumice's README lists, or a newer Pumice."
        ) from error
    return found


def schema(op: Any) -> Any:
    return op._schema


def operator_of(definition: Any) -> Any:
    """That of a function which `torch.library.custom_op` has decorated."""
    return definition._opoverload


def forget_dispatch(op: Any) -> None:
    """Makes an operator look for its Python kernels again."""
    op._dispatch_cache.clear()


def version(tensor: torch.Tensor) -> int:
    """How often a tensor was changed in place."""
    return tensor._version


def base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def guards_code(program: torch.export.ExportedProgram) -> list[str]:
    """What export assumed of the inputs, as Python expressions. Unlike its symbolic guards, these are saved."""
    return program._guards_code


def first_expression(size: torch.SymInt) -> Any:
    """What a size was when it was made, before the tracer found it equal to anything else."""
    return size.node._expr


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def replace_tensors(program: torch.export.ExportedProgram, tensors: Mapping[str, torch.Tensor]) -> None:
    """Gives a program other parameters, buffers or constants, by name."""
    program._state_dict = {name: tensors.get(name, x) for name, x in program.state_dict.items()}
    program._constants = {name: tensors.get(name, x) for name, x in program.constants.items()}


def with_graph(
    program: torch.export.ExportedProgram, graph: torch.fx.Graph, outputs: list[Any], ranges: dict[Any, Any]
) -> torch.export.ExportedProgram:
    """A program with the same placeholders. It is not verified, and no Python is written for it until it is run."""
    other = copy.copy(program)
    other._graph_module = __getattr__("LazyGraphModule")(torch.nn.Module(), graph)
    other._graph_signature = dataclasses.replace(program.graph_signature, output_specs=outputs)
    other._range_constraints = ranges
    return other


def rename(node: torch.fx.Node, name: str) -> None:
    node._rename(name)


def running_derivative() -> int | None:
    """The number of the node that autograd is running in this thread, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def next_derivative() -> int:
    """The number that autograd will give its next node."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def gradient_hooks(tensor: torch.Tensor) -> list[Any]:
    return [*(tensor._backward_hooks or {}).values()]


def accumulation_hooks(tensor: torch.Tensor) -> list[Any]:
    return [*(tensor._post_accumulate_grad_hooks or {}).values()]


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]


def mark_stepped(optimizer: Any) -> None:
    """Or else a scheduler warns that it is ahead of its optimizer."""
    optimizer._opt_called = True


def memory(tensor: torch.Tensor) -> int:
    """A number that tensors have in common if they share a storage, even one that holds nothing."""
    return int(torch._C._storage_id(tensor))  # type: ignore[attr-defined]


def in_dual_level() -> bool:
    """Whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def is_static(x: object) -> bool:
    """Whether Dynamo found a tensor in a module, or was told that it stays where it is."""
    return bool(getattr(x, "_dynamo_static_input_type", None))


def is_of_module(placeholder: torch.fx.Node) -> bool:
    """Whether Dynamo reaches an input of its graph through a module."""
    return bool(placeholder.meta["grapharg"].source.guard_source.is_unspecialized_nn_module())
