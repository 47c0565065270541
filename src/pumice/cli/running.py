"""The commands that compile or call a model."""

import dataclasses
import functools
import json
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Exit, Option

from pumice.cli import parameters as p
from pumice.cli.arrays import npz_bytes, output_names, type_text
from pumice.cli.inputs import made_up_inputs, read_inputs
from pumice.cli.models import bundle_of, check_output, method_of, require_torch, sizes_for, write
from pumice.cli.profile import render
from pumice.cli.text import byte_size, notice, show
from pumice.cli.timing import time_calls
from pumice.cli.trace import trace_text
from pumice.errors import InputError
from pumice.plan.container import read_bundle, write_bundle
from pumice.plan.foreign import FileKind, kind_of, require_kind
from pumice.plan.model import Method
from pumice.runtime import Program, Report, profiling
from pumice.runtime.nesting import builder

_SHOWN_VALUES = 6


def _arguments(method: Method, files: list[str] | None, sizes: list[str] | None) -> tuple[Any, Any]:
    """The (args, kwargs) of a call, made up if no file gives them."""
    if files and sizes:
        raise InputError("The input files already settle every size. Give them or --size, not both.")
    if files:
        leaves = read_inputs(method, files)
    else:
        leaves = made_up_inputs(method, sizes_for([method], sizes or ())[0])
        shapes = ", ".join(str(list(np.shape(leaf))) for leaf in leaves)
        if leaves:
            notice(f"note: no input files were given; using made-up inputs of shape {shapes}.")
    args, kwargs = builder(method.arguments)(iter(leaves))
    return args, kwargs


def compile_model(
    source: p.Source,
    output: Annotated[Path | None, Option("--output", "-o", help="By default, the source's name with .pumice.")] = None,
    device: p.Device = None,
    precision: p.Precision = None,
    quantize: p.Quantize = None,
    tune: p.Tune = False,
    target: p.Targets = None,
    storage: p.Storage = None,
    fallback: p.Fallback = None,
    host_op: p.HostOps = None,
    keep_fp32: p.KeepFp32 = None,
) -> None:
    """Compile a model into a .pumice file, which runs without PyTorch."""
    require_kind(source, FileKind.PT2, FileKind.PTE)
    output = output or source.with_suffix(".pumice")
    check_output(output, [source])
    options = p.given(precision=precision, quantize=quantize, tune=tune, targets=target, storage=storage)
    bundle = bundle_of(source, device, options | p.given(fallback=fallback, host_ops=host_op, keep_fp32=keep_fp32))
    write_bundle(bundle, output)
    show(*(f"{Report.of(plan)}\n" for plan in bundle.plans), f"Wrote {output} ({byte_size(output.stat().st_size)}).")


def run(
    model: p.Model,
    inputs: p.Inputs = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the results to this .npz file.")] = None,
    method: p.MethodName = None,
    device: p.Device = None,
    precision: p.Precision = None,
    quantize: p.Quantize = None,
    tune: p.Tune = False,
) -> None:
    """Run a model once on input files."""
    check_output(output, [model, *(inputs or ())])
    program = Program(bundle_of(model, device, p.given(precision=precision, quantize=quantize, tune=tune)), device)
    chosen = method_of(program.plan, method)
    results = program.method(chosen.name).runner.run(read_inputs(chosen, inputs or ()))
    arrays = {f"out{number}": _as_array(result) for number, result in enumerate(results)}
    own = dict(zip(arrays, output_names(chosen), strict=True))
    if output:
        write(output, npz_bytes(arrays | {own[name]: array for name, array in arrays.items() if own[name]}))
    for (name, array), index in zip(arrays.items(), chosen.outputs, strict=True):
        kind = type_text(dataclasses.replace(chosen.values[index], shape=array.shape))
        values = " ".join(f"{x:.5g}" if isinstance(x, float) else str(x) for x in array.flat[:_SHOWN_VALUES].tolist())
        (notice if output and not output.is_file() else show)(
            f"{name}{f' ({own[name]})' * bool(own[name])}: {kind}  {values}{' ...' * (array.size > _SHOWN_VALUES)}"
        )


def _as_array(result: Any) -> Any:
    """A method with no tensor arguments returns torch tensors once PyTorch is imported."""
    return np.asarray(result.float() if str(getattr(result, "dtype", "")) == "torch.bfloat16" else result)


