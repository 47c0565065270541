"""Pumice compiles PyTorch models for any Vulkan GPU, and runs them."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from pumice.errors import DeviceError, FileFormatError, InputError, LoweringError, PumiceError, PumiceWarning

if TYPE_CHECKING:
    from pumice.options import Options
    from pumice.runtime import DeviceTensor, Program, Report, load, upload
    from pumice.training.trainer import Trainer

_Thing = TypeVar("_Thing")

__all__ = [
    "DeviceError",
    "DeviceTensor",
    "FileFormatError",
    "InputError",
    "LoweringError",
    "Program",
    "PumiceError",
    "PumiceWarning",
    "compile",
    "from_pretrained",
    "load",
    "optimize",
    "register",
    "report",
    "trainer",
    "upload",
]


def __getattr__(name: str) -> Any:
    """The runtime, and with it NumPy, is imported when it is first wanted."""
    if name == "executorch":
        return importlib.import_module("pumice.executorch")
    if name not in __all__:
        raise AttributeError(f"module 'pumice' has no attribute {name!r}")
    return getattr(importlib.import_module("pumice.runtime"), name)


def compile(
    source: object,
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    precision: Literal["fp32", "fp16", "bf16"] | None = None,
    quantize: Literal["int8", "int4"] | None = None,
    fallback: Literal["host", "error"] = "host",
    host_ops: Iterable[object] = (),
    keep_fp32: Iterable[object] = (),
    targets: Iterable[object] | None = None,
    storage: Literal["buffer", "texture"] = "buffer",
    tune: bool = False,
    device: int | str | None = None,
) -> "Program":
    """Compiles a model, and gives a program that is called as the model is.

    Args:
        source: An nn.Module, a function, an ExportedProgram, a dict of those by method name, or the path of a .pt2 or
            .pte file.
        example_inputs: For a module or a function: a tuple of arguments, or a dict of keyword arguments.
        dynamic_shapes: True lets every dimension vary that can. Or else as in `torch.export.export`.
        precision: "fp16" and "bf16" store and multiply 16-bit floats, with float32 sums. Unset, nothing is narrowed.
        quantize: How to pack the weights of linear and embedding layers.
        fallback: Whether what cannot run on the GPU runs in PyTorch, or raises a LoweringError.
        host_ops: Operators to keep on the host on purpose.
        keep_fp32: Modules, by name, or operators whose products stay float32 in an fp16 or bf16 program.
        targets: "local" (the default), "desktop", "android", "android15", or paths of device descriptions.
        storage: Whether tensors live in buffers or in images.
        tune: Times candidate kernels on the device, or reuses stored timings.
        device: An index or part of a name. By default PUMICE_DEVICE, or else the best one.
    """
    from pumice import collecting, progress

    options = _options(
        dynamic_shapes=dynamic_shapes,
        precision=precision,
        quantize=quantize,
        fallback=fallback,
        host_ops=host_ops,
        keep_fp32=keep_fp32,
        targets=targets,
        storage=storage,
        tune=tune,
        device=device,
    )
    with collecting.seldom():
        with _importing_the_compiler():
            from pumice.compiler import build_captured, capture_source, exported_sources
        from pumice.diagnostics.verify import Verifier
        from pumice.runtime import Program

        with progress.task("Compiling"):
            methods = capture_source(source, example_inputs, options)
            binding = build_captured(methods, options)
        if not (sources := exported_sources(methods)):  # Under torch.compile, which keeps the model itself.
            return Program(binding.bundle, device)
        verifier = Verifier(sources, options)
        return Program(binding.bundle, device, verifier, lazy=targets is not None, source=binding.source)


def from_pretrained(source: str | os.PathLike[str], *, max_length: int | None = None, **options: Any) -> Any:
    """A language model that has `generate` as in `transformers`. Its weights go straight from the disk to the device.

    Args:
        source: A name on the Hugging Face Hub, a folder, or a GGUF file.
        max_length: The most tokens in a sequence. By default, the model's own context.
        options: Those of `compile`. Unset, `precision` is "fp16", and becomes "bf16" if a value overflows.
    """
    from pumice.integrations import requiring, starting

    with starting(chosen := _options(**options)):
        with requiring("pumice.from_pretrained"):
            from pumice.integrations.transformers import loading, model
        return model.generative(loading.load(loading.find(source), chosen, max_length))


def optimize(thing: _Thing, **options: Any) -> _Thing:
    """Has a model or a pipeline run on the GPU from now on, and returns it. Each part is compiled when first called.

    Args:
        thing: An nn.Module, or whatever holds some, such as a pipeline of transformers or diffusers.
        options: Those of `compile`. Unset, `precision` is a 16-bit type, and a part that overflows it is widened.
    """
    with _importing_the_compiler():
        from pumice.integrations.optimizing import things
    things.optimize(thing, _options(**options))
    return thing


def register(
    op: object,
    *,
    decomposition: Callable[..., Any] | None = None,
    slang: str | os.PathLike[str] | None = None,
    header: str | os.PathLike[str] | None = None,
    outputs: Sequence[str] | None = None,
    threads: int | Callable[..., Any] | None = None,
    groups: int | Callable[..., Any] | None = None,
    workgroup: int | None = None,
    initial: float | None = None,
) -> None:
    """Puts a custom operator on the GPU, in all that is compiled from now on. It replaces any earlier registration.

    Args:
        op: An overload or a packet, such as `torch.ops.my.op`, or what `torch.library.custom_op` has returned.
        decomposition: A PyTorch function of the operator's arguments, which does what it does. Or else:
        slang: The body of a kernel, or the path of a file that holds it. It knows the arguments by their names.
        header: What goes before the body: functions, constants and `groupshared` memory.
        outputs: The body's names for the results. By default the schema's, or else `out`, or `out0`, `out1`, ...
        threads: How many run the body, or a function of the operator's arguments that says so. By default, one for
            each element of the first result. Or else:
        groups: How many whole workgroups do, in the same way.
        workgroup: The threads in each workgroup. By default 128, which every device allows.
        initial: What the results hold before the kernel runs. By default the body must write every element.
    """
    with _importing_the_compiler():
        from pumice import registration
    launch = {"header": header, "outputs": outputs, "threads": threads, "groups": groups, "workgroup": workgroup}
    registration.register(op, decomposition, slang, {**launch, "initial": initial})


def trainer(
    model: Any,
    loss_function: Callable[..., Any],
    optimizer: Any,
    example_inputs: Any,
    *,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    recompute: bool | None = None,
    **options: Any,
) -> "Trainer":
    """Compiles a whole step of training. Calling the result with a batch takes one, and returns the loss before it.

    The weights and the optimizer's state stay on the device until `sync()`. Learning rates are read on each call.

    Args:
        model: An nn.Module, in the mode in which it is to be trained.
        loss_function: Called as `loss_function(model, *batch)`.
        optimizer: torch.optim's SGD, Adam, AdamW or RMSprop. Only its parameters are trained.
        example_inputs: A batch: a tuple of arguments, or a dict of keyword arguments.
        max_grad_norm: Clips all the gradients together to this norm.
        accumulate: Updates the weights on every so many calls, with the mean of their gradients.
        recompute: Whether the backward pass works activations out again, to save memory. Unset, when that is short.
        options: Those of `compile`. With `precision`, master weights are float32, and "fp16" scales the loss.
    """
    with _importing_the_compiler():
        from pumice.training.trainer import Trainer
        from pumice.training.updating import Regime
    chosen = _options(**options)
    regime = Regime(max_grad_norm, accumulate, recompute, scales_loss=chosen.precision == "fp16")
    return Trainer(model, loss_function, optimizer, example_inputs, regime, chosen)


def report(thing: object) -> "Report":
    """Where each part runs and why, what was compiled, and the device's memory. Printed, it is a table.

    Args:
        thing: A program, or what `optimize`, `from_pretrained` or `trainer` has returned.
    """
    from pumice.runtime import Program
    from pumice.runtime.report import with_memory

    program = getattr(thing, "program", None) if type(thing).__module__.startswith("pumice.training") else thing
    if isinstance(program, Program):  # It may have come from a file, with no PyTorch in the process.
        own: Report = cast(Any, thing).report()
        with contextlib.suppress(PumiceError):  # It is closed, or meant for another device.
            return with_memory(own, program.device)
        return own
    from pumice.integrations.optimizing import things

    return things.report(thing)


@contextlib.contextmanager
def _importing_the_compiler() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise LoweringError(f"compiling needs the package {error.name}: install it with pip.") from error


def _options(*, host_ops: Any = (), keep_fp32: Any = (), targets: Any = None, **others: Any) -> "Options":
    from pumice.options import Options

    if unknown := [name for name in others if name not in Options.__dataclass_fields__]:
        known = ", ".join(name for name in compile.__kwdefaults__ or ())
        raise LoweringError(f"There is no option {unknown[0]!r}. The options are {known}.")
    chosen = ("local",) if targets is None else _several(targets)
    return Options(host_ops=_several(host_ops), keep_fp32=_several(keep_fp32), targets=chosen, **others)


def _several(given: Any) -> tuple[object, ...]:
    """One name or operator may be given bare. Both can be iterated, but not as was meant."""
    bare = isinstance(given, str | os.PathLike) or callable(given) or not isinstance(given, Iterable)
    return () if given is None else (given,) if bare else tuple(given)
