"""OpInfo's entries, and their samples as functions of a flat list of tensors."""

import copy
import functools
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

# OpInfo reseeds around random operators, which cannot be exported and would hide that they draw numbers.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

ENTRIES = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in database.op_db}


def supports(entry, dtype):
    return getattr(torch, dtype) in ENTRIES[entry].supported_dtypes("cpu")


@dataclass(frozen=True)
class Sample:
    op: Any
    number: int
    leaves: list[Any]
    nesting: pytree.TreeSpec

    @classmethod
    def of(cls, op, number, given):
        return cls(op, number, *pytree.tree_flatten(((given.input, *given.args), given.kwargs)))

    @property
    def arguments(self):
        """The positional arguments and the keywords."""
        return pytree.tree_unflatten(self.leaves, self.nesting)

    def tensors(self):
        """Fresh copies, with the same strides, since an operator may mutate its arguments."""
        return [_copy(leaf) for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        return pytree.tree_leaves(self.apply(tensors))

    def apply(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.nesting)
        return self.op(*args, **kwargs)

    def __str__(self):
        args, kwargs = pytree.tree_map_only(torch.Tensor, _summary, self.arguments)
        return f"sample {self.number} ({', '.join([*map(str, args), *(f'{k}={v}' for k, v in kwargs.items())])})"

    @functools.cached_property
    def eager(self):
        """PyTorch's results, its arguments afterwards, and whether it drew random numbers."""
        tensors, state = self.tensors(), torch.get_rng_state()
        results = self(tensors)
        return results, tensors, not torch.equal(state, torch.get_rng_state())


def _copy(tensor):
    return copy.deepcopy(tensor.detach()) if tensor.layout is torch.strided else tensor.detach().clone()


def _summary(tensor):
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def draw(job, kind=Sample):
    """A seeded choice among the samples that eager PyTorch accepts. The seed also decides their values."""
    op = ENTRIES[job.entry]
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(job.seed)
    made = op.sample_inputs_func(op, "cpu", getattr(torch, job.dtype), job.gradients)
    samples = [kind.of(op, number, given) for number, given in enumerate(made)]
    random.Random(f"{job.entry} {job.dtype} {job.seed}").shuffle(samples)
    accepted = []
    for sample in samples:
        if len(accepted) == job.samples:
            break
        try:
            sample.eager  # noqa: B018
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            continue
        accepted.append(sample)
    return sorted(accepted, key=lambda sample: sample.number)


class Batch(torch.nn.Module):
    """Several samples side by side, since an export costs much the same for one as for ten."""

    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def inputs(self):
        return ([sample.tensors() for sample in self.samples],)

    def open_sizes(self):
        return pytree.tree_map(lambda x: [torch.export.Dim.AUTO] * x.dim(), self.inputs())

    def forward(self, tensors):
        return [sample(own) for sample, own in zip(self.samples, tensors, strict=True)]
