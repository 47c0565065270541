"""Where a device's own description is not to be believed. Unless one says that it was measured, these come from other
projects' reports."""

from collections.abc import Sequence
from dataclasses import dataclass

from pumice.plan.families import AMD, APPLE, INTEL, NVIDIA, QUALCOMM
from pumice.plan.target import Feature
from pumice.vulkan import bindings as vk


@dataclass(frozen=True)
class Identity:
    """Enough to tell the affected generations apart."""

    vendor: int
    driver: int
    narrowest_subgroup: int
    fast_mixed_dot: bool


def unreliable_features(device: Identity) -> set[Feature]:
    features = set()
    if device.vendor == QUALCOMM:
        features.add(Feature.MATRIX)  # Advertised on Adreno, but ncnn turns it off on all of them.
    if device.vendor == INTEL and device.narrowest_subgroup < 16:
        features.add(Feature.MATRIX)  # Slower than plain arithmetic before Xe2, whose subgroups start at 16.
    if device.driver in (vk.DRIVER_ID_AMD_PROPRIETARY, vk.DRIVER_ID_AMD_OPEN_SOURCE) and not device.fast_mixed_dot:
        features.add(Feature.MATRIX)  # Advertised without the hardware before RDNA 3, which added that dot product.
    if device.vendor == AMD and device.driver == vk.DRIVER_ID_MOLTENVK:
        features.add(Feature.SUBGROUP_OPS)  # Wrong results on Macs with AMD GPUs.
    return features


def subgroup_size_varies(device: Identity) -> bool:
    """For a driver that can pin no width: whether kernels may run at another one than it states."""
    if device.driver == vk.DRIVER_ID_MOLTENVK:
        return device.vendor != APPLE  # It gives a range of 4 to 32, but Apple's own GPUs always compute at 32.
    return device.narrowest_subgroup > 0 or device.vendor in (INTEL, QUALCOMM)


def best_queue_family(vendor: int, flags: Sequence[int]) -> int | None:
    """Drivers list their general queue first, and it is the one that they tune. NVIDIA's is the exception.

    Measured on an H100: the workgroups on a core share 48 KB of memory there, and 100 KB on the queue without graphics.
    """
    able = [number for number, own in enumerate(flags) if own & vk.QUEUE_COMPUTE_BIT]
    return min(able, key=lambda x: vendor == NVIDIA and flags[x] & vk.QUEUE_GRAPHICS_BIT, default=None)


def fences_interrupt(vendor: int) -> bool:
    """Whether a fence raises an interrupt even when it is polled, as an event does not.

    Measured on an H100 in a virtual machine: each call took 30 to 110 µs longer on the core that served them.
    """
    return vendor == NVIDIA
