"""Counts the threads in a subgroup, since a driver that cannot pin a width may not keep to the one it states."""

import numpy as np

from pumice.assembly.kernels import compile_kernels
from pumice.ir.graph import Tensor
from pumice.kernels.codegen.teams import has_shuffles
from pumice.kernels.launch import Binding, Launch
from pumice.plan.dtypes import DType
from pumice.plan.model import Blob, Dispatch, Space, Window
from pumice.runtime.timing import Scratch
from pumice.vulkan import Device

_THREADS = 128
_SOURCE = f"""
[[vk::binding(0)]] RWStructuredBuffer<uint> widths;
[shader("compute")] [numthreads({_THREADS}, 1, 1)]
void main(uint3 local: SV_GroupThreadID) {{ widths[local.x] = WaveActiveSum(1u); }}
"""


def width_fault(device: Device) -> str:
    """Empty if kernels count on no width, or get the one that they count on."""
    target = device.target
    if not has_shuffles(target):
        return ""
    blobs: dict[str, Blob] = {}
    binding = Binding(Tensor("widths", (_THREADS,), DType.U32), writes=True)
    launch = Launch("widths", _SOURCE, (binding,), (), (1, 1, 1), _THREADS, target.subgroup_size)
    with Scratch(device, {(Space.ARENA, 0): 4 * _THREADS}) as scratch:
        scratch.load(compile_kernels([launch], target, blobs), blobs)
        scratch.run([Dispatch(0, (Window(Space.ARENA, 0, 0, 4 * _THREADS, writes=True),), (), (1, 1, 1), False)], {})
        found = sorted(set(scratch.read((Space.ARENA, 0)).view(np.uint32).tolist()))
    wrong = f"subgroups have {' or '.join(map(str, found))} threads, where kernels count on {target.subgroup_size}"
    return "" if found == [target.subgroup_size] else wrong
