"""Images that hold tensors: rows of `IMAGE_WIDTH` texels of unsigned integers, always in the general layout."""

import ctypes
import itertools
from collections.abc import Sequence

from pumice.errors import DeviceError
from pumice.plan.model import image_shape
from pumice.vulkan import bindings as vk
from pumice.vulkan.device import Device, Resource
from pumice.vulkan.ffi import chain
from pumice.vulkan.memory import Memory, allocate

# Every device can sample and store these.
_FORMATS = {4: vk.FORMAT_R32_UINT, 8: vk.FORMAT_R16G16B16A16_UINT, 16: vk.FORMAT_R32G32B32A32_UINT}
_BLOCK_BYTES = 256 << 20

EVERYTHING = vk.ImageSubresourceRange(vk.IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1)


class Image(Resource):
    """Made by `create_images`, and usable once a stream has initialised it."""

    def __init__(self, device: Device, size: int, texel: int, writable: bool) -> None:
        super().__init__(device)
        self.size, self.texel = size, texel
        self.width, self.height = image_shape(size, texel)
        if self.height > device.target.limits.image_extent:
            raise DeviceError(f'{size:,} bytes do not fit an image on {device.name}. Compile with storage="buffer".')
        usage = vk.IMAGE_USAGE_STORAGE_BIT if writable else vk.IMAGE_USAGE_TRANSFER_DST_BIT
        info = vk.ImageCreateInfo(
            imageType=vk.IMAGE_TYPE_2D,
            format=_FORMATS[texel],
            extent=vk.Extent3D(self.width, self.height, 1),
            mipLevels=1,
            arrayLayers=1,
            samples=vk.SAMPLE_COUNT_1_BIT,
            usage=usage | vk.IMAGE_USAGE_SAMPLED_BIT,
        )
        self.image = device.create(self, "image", device.api.vkCreateImage, device.api.vkDestroyImage, chain(info))
        self.needs = vk.MemoryRequirements()
        device.api.vkGetImageMemoryRequirements(device.handle, self.image, ctypes.byref(self.needs))
        self.handle = 0  # Of its view.
        self._memory: list[Resource] = []

    def bind(self, owner: Resource, allocation: int, offset: int) -> None:
        device, api = self.device, self.device.api
        self._memory.append(owner)  # Shared with its neighbours, and freed when the last lets go.
        device.check(api.vkBindImageMemory(device.handle, self.image, allocation, offset), "bind memory")
        info = vk.ImageViewCreateInfo(
            image=self.image, viewType=vk.IMAGE_VIEW_TYPE_2D, format=_FORMATS[self.texel], subresourceRange=EVERYTHING
        )
        self.handle = device.create(self, "image view", api.vkCreateImageView, api.vkDestroyImageView, chain(info))

    def close(self) -> None:
        super().close()
        self._memory.clear()


def create_images(device: Device, forms: Sequence[tuple[int, int]], *, writable: bool) -> list[Image]:
    """One for each size and texel size. They share allocations, of which a phone may allow only 4096."""
    images = [Image(device, size, texel, writable) for size, texel in forms]
    for bits, alike in itertools.groupby(sorted(images, key=_types), _types):
        waiting = list(alike)[::-1]
        while waiting:
            placed: list[tuple[Image, int]] = []
            end = 0
            while waiting and (not placed or end + waiting[-1].needs.size <= _BLOCK_BYTES):
                needs = waiting[-1].needs
                offset = -(-end // needs.alignment) * needs.alignment
                placed.append((waiting.pop(), offset))
                end = offset + needs.size
            owner = Resource(device)
            allocation, _ = allocate(owner, vk.MemoryRequirements(end, 1, bits), Memory.DEVICE)
            for image, offset in placed:
                image.bind(owner, allocation, offset)
    return images


def _types(image: Image) -> int:
    return int(image.needs.memoryTypeBits)
