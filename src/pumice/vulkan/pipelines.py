"""Compute pipelines. A GPU driver takes up to a quarter of a second for one, so they are shared, built in threads,
and saved between processes."""

import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pumice.plan.model import Blob, Kernel
from pumice.plan.target import Feature
from pumice.vulkan import bindings as vk
from pumice.vulkan.device import Device, Resource
from pumice.vulkan.ffi import array, chain
from pumice.vulkan.pipeline_cache import PipelineCache
from pumice.vulkan.statistics import Statistics, interpreted, offers_statistics, reported_counts


class Pipeline(Resource):
    def __init__(self, device: Device, kernel: Kernel, spirv: Blob, cache: int, *, counted: bool = False) -> None:
        """With `counted`, it keeps what the driver's compiler says of it, which takes a driver that offers that."""
        super().__init__(device)
        self._create_layouts(kernel)
        api = device.api
        words = np.frombuffer(spirv.tobytes(), np.uint32)  # A copy, since a file's bytes need not be aligned.
        code = vk.ShaderModuleCreateInfo(
            codeSize=words.nbytes, pCode=words.ctypes.data_as(ctypes.POINTER(ctypes.c_uint32))
        )
        scaffold = Resource(device)
        module = device.create(
            scaffold, "shader module", api.vkCreateShaderModule, api.vkDestroyShaderModule, chain(code)
        )
        stage = vk.PipelineShaderStageCreateInfo(stage=vk.SHADER_STAGE_COMPUTE_BIT, module=module, pName=b"main")
        width = vk.PipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=kernel.subgroup_size or 0)
        if kernel.subgroup_size and device.target.has(Feature.SUBGROUP_PINNING):
            chain(stage, width)
            if kernel.invocations % kernel.subgroup_size == 0:
                stage.flags = vk.PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        info = vk.ComputePipelineCreateInfo(flags=vk.PIPELINE_CREATE_DISPATCH_BASE_BIT, stage=stage, layout=self.layout)
        if counted:
            info.flags |= vk.PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
        handle = ctypes.c_uint64()
        result = api.vkCreateComputePipelines(device.handle, cache, 1, chain(info), None, ctypes.byref(handle))
        scaffold.close()
        device.check(result, f"build the kernel {kernel.name}")
        self.handle = handle.value
        device.adopt(self, "pipeline", api.vkDestroyPipeline, self.handle)
        self.counts = reported_counts(device, self.handle) if counted else {}

    @property
    def statistics(self) -> Statistics | None:
        return interpreted(self.counts)

    def _create_layouts(self, kernel: Kernel) -> None:
        device, api = self.device, self.device.api
        images = dict.fromkeys(kernel.sampled_images, vk.DESCRIPTOR_TYPE_SAMPLED_IMAGE)
        images |= dict.fromkeys(kernel.storage_images, vk.DESCRIPTOR_TYPE_STORAGE_IMAGE)
        self.descriptors = [images.get(index, vk.DESCRIPTOR_TYPE_STORAGE_BUFFER) for index in range(kernel.bindings)]
        bindings = [
            vk.DescriptorSetLayoutBinding(index, kind, 1, vk.SHADER_STAGE_COMPUTE_BIT)
            for index, kind in enumerate(self.descriptors)
        ]
        set_info = vk.DescriptorSetLayoutCreateInfo(
            bindingCount=len(bindings), pBindings=array(vk.DescriptorSetLayoutBinding, bindings)
        )
        self.set_layout = device.create(
            self, "set layout", api.vkCreateDescriptorSetLayout, api.vkDestroyDescriptorSetLayout, chain(set_info)
        )
        info = vk.PipelineLayoutCreateInfo(
            setLayoutCount=1,
            pSetLayouts=array(ctypes.c_uint64, [self.set_layout]),
            pushConstantRangeCount=min(kernel.constants, 1),
            pPushConstantRanges=ctypes.pointer(
                vk.PushConstantRange(vk.SHADER_STAGE_COMPUTE_BIT, 0, 4 * kernel.constants)
            ),
        )
        self.layout = device.create(
            self, "pipeline layout", api.vkCreatePipelineLayout, api.vkDestroyPipelineLayout, chain(info)
        )


_built: weakref.WeakValueDictionary[tuple[Device, Kernel, bytes], Pipeline] = weakref.WeakValueDictionary()


def build_pipelines(
    device: Device, kernels: Sequence[Kernel], blobs: Mapping[str, Blob], *, save: bool = True, counted: bool = False
) -> list[Pipeline]:
    """A pipeline for each kernel. With `save`, the driver's work is kept on disk for this set of kernels.

    With `counted` they have `statistics`, if the driver gives any.
    """
    counted = counted and offers_statistics(device)
    keys = [(device, kernel, blobs[kernel.spirv].tobytes()) for kernel in kernels]
    pipelines = {key: pipeline for key in keys if (pipeline := _built.get(key)) and (pipeline.counts or not counted)}
    if missing := [key for key in dict.fromkeys(keys) if key not in pipelines]:
        cache = PipelineCache(device, [kernel.spirv for _, kernel, _ in missing] if save else None)
        with ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1, 16), "pumice-pipelines") as threads:
            built = threads.map(
                lambda key: Pipeline(device, key[1], blobs[key[1].spirv], cache.handle, counted=counted), missing
            )
            pipelines.update(zip(missing, built, strict=True))
        cache.save()
        cache.close()
        _built.update(pipelines)
    return [pipelines[key] for key in keys]


def kernel_statistics(device: Device, kernels: Sequence[Kernel], blobs: Mapping[str, Blob]) -> dict[Kernel, Statistics]:
    """Empty if the driver gives none. It may have to build the kernels again."""
    pipelines = build_pipelines(device, kernels, blobs, save=False, counted=True)
    return {kernel: x.statistics for kernel, x in zip(kernels, pipelines, strict=True) if x.statistics}
