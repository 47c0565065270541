"""Chooses which of a segment's tensors live in images, for storage="texture". The kernels stay as they are."""

from collections.abc import Mapping, Sequence

from pumice.ir.graph import Node, Role, Tensor
from pumice.ir.index_ranges import interval, typical
from pumice.passes.buffers.memory import padded_bytes
from pumice.plan.model import IMAGE_WIDTH, SAMPLED_IMAGES, STORAGE_IMAGES
from pumice.plan.target import Limits

_WIDEST_TEXEL, _NARROWEST_TEXEL = 16, 4


def choose_images(stores: Mapping[Node, Mapping[Tensor, int]], limits: Limits) -> dict[Tensor, int]:
    """The texel size of each whole tensor that can be an image, given each kernel's narrowest store to each tensor.

    No two threads may write one texel, so it is no wider than any store. What the host reads or writes, and what is
    updated in place or bound in parts, stays in a buffer.
    """
    texels: dict[Tensor, int] = {}
    excluded: set[Tensor] = set()
    for node, narrowest in stores.items():
        for tensor in node.reads + node.writes:
            whole = tensor.whole
            texels[whole] = min(texels.get(whole, _WIDEST_TEXEL), narrowest.get(tensor, _WIDEST_TEXEL))
            if tensor.start != 0 or tensor.numel != whole.numel:
                excluded.add(whole)
        excluded.update(x.whole for store in node.stores if store.base for x in (store.tensor, store.base))
        excluded.update({x.whole for x in node.reads} & {x.whole for x in node.writes})
    images = {x: texel for x, texel in texels.items() if x not in excluded and _fits(x, texel, limits)}
    for node in stores:
        _keep_largest(images, node.reads, SAMPLED_IMAGES)
        _keep_largest(images, node.writes, STORAGE_IMAGES)
    return images


def _fits(tensor: Tensor, texel: int, limits: Limits) -> bool:
    if tensor.role not in (Role.TEMPORARY, Role.CONSTANT) or texel < _NARROWEST_TEXEL:
        return False
    return limits.image_extent >= IMAGE_WIDTH and (
        interval(padded_bytes(tensor))[1] <= IMAGE_WIDTH * limits.image_extent * texel
    )


def _keep_largest(images: dict[Tensor, int], tensors: Sequence[Tensor], most: int) -> None:
    bound = sorted((x for x in dict.fromkeys(tensors) if x.whole in images), key=lambda x: -typical(padded_bytes(x)))
    for tensor in bound[most:]:
        images.pop(tensor.whole, None)
