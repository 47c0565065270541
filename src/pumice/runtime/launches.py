"""From a plan's steps to the device's launches, refusing any that would leave a buffer or pass a limit."""

import struct
from collections.abc import Callable, Collection, Mapping

from pumice.errors import FileFormatError, TooLargeError
from pumice.plan.model import PADDING, Kernel
from pumice.plan.sizes import symbols_in
from pumice.plan.steps import Span, Step
from pumice.vulkan.commands import Launch
from pumice.vulkan.device import Device
from pumice.vulkan.images import Image
from pumice.vulkan.memory import Range
from pumice.vulkan.pipelines import Pipeline


def check_limits(step: Step, device: Device, sizes: Mapping[str, int], unbounded: Collection[str] = ()) -> None:
    """Comes before any allocation, so that a size that is too large is an InputError and not a lack of memory."""
    largest, advice = device.target.limits.buffer_range, ""
    if (size := max((span.size for span in step.spans if not span.space.is_image), default=0)) > largest:
        problem = f"needs {size:,} bytes in one binding, and {device.name} allows {largest:,}"
        windows = (x for x, span in zip(step.dispatch.windows, step.spans, strict=True) if span.size > largest)
        if names := sorted({name for window in windows for name in symbols_in(window.size) if name in unbounded}):
            advice = (
                f", or give {' and '.join(names)} an upper bound in dynamic_shapes=, so that large tensors are split"
            )
    elif any(not -(1 << 31) <= constant < 1 << 31 for constant in step.constants):
        problem = f"counts to {max(step.constants, key=abs):,}, which is past 32-bit indexing"
    elif not isinstance(step.groups, Span) and any(map(int.__gt__, step.groups, device.group_limits)):
        problem = f"needs {tuple(step.groups)} workgroups, and {device.name} allows {device.group_limits}"
    else:
        return
    origins = step.dispatch.origins
    culprit = " at ".join(filter(None, (origins[0].op, origins[0].source))) if origins else "a kernel"
    at = f" ({', '.join(f'{name} = {size}' for name, size in sizes.items())})" if sizes else ""
    raise TooLargeError(f"The inputs are too large{at}: {culprit} {problem}. Pass them in smaller parts{advice}.")


def launch_of(step: Step, kernel: Kernel, pipeline: Pipeline, whole: Callable[[Span], Range | Image]) -> Launch:
    """`whole` gives the range or image that a span looks into."""

    def narrow(span: Span, alignment: int) -> Range:
        outer = whole(span)
        assert isinstance(outer, Range)
        if span.size == 0:  # An empty tensor, which nothing reads; but Vulkan has no empty binding.
            return outer.part(0, min(PADDING, outer.size))
        if span.offset % alignment or not 0 <= span.offset < span.offset + span.size <= outer.size:
            raise FileFormatError(
                f"The plan is damaged: kernel {step.dispatch.kernel} binds {span.size} bytes at {span.offset} of "
                f"{span.space.value} {span.buffer}, which has {outer.size} and is bound at multiples of {alignment}. "
                "Compile the model again."
            )
        return outer.part(span.offset, span.size)

    alignment = pipeline.device.target.limits.offset_alignment
    ranges = [whole(span) if span.space.is_image else narrow(span, alignment) for span in step.spans]
    groups = narrow(step.groups._replace(size=12), 4) if isinstance(step.groups, Span) else step.groups
    constants = struct.pack(f"<{len(step.constants)}i", *step.constants)
    work = _guessed_work(step, kernel) if step.work is None else step.work
    return Launch(pipeline, ranges, constants, groups, step.barrier, work)


def _guessed_work(step: Step, kernel: Kernel) -> int:
    """For format 1, whose flops leave out memory. Outside its two templates, each flop comes with a load."""
    return step.flops * (1 if kernel.name.startswith(("matmul", "attention")) else 16) + 4 * sum(
        x.size for x in step.spans
    )
