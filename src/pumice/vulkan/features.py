"""Which Vulkan structures and extensions stand behind each `Feature`, and the switches that turn them off."""

import os
from collections.abc import Collection
from dataclasses import dataclass

from pumice.errors import DeviceError
from pumice.plan.target import Feature
from pumice.vulkan import bindings as vk
from pumice.vulkan.ffi import Struct

SWITCHES = {feature.name.lower(): feature for feature in Feature}
"""The names that PUMICE_DISABLE takes."""


@dataclass(frozen=True)
class Provider:
    """A structure of features or properties, and where it comes from."""

    struct: type[Struct]
    extension: str | None = None
    core: tuple[int, int] | None = None  # The version that took the extension in.

    def is_core(self, version: tuple[int, int]) -> bool:
        return self.core is not None and version >= self.core

    def is_offered(self, version: tuple[int, int], extensions: Collection[str]) -> bool:
        return self.is_core(version) or self.extension in extensions


@dataclass(frozen=True)
class Flags:
    """Members of one structure: those that a feature needs, and those enabled with it where the device has them."""

    provider: Provider
    needed: tuple[str, ...] = ()
    welcome: tuple[str, ...] = ()


CORE = Provider(vk.PhysicalDeviceFeatures, core=(1, 0))
_NARROW = Provider(vk.PhysicalDeviceShaderFloat16Int8Features, "VK_KHR_shader_float16_int8", (1, 2))
_STORAGE8 = Provider(vk.PhysicalDevice8BitStorageFeatures, "VK_KHR_8bit_storage", (1, 2))
_STORAGE16 = Provider(vk.PhysicalDevice16BitStorageFeatures, core=(1, 1))
_SUBGROUP_TYPES = Provider(
    vk.PhysicalDeviceShaderSubgroupExtendedTypesFeatures, "VK_KHR_shader_subgroup_extended_types", (1, 2)
)
_SIZE_CONTROL = Provider(vk.PhysicalDeviceSubgroupSizeControlFeatures, "VK_EXT_subgroup_size_control", (1, 3))
_MEMORY_MODEL = Provider(vk.PhysicalDeviceVulkanMemoryModelFeatures, "VK_KHR_vulkan_memory_model", (1, 2))
_DOT = Provider(vk.PhysicalDeviceShaderIntegerDotProductFeatures, "VK_KHR_shader_integer_dot_product", (1, 3))
_MATRIX = Provider(vk.PhysicalDeviceCooperativeMatrixFeaturesKHR, "VK_KHR_cooperative_matrix")
_MATRIX2 = Provider(vk.PhysicalDeviceCooperativeMatrix2FeaturesNV, "VK_NV_cooperative_matrix2")
_BFLOAT16 = Provider(vk.PhysicalDeviceShaderBfloat16FeaturesKHR, "VK_KHR_shader_bfloat16")
_MATRIX2_PARTS = (
    "WorkgroupScope",
    "FlexibleDimensions",
    "Reductions",
    "Conversions",
    "PerElementOperations",
    "TensorAddressing",
    "BlockLoads",
)
_ADDRESSES = Provider(vk.PhysicalDeviceBufferDeviceAddressFeatures, core=(1, 2))
_STATISTICS = Provider(
    vk.PhysicalDevicePipelineExecutablePropertiesFeaturesKHR, "VK_KHR_pipeline_executable_properties"
)
FLOAT_CONTROLS = Provider(vk.PhysicalDeviceFloatControlsProperties, "VK_KHR_shader_float_controls", (1, 2))

FLAGS = {
    Feature.INT8: Flags(_NARROW, ("shaderInt8",)),
    Feature.INT16: Flags(CORE, ("shaderInt16",)),
    Feature.INT64: Flags(CORE, ("shaderInt64",)),
    Feature.FLOAT16: Flags(_NARROW, ("shaderFloat16",)),
    Feature.FLOAT64: Flags(CORE, ("shaderFloat64",)),
    Feature.STORAGE8: Flags(_STORAGE8, ("storageBuffer8BitAccess",), ("uniformAndStorageBuffer8BitAccess",)),
    Feature.STORAGE16: Flags(_STORAGE16, ("storageBuffer16BitAccess",), ("uniformAndStorageBuffer16BitAccess",)),
    Feature.SUBGROUP_OPS: Flags(_SUBGROUP_TYPES, welcome=("shaderSubgroupExtendedTypes",)),
    Feature.SUBGROUP_PINNING: Flags(_SIZE_CONTROL, ("subgroupSizeControl", "computeFullSubgroups")),
    Feature.FLOAT_CONTROLS: Flags(FLOAT_CONTROLS),
    Feature.MEMORY_MODEL: Flags(_MEMORY_MODEL, ("vulkanMemoryModel",), ("vulkanMemoryModelDeviceScope",)),
    Feature.INTEGER_DOT: Flags(_DOT, ("shaderIntegerDotProduct",)),
    Feature.MATRIX: Flags(_MATRIX, ("cooperativeMatrix",)),
    Feature.MATRIX2: Flags(_MATRIX2, tuple(f"cooperativeMatrix{part}" for part in _MATRIX2_PARTS)),
    Feature.FLOAT64_CONTROLS: Flags(FLOAT_CONTROLS),
    Feature.MATRIX_BFLOAT16: Flags(_BFLOAT16, ("shaderBFloat16Type", "shaderBFloat16CooperativeMatrix")),
}

ALWAYS = (
    Flags(CORE, welcome=("shaderStorageImageExtendedFormats",)),
    # Tensor loads of NV matrix 2 go through buffer addresses.
    Flags(_ADDRESSES, welcome=("bufferDeviceAddress",)),
    # SPIR-V 1.6 may give a workgroup's size by constant.
    Flags(Provider(vk.PhysicalDeviceMaintenance4Features, core=(1, 3)), welcome=("maintenance4",)),
    Flags(_STATISTICS, welcome=("pipelineExecutableInfo",)),
)

_PREREQUISITES = {
    Feature.MATRIX: {Feature.MEMORY_MODEL, Feature.FLOAT16, Feature.STORAGE16},
    Feature.MATRIX2: {Feature.MATRIX},
    Feature.MATRIX_BFLOAT16: {Feature.MATRIX},
    Feature.FLOAT64_CONTROLS: {Feature.FLOAT_CONTROLS, Feature.FLOAT64},
}


def usable(features: Collection[Feature]) -> frozenset[Feature]:
    """Without those that rest on a missing one."""
    kept = set(features)
    for feature, prerequisites in _PREREQUISITES.items():
        if not prerequisites <= kept:
            kept.discard(feature)
    return frozenset(kept)


def disabled_features() -> frozenset[Feature]:
    words = os.environ.get("PUMICE_DISABLE", "").lower().replace(",", " ").split()
    for word in words:
        if word not in SWITCHES:
            raise DeviceError(f"PUMICE_DISABLE names {word!r}, which is not a feature. Use: {', '.join(SWITCHES)}.")
    return frozenset(SWITCHES[word] for word in words)
