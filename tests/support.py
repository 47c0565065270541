"""What most tests do: compile something, run it on the device, and let eager PyTorch judge."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import pumice
from tests.twin import shadowed

# (rtol, atol) by a result's dtype. A program compiled with precision="fp16" is held to half's.
TOLERANCES = {
    torch.float64: (1e-7, 1e-7),
    torch.complex128: (1e-7, 1e-7),
    torch.float32: (1e-4, 1e-5),
    torch.complex64: (1e-4, 1e-5),
    torch.float16: (1e-2, 1e-2),
    torch.bfloat16: (2e-2, 2e-2),
}


class Function(nn.Module):
    """A function as a module. Its arguments are one tuple to export, so `dynamic_shapes` is `((a, b, ...),)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def as_module(source):
    return (source if isinstance(source, nn.Module) else Function(source)).eval()


def assert_matches(got, want, rtol=None, atol=None, precision="fp32"):
    """Same nesting, shapes and dtypes; integers and Booleans exact; floats close, with NaNs in the same places."""
    got_leaves, got_nesting = pytree.tree_flatten(got)
    want_leaves, want_nesting = pytree.tree_flatten(want)
    assert str(got_nesting).replace("list", "tuple") == str(want_nesting).replace("list", "tuple") or (
        isinstance(want, tuple) and len(got_leaves) == len(want_leaves) == len(want)  # As from torch.max(x, dim).
    ), f"the results are nested as {got_nesting}, not {want_nesting}"
    for number, (a, b) in enumerate(zip(got_leaves, want_leaves, strict=True)):
        if not isinstance(b, torch.Tensor):
            assert a == (pytest.approx(b, nan_ok=True) if isinstance(b, float) else b), f"result {number}"
            continue
        limits = 0, 0
        if b.dtype in TOLERANCES:
            default = max(TOLERANCES[b.dtype], TOLERANCES[torch.float16] if precision == "fp16" else (0, 0))
            limits = default[0] if rtol is None else rtol, default[1] if atol is None else atol
        torch.testing.assert_close(
            a, b, rtol=limits[0], atol=limits[1], equal_nan=True, msg=lambda text, n=number: f"result {n}: {text}"
        )


def _copies(inputs):
    """Copies with the same strides, since a model may mutate its inputs."""
    return pytree.tree_map_only(torch.Tensor, lambda x: copy.deepcopy(x.detach()), tuple(inputs))


def check(source, *inputs, rtol=None, atol=None, more_inputs=(), **options):
    """Compiles a function or module wholly for the GPU, and compares it with eager on `inputs`, then `more_inputs`.

    Mutated inputs are compared too, and state carries from one call to the next on both sides. For a function,
    `dynamic_shapes` has one entry for each input. The calls may be made in C too: see `twin`. Returns the program.
    """
    module = as_module(source)
    if isinstance(module, Function) and module is not source and options.get("dynamic_shapes") is not None:
        options["dynamic_shapes"] = (tuple(options["dynamic_shapes"]),)
    program = pumice.compile(module, _copies(inputs), **{"fallback": "error", **options})
    eager = copy.deepcopy(module) if any(True for _ in module.buffers()) else module
    precision = options.get("precision", "fp32")
    with shadowed(program):
        for arguments in (inputs, *more_inputs):
            ours, theirs = _copies(arguments), _copies(arguments)
            with torch.no_grad():
                want = eager(*theirs)
            assert_matches(program(*ours), want, rtol, atol, precision)
            assert_matches(ours, theirs, rtol, atol, precision)
    return program


def kernels(program):
    (segment,) = program.plan.methods[0].stages
    return [program.plan.kernels[dispatch.kernel].name for dispatch in segment.dispatches]


def in_integers(program):
    """Whether any of its products multiplies bytes."""
    sources = (program.bundle.blobs[kernel.source].tobytes() for kernel in program.plan.kernels)
    return any(b"#define BYTES 1" in source for source in sources)


def require(found, what, *, needs_root=False):
    """Skips a test whose tool is missing, except under the script that installs it, where it must fail.

    That is scripts/test, or .ci/run for the system's own packages.
    """
    if not found:
        installed = os.environ.get("PUMICE_TEST_SYSTEM" if needs_root else "PUMICE_TEST_STRICT")
        (pytest.fail if installed else pytest.skip)(f"{what} is missing")


def run_python(code, *arguments, **environment):
    """Runs code in a new process, and returns what it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
