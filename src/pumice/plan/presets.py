"""Targets that stand for many devices. Each has only what a Khronos profile guarantees."""

from pumice.plan.families import FAMILIES
from pumice.plan.target import Feature, Limits, Target

ANDROID = FAMILIES["phone"].budgeted(Target("android", features=frozenset({Feature.INT16})))
"""Android Baseline 2022. In what compute uses, its limits are the least that Vulkan 1.1 allows."""

ANDROID15 = FAMILIES["phone"].budgeted(
    Target(
        "android15",
        vulkan=(1, 3),
        features=frozenset(
            {
                Feature.INT8,
                Feature.INT16,
                Feature.FLOAT16,
                Feature.STORAGE8,
                Feature.STORAGE16,
                Feature.SUBGROUP_OPS,
                Feature.INTEGER_DOT,
            }
        ),
        limits=Limits(bindings=12),
    )
)
"""The minimums for chipsets that launch on Android 15. They do not fix the width of a subgroup."""

PRESETS = {target.name: target for target in (ANDROID, ANDROID15)}
