"""A physical device, and its description as a `Target`."""

import ctypes
import os
from collections.abc import Iterable
from typing import Any

from pumice.plan.dtypes import DType
from pumice.plan.target import Feature, Limits, MatrixShape, Target
from pumice.vulkan import bindings as vk
from pumice.vulkan import quirks
from pumice.vulkan.features import ALWAYS, CORE, FLAGS, FLOAT_CONTROLS, Provider, disabled_features, usable
from pumice.vulkan.ffi import Struct, chain
from pumice.vulkan.instance import Instance
from pumice.vulkan.results import listed

KINDS = {
    vk.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    vk.PHYSICAL_DEVICE_TYPE_OTHER: "other",
    vk.PHYSICAL_DEVICE_TYPE_CPU: "software",
}
"""Best first."""

_SUBGROUPS = Provider(vk.PhysicalDeviceSubgroupProperties, core=(1, 1))
_MAINTENANCE3 = Provider(vk.PhysicalDeviceMaintenance3Properties, core=(1, 1))
_MAINTENANCE4 = Provider(vk.PhysicalDeviceMaintenance4Properties, core=(1, 3))
_DRIVER = Provider(vk.PhysicalDeviceDriverProperties, "VK_KHR_driver_properties", (1, 2))
_WIDTHS = Provider(vk.PhysicalDeviceSubgroupSizeControlProperties, "VK_EXT_subgroup_size_control", (1, 3))
_DOT = Provider(vk.PhysicalDeviceShaderIntegerDotProductProperties, "VK_KHR_shader_integer_dot_product", (1, 3))
_NVIDIA_CORES = Provider(vk.PhysicalDeviceShaderSMBuiltinsPropertiesNV, "VK_NV_shader_sm_builtins")
_AMD_CORES = Provider(vk.PhysicalDeviceShaderCoreProperties2AMD, "VK_AMD_shader_core_properties2")
_ARM_CORES = Provider(vk.PhysicalDeviceShaderCoreBuiltinsPropertiesARM, "VK_ARM_shader_core_builtins")
_CORES = {_NVIDIA_CORES: "shaderSMCount", _AMD_CORES: "activeComputeUnitCount", _ARM_CORES: "shaderCoreCount"}
_PROPERTIES = (_SUBGROUPS, _MAINTENANCE3, _MAINTENANCE4, _DRIVER, _WIDTHS, _DOT, FLOAT_CONTROLS, *_CORES)

_SUBGROUP_OPERATIONS = (
    vk.SUBGROUP_FEATURE_BASIC_BIT
    | vk.SUBGROUP_FEATURE_VOTE_BIT
    | vk.SUBGROUP_FEATURE_ARITHMETIC_BIT
    | vk.SUBGROUP_FEATURE_BALLOT_BIT
    | vk.SUBGROUP_FEATURE_SHUFFLE_BIT
)
_COMPONENTS = {
    vk.COMPONENT_TYPE_FLOAT16_KHR: DType.F16,
    vk.COMPONENT_TYPE_FLOAT32_KHR: DType.F32,
    vk.COMPONENT_TYPE_SINT8_KHR: DType.I8,
    vk.COMPONENT_TYPE_SINT32_KHR: DType.I32,
}
_MOST_BINDINGS = 64  # Some drivers allow a million. No kernel gains from that many.


