"""What a driver's compiler says of a kernel, through VK_KHR_pipeline_executable_properties."""

from collections.abc import Mapping
from dataclasses import dataclass

from pumice.vulkan import bindings as vk
from pumice.vulkan.device import Device
from pumice.vulkan.ffi import chain
from pumice.vulkan.results import listed

_INTEGERS = (vk.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR, vk.PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR)


@dataclass(frozen=True)
class Statistics:
    registers: int  # Words for each thread.
    spills: int  # Instructions, registers or bytes, as the driver counts them. Only zero means the same everywhere.
    occupancy: int | None  # How many subgroups or threads run at once. Each driver has its own unit.


@dataclass(frozen=True)
class _Dialect:
    """Vulkan leaves the names to each driver."""

    registers: str
    spills: str
    occupancy: str = ""
    words: float = 1  # In one of its registers.
    lanes: str = ""  # Names the threads that share those words, if they are not each thread's own.


_DIALECTS = (
    _Dialect("Register Count", "Local Memory Size"),  # NVIDIA.
    _Dialect("Number of GPRs", "Spills to memory", "Max warps/SM"),  # NVK.
    _Dialect("numUsedVgprs", "scratchMemUsageInBytes"),  # AMD.
    _Dialect("VGPRs", "Spilled VGPRs", "Subgroups per SIMD"),  # RADV.
    # Intel in Mesa, newer and older. It counts registers before it schedules, which may then save some.
    _Dialect("Max live registers", "Spills", words=8, lanes="Max dispatch width"),
    _Dialect("Max live registers", "Spill Count", words=8, lanes="Max dispatch width"),
    _Dialect("Registers used", "STP Count", "Max Waves Per Core", words=4),  # Turnip.
    _Dialect("Registers used", "Spills", "Threads"),  # PanVK.
    _Dialect("GPRs", "Spills", "Threads", words=0.5),  # Honeykrisp.
)


def offers_statistics(device: Device) -> bool:
    return bool(device.adapter.read("pipelineExecutableInfo"))


def reported_counts(device: Device, pipeline: int) -> dict[str, int]:
    """By the driver's own names. The pipeline must have been built to capture them."""
    info = vk.PipelineExecutableInfoKHR(pipeline=pipeline)
    ask = device.api.vkGetPipelineExecutableStatisticsKHR
    return {
        each.name.decode(errors="replace"): each.value.u64 & 0xFFFFFFFF  # NVIDIA sets a higher bit in one of them.
        for each in listed(ask, vk.PipelineExecutableStatisticKHR, device.handle, chain(info))
        if each.format in _INTEGERS
    }


def interpreted(counts: Mapping[str, int]) -> Statistics | None:
    """None if the names are of no known driver."""
    for x in _DIALECTS:
        if x.registers in counts and x.spills in counts:
            registers = round(counts[x.registers] * x.words / (counts.get(x.lanes) or 1))
            return Statistics(registers, counts[x.spills], counts.get(x.occupancy) or None)
    return None
