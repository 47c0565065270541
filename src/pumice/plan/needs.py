"""What a plan needs of a device, and which of a file's plans suits a device best."""

from collections.abc import Collection, Sequence

from pumice.errors import DeviceError
from pumice.plan.model import Kernel, Plan, image_shape
from pumice.plan.target import Feature, MatrixShape, Target

_NEWEST_NEEDED = (1, 3)  # The Vulkan version that runs the newest SPIR-V.


def needed_features(plan: Plan) -> frozenset[Feature]:
    return frozenset().union(*(kernel.features for kernel in plan.kernels))


def unmet_needs(plan: Plan, device: Target, subgroup_sizes: Collection[int]) -> list[str]:
    """`subgroup_sizes` are the widths that the device can promise a kernel."""
    features = needed_features(plan)
    missing = sorted(feature.value for feature in features - device.features)
    version = max((kernel.vulkan or min(plan.target.vulkan, _NEWEST_NEEDED) for kernel in plan.kernels), default=(1, 1))
    if version > device.vulkan:
        missing.append(f"Vulkan {version[0]}.{version[1]} (it has {device.vulkan[0]}.{device.vulkan[1]})")
    widths = {kernel.subgroup_size for kernel in plan.kernels if kernel.subgroup_size}
    missing += [f"subgroups of {width} threads" for width in sorted(widths.difference(subgroup_sizes))]
    if Feature.MATRIX in device.features:
        shapes = dict.fromkeys(
            x for kernel in plan.kernels for x in _shapes(kernel, plan) if x not in device.matrix_shapes
        )
        missing += [f"{s.m}x{s.n}x{s.k} matrices of {s.operand} into {s.accumulator}" for s in shapes]

    limits, kernels = device.limits, plan.kernels
    segments = plan.segments
    # A dispatch with a guard may be meant for sizes that this device will never be given.
    dispatches = [dispatch for segment in segments for dispatch in segment.dispatches if dispatch.guard == 1]
    windows = [window for dispatch in dispatches for window in dispatch.windows if not window.space.is_image]
    images = [*plan.images, *(image for segment in segments for image in segment.images)]
    rows = [image_shape(image.size, image.texel)[1] for image in images if isinstance(image.size, int)]
    amounts = (
        ("buffers in a kernel", [kernel.buffers for kernel in kernels], limits.bindings),
        ("threads in a workgroup", [kernel.invocations for kernel in kernels], limits.invocations),
        (
            "subgroups in a workgroup",
            [-(-x.invocations // x.subgroup_size) for x in kernels if x.subgroup_size],
            limits.subgroups,
        ),
        ("bytes of shared memory", [kernel.shared_bytes for kernel in kernels], limits.shared_bytes),
        ("bytes of push constants", [4 * kernel.constants for kernel in kernels], limits.push_constant_bytes),
        ("bytes in a buffer", [block.size for block in plan.weights + plan.state], limits.allocation),
        ("rows in an image", rows, limits.image_extent),
        ("bytes in a binding", [window.size for window in windows], limits.buffer_range),
    )
    for what, uses, limit in amounts:
        most = max((use for use in uses if isinstance(use, int)), default=0)
        if most > limit:
            missing.append(f"{most:,} {what} (it has {limit:,})")
    if plan.target.limits.offset_alignment % limits.offset_alignment:
        missing.append(
            f"bindings at multiples of {plan.target.limits.offset_alignment} bytes (it has {limits.offset_alignment})"
        )
    return missing


def _shapes(kernel: Kernel, plan: Plan) -> Sequence[MatrixShape]:
    if Feature.MATRIX not in kernel.features:
        return ()
    return plan.target.matrix_shapes if kernel.matrix_shapes is None else kernel.matrix_shapes


def _merit(plan: Plan, device: Target) -> tuple[int, ...]:
    target = plan.target
    return (
        target.name == device.name,
        target.software == device.software,  # Only such a plan keeps within a software driver's limit on loops.
        device.vendor_id in target.vendors,
        Feature.MATRIX in needed_features(plan),
        not target.vendors,
        min(target.vulkan, _NEWEST_NEEDED) <= device.vulkan,  # Or it was made for newer devices.
        len(target.features),
    )


def best_plan(plans: Sequence[Plan], device: Target, subgroup_sizes: Collection[int]) -> Plan:
    """The first with the most merit, of those that can run. The C runner makes the same choice."""
    unmet = [unmet_needs(plan, device, subgroup_sizes) for plan in plans]
    runnable = [plan for plan, missing in zip(plans, unmet, strict=True) if not missing]
    if runnable:
        return max(runnable, key=lambda plan: _merit(plan, device))
    reasons = (f"For {plan.target.name!r} it lacks {', '.join(lack)}." for plan, lack in zip(plans, unmet, strict=True))
    names = {plan.target.name for plan in plans}
    advice = "" if "android" in names else ', or with targets=["android"], which runs on nearly any device'
    advice += "" if names & {"android", "desktop"} else ', or ["desktop"], which is faster on a desktop'
    raise DeviceError(
        f"{device.name} cannot run this program. {' '.join(reasons)} Compile it again on this machine{advice}."
    )
