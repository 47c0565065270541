"""The gradients of one entry's samples, as `backward()` gives them through torch.compile."""

import dataclasses
import functools
from typing import Any

import torch
from torch.utils import _pytree as pytree

import pumice
from conformance import judging, samples
from conformance.results import Verdict
from pumice.compiler import decompositions
from pumice.frontend import dynamo
from pumice.frontend.dynamo.graphs import Compiler
from pumice.options import Options


def supports(entry, dtype):
    op = samples.ENTRIES[entry]
    return op.supports_autograd and getattr(torch, dtype) in op.supported_backward_dtypes("cpu")


@dataclasses.dataclass(frozen=True)
class Differentiated(samples.Sample):
    """Its results are the gradients of the tensors that OpInfo marks."""

    comparable: Any = None  # Makes results unique that are so only up to a sign, or the like.

    @classmethod
    def of(cls, op, number, given):
        return dataclasses.replace(super().of(op, number, given), comparable=given.output_process_fn_grad)

    def variables(self, tensors):
        marked = (x.requires_grad for x in self.leaves if isinstance(x, torch.Tensor))
        return [x.detach().requires_grad_(wanted) for x, wanted in zip(tensors, marked, strict=True)]

    def forward(self, tensors):
        results = pytree.tree_leaves(self.comparable(self.apply(tensors)))
        return [x for x in results if isinstance(x, torch.Tensor)]

    def __call__(self, tensors):
        with torch.enable_grad():
            variables = self.variables(tensors)
            return _gradients([self.forward(variables)], [variables])[0]


def _gradients(results, variables):
    """For each sample. Every element of its results has a weight of its own in the loss."""
    derived = [x for own in results for x in own if x.requires_grad]
    wanted = [x for own in variables for x in own if x.requires_grad]
    found = iter(torch.autograd.grad(derived, wanted, [*map(_weights, derived)], materialize_grads=True))
    return [[next(found) for x in own if x.requires_grad] for own in variables]


def _weights(like):
    dtype = torch.complex64 if like.is_complex() else torch.float32
    return torch.randn(like.shape, dtype=dtype, generator=torch.Generator().manual_seed(0)).to(like.dtype)


def _compiled_gradients(chosen, backend, dynamic):
    @torch.compiler.allow_in_graph  # OpInfo's own Python is no concern of Dynamo's.
    def forward(variables):
        return [sample.forward(own) for sample, own in zip(chosen, variables, strict=True)]

    torch.compiler.reset()
    variables = [sample.variables(sample.tensors()) for sample in chosen]
    with torch.enable_grad():
        compiled = torch.compile(lambda *xs: forward([*xs]), backend=backend, fullgraph=True, dynamic=dynamic)
        return _gradients(compiled(*variables), variables)


def verdicts(chosen, job, options, progress):
    """As in `trial`. A batch that fails, or that needs the host, is halved until each sample has its own verdict."""
    progress(f"samples {[sample.number for sample in chosen]}" if len(chosen) > 1 else str(chosen[0]))
    host_ops = []

    def compile_captured(captured, changes):
        strict = {"fallback": "error"} if len(chosen) > 1 else {}
        program = pumice.compile(captured, **options | changes | strict)
        host_ops.extend(program.report().host_ops)
        return program

    table = decompositions(Options(host_ops=tuple(options.get("host_ops", ()))))
    compiler = Compiler(table, compile_captured, options.get("precision"), trains=True)
    try:
        found = _compiled_gradients(chosen, functools.partial(dynamo.compiled, compiler), job.dynamic)
    except Exception as error:
        if len(chosen) == 1:
            yield chosen[0], *_blame(chosen[0], job, error)
        for part in (chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :]) if len(chosen) > 1 else ():
            yield from verdicts(part, job, options, progress)
        return
    on_host = "; ".join(dict.fromkeys(f"{call.op} {call.reason}" for call in host_ops))
    for sample, gradients in zip(chosen, found, strict=True):
        if (fault := judging.fault(sample, gradients, sample.eager[1])) is None:
            yield sample, Verdict.HOST if on_host else Verdict.GPU, on_host
        elif _pytorch_can_compile(sample, job):
            yield sample, Verdict.WRONG, f"{sample}: {fault}"
        else:
            yield sample, Verdict.UNEXPORTABLE, "the traced gradient differs from eager's in PyTorch itself"


def _pytorch_can_compile(sample, job):
    try:
        (gradients,) = _compiled_gradients([sample], "aot_eager", job.dynamic)
    except Exception:
        return False
    return judging.fault(sample, gradients, sample.eager[1]) is None


def _blame(sample, job, error):
    message = " ".join(str(error).split())[:300]
    if not _pytorch_can_compile(sample, job):
        return Verdict.UNEXPORTABLE, f"{type(error).__name__}: {message[:120]}"
    is_refusal = type(error) in (pumice.LoweringError, pumice.PumiceError) and "bug in Pumice" not in str(error)
    return Verdict.REFUSED if is_refusal else Verdict.CRASHED, f"{sample}: {type(error).__name__}: {message}"
