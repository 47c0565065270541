"""Puts back together what ExecuTorch's export took apart and the compiler needs whole."""

import math

import torch
from torch import fx

from pumice.frontend import private

aten = torch.ops.aten


def recompose_safe_softmax(module: fx.GraphModule) -> None:
    """Attention's softmax gives zeros for a row that is wholly masked, which the file spells in seven operators.

    They read the scores a second time, and that would keep attention from being one kernel.
    """
    for node in module.graph.find_nodes(op="call_function", target=aten.where.self):
        masked, zeros, softmax = node.args
        if not (_calls(softmax, aten._softmax.default) and _calls(zeros, aten.full_like.default)):
            continue
        scores, dim, _ = softmax.args
        if zeros.args[1] == 0 and _is_wholly_masked(masked, scores, dim):
            node.target, node.args = aten._safe_softmax.default, (scores, dim)
            for part in (masked, zeros, softmax):
                _erase_unused(part)
    module.recompile()


def _calls(node: object, operator: object) -> bool:
    return isinstance(node, fx.Node) and node.target is operator


def _is_wholly_masked(node: object, scores: fx.Node, dim: int) -> bool:
    """Whether ``node`` is ``~(~(scores == -inf)).any(dim, keepdim=True)``."""
    for operator, options in (
        (aten.logical_not.default, ()),
        (aten.any.dim, (dim, True)),
        (aten.logical_not.default, ()),
        (aten.eq.Scalar, (-math.inf,)),
    ):
        if not isinstance(node, fx.Node) or node.target is not operator or node.args[1:] != options:
            return False
        node = node.args[0]
    return node is scores


def _erase_unused(node: fx.Node) -> None:
    if not node.users and not private.is_erased(node):
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for source in inputs:
            if source.op == "call_function":
                _erase_unused(source)
