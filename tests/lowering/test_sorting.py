import math

import pytest
import torch
from torch.export import Dim

from tests.support import check, kernels
from tests.targets import as_a_gpu, bare

NAN, INF = math.nan, math.inf
AWKWARD = torch.tensor([[1, NAN, -0.0, 0.0, -INF, 1, -NAN, INF, -0.0], [3, 2, 2, 1e-30, -1e-30, 2, 5, 3, 3]])


def few_values(*shape, dtype=torch.float32):
    return torch.randint(-20, 20, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def distinct(n):
    return torch.randperm(n, generator=torch.Generator().manual_seed(n)).float() - n // 2


def sorts(x):
    return *x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)


def test_sort_is_stable_with_nan_last():
    check(lambda x: (sorts(x), sorts(x.T)), AWKWARD)


def test_sort_of_other_dtypes():
    x = few_values(3, 40, dtype=torch.int64)
    check(lambda *all_: [sorts(x) for x in all_], x * 2**40 + x % 3, x.to(torch.uint8), x > 0, x.half())


def test_long_axes_are_merged():
    check(lambda x, y: (*x.sort(stable=True), y.argsort(dim=0, stable=True)), few_values(9001), few_values(700, 13))


def test_an_unbounded_length():
    check(
        lambda x: (*x.sort(stable=True), *x.flip(0).topk(2).values),
        few_values(10),
        dynamic_shapes=[{0: Dim("n", min=2)}],
        more_inputs=[(few_values(n),) for n in (2, 128, 129, 4097)],
    )


@pytest.mark.parametrize(("length", "k"), [(600, 300), (20_000, 50), (5000, 200)])
def test_topk(length, k):
    check(lambda x: (*x.topk(k), *x.topk(1, largest=False), *x.kthvalue(k)), distinct(length))


def test_topk_with_dynamic_sizes():
    check(
        lambda x, like: x.topk(like.shape[0]),
        distinct(300),
        torch.zeros(5),
        dynamic_shapes=[{0: Dim("n", min=40, max=10_000)}, {0: Dim("k", max=40)}],
        more_inputs=[(distinct(40), torch.zeros(40)), (distinct(4100), torch.zeros(3))],
    )


def test_order_statistics():
    def run(x, y):
        return *x.median(1), *x.nanmedian(1), x.median(), y.median(), *y[:, :12].mode(1)

    check(run, AWKWARD, few_values(4, 30))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="PyTorch 2.11 cannot export it")
def test_quantiles():
    def run(x, y, q):
        quantiles = [y.quantile(q, 1, interpolation=how) for how in ("linear", "lower", "nearest", "midpoint")]
        return quantiles, x.nanquantile(0.3, 1), x[:, :4].quantile(0.5, 1)

    check(run, AWKWARD, few_values(4, 30), torch.tensor([0, 0.37, 1]))


def test_no_axes_and_empty_axes():
    check(
        lambda x, e: (*x.sort(), *x.topk(1), *x.median(0), *e.sort(), x.cumsum(0), e.cumsum(1)),
        AWKWARD[1, 0],
        AWKWARD[:, :0],
    )


def scans(x):
    return x.cumsum(-1), x.cumsum(0), *x.cummax(-1), *x.cummin(-1)


def test_scans():
    def run(x, n):
        return scans(x), x.cumprod(1), x.logcumsumexp(1), x[:, 4:].logcumsumexp(1), scans(n), scans(n > 0)

    check(run, AWKWARD, few_values(3, 9, dtype=torch.int64))


def test_long_scans_go_by_blocks():
    check(lambda x, y: (scans(x), y.logcumsumexp(0)), few_values(2, 70_001), few_values(3000))


def test_scans_of_very_many_elements_go_by_narrow_blocks(monkeypatch):
    monkeypatch.setattr("pumice.lowering.ops.scans._MANY", 500)
    check(lambda x: (scans(x)[:4], (x > 0).cumsum(0), x.sign().cumprod(0)), few_values(77, 68), targets=as_a_gpu())


def test_scans_of_an_unbounded_length():
    check(
        lambda x: (x.cumsum(1), (x > 0).cumsum(1)),
        few_values(2, 10),
        dynamic_shapes=[{1: Dim("n")}],
        more_inputs=[(few_values(2, n),) for n in (1, 128, 129, 17_000)],
    )


