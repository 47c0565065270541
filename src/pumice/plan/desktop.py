"""The targets that "desktop" stands for. Each has only what all the drivers that it is meant for offer.

Matrix units have no shape in common, so each kind has a target. Weights do not depend on the target, and are stored
once.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from pumice.plan.dtypes import DType
from pumice.plan.families import AMD, APPLE, FAMILIES, INTEL, NVIDIA
from pumice.plan.model import Plan
from pumice.plan.needs import needed_features
from pumice.plan.target import Feature, Limits, MatrixShape, Target

_MESA = 0x10005  # Its driver for Apple's GPUs gives this as the vendor.
_NARROW = frozenset({Feature.FLOAT_CONTROLS, Feature.INT8, Feature.INT16, Feature.STORAGE8, Feature.STORAGE16})
# AMD's driver for Windows and Apple's GPUs have no more shared memory than this, and Metal has 31 bindings.
_LIMITS = Limits(bindings=24, buffer_range=1 << 30, invocations=1024, shared_bytes=32 << 10, image_extent=16384)
_SOFTWARE_LIMITS = Limits(bindings=16, invocations=256, shared_bytes=32 << 10)


def _plain(name: str, features: Iterable[Feature], limits: Limits, cores: int) -> Target:
    return FAMILIES["desktop"].budgeted(Target(name, features=frozenset(features), limits=limits, cores=cores))


def _with_matrices(
    family: str, vendor: int, cores: int, limits: Limits, shape: tuple[int, int, int], bytes_deep: int
) -> Target:
    halves = (MatrixShape(*shape, DType.F16, sums) for sums in (DType.F32, DType.F16))  # Attention takes both.
    shapes = *halves, MatrixShape(*shape[:2], bytes_deep, DType.I8, DType.I32)
    features, width = frozenset(Feature) - {Feature.MATRIX2, Feature.MATRIX_BFLOAT16}, FAMILIES[family].subgroup_size
    target = Target(f"desktop-{family}", (1, 3), features, limits, width, shapes, cores, vendors=(vendor,))
    return FAMILIES[family].budgeted(target)


# Cores are those of the larger GPUs, which lose more by too few workgroups than small ones do by too many.
_NVIDIA = _with_matrices("nvidia", NVIDIA, 80, replace(_LIMITS, shared_bytes=48 << 10), (16, 16, 16), 32)

DESKTOP = (
    _plain("desktop", _NARROW, replace(_LIMITS, invocations=256), 16),
    # Intel's GPUs can run this width, but then have few registers.
    replace(
        _plain("desktop-32", _NARROW | {Feature.INT64, Feature.SUBGROUP_OPS}, replace(_LIMITS, invocations=512), 32),
        subgroup_size=32,
        vendors=(AMD, APPLE, NVIDIA, _MESA),
    ),
    # Its kernels keep within a software driver's limit on loops. It is also the last resort of an old GPU.
    replace(_plain("desktop-software", {Feature.FLOAT_CONTROLS}, _SOFTWARE_LIMITS, 4), software=True),
    _NVIDIA,
    _with_matrices("rdna", AMD, 64, _LIMITS, (16, 16, 16), 16),
    _with_matrices("xe2", INTEL, 16, replace(_LIMITS, shared_bytes=48 << 10, subgroups=64), (8, 16, 16), 32),
    replace(
        _with_matrices("software", _MESA, 4, replace(_SOFTWARE_LIMITS, subgroups=32), (8, 8, 8), 8),
        name="desktop-software-matrix",
        subgroup_size=8,
        software=True,
    ),
)


def plans_for(targets: Iterable[Target], compile_for: Callable[[Target], Plan]) -> tuple[Plan, ...]:
    """A plan for each, less those for AMD's, Intel's and software's matrix units where they would go unused."""
    plans, any_use = [], True
    for target in targets:
        optional = target in DESKTOP and target.has(Feature.MATRIX) and target != _NVIDIA
        if any_use or not optional:
            plan = compile_for(target)
            multiplies = Feature.MATRIX in needed_features(plan)
            plans += [plan] if multiplies or not optional else []
            if target == _NVIDIA:  # It comes first, and so can spare compiling the others.
                any_use = multiplies or plan.precision == "fp16"
    return tuple(plans)
