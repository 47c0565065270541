import torch
from torch._subclasses.fake_impls import op_implementations_dict
from torch.utils import _pytree as pytree

from tests.support import check

aten = torch.ops.aten


def test_counts_that_are_traced_with_the_inputs_dtype(monkeypatch):
    def as_in_older_versions(predict):
        def mistaken(mode, op, x, *args, **kwargs):
            return pytree.tree_map(lambda y: x.new_empty(y.shape), predict(mode, op, x, *args, **kwargs))

        return mistaken

    for op in (aten.unique_dim.default, aten.unique_consecutive.default, aten.bincount.default):
        monkeypatch.setitem(op_implementations_dict, op, as_in_older_versions(op_implementations_dict[op]))

    def model(x):
        runs = x.unique_consecutive(return_counts=True, dim=0)
        return x.unique(return_inverse=True, dim=0), runs, x.bincount() * 100, x.bincount(x)

    check(model, torch.tensor([3, 3, 3, 0, 7, 3], dtype=torch.uint8))