def test_a_length_that_is_the_product_of_unbounded_sizes():
    """Its bound is far past 32 bits, which no constant in a kernel may be."""

    def run(x):
        return x.flatten().sort(stable=True), torch.histc(x, 4, 0, 3)

    sizes, inputs = [dict.fromkeys((0, 1), Dim.DYNAMIC)], [(few_values(*shape),) for shape in ((3, 16), (70, 90))]
    program = check(run, *inputs[0], dynamic_shapes=sizes, more_inputs=inputs[1:])
    assert program.report().dispatches <= 14


def test_searching():
    def run(edges, x, order):
        return (
            torch.searchsorted(edges, x),
            torch.searchsorted(edges.flip(1), x, right=True, sorter=order),
            torch.bucketize(x, edges[0].long(), out_int32=True),
            torch.searchsorted(edges[1], 2.0, side="right"),
            torch.isin(x, edges),
        )

    check(run, few_values(2, 50).sort().values, AWKWARD, torch.arange(50).flip(0).repeat(2, 1))


def test_widened_positions_compare_rightly():
    def run(n):
        wide = n.long()
        return (
            wide < 100,
            wide >= -3,
            wide == 7,
            wide < 2**40,
            wide <= -(2**40),
            wide > wide.flip(0),
            wide.clamp(-3, 100),
            wide.clamp(min=0) >= 13,
            wide.clamp(max=50) < 13,
            torch.where(n > 5, wide, 3) >= 13,
            wide + 1 >= 13,
            (n > 5).long() + n.to(torch.uint8).long().clamp(min=1) <= 13,
            torch.arange(5).clamp(min=1) >= n % 4,
        )

    check(run, torch.tensor([-(2**31), -3, 7, 100, 2**31 - 1], dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16])
def test_many_short_keys_carry_their_positions(dtype):
    """Every value of the type, with ties."""
    bits = torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0)).to(torch.int16)
    x = bits.view(dtype).view(256, 256)
    x[::7, ::5] = x[0, 0].item()
    near = (torch.arange(1 << 16) + 100).to(torch.int16).view(dtype).view(256, 256)
    check(lambda x: sorts(x)[1::2], x, more_inputs=[(near,)])


@pytest.mark.parametrize("shape", [(40_001,), (700, 49), (65, 517), (5, 7001), (517, 65)], ids=str)
def test_many_keys_are_sorted_in_runs(shape):
    """Runs are short, fill a workgroup or need merging. Some keys equal the padding."""
    x, dim = few_values(*shape, dtype=torch.int32), 0 if shape[0] > shape[-1] > 50 else -1
    x[x > 17] = torch.iinfo(torch.int32).max
    program = check(lambda x: (*x.sort(dim=dim, stable=True), x.topk(30, dim, largest=False).values), x)
    assert "sort" in kernels(program)


@pytest.mark.parametrize(("shape", "k"), [((70_001,), 9000), ((3, 13_000), 500), ((20_000, 2), 7000)], ids=str)
def test_very_many_keys_are_merged_in_pairs(monkeypatch, shape, k):
    """A run has no partner, pairs are cut short, and one run is wholly before the other."""
    monkeypatch.setattr("pumice.lowering.ops.merging._HUGE", 1000)
    x, dim = few_values(*shape, dtype=torch.int32), shape.index(max(shape))
    x[x > 17] = torch.iinfo(torch.int32).max
    rising = torch.arange(x.numel(), dtype=torch.int32).view(shape)

    def run(x):
        return *x.sort(dim=dim, stable=True), x.topk(k, dim, largest=False).values

    assert "merge" in kernels(check(run, x, more_inputs=[(rising,), (-rising,)]))


@pytest.mark.parametrize("targets", [None, bare], ids=["local", "bare"])
def test_many_wide_keys_in_rows_of_a_dynamic_count(targets):
    inputs = [(few_values(rows, 3000, dtype=torch.int64) << 40,) for rows in (12, 1, 5)]
    check(
        lambda x: (x.argsort(stable=True), (x >> 40).int().argsort(descending=True, stable=True)),
        *inputs[0],
        dynamic_shapes=[{0: Dim("rows", max=16)}],
        more_inputs=inputs[1:],
        targets=targets and targets(),
    )
