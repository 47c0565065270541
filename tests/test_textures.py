"""storage="texture": the same kernels, with their tensors in images."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import pumice
from pumice.cli.main import main
from pumice.plan.presets import ANDROID
from pumice.vulkan import open_device
from tests.support import assert_matches, check

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float]


def dispatches(program):
    return [program.plan.kernels[dispatch.kernel] for dispatch in program.plan.methods[0].stages[0].dispatches]


def texels(program):
    return {image.texel for image in program.plan.methods[0].stages[0].images}


def convolutions():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 32, 1)]
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Conv2d(32, 8, 3), nn.Flatten(), nn.Linear(8 * 17 * 17, 10))


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2, enable_nested_tensor=False)


@pytest.mark.parametrize(("precision", "where"), [("fp32", "local"), ("fp16", "android")])
@pytest.mark.parametrize(("model", "shape"), [(convolutions, (1, 3, 40, 40)), (transformer, (1, 12, 32))])
def test_most_kernels_of_a_network_read_and_write_images(model, shape, precision, where):
    options = {"targets": [where], "device": open_device(only=ANDROID) if where == "android" else None}
    kernels = dispatches(check(model(), torch.randn(shape), storage="texture", precision=precision, **options))
    assert sum(bool(kernel.sampled_images and kernel.storage_images) for kernel in kernels) > len(kernels) / 2


def test_images_grow_with_dynamic_sizes_and_are_saved_shown_and_freed(tmp_path, capsys):
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8)).eval()
    inputs = [(torch.randn(rows, 8),) for rows in (5, 700, 2, 257)]
    shapes = ({0: Dim("rows", max=1000)},)
    program = check(model, *inputs[0], more_inputs=inputs[1:], storage="texture", dynamic_shapes=shapes)
    assert texels(program)
    program.save(tmp_path / "m.pumice")
    with pytest.raises(SystemExit, match="^0$"):
        main(["inspect", str(tmp_path / "m.pumice")])
    assert capsys.readouterr().out.count("in images") == 2
    pumice.load(tmp_path / "m.pumice").close()  # The device keeps a buffer for uploading.
    before = program.device.live_objects()
    with pumice.load(tmp_path / "m.pumice") as loaded:
        assert_matches(loaded(*inputs[1]), model(*inputs[1]).detach())
    after = program.device.live_objects()
    assert all(after[kind] <= before[kind] for kind in ("image", "image view", "allocation"))


class Table(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", table)

    def forward(self, index):
        return self.table[index]


@pytest.mark.parametrize("dtype", DTYPES)
def test_any_element_of_any_type_is_found_in_a_weight_image(dtype):
    table = torch.randint(-100, 100, (70_001,)).to(dtype)
    index = torch.cat([torch.arange(40), torch.randint(0, 70_001, (200,)), torch.tensor([70_000])])
    assert check(Table(table), index, storage="texture").plan.images


def test_activations_of_every_width_pass_through_images():
    seen = set()
    for dtype, columns in itertools.product([torch.uint8, torch.half, torch.float, torch.int64], [16, 7]):
        x = torch.randint(0, 5, (6, columns)).to(dtype)
        seen |= texels(check(lambda x: (x + 1).cumsum(0, dtype=x.dtype).flip(1).amax(0), x, storage="texture"))
        seen |= texels(check(lambda x: F.pad(x.amax(0), (1, 0)).sort().values, x, storage="texture"))
    assert len(seen) > 1


def test_a_kernel_binds_no_more_images_than_any_device_allows():
    class Many(nn.Module):
        def __init__(self):
            super().__init__()
            self.terms = nn.ParameterList(torch.randn(64) for _ in range(20))

        def forward(self, x):
            return sum(self.terms, x)

    assert (
        max(len(kernel.sampled_images) for kernel in dispatches(check(Many(), torch.ones(64), storage="texture"))) == 16
    )


def test_what_may_outgrow_an_image_stays_in_a_buffer():
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8))
    program = check(model, torch.randn(5, 8), storage="texture", dynamic_shapes=({0: Dim("rows")},))
    assert program.plan.images
    assert not texels(program)
