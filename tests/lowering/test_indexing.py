import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import pumice
from pumice.plan.steps import largest_sizes, steps
from tests.support import assert_matches, check


def indices(extent, *shape, low=0):
    return torch.randint(low, extent, shape, generator=torch.Generator().manual_seed(extent + sum(shape)))


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return indices(9, *shape, low=-9).float()


@pytest.fixture(autouse=True)
def last_write_wins():
    """With several threads, eager PyTorch leaves it open which of two writes lands."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_look_ups():
    def run(x, i, j):
        advanced = x[i], x[:, i, j], x[i, :, j], x[None, ..., j.int()]
        k = j.abs()
        return (
            advanced,
            F.embedding(k, x[0]),
            x.index_select(2, k),
            x.gather(1, k.expand(2, 2, 3)),
            x.take(i),
            F.one_hot(k, 5),
        )

    check(run, torch.randn(5, 6, 7), indices(4, 2, 1, low=-4), indices(4, 3, low=-4))


def writes(x, i, source):
    grid = i[:, None].expand(-1, x.shape[1])
    return (
        x.index_copy(0, i, source),
        x.index_add(0, i, source),
        x.index_put((i - x.shape[0], i % 3), source[:, 0]),
        x.index_put((i, i % 3), source[:, 1], accumulate=True),
        x.scatter(0, (grid + torch.arange(x.shape[1])) % x.shape[0], source),
        x.scatter_reduce(0, grid[:, :2], source, "amax", include_self=False),
    )


@pytest.mark.parametrize(("extent", "count"), [(5, 1), (5, 12), (2000, 2100)])
def test_duplicate_indices(extent, count):
    check(writes, whole_numbers(extent, 3), indices(extent - 1, count), whole_numbers(count, 3))


def test_any_number_of_indices():
    def inputs(extent, count):
        return whole_numbers(extent, 3), indices(extent, count), whole_numbers(count, 3)

    count = Dim("count")
    check(
        lambda x, i, source: (x.index_copy(0, i, source), x.index_add(0, i, source)),
        *inputs(6, 9),
        dynamic_shapes=[{0: Dim("extent")}, {0: count}, {0: count}],
        more_inputs=[inputs(4, 1), inputs(4, 0), inputs(50, 3000)],
    )


def test_everything_sent_to_one_bin():
    """One thread cannot walk this many."""
    check(lambda x, i, source: x.index_add(0, i, source), torch.zeros(3), indices(1, 70_000) + 1, whole_numbers(70_000))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8], ids=str)
def test_every_way_to_reduce(dtype):
    def run(x, i, source):
        kinds = [("sum", False), ("prod", True), ("mean", True), ("mean", False), ("amin", True)]
        reduced = [x.scatter_reduce(1, i, source, name, include_self=own) for name, own in kinds]
        return reduced, x.scatter(1, i, 3), x.index_fill(1, i[0] - 2, 7), x.put(i, source[:2], accumulate=True)

    check(run, whole_numbers(3, 5).long().to(dtype), indices(4, 2, 6), whole_numbers(3, 6).long().to(dtype))


def test_masks():
    def run(x, mask, source):
        return (
            x.index_put((mask,), source[0]),
            x.index_put((mask,), source[:4], accumulate=True),
            x.index_put((mask[:, 0],), source[:3]),
            x.masked_scatter(mask[0], source),
            torch.nonzero_static(mask, size=6),
            source[:3].repeat_interleave(mask.sum(0), output_size=4),
        )

    check(run, torch.randn(2, 3), torch.tensor([[True, False, True], [False, True, True]]), torch.randn(9))


def test_segments_and_histograms():
    def run(table, i, offsets):
        bags = [F.embedding_bag(i, table, offsets, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")]
        weighted = F.embedding_bag(
            i, table, offsets, mode="sum", per_sample_weights=i.float(), include_last_offset=True
        )
        segments = [torch.segment_reduce(table, name, lengths=offsets.diff(), unsafe=True) for name in ("mean", "min")]
        return bags, weighted, segments, table.histc(7), table.histc(4, -1, 1), *table.histogram(5)

    check(run, torch.randn(9, 4), indices(5, 9), torch.tensor([0, 3, 3, 4, 9]))


def test_unpooling():
    pooled, where = F.max_pool2d(torch.randn(2, 3, 6, 8), 2, return_indices=True)
    check(lambda x, i: F.max_unpool2d(x, i, 2), pooled, where)


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x[i], -5),
        (lambda x, i: x.gather(0, i[None]), 2**32),
        (lambda x, i: x.index_copy(0, i, x[:2]), 4),
        (lambda x, i: x.index_add(0, i, x[:2]), 4),
        (lambda x, i: F.embedding_bag(torch.arange(3), x, i), 77),
    ],
    ids=["embedding", "index", "gather", "index_copy", "index_add", "offsets"],
)
def test_an_index_out_of_range_fails_only_that_call(function, bad):
    x, good = torch.randn(4, 3), torch.tensor([0, 2])
    program = check(function, x, good)
    with pytest.raises(pumice.InputError, match=str(bad) if abs(bad) < 2**31 else "out of range"):
        program(x, torch.tensor([0, bad]))
    assert_matches(program(x, good), function(x, good))


class Cache(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("cache", torch.randn(2, 3, 4096, 8))

    def forward(self, new, start):
        self.update(self.cache, new, start + torch.arange(new.shape[2]))
        return self.cache[:, :, :16] * 2


def assign(cache, new, positions):
    cache[:, :, positions] = new


def assign_to_a_layer(cache, new, positions):
    cache[1, :, positions] = new[1]


def assign_to_a_slice(cache, new, _positions):
    cache[:1, :, 3 : 3 + new.shape[2]] = new[:1]


def copy_in(cache, new, positions):
    cache.index_copy_(2, positions, new)


@pytest.mark.parametrize("update", [copy_in, assign, assign_to_a_layer, assign_to_a_slice])
def test_a_cache_is_updated_in_place(update):
    def step(length, start):
        return torch.randn(2, 3, length, 8), torch.tensor(start)

    shapes = {2: Dim("n", max=1024)}, None
    program = check(Cache(update), *step(4, 0), dynamic_shapes=shapes, more_inputs=[step(1, 4), step(3, 9)])
    method = program.method().runner.method
    (segment,) = method.stages
    launched = steps(segment.dispatches, dict.fromkeys(largest_sizes(method), 2))
    assert sum(math.prod(x.groups) for x in launched) < 40  # One pass over one layer of the cache takes about 200.


class CacheAtANumber(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.randn(3, 32, 8))
        self.table = nn.Parameter(torch.randn(32, 8))

    def forward(self, new, position):
        start, length = position.item(), new.shape[1]
        torch._check(start >= 0)
        torch._check(start + length <= 32)
        self.cache.narrow(1, start, length).copy_(new * self.table.narrow(0, start, length))
        return self.cache * 2, torch.arange(start, start + length)


def test_a_number_that_only_says_where_stays_on_the_device():
    def step(start):
        return torch.randn(3, 4, 8), torch.tensor([start])

    program = check(CacheAtANumber(), *step(2), more_inputs=[step(28), step(0)])
    with pytest.raises(pumice.InputError):
        program(*step(29))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="PyTorch 2.11 cannot export it")
def test_indexing_by_a_tensor_of_no_axes():
    x = torch.randn(4, 5)
    program = check(lambda x, i: (x[i], x[:, i]), x, torch.tensor(2), more_inputs=[(x, torch.tensor(-4))])
    for bad in (4, -5, 2**32):
        with pytest.raises(pumice.InputError, match="out of range"):
            program(x, torch.tensor(bad))


def test_an_embedding_with_a_largest_norm():
    def model(table, ids):
        return torch.nn.functional.embedding(ids, table, max_norm=2.0)

    check(model, torch.randn(9, 5), torch.tensor([[1, 7, 1], [0, 4, 8]]))


def test_positions_made_from_sizes_are_checked_without_a_dispatch():
    table = torch.randn(6, 4)
    shapes = [None, {0: Dim.DYNAMIC}]
    program = check(lambda t, x: x + t[torch.arange(x.shape[0])], table, torch.randn(5, 4), dynamic_shapes=shapes)
    assert program.report().dispatches == 1
    with pytest.raises(pumice.InputError, match="out of range"):
        program(table, torch.randn(7, 4))


def test_a_few_long_groups_among_many_short_ones():
    """Some fill their blocks of 512 exactly, and others stop one short."""

    def edges(*hubs):
        long = [torch.full((count,), node) for node, count in hubs]
        slots = torch.cat([*long, torch.randint(10, 2000, (12_000 - sum(count for _, count in hubs),))])
        return torch.zeros(2000, 2), slots[torch.randperm(12_000)], torch.randint(-9, 9, (12_000, 2)).float()

    others = [edges(), edges((0, 511), (1, 1025)), edges((1999, 12_000)), edges((3, 700), (1999, 3000))]
    check(lambda x, slots, values: x.index_add(0, slots, values), *edges((0, 1024), (1, 512)), more_inputs=others)
