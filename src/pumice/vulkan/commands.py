"""Recording command buffers."""

import collections
import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from pumice.errors import DeviceError
from pumice.vulkan import bindings as vk
from pumice.vulkan.device import Device, Resource
from pumice.vulkan.ffi import array, chain
from pumice.vulkan.images import EVERYTHING, Image
from pumice.vulkan.memory import Range
from pumice.vulkan.pipelines import Pipeline


class Access(NamedTuple):
    """One side of a barrier."""

    stages: int
    reads: int
    writes: int


COMPUTE = Access(vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.ACCESS_SHADER_READ_BIT, vk.ACCESS_SHADER_WRITE_BIT)
TRANSFER = Access(vk.PIPELINE_STAGE_TRANSFER_BIT, vk.ACCESS_TRANSFER_READ_BIT, vk.ACCESS_TRANSFER_WRITE_BIT)
HOST = Access(vk.PIPELINE_STAGE_HOST_BIT, vk.ACCESS_HOST_READ_BIT, 0)
_INDIRECT = Access(vk.PIPELINE_STAGE_DRAW_INDIRECT_BIT, vk.ACCESS_INDIRECT_COMMAND_READ_BIT, 0)


def either(*accesses: Access) -> Access:
    stages = reads = writes = 0
    for access in accesses:
        stages, reads, writes = stages | access.stages, reads | access.reads, writes | access.writes
    return Access(stages, reads, writes)


class Launch(NamedTuple):
    """A dispatch with everything decided."""

    pipeline: Pipeline
    ranges: Sequence[Range | Image]
    constants: bytes
    groups: Sequence[int] | Range  # A range holds the three counts on the device.
    barrier: bool
    work: int = 0
    base: Sequence[int] = ()  # The first workgroup, if this is a part of a larger grid.


def kernel_access(launches: Sequence[Launch]) -> Access:
    """Reading counts from the device is a stage of its own, which barriers wait for only where it is used."""
    return either(COMPUTE, _INDIRECT) if any(isinstance(launch.groups, Range) for launch in launches) else COMPUTE


def _writes(descriptors: int, launch: Launch) -> Iterator[vk.WriteDescriptorSet]:
    """One for each run of bindings of a kind: a write that is longer than its binding goes on into the next."""
    first = 0
    for kind, run in itertools.groupby(launch.pipeline.descriptors):
        count = len(list(run))
        bound = launch.ranges[first : first + count]
        write = vk.WriteDescriptorSet(dstSet=descriptors, dstBinding=first, descriptorCount=count, descriptorType=kind)
        buffers = [vk.DescriptorBufferInfo(x.buffer.handle, x.offset, x.size) for x in bound if isinstance(x, Range)]
        images = [vk.DescriptorImageInfo(0, x.handle, vk.IMAGE_LAYOUT_GENERAL) for x in bound if isinstance(x, Image)]
        assert len(buffers if kind == vk.DESCRIPTOR_TYPE_STORAGE_BUFFER else images) == count
        if buffers:
            write.pBufferInfo = array(vk.DescriptorBufferInfo, buffers)
        else:
            write.pImageInfo = array(vk.DescriptorImageInfo, images)
        yield write
        first += count


