"""A physical device, and its description as a `Target`."""

import ctypes
from collections.abc import Iterable
from typing import Any

from pumice.plan.dtypes import DType
from pumice.plan.target import Feature, MatrixShape, Target
from pumice.vulkan import bindings as vk
from pumice.vulkan import quirks
from pumice.vulkan.description import Description
from pumice.vulkan.features import ALWAYS, CORE, FLAGS, FLOAT_CONTROLS, Provider, disabled_features
from pumice.vulkan.ffi import Struct, chain
from pumice.vulkan.instance import Instance
from pumice.vulkan.results import listed

_PROPERTIES = (
    Provider(vk.PhysicalDeviceSubgroupProperties, core=(1, 1)),
    Provider(vk.PhysicalDeviceMaintenance3Properties, core=(1, 1)),
    Provider(vk.PhysicalDeviceMaintenance4Properties, core=(1, 3)),
    Provider(vk.PhysicalDeviceDriverProperties, "VK_KHR_driver_properties", (1, 2)),
    Provider(vk.PhysicalDeviceSubgroupSizeControlProperties, "VK_EXT_subgroup_size_control", (1, 3)),
    Provider(vk.PhysicalDeviceShaderIntegerDotProductProperties, "VK_KHR_shader_integer_dot_product", (1, 3)),
    Provider(vk.PhysicalDeviceShaderSMBuiltinsPropertiesNV, "VK_NV_shader_sm_builtins"),
    Provider(vk.PhysicalDeviceShaderCoreProperties2AMD, "VK_AMD_shader_core_properties2"),
    Provider(vk.PhysicalDeviceShaderCoreBuiltinsPropertiesARM, "VK_ARM_shader_core_builtins"),
    FLOAT_CONTROLS,
)
_COMPONENTS = {
    vk.COMPONENT_TYPE_FLOAT16_KHR: DType.F16,
    vk.COMPONENT_TYPE_BFLOAT16_KHR: DType.BF16,
    vk.COMPONENT_TYPE_FLOAT32_KHR: DType.F32,
    vk.COMPONENT_TYPE_SINT8_KHR: DType.I8,
    vk.COMPONENT_TYPE_SINT32_KHR: DType.I32,
}


class Adapter(Description):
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
        facts = _members(self.properties) | {"heapSize": self.memory}
        super().__init__(facts, instance.version)
        extensions = listed(api.vkEnumerateDeviceExtensionProperties, vk.ExtensionProperties, handle, None)
        self.extensions = frozenset(extension.extensionName.decode() for extension in extensions)
        self.queue_families = listed(api.vkGetPhysicalDeviceQueueFamilyProperties, vk.QueueFamilyProperties, handle)
        if self.version >= (1, 1):
            providers = {flags.provider for flags in (*FLAGS.values(), *ALWAYS)} - {CORE, FLOAT_CONTROLS}
            facts |= self._query(api.vkGetPhysicalDeviceFeatures2, vk.PhysicalDeviceFeatures2(), providers)
            facts |= self._query(api.vkGetPhysicalDeviceProperties2, vk.PhysicalDeviceProperties2(), _PROPERTIES)

    def __repr__(self) -> str:
        return f"{self.index}: {self.name} ({self.kind})"

    def _query(self, function: Any, head: Struct, providers: Iterable[Provider]) -> dict[str, Any]:
        structs = [head, *(each.struct() for each in providers if each.is_offered(self.version, self.extensions))]
        function(self.handle, chain(*structs))
        return {name: value for struct in structs for name, value in _members(struct).items()}

    @property
    def queue_family(self) -> int | None:
        return quirks.best_queue_family(self.properties.vendorID, [family.queueFlags for family in self.queue_families])

    @property
    def memory(self) -> int:
        heaps = self.memory_properties.memoryHeaps[: self.memory_properties.memoryHeapCount]
        return int(max(heap.size for heap in heaps if heap.flags & vk.MEMORY_HEAP_DEVICE_LOCAL_BIT))

    def unused_memory(self) -> int | None:
        """What the driver would still grant this process of the largest heap, if it tells."""
        if "VK_EXT_memory_budget" not in self.extensions:
            return None
        head, budget = vk.PhysicalDeviceMemoryProperties2(), vk.PhysicalDeviceMemoryBudgetPropertiesEXT()
        self.instance.api.vkGetPhysicalDeviceMemoryProperties2(self.handle, chain(head, budget))
        heaps = enumerate(self.memory_properties.memoryHeaps)
        largest = next(n for n, x in heaps if x.flags & vk.MEMORY_HEAP_DEVICE_LOCAL_BIT and x.size == self.memory)
        return int(budget.heapBudget[largest] - budget.heapUsage[largest])

    @property
    def target(self) -> Target:
        """Everything that the device can do, less what PUMICE_DISABLE names."""
        return self.describe(frozenset(Feature) - disabled_features())

    def matrix_shapes(self) -> tuple[MatrixShape, ...]:
        function = self.instance.api.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR
        shapes = (
            MatrixShape(each.MSize, each.NSize, each.KSize, _COMPONENTS[each.AType], _COMPONENTS[each.CType])
            for each in listed(function, vk.CooperativeMatrixPropertiesKHR, self.handle)
            if each.scope == vk.SCOPE_SUBGROUP_KHR and not each.saturatingAccumulation
            if each.AType == each.BType and each.AType in _COMPONENTS
            if each.CType == each.ResultType and each.CType in _COMPONENTS
        )
        return tuple(dict.fromkeys(shapes))


def _members(struct: Struct) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, *_ in struct._fields_:
        value = getattr(struct, name)
        if isinstance(value, Struct):
            members |= _members(value)
        else:
            members[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return members
