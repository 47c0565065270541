"""From what Vulkan says of a device to a `Target`, whether it was said just now or saved by `vulkaninfo`."""

import os
from collections.abc import Mapping
from typing import Any

from pumice.plan.families import family_of, known_cores
from pumice.plan.target import Feature, Limits, MatrixShape, Target
from pumice.vulkan import bindings as vk
from pumice.vulkan import quirks
from pumice.vulkan.features import FLAGS, usable

KINDS = {
    vk.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    vk.PHYSICAL_DEVICE_TYPE_OTHER: "other",
    vk.PHYSICAL_DEVICE_TYPE_CPU: "software",
}
"""Best first."""

_SUBGROUP_OPERATIONS = (
    vk.SUBGROUP_FEATURE_BASIC_BIT
    | vk.SUBGROUP_FEATURE_VOTE_BIT
    | vk.SUBGROUP_FEATURE_ARITHMETIC_BIT
    | vk.SUBGROUP_FEATURE_BALLOT_BIT
    | vk.SUBGROUP_FEATURE_SHUFFLE_BIT
)
_MOST_BINDINGS = 64  # Some drivers allow a million. No kernel gains from that many.


class Description:
    def __init__(self, facts: Mapping[str, Any], newest: tuple[int, int]) -> None:
        """`facts` are features, properties and limits by their members' names, whichever structure they came in."""
        self._facts = facts
        self.name: str = facts["deviceName"]
        self.kind = KINDS.get(self.read("deviceType"), "other")
        packed = facts["apiVersion"]
        self.version: tuple[int, int] = min((packed >> 22 & 0x7F, packed >> 12 & 0x3FF), newest)

    def read(self, member: str) -> Any:
        """Zero where the device does not have the member's structure."""
        return self._facts.get(member, 0)

    def describe(self, allowed: frozenset[Feature]) -> Target:
        features = usable((self._features() - quirks.unreliable_features(self._identity())) & allowed)
        widths = self.subgroup_sizes(features)
        family = family_of(
            self.read("vendorID"), self.name, self.read("minSubgroupSize"), software=self.kind == "software"
        )
        target = Target(
            name=self.name,
            vulkan=self.version,
            features=features,
            limits=self._limits(),
            subgroup_size=min(widths, key=lambda width: abs(width - family.subgroup_size), default=None),
            matrix_shapes=self.matrix_shapes() if Feature.MATRIX in features else (),
            cores=self._cores(),
            vendor_id=self.read("vendorID"),
            driver=self._driver(),
            software=self.kind == "software",
        )
        return family.budgeted(target)

    def subgroup_sizes(self, features: frozenset[Feature]) -> tuple[int, ...]:
        """The widths that a kernel can count on: those that can be pinned, or else the only one."""
        low, high = self.read("minSubgroupSize"), self.read("maxSubgroupSize")
        if Feature.SUBGROUP_PINNING in features or 0 < low == high:
            return tuple(1 << shift for shift in range(8) if low <= 1 << shift <= high)
        stated = self.read("subgroupSize")
        return (stated,) if stated and not quirks.subgroup_size_varies(self._identity()) else ()

    def matrix_shapes(self) -> tuple[MatrixShape, ...]:
        """Only a live device lists them."""
        return ()

    def _features(self) -> set[Feature]:
        present = {feature: all(map(self.read, flags.needed)) for feature, flags in FLAGS.items()}
        compute = vk.SHADER_STAGE_COMPUTE_BIT
        stages = self.read("supportedStages") or self.read("subgroupSupportedStages")
        operations = self.read("supportedOperations") or self.read("subgroupSupportedOperations")
        present |= {feature: self.read(feature.value) for feature in (Feature.FLOAT_CONTROLS, Feature.FLOAT64_CONTROLS)}
        present[Feature.SUBGROUP_PINNING] &= bool(self.read("requiredSubgroupSizeStages") & compute)
        present[Feature.SUBGROUP_OPS] = stages & compute and operations & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS
        present[Feature.MATRIX] = present[Feature.MATRIX] and bool(self.matrix_shapes())
        return {feature for feature, has in present.items() if has}

    def _identity(self) -> quirks.Identity:
        return quirks.Identity(
            vendor=self.read("vendorID"),
            driver=self.read("driverID"),
            narrowest_subgroup=self.read("minSubgroupSize"),
            fast_mixed_dot=bool(self.read("integerDotProduct4x8BitPackedMixedSignednessAccelerated")),
        )

    def _limits(self) -> Limits:
        facts = self._facts
        largest = self.read("maxMemoryAllocationSize") or Limits.allocation
        allocation = min(largest, self.read("maxBufferSize") or largest, self.read("heapSize") or largest)
        return Limits(
            bindings=min(facts["maxPerStageDescriptorStorageBuffers"], facts["maxPerStageResources"], _MOST_BINDINGS),
            buffer_range=min(facts["maxStorageBufferRange"], allocation) // 256 * 256,
            allocation=allocation // 256 * 256,
            offset_alignment=max(facts["minStorageBufferOffsetAlignment"], 16),
            push_constant_bytes=facts["maxPushConstantsSize"],
            groups=min(facts["maxComputeWorkGroupCount"]),
            invocations=min(facts["maxComputeWorkGroupInvocations"], facts["maxComputeWorkGroupSize"][0]),
            shared_bytes=facts["maxComputeSharedMemorySize"],
            image_extent=facts["maxImageDimension2D"],
            subgroups=min(self.read("maxComputeWorkgroupSubgroups") or Limits.subgroups, Limits.subgroups),
        )

    def _cores(self) -> int:
        if self.kind == "software":
            return os.cpu_count() or 1
        stated: int = max(map(self.read, ("shaderSMCount", "activeComputeUnitCount", "shaderCoreCount")))
        return stated or known_cores(self.name) or (32 if self.kind == "discrete" else Target.cores)

    def _driver(self) -> str:
        if not self.read("driverName"):
            return f"driver {self.read('driverVersion'):#x}"
        return f"{self.read('driverName')} {self.read('driverInfo') or ''}".strip()
