import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from pumice.frontend.dynamo import backend
from tests.support import assert_matches


def layout(tree):
    """Each tensor's strides and conjugation, and the first tensor that it shares memory with."""
    tensors, owners = [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)], {}
    return [
        (
            [stride for stride, extent in zip(x.stride(), x.shape, strict=True) if extent > 1 and x.numel()],
            (x.is_conj(), x.is_neg(), x.requires_grad),
            owners.setdefault(StorageWeakRef(x.untyped_storage()), number),
        )
        for number, x in enumerate(tensors)
    ]


def check_calls(function, make, calls, **settings):
    """Calls `function(*make(call))` for each call. Results and arguments must end up as in eager mode."""
    compiled = torch.compile(function, backend=backend, **settings)
    for call in calls:
        outcomes = []
        for run in (compiled, function):
            torch.manual_seed(0)
            arguments = make(call)
            outcomes.append((arguments, run(*arguments)))
        assert_matches(*outcomes)
        assert layout(outcomes[0]) == layout(outcomes[1])