def bench(
    model: p.Model,
    inputs: p.Inputs = None,
    runs: Annotated[int | None, Option(min=1, help="By default, as many calls as fit in two seconds.")] = None,
    as_json: p.Json = False,
    size: p.Sizes = None,
    method: p.MethodName = None,
    device: p.Device = None,
    precision: p.Precision = None,
    quantize: p.Quantize = None,
    tune: p.Tune = False,
    storage: p.Storage = None,
) -> None:
    """Time calls, from inputs on the host to results on the host."""
    start = time.perf_counter()
    options = p.given(precision=precision, quantize=quantize, tune=tune, storage=storage)
    program = Program(bundle_of(model, device, options), device)
    ready = time.perf_counter() - start
    chosen = method_of(program.plan, method)
    args, kwargs = _arguments(chosen, inputs, size)
    timing = time_calls(functools.partial(program.method(chosen.name), *args, **kwargs), seconds=2, runs=runs)
    if as_json:
        print(json.dumps({"device": program.device.name, "ready_s": ready, **dataclasses.asdict(timing)}, indent=2))
        return
    show(
        f"Device:  {program.device.name}, {program.plan.precision}",
        f"Start:   {ready:.2f} s until ready, {timing.first_ms:.3f} ms for the first call",
        f"Calls:   median {timing.median_ms:.3f} ms, least {timing.least_ms:.3f} ms, "
        f"90th percentile {timing.p90_ms:.3f} ms, over {timing.runs} runs",
    )


def profile(
    model: p.Model,
    inputs: p.Inputs = None,
    trace: Annotated[Path | None, Option(help="Write a trace that Perfetto opens.")] = None,
    by_kernel: Annotated[bool, Option("--by-kernel", help="Sum each kernel's dispatches, slowest first.")] = False,
    size: p.Sizes = None,
    method: p.MethodName = None,
    device: p.Device = None,
    precision: p.Precision = None,
    quantize: p.Quantize = None,
    tune: p.Tune = False,
    storage: p.Storage = None,
) -> None:
    """Show the GPU time of each dispatch, and the host's share of a call."""
    check_output(trace, [model, *(inputs or ())])
    options = p.given(precision=precision, quantize=quantize, tune=tune, storage=storage)
    program = Program(bundle_of(model, device, options), device)
    chosen = method_of(program.plan, method)
    measured = profiling.profile(program, *_arguments(chosen, inputs, size), method=chosen.name)
    show(*render(measured, by_kernel))
    if trace:
        write(trace, trace_text(measured, chosen))


def verify(
    source: p.Source,
    inputs: p.Inputs = None,
    saved: Annotated[Path | None, Option("--program", help="Check this .pumice file, not a fresh compile.")] = None,
    tolerance: Annotated[float | None, Option(min=0, help="The error allowed, relative to a result's norm.")] = None,
    size: p.Sizes = None,
    method: p.MethodName = None,
    device: p.Device = None,
    precision: p.Precision = None,
    quantize: p.Quantize = None,
    tune: p.Tune = False,
    storage: p.Storage = None,
    keep_fp32: p.KeepFp32 = None,
) -> None:
    """Compare with PyTorch, and name the first operator that goes wrong. The exit status is 1 if one does."""
    if kind_of(source) is FileKind.PUMICE:
        raise InputError(
            f"{source} holds no PyTorch model to compare with. Run `pumice verify MODEL.pt2 --program {source}`."
        )
    require_torch("Verifying")
    from pumice.compiler import build_captured, capture_source, exported_sources
    from pumice.diagnostics.verify import Verifier
    from pumice.options import Options

    options = Options(
        device=device,
        **p.given(precision=precision, quantize=quantize, tune=tune, storage=storage, keep_fp32=keep_fp32),
    )
    captured = capture_source(source, None, options)
    methods = exported_sources(captured)
    program = Program(read_bundle(saved) if saved else build_captured(captured, options).bundle, device)
    chosen = method_of(program.plan, method)
    if chosen.name not in methods:
        raise InputError(f"{source} has no method {chosen.name!r}, so {saved} was not compiled from it.")
    examples = None if inputs or size else methods[chosen.name].example_inputs
    result = Verifier(methods, options, tolerance)(
        program, chosen.name, *(examples or _arguments(chosen, inputs, size))
    )
    show(str(result))
    if not result.ok:
        raise Exit(1)