class CommandPool(Resource):
    """Holds command buffers and all that they refer to. One thread records into it at a time."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        info = vk.CommandPoolCreateInfo(
            flags=vk.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, queueFamilyIndex=device.adapter.queue_family
        )
        api = device.api
        self.handle = device.create(
            self, "command pool", api.vkCreateCommandPool, api.vkDestroyCommandPool, chain(info)
        )
        self._referenced: list[Sequence[Launch]] = []

    def descriptor_sets(self, launches: Sequence[Launch]) -> Sequence[int]:
        """A set for each launch, made and filled in one call each."""
        device, api, count = self.device, self.device.api, len(launches)
        self._referenced.append(launches)
        kinds = collections.Counter(kind for launch in launches for kind in launch.pipeline.descriptors)
        kinds[vk.DESCRIPTOR_TYPE_STORAGE_BUFFER] += 1  # A pool cannot be empty.
        sizes = array(vk.DescriptorPoolSize, [vk.DescriptorPoolSize(*size) for size in kinds.items()])
        pool_info = vk.DescriptorPoolCreateInfo(maxSets=count, poolSizeCount=len(sizes), pPoolSizes=sizes)
        pool = device.create(
            self, "descriptor pool", api.vkCreateDescriptorPool, api.vkDestroyDescriptorPool, chain(pool_info)
        )
        layouts = array(ctypes.c_uint64, [launch.pipeline.set_layout for launch in launches])
        info = vk.DescriptorSetAllocateInfo(descriptorPool=pool, descriptorSetCount=count, pSetLayouts=layouts)
        sets = (ctypes.c_uint64 * count)()
        device.check(api.vkAllocateDescriptorSets(device.handle, chain(info), sets), "allocate descriptors")

        writes = [write for handle, launch in zip(sets, launches, strict=True) for write in _writes(handle, launch)]
        api.vkUpdateDescriptorSets(device.handle, len(writes), array(vk.WriteDescriptorSet, writes), 0, None)
        return list(sets)


class Timestamps(Resource):
    def __init__(self, device: Device, count: int) -> None:
        super().__init__(device)
        adapter, api = device.adapter, device.api
        bits = adapter.queue_families[adapter.queue_family or 0].timestampValidBits
        if not bits:
            raise DeviceError(f"{device.name} has no timestamps, so kernels cannot be timed on it. Time whole calls.")
        self.count = count
        self._wrap = 1 << bits
        self._tick = (adapter.properties.limits.timestampPeriod or 1.0) * 1e-9  # Some Mali drivers state zero.
        info = vk.QueryPoolCreateInfo(queryType=vk.QUERY_TYPE_TIMESTAMP, queryCount=count)
        self.handle = device.create(self, "query pool", api.vkCreateQueryPool, api.vkDestroyQueryPool, chain(info))

    def intervals(self) -> list[float]:
        """The seconds from each timestamp to the next."""
        ticks = (ctypes.c_uint64 * self.count)()
        flags = vk.QUERY_RESULT_64_BIT | vk.QUERY_RESULT_WAIT_BIT
        result = self.device.api.vkGetQueryPoolResults(
            self.device.handle, self.handle, 0, self.count, ctypes.sizeof(ticks), ticks, 8, flags
        )
        self.device.check(result, "read timestamps")
        return [(ticks[i + 1] - ticks[i]) % self._wrap * self._tick for i in range(self.count - 1)]


class CommandBuffer:
    """Records inside a `with` block, which replaces what it held before. A `Stream` runs it."""

    def __init__(self, pool: CommandPool, *, overlapping: bool = False) -> None:
        """An `overlapping` one may be submitted again before it has ended, which makes each dispatch slower."""
        self._pool = pool
        self._begin = vk.CommandBufferBeginInfo(flags=vk.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT * overlapping)
        self._api = pool.device.api
        self.handle = ctypes.c_void_p()
        info = vk.CommandBufferAllocateInfo(commandPool=pool.handle, commandBufferCount=1)
        result = self._api.vkAllocateCommandBuffers(pool.device.handle, chain(info), ctypes.byref(self.handle))
        pool.device.check(result, "allocate a command buffer")
        self.submission = chain(vk.SubmitInfo(commandBufferCount=1, pCommandBuffers=ctypes.pointer(self.handle)))

    def __enter__(self) -> "CommandBuffer":
        # Beginning resets it too, but not if an interrupt left it half recorded.
        self._api.vkResetCommandBuffer(self.handle, 0)
        self._pool.device.check(self._api.vkBeginCommandBuffer(self.handle, chain(self._begin)), "record commands")
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.device.check(self._api.vkEndCommandBuffer(self.handle), "record commands")

    def barrier(self, before: Access, after: Access) -> None:
        memory = vk.MemoryBarrier(srcAccessMask=before.writes, dstAccessMask=after.reads | after.writes)
        self._api.vkCmdPipelineBarrier(self.handle, before.stages, after.stages, 0, 1, chain(memory), 0, None, 0, None)

    def copy(self, source: Range, destination: Range) -> None:
        if source.size:
            region = ctypes.byref(vk.BufferCopy(source.offset, destination.offset, source.size))
            self._api.vkCmdCopyBuffer(self.handle, source.buffer.handle, destination.buffer.handle, 1, region)

    def fill(self, destination: Range, word: int) -> None:
        self._api.vkCmdFillBuffer(self.handle, destination.buffer.handle, destination.offset, destination.size, word)

    def initialise(self, images: Sequence[Image]) -> None:
        """Put new images in the general layout, where they stay."""
        access = either(COMPUTE, TRANSFER)
        barriers = [
            vk.ImageMemoryBarrier(
                dstAccessMask=access.reads | access.writes,
                newLayout=vk.IMAGE_LAYOUT_GENERAL,
                srcQueueFamilyIndex=vk.QUEUE_FAMILY_IGNORED,
                dstQueueFamilyIndex=vk.QUEUE_FAMILY_IGNORED,
                image=image.image,
                subresourceRange=EVERYTHING,
            )
            for image in images
        ]
        start, changes = vk.PIPELINE_STAGE_TOP_OF_PIPE_BIT, array(vk.ImageMemoryBarrier, barriers)
        self._api.vkCmdPipelineBarrier(self.handle, start, access.stages, 0, 0, None, 0, None, len(changes), changes)

    def copy_rows(self, source: Range, image: Image, first_row: int) -> None:
        region = vk.BufferImageCopy(
            bufferOffset=source.offset,
            imageSubresource=vk.ImageSubresourceLayers(vk.IMAGE_ASPECT_COLOR_BIT, 0, 0, 1),
            imageOffset=vk.Offset3D(0, first_row, 0),
            imageExtent=vk.Extent3D(image.width, source.size // (image.width * image.texel), 1),
        )
        layout, regions = vk.IMAGE_LAYOUT_GENERAL, ctypes.byref(region)
        self._api.vkCmdCopyBufferToImage(self.handle, source.buffer.handle, image.image, layout, 1, regions)

    def launch(
        self, launches: Sequence[Launch], access: Access, after_each: Callable[[Self], None] | None = None
    ) -> None:
        """Record dispatches."""
        if not launches:
            return
        api, handle, bound = self._api, self.handle, None
        for launch, descriptors in zip(launches, self._pool.descriptor_sets(launches), strict=True):
            pipeline, _, constants, groups, barrier, _, base = launch
            if barrier:
                self.barrier(access, access)
            if pipeline is not bound:
                api.vkCmdBindPipeline(handle, vk.PIPELINE_BIND_POINT_COMPUTE, pipeline.handle)
                bound = pipeline
            sets = ctypes.byref(ctypes.c_uint64(descriptors))
            api.vkCmdBindDescriptorSets(handle, vk.PIPELINE_BIND_POINT_COMPUTE, pipeline.layout, 0, 1, sets, 0, None)
            if constants:
                api.vkCmdPushConstants(
                    handle, pipeline.layout, vk.SHADER_STAGE_COMPUTE_BIT, 0, len(constants), constants
                )
            if isinstance(groups, Range):
                api.vkCmdDispatchIndirect(handle, groups.buffer.handle, groups.offset)
            elif any(base):
                api.vkCmdDispatchBase(handle, *base, *groups)
            else:
                api.vkCmdDispatch(handle, *groups)
            if after_each:
                after_each(self)

    def signal(self, event: int) -> None:
        """Set an event once all earlier work has finished."""
        self._api.vkCmdSetEvent(self.handle, event, vk.PIPELINE_STAGE_ALL_COMMANDS_BIT)

    def timestamp(self, timestamps: Timestamps, index: int) -> None:
        """Note when all earlier work has finished. Number 0 must come first: it clears the others."""
        if index == 0:
            self._api.vkCmdResetQueryPool(self.handle, timestamps.handle, 0, timestamps.count)
        self._api.vkCmdWriteTimestamp(self.handle, vk.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, timestamps.handle, index)