class Adapter:
    """A device that could be opened: `index`, `name`, `kind`, `memory` (bytes) and `target` describe it."""

    def __init__(self, instance: Instance, index: int, handle: int) -> None:
        self.instance = instance
        self.index = index
        self.handle = handle
        api = instance.api
        self.properties = vk.PhysicalDeviceProperties()
        api.vkGetPhysicalDeviceProperties(handle, ctypes.byref(self.properties))
        self.memory_properties = vk.PhysicalDeviceMemoryProperties()
        api.vkGetPhysicalDeviceMemoryProperties(handle, ctypes.byref(self.memory_properties))
        self.name: str = self.properties.deviceName.decode(errors="replace")
        self.kind = KINDS.get(self.properties.deviceType, "other")
        packed = self.properties.apiVersion
        self.version: tuple[int, int] = min((packed >> 22 & 0x7F, packed >> 12 & 0x3FF), instance.version)
        extensions = listed(api.vkEnumerateDeviceExtensionProperties, vk.ExtensionProperties, handle, None)
        self.extensions = frozenset(extension.extensionName.decode() for extension in extensions)
        self.queue_families = listed(api.vkGetPhysicalDeviceQueueFamilyProperties, vk.QueueFamilyProperties, handle)
        self._structs: dict[Provider, Struct] = {}
        if self.version >= (1, 1):
            features = vk.PhysicalDeviceFeatures2()
            providers = {flags.provider for flags in (*FLAGS.values(), *ALWAYS)} - {CORE, FLOAT_CONTROLS}
            self._query(api.vkGetPhysicalDeviceFeatures2, features, providers)
            self._query(api.vkGetPhysicalDeviceProperties2, vk.PhysicalDeviceProperties2(), _PROPERTIES)
            self._structs[CORE] = features.features

    def __repr__(self) -> str:
        return f"{self.index}: {self.name} ({self.kind})"

    def _query(self, function: Any, head: Struct, providers: Iterable[Provider]) -> None:
        structs = {each: each.struct() for each in providers if each.is_offered(self.version, self.extensions)}
        function(self.handle, chain(head, *structs.values()))
        self._structs |= structs

    def read(self, provider: Provider, member: str) -> Any:
        """A feature or property, or zero where the device does not have its structure."""
        return getattr(self._structs[provider], member) if provider in self._structs else 0

    @property
    def queue_family(self) -> int | None:
        # Drivers list their general queue first, and it is the one that they tune.
        return next(
            (i for i, family in enumerate(self.queue_families) if family.queueFlags & vk.QUEUE_COMPUTE_BIT), None
        )

    @property
    def memory(self) -> int:
        heaps = self.memory_properties.memoryHeaps[: self.memory_properties.memoryHeapCount]
        return int(max(heap.size for heap in heaps if heap.flags & vk.MEMORY_HEAP_DEVICE_LOCAL_BIT))

    @property
    def target(self) -> Target:
        """Everything that the device can do, less what PUMICE_DISABLE names."""
        return self.describe(frozenset(Feature) - disabled_features())

    def describe(self, allowed: frozenset[Feature]) -> Target:
        features = usable((self._features() - quirks.unreliable_features(self._identity())) & allowed)
        widths = self.subgroup_sizes(features)
        return Target(
            name=self.name,
            vulkan=self.version,
            features=features,
            limits=self._limits(),
            # Kernels are tuned at 32, which nearly every GPU can run.
            subgroup_size=min(widths, key=lambda width: abs(width - 32), default=None),
            matrix_shapes=self._matrix_shapes() if Feature.MATRIX in features else (),
            cores=self._cores(),
            vendor_id=self.properties.vendorID,
            driver=self._driver(),
            software=self.kind == "software",
        )

    def subgroup_sizes(self, features: frozenset[Feature]) -> tuple[int, ...]:
        """The widths that a kernel can count on: those that can be pinned, or else the only one."""
        low, high = self.read(_WIDTHS, "minSubgroupSize"), self.read(_WIDTHS, "maxSubgroupSize")
        if Feature.SUBGROUP_PINNING in features or 0 < low == high:
            return tuple(1 << shift for shift in range(8) if low <= 1 << shift <= high)
        if low or quirks.subgroup_size_varies(self._identity()):
            return ()
        return (self.read(_SUBGROUPS, "subgroupSize"),)

    def _features(self) -> set[Feature]:
        present = {feature: all(self.read(f.provider, name) for name in f.needed) for feature, f in FLAGS.items()}
        compute = vk.SHADER_STAGE_COMPUTE_BIT
        present[Feature.FLOAT_CONTROLS] = self.read(FLOAT_CONTROLS, "shaderSignedZeroInfNanPreserveFloat32")
        present[Feature.SUBGROUP_PINNING] &= bool(self.read(_WIDTHS, "requiredSubgroupSizeStages") & compute)
        present[Feature.SUBGROUP_OPS] = (
            self.read(_SUBGROUPS, "supportedStages") & compute
            and self.read(_SUBGROUPS, "supportedOperations") & _SUBGROUP_OPERATIONS == _SUBGROUP_OPERATIONS
        )
        return {feature for feature, has in present.items() if has}

    def _identity(self) -> quirks.Identity:
        return quirks.Identity(
            vendor=self.properties.vendorID,
            driver=self.read(_DRIVER, "driverID"),
            narrowest_subgroup=self.read(_WIDTHS, "minSubgroupSize"),
            fast_mixed_dot=bool(self.read(_DOT, "integerDotProduct4x8BitPackedMixedSignednessAccelerated")),
        )

    def _limits(self) -> Limits:
        limits = self.properties.limits
        largest = self.read(_MAINTENANCE3, "maxMemoryAllocationSize") or Limits.allocation
        allocation = min(largest, self.read(_MAINTENANCE4, "maxBufferSize") or largest, self.memory)
        return Limits(
            bindings=min(limits.maxPerStageDescriptorStorageBuffers, limits.maxPerStageResources, _MOST_BINDINGS),
            buffer_range=min(limits.maxStorageBufferRange, allocation) // 256 * 256,
            allocation=allocation // 256 * 256,
            offset_alignment=max(limits.minStorageBufferOffsetAlignment, 16),
            push_constant_bytes=limits.maxPushConstantsSize,
            groups=min(limits.maxComputeWorkGroupCount),
            invocations=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
            shared_bytes=limits.maxComputeSharedMemorySize,
            image_extent=limits.maxImageDimension2D,
        )

    def _matrix_shapes(self) -> tuple[MatrixShape, ...]:
        function = self.instance.api.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR
        shapes = (
            MatrixShape(each.MSize, each.NSize, each.KSize, _COMPONENTS[each.AType], _COMPONENTS[each.CType])
            for each in listed(function, vk.CooperativeMatrixPropertiesKHR, self.handle)
            if each.scope == vk.SCOPE_SUBGROUP_KHR and not each.saturatingAccumulation
            if each.AType == each.BType and each.AType in _COMPONENTS
            if each.CType == each.ResultType and each.CType in _COMPONENTS
        )
        return tuple(dict.fromkeys(shapes))

    def _cores(self) -> int:
        if self.kind == "software":
            return os.cpu_count() or 1
        stated: int = max(self.read(provider, member) for provider, member in _CORES.items())
        return stated or (32 if self.kind == "discrete" else Target.cores)

    def _driver(self) -> str:
        if _DRIVER not in self._structs:
            return f"driver {self.properties.driverVersion:#x}"
        text: bytes = self.read(_DRIVER, "driverName") + b" " + self.read(_DRIVER, "driverInfo")
        return text.decode(errors="replace").strip()
