"""Where a device's own description is not to be believed. Unless one says that it was measured, these come from other
projects' reports."""

from dataclasses import dataclass

from pumice.plan.target import Feature
from pumice.vulkan import bindings as vk

AMD, APPLE, INTEL, NVIDIA, QUALCOMM = 0x1002, 0x106B, 0x8086, 0x10DE, 0x5143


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
    """For a driver that gives no range: whether kernels may yet run at another width than the one it states."""
    return device.vendor in (INTEL, QUALCOMM) or (device.driver == vk.DRIVER_ID_MOLTENVK and device.vendor != APPLE)


def fences_interrupt(vendor: int) -> bool:
    """Whether a fence raises an interrupt even when it is polled, as an event does not.

    Measured on an H100 in a virtual machine: each call took 30 to 110 µs longer on the core that served them.
    """
    return vendor == NVIDIA
