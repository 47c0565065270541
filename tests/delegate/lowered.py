"""Lowers a model as a user of ExecuTorch does, and runs the file in ExecuTorch's own runtime."""

import copy

import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.utils import _pytree as pytree

from pumice.executorch import PumicePartitioner
from tests.support import Function, as_module, assert_matches

OURS, XNNPACK = "PumiceBackend", "XnnpackBackend"


def partitioner(*arguments, **options):
    """For one target, which halves the time."""
    return PumicePartitioner(*arguments, **{"targets": "android", **options})


def exported(source, *inputs, dynamic_shapes=None):
    module = as_module(source)
    shapes = (dynamic_shapes,) if dynamic_shapes and isinstance(module, Function) else dynamic_shapes
    return torch.export.export(module, inputs, dynamic_shapes=shapes)


def in_one_step(programs, *partitioners):
    return to_edge_transform_and_lower(programs, partitioner=list(partitioners or [partitioner()])).to_executorch()


def from_edge(programs, *partitioners):
    """The older way, in which the partitioner is shown only the Edge dialect."""
    edge = to_edge(programs)
    for each in partitioners or [partitioner()]:
        edge = edge.to_backend(each)
    return edge.to_executorch()


def contents(file, method="forward"):
    """The backend of each blob, and the operators on tensors that are left to ExecuTorch."""
    (plan,) = (x for x in file.executorch_program.execution_plan if x.name == method)
    names = {x.name for x in plan.operators if not x.name.startswith("executorch_prim")} - {"aten::sym_size"}
    return [x.id for x in plan.delegates], sorted(name.partition("::")[2] for name in names)


def loaded(file, **options):
    return Runtime.get().load_program(file if isinstance(file, bytes) else file.buffer, **options)


def agrees(file, source, *calls, **tolerances):
    """State carries from call to call on both sides. ExecuTorch gives changed arguments before the results."""
    program, eager = loaded(file), copy.deepcopy(as_module(source))
    for arguments in calls:
        with torch.no_grad():
            want = pytree.tree_leaves(eager(*copy.deepcopy(arguments)))
        got = program.load_method("forward").execute(pytree.tree_leaves(copy.deepcopy(arguments)))
        assert_matches(got[len(got) - len(want) :], want, **tolerances)
