import dataclasses

import numpy as np
import pytest

from pumice.errors import DeviceError
from pumice.plan.dtypes import DType
from pumice.plan.model import Block, Bundle
from pumice.plan.needs import best_plan
from pumice.plan.target import Feature, Limits, MatrixShape, Target
from pumice.runtime import Program
from pumice.vulkan import open_device
from tests.runtime import plans

SHAPE = MatrixShape(8, 8, 8, DType.F16, DType.F32)
DEVICE = Target(
    "phone", features=frozenset({Feature.INT16, Feature.MATRIX}), limits=Limits(subgroups=8), matrix_shapes=(SHAPE,)
)


def plan(kernel=None, weights=(), **target):
    original = plans.bundle(plans.twice_plus()).plans[0]
    kernels = (dataclasses.replace(original.kernels[0], **(kernel or {})),)
    return dataclasses.replace(original, target=Target(**{"name": "other", **target}), kernels=kernels, weights=weights)


@pytest.mark.parametrize(
    ("changes", "lack"),
    [
        ({"kernel": {"features": frozenset({Feature.INT64, Feature.INT16})}}, "lacks shaderInt64. "),
        ({"vulkan": (1, 3)}, r"Vulkan 1.3 \(it has 1.1\)"),
        ({"kernel": {"subgroup_size": 32}}, "subgroups of 32 threads"),
        ({"kernel": {"bindings": 5}}, r"5 buffers in a kernel \(it has 4\)"),
        ({"kernel": {"invocations": 256}}, "256 threads"),
        ({"kernel": {"invocations": 128, "subgroup_size": 8}}, r"16 subgroups in a workgroup \(it has 8\)"),
        ({"kernel": {"shared_bytes": 20_000}}, "20,000 bytes of shared memory"),
        ({"kernel": {"constants": 33}}, "132 bytes of push constants"),
        ({"weights": (Block(1 << 31, ()),)}, "bytes in a buffer"),
        ({"limits": Limits(offset_alignment=16)}, "multiples of 16 bytes"),
        (
            {"kernel": {"features": frozenset({Feature.MATRIX})}, "matrix_shapes": (dataclasses.replace(SHAPE, m=16),)},
            "16x8x8 matrices of float16",
        ),
    ],
)
def test_what_is_missing_is_listed(changes, lack):
    with pytest.raises(
        DeviceError, match=f"phone cannot run this program. For 'other' it .*{lack.removeprefix('lacks')}"
    ):
        best_plan([plan(**changes)], DEVICE, [8])


def test_the_best_plan_that_runs_is_chosen():
    plain, richer = plan(), plan(features=frozenset({Feature.INT16}))
    too_rich, own = plan(features=frozenset(Feature), vulkan=(1, 3)), plan(name="phone")
    assert best_plan([plain, too_rich, richer], DEVICE, []) is richer
    assert best_plan([richer, own], DEVICE, []) is own


def test_a_plan_needs_only_what_its_kernels_use():
    uses = {"features": frozenset({Feature.MATRIX}), "matrix_shapes": (SHAPE,), "vulkan": (1, 1)}
    rich = plan(
        uses, vulkan=(1, 3), features=frozenset(Feature), matrix_shapes=(dataclasses.replace(SHAPE, m=16), SHAPE)
    )
    assert best_plan([rich], DEVICE, []) is rich


def test_a_target_that_was_tried_is_not_advised():
    for name, advised in (("other", True), ("android", False)):
        with pytest.raises(DeviceError) as error:
            best_plan([plan({"bindings": 5}, name=name)], DEVICE, [])
        assert ("targets=" in str(error.value)) == advised


def test_a_lazy_program_reports_and_saves_where_it_cannot_run(tmp_path):
    original = plans.bundle(plans.twice_plus())
    foreign = plans.with_plan(original, target=Target("elsewhere", limits=Limits(offset_alignment=4)))
    x = np.ones(2, np.float32)
    for program in (Program(foreign, lazy=True), Program(original, "no such device", lazy=True)):
        assert program.report().dispatches == 2
        program.save(tmp_path / "m.pumice")
        with pytest.raises(DeviceError):
            program(x, x)
    assert Program(original, lazy=True)(x, x).tolist() == [3, 3]


def test_a_program_takes_the_plan_that_its_device_can_run():
    plain = plan()
    rich = plan({"features": frozenset({Feature.INT64})}, features=frozenset({Feature.INT64}))
    bundle = Bundle((plain, rich), plans.bundle().blobs)
    assert Program(bundle, open_device(only=plain.target)).plan is plain
    assert Program(bundle, open_device(only=rich.target)).plan is rich
