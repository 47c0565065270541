"""A device holds one copy of a weight, whatever uses it, and frees it with the last."""

import copy
import gc
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn

import pumice
from pumice.runtime import Program
from pumice.vulkan import open_device
from tests.support import assert_matches, check
from tests.targets import bare

WIDTH = 512
WEIGHT = 4 * WIDTH * WIDTH


class Block(nn.Module):
    """For several rows, the first three weights are one product's, and must lie end to end."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        return self.out(torch.cat((self.q(x), self.k(x).flip(1), self.v(x).flip(1))))


@pytest.fixture
def model():
    return nn.Sequential(Block(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).eval().requires_grad_(False)


@pytest.fixture
def held():
    """The device's live bytes, in weights. All else that these programs hold comes to less than half of one."""
    device = open_device()
    with check(nn.Linear(2, 2), randn(2)) as program:  # The device keeps what it first needs to move bytes.
        program.upload(randn(4)).numpy()
        pumice.runtime.courier.courier_of(device)._staging  # noqa: B018
    gc.collect()
    before = device.allocated_bytes

    def count():
        gc.collect()
        return round((device.allocated_bytes - before) / WEIGHT)

    return count


@pytest.mark.parametrize("rows", [(1, 4), (4, 1), (1, 1, 4)], ids=str)
def test_programs_of_one_model_share_its_weights(model, held, rows):
    inputs = [randn(count, WIDTH) for count in rows]
    programs = [check(model, x) for x in inputs]
    while programs:
        assert held() == 6
        for program, x in zip(programs, inputs, strict=True):
            assert_matches(program(x), model(x))
        inputs.pop(0), programs.pop(0).close()
    assert held() == 0


def test_so_do_methods(model, held):
    inputs = {"one": randn(1, WIDTH), "many": randn(4, WIDTH)}
    program = pumice.compile({name: torch.export.export(model, (x,)) for name, x in inputs.items()})
    assert held() == 6
    for name, x in inputs.items():
        assert_matches(program.method(name)(x), model(x))


def test_and_the_graphs_of_torch_compile(model, held):
    def twice(x):
        y = model(x)
        torch._dynamo.graph_break()
        return model(y[:2])

    compiled = torch.compile(twice, backend="pumice", dynamic=False)
    for x in (randn(1, WIDTH), randn(3, WIDTH)):
        assert_matches(compiled(x), twice(x))
    assert held() == 6
    model[1].weight.mul_(2)
    assert_matches(compiled(x), twice(x))
    assert held() <= 7
    torch.compiler.reset()


@pytest.mark.parametrize("options", [dict, lambda: {"storage": "texture"}, lambda: {"targets": bare()}])
def test_the_last_to_be_collected_frees_them(model, held, options):
    x = randn(4, WIDTH)
    first, second = (check(model, x, **options()) for _ in range(2))
    row = 16 * open_device().target.limits.image_extent
    assert 6 <= held() <= 6 + 4 * row / WEIGHT  # Images for activations have whole rows.
    del first
    assert_matches(second(x), model(x))
    del second
    assert held() == 0


def test_what_only_a_closed_program_used_is_freed(route, model, held):
    x = randn(1, WIDTH)
    whole, part = check(model, x), check(model[1], x)
    whole.close()
    assert held() == 1
    assert_matches(part(x), model[1](x))


def test_new_weights_change_one_program_and_take_only_their_own_room(model, held, tmp_path):
    x, tuned = randn(4, WIDTH), copy.deepcopy(model)
    changed, unchanged = check(model, x), check(model, x)
    for _ in range(3):
        changed.load_state_dict({"1.weight": tuned[1].weight.normal_(0, 0.05)}, strict=False)
        assert held() == 7
    assert_matches((changed(x), unchanged(x)), (tuned(x), model(x)))
    unchanged.close()
    assert held() == 6
    changed.save(tmp_path / "m.pumice")
    assert_matches((changed(x), pumice.load(tmp_path / "m.pumice")(x)), (tuned(x),) * 2)


def test_a_file_shares_only_the_bytes_that_it_really_has(model, held, tmp_path):
    x, path = randn(1, WIDTH), tmp_path / "m.pumice"
    check(model, x).save(path)
    data = path.read_bytes().replace(model[1].weight.numpy().tobytes(), bytes(WEIGHT))
    (forged := tmp_path / "f.pumice").write_bytes(data[:55] + b"%08x" % zlib.crc32(data[:55] + data[63:]) + data[63:])
    gc.collect()
    liar, *honest = pumice.load(forged), pumice.load(path), pumice.load(path), check(model, x)
    assert held() == 7
    assert_matches([program(x) for program in honest], [model(x)] * 3)
    model[1].weight.zero_()
    assert_matches(liar(x), model(x))


def test_threads_may_load_call_and_close_at_once(model, held):
    inputs = [randn(rows, WIDTH) for rows in (1, 4)]
    bundles = [pumice.compile(model, (x,), targets=["local"]).bundle for x in inputs]

    def use(number):
        x = inputs[number % 2]
        program = Program(bundles[number % 2])
        for _ in range(2):
            assert_matches(program(x), model(x))
        return program.close() if number < 8 else program

    with ThreadPoolExecutor(4) as threads:
        kept = list(filter(None, threads.map(use, range(12))))
    assert (len(kept), held()) == (4, 6)


def test_many_weights_take_few_allocations():
    device, model = open_device(), nn.Sequential(*(nn.Linear(72, 72, bias=False) for _ in range(40)))
    before = device.live_objects()["allocation"]
    with check(model, randn(1, 72)):
        assert device.live_objects()["allocation"] - before < 10
