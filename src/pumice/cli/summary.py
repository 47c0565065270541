"""What `pumice inspect` says of a plan. The dataclasses are its JSON, and `render` is its tables."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.console import RenderableType

from pumice.cli.arrays import output_names, type_text
from pumice.cli.text import byte_size, counted, operators, table
from pumice.plan.model import HostCall, Method, Origin, Plan, Segment, leaves
from pumice.plan.needs import needed_features
from pumice.plan.sizes import evaluate, size_text
from pumice.plan.steps import steps
from pumice.runtime import HostOp


@dataclass(frozen=True)
class Value:
    name: str
    dtype: str
    shape: list[int | str]
    type: str


@dataclass(frozen=True)
class DynamicSize:
    name: str
    low: int
    high: int | None
    shown_at: int  # The value for which dispatches and memory are counted.


@dataclass(frozen=True)
class MethodSummary:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    output_names: list[str]  # The model's own, or empty.
    sizes: list[DynamicSize]
    segments: int
    dispatches: int
    activation_bytes: int
    activation_image_bytes: int
    host_ops: list[HostOp]


@dataclass(frozen=True)
class KernelSummary:
    name: str
    dispatches: int
    threads: int
    bindings: int
    images_read: int  # Of its bindings. The others are buffers.
    images_written: int
    shared_bytes: int
    operators: str


@dataclass(frozen=True)
class Needs:
    vulkan: str
    features: list[str]
    subgroup_sizes: list[int]
    threads: int
    bindings: int
    shared_bytes: int


@dataclass(frozen=True)
class PlanSummary:
    target: str
    precision: str
    weight_bytes: int
    weight_image_bytes: int  # Of those, the ones in images.
    state_bytes: int
    needs: Needs
    methods: list[MethodSummary]
    kernels: list[KernelSummary]
    notes: list[str]


def _segments(method: Method) -> list[Segment]:
    return [stage for stage in leaves(method.stages) if isinstance(stage, Segment)]


def _method(method: Method, sizes: Mapping[str, int]) -> MethodSummary:
    def value(index: int, name: str = "") -> Value:
        spec = method.values[index]
        shape = [extent if isinstance(extent, int) else size_text(extent) for extent in spec.shape]
        return Value(name or spec.name, str(spec.dtype), shape, type_text(spec))

    segments, calls = _segments(method), [x for x in leaves(method.stages) if isinstance(x, HostCall)]
    in_buffers = max((sum(evaluate(a, sizes) for a in segment.arenas) for segment in segments), default=0)
    in_images = max((sum(evaluate(i.size, sizes) for i in segment.images) for segment in segments), default=0)
    return MethodSummary(
        name=method.name,
        inputs=[value(index) for index in method.inputs],
        outputs=[value(index, f"out{number}") for number, index in enumerate(method.outputs)],
        output_names=output_names(method),
        sizes=[DynamicSize(symbol.name, symbol.low, symbol.high, sizes[symbol.name]) for symbol in method.symbols],
        segments=len(segments),
        dispatches=sum(1 for segment in segments for _ in steps(segment.dispatches, sizes)),
        activation_bytes=in_buffers + in_images,
        activation_image_bytes=in_images,
        host_ops=[HostOp(call.origin.op, call.reason, call.origin.source) for call in calls],
    )


def summarize(plan: Plan, sizes: Sequence[Mapping[str, int]]) -> PlanSummary:
    """`sizes` has an entry for each method."""
    uses: Counter[int] = Counter()
    origins: dict[int, tuple[Origin, ...]] = {}
    for method, its_sizes in zip(plan.methods, sizes, strict=True):
        for segment in _segments(method):
            uses.update(step.dispatch.kernel for step in steps(segment.dispatches, its_sizes))
            origins |= {dispatch.kernel: dispatch.origins for dispatch in segment.dispatches}
    kernels, in_images = plan.kernels, sum(evaluate(image.size, {}) for image in plan.images)
    return PlanSummary(
        target=plan.target.name,
        precision=plan.precision,
        weight_bytes=sum(block.size for block in plan.weights) + in_images,
        weight_image_bytes=in_images,
        state_bytes=sum(block.size for block in plan.state),
        needs=Needs(
            vulkan="{}.{}".format(*min(plan.target.vulkan, (1, 3))),
            features=sorted(feature.value for feature in needed_features(plan)),
            subgroup_sizes=sorted({kernel.subgroup_size for kernel in kernels if kernel.subgroup_size}),
            threads=max((kernel.invocations for kernel in kernels), default=0),
            bindings=max((kernel.buffers for kernel in kernels), default=0),
            shared_bytes=max((kernel.shared_bytes for kernel in kernels), default=0),
        ),
        methods=[_method(method, its_sizes) for method, its_sizes in zip(plan.methods, sizes, strict=True)],
        kernels=[
            KernelSummary(
                k.name,
                uses[at],
                k.invocations,
                k.bindings,
                len(k.sampled_images),
                len(k.storage_images),
                k.shared_bytes,
                operators(origins.get(at, ())),
            )
            for at, k in enumerate(kernels)
        ],
        notes=list(plan.notes),
    )


def _in_images(size: int) -> str:
    return f" ({byte_size(size)} in images)" if size else ""


def _bindings(kernel: KernelSummary) -> int | str:
    if not (images := kernel.images_read + kernel.images_written):
        return kernel.bindings
    return (
        f"{counted(kernel.bindings - images, 'buffer')}; images: {kernel.images_read} in, {kernel.images_written} out"
    )


def _render_method(method: MethodSummary) -> Iterator[RenderableType]:
    shown_at = ", ".join(f"{size.name}={size.shown_at}" for size in method.sizes)
    yield (
        f"\nMethod {method.name}: {counted(method.segments, 'GPU segment')}, "
        f"{counted(len(method.host_ops), 'host operator')}; {counted(method.dispatches, 'dispatch', 'dispatches')} and "
        f"{byte_size(method.activation_bytes)} of activations{_in_images(method.activation_image_bytes)}"
        f"{f' at {shown_at}' if shown_at else ''}"
    )
    yield from (f"  input   {value.name}: {value.type}" for value in method.inputs)
    for value, own in zip(method.outputs, method.output_names, strict=True):
        yield f"  output  {value.name}{f' ({own})' * bool(own)}: {value.type}"
    for size in method.sizes:
        yield f"  size    {size.name}: {size.low} {'or more' if size.high is None else f'to {size.high}'}"
    yield from (f"  host    {op.op}{f' at {op.source}' if op.source else ''}: {op.reason}" for op in method.host_ops)


def render(plan: PlanSummary) -> Iterator[RenderableType]:
    needs = plan.needs
    yield f"Target:  {plan.target}, {plan.precision}"
    weights = f"{byte_size(plan.weight_bytes)} of weights{_in_images(plan.weight_image_bytes)}"
    yield f"Memory:  {weights}, {byte_size(plan.state_bytes)} of state"
    widths = [f"subgroups of {width}" for width in needs.subgroup_sizes]
    limits = [f"{needs.threads} threads", f"{needs.bindings} bindings", f"{byte_size(needs.shared_bytes)} shared"]
    yield f"Needs:   {', '.join([f'Vulkan {needs.vulkan}', *needs.features, *widths, *limits])}"
    yield from (f"Note:    {note}" for note in plan.notes)
    for method in plan.methods:
        yield from _render_method(method)
    rows = [
        (at, k.name, k.dispatches, k.threads, _bindings(k), k.shared_bytes or None, k.operators)
        for at, k in enumerate(plan.kernels)
    ]
    yield ""
    yield table(("#", "kernel", "dispatches", "threads", "bindings", "shared bytes", "operators"), rows)
