"""Custom operators on the GPU, from PyTorch code and from Slang."""

import inspect

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim

import pumice
from pumice.frontend.aten.custom import RULES
from pumice.frontend.dynamo import backend
from tests.support import as_module, assert_matches, check
from tests.targets import bare, shrunken


@pytest.fixture(autouse=True)
def _forgotten():
    yield
    RULES.clear()


def operator(fake, mutates=()):
    def define(function):
        op = torch.library.custom_op(f"registered::{function.__name__}", function, mutates_args=mutates)
        op.register_fake(fake)
        return op

    return define


def like_first(x, *_, **__):
    return x.new_empty(x.shape)


@operator(like_first)
def axpy(x: Tensor, y: Tensor | None, alpha: float = 2.0, *, flip: bool = False) -> Tensor:
    return ((-x if flip else x) * alpha + (0 if y is None else y)).contiguous()


@operator(lambda x: (x.new_empty(x.shape[:-1]), x.new_empty(x.shape[:-1], dtype=torch.int64)))
def row_facts(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.sum(-1), (x > 0).sum(-1)


@operator(like_first)
def doubled(input: Tensor) -> Tensor:
    return (input + input).contiguous()


@operator(lambda *_: None, mutates=("keys", "out"))
def append(keys: Tensor, out: Tensor, at: Tensor, row: Tensor) -> None:
    keys[at] = row
    out[at] += 2 * row


@operator(lambda x, bins, mode, ends: x.new_empty(bins + 2, dtype=torch.int32))
def tally(x: Tensor, bins: int, mode: str, ends: list[int]) -> Tensor:
    counts = x.clamp(*ends).bincount(minlength=bins) * (2 if mode == "twice" else 1)
    return torch.cat([counts, x.min()[None].clamp(max=0), x.max()[None].clamp(min=0)]).int()


ONES = torch.ones(2)


def axpy_in_pytorch(x, y, alpha, *, flip):
    scaled = (x.T * torch.tensor([-1.0, 1.0])[1 - flip] * ONES[0]).contiguous().T
    return scaled.mul_(alpha) if y is None else scaled.mul_(alpha).add_(y)


def append_in_pytorch(keys, out, at, row):
    keys[at] = row
    out[at] += 2 * row


AXPY = "out[thread_id] = (flip ? -1 : 1) * x[thread_id] * alpha + (has_y ? y[thread_id] : 0);"
APPEND = """
    int place = int(at[0]);
    keys[place, thread_id] = row[thread_id];
    out[place, thread_id] += 2 * row[thread_id];
"""
ROW_FACTS = """
    float sum = 0;
    int positive = 0;
    for (int i = local_id; i < x.size(-1); i += WORKGROUP)
    {
        sum += x[group_id, i];
        positive += int(x[group_id, i] > 0);
    }
    shares[local_id] = float2(sum, positive);
    GroupMemoryBarrierWithGroupSync();
    if (local_id > 0) return;
    for (int i = 1; i < WORKGROUP; i++) shares[0] += shares[i];
    sums[group_id] = shares[0].x;
    counts[group_id] = i64(int(shares[0].y));
"""


@pytest.fixture(params=["decomposition", "slang"])
def registered(request):
    if request.param == "slang":
        pumice.register(torch.ops.registered.axpy, slang=AXPY)
        pumice.register(append, slang=APPEND, threads=lambda keys, out, at, row: row.numel())
    else:
        pumice.register(torch.ops.registered.axpy.default, decomposition=axpy_in_pytorch)
        pumice.register(append, decomposition=append_in_pytorch)
    return request.param


def register_row_facts():
    header = "groupshared float2 shares[WORKGROUP];"
    pumice.register(
        row_facts, slang=ROW_FACTS, header=header, outputs=("sums", "counts"), groups=lambda x: x.shape[0], workgroup=8
    )


def uses_axpy(x, y):
    return axpy(axpy(x.T, y.T.sin()), None, 0.5, flip=True).view(-1) + 1


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(4, 3))

    def forward(self, values, at, row):
        before = self.keys.sum(0)
        append(self.keys, values[1:], at, row)
        return before + self.keys * values[1:]


def cached_calls():
    return [(torch.randn(5, 3), torch.tensor([at]), torch.randn(1, 3)) for at in (1, 3)]


def test_any_sizes(registered):
    others = [(torch.randn(shape), torch.randn(shape)) for shape in ((1, 1), (70, 5))]
    program = check(
        uses_axpy,
        torch.randn(3, 4),
        torch.randn(3, 4),
        dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}] * 2,
        more_inputs=others,
    )
    assert registered == "slang" or program.report().dispatches == 1


def test_changes_to_state_and_to_a_view_of_an_argument(registered):
    first, second = cached_calls()
    check(Cached(), *first, more_inputs=[second])


@pytest.mark.slow
def test_a_program_that_is_functional_already(registered):
    (values, *others), _ = cached_calls()
    copy, model = values.clone(), Cached().eval()
    exported = torch.export.export(Cached().eval(), (values.clone(), *others)).run_decompositions()
    assert_matches(pumice.compile(exported, fallback="error")(values, *others), model(copy, *others))
    assert_matches(values, copy)


@pytest.mark.slow
def test_sizes_that_depend_on_data(registered):
    check(lambda x: axpy(x[x[:, 0] > 0], None), torch.randn(200, 3), more_inputs=[(-torch.ones(200, 3),)])


@pytest.mark.slow
def test_training(registered):
    axpy.register_autograd(lambda _, grad: (axpy(grad, None), None, None), setup_context=lambda *_, **__: None)
    x, model = torch.randn(5, 4), nn.Linear(4, 3)
    wanted = model.weight.detach() - 2 * x.sum(0)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    step = pumice.trainer(model, lambda model, x: axpy(model(x), None).sum(), optimizer, (x,), fallback="error")
    step(x)
    step.sync()
    assert_matches(model.weight.detach(), wanted)


def test_under_torch_compile(registered):
    ours, theirs = Cached(), Cached()

    def model(cached, values, at, row, alpha):
        return axpy(cached(values, at, row), None, alpha)

    compiled = torch.compile(model, backend=backend, fullgraph=True, options={"fallback": "error"})
    for (values, *others), alpha in zip(cached_calls(), (3.0, 0.25), strict=True):
        copy = values.clone()
        assert_matches(compiled(ours, values, *others, alpha), model(theirs, copy, *others, alpha))
        assert_matches((values, ours.keys), (copy, theirs.keys))


@pytest.mark.slow
def test_inside_a_branch(registered):
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: axpy(x, x), lambda x: x - 1, (x,))

    check(model, torch.rand(2, 3), more_inputs=[(-torch.rand(2, 3),)])


def test_a_decomposition_that_asks_about_sizes():
    pumice.register(doubled, decomposition=lambda x: x * 2 if x.shape[0] < 8 else x * 3)
    program = pumice.compile(as_module(doubled), (torch.ones(4),), dynamic_shapes=(({0: Dim.AUTO},),))
    assert_matches(program(torch.ones(6)), torch.full((6,), 2.0))
    with pytest.raises(pumice.InputError):
        program(torch.ones(9))


@pytest.mark.parametrize("options", [{}, pytest.param({"targets": bare, "storage": "texture"}, marks=pytest.mark.slow)])
def test_workgroup_memory_and_several_results(options):
    register_row_facts()
    options = options | {"targets": options["targets"]()} if options else {}
    sizes, others = [{0: Dim("rows", min=0), 1: Dim("columns")}], [(torch.randn(0, 3),), (torch.randn(3, 100),)]
    check(
        lambda x: (*row_facts(x * 2), row_facts(x.T)[1]),
        torch.randn(5, 9),
        dynamic_shapes=sizes,
        more_inputs=others,
        **options,
    )


@pytest.mark.parametrize("target", [shrunken, pytest.param(bare, marks=pytest.mark.slow)])
def test_every_dtype_is_read_written_and_read_back(target):
    body = "out[thread_id] = input[thread_id]; out[thread_id] = input_t(out[thread_id] + input[thread_id]);"
    pumice.register(doubled, slang=body)
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32" + " float64" * (target is shrunken)
    inputs = [(torch.randint(0, 3, (7,)) * (2**40 + 101 if name == "int64" else 101)) for name in names.split()]
    inputs = [x.to(getattr(torch, name)) for x, name in zip(inputs, names.split(), strict=True)]
    check(lambda *xs: [*map(doubled, xs)], *inputs, targets=target())


def test_atomics_strings_lists_and_an_initial_value():
    body = """
    #ifdef mode_is_twice
        out.atomic_add(clamp(x[thread_id], ends[0], ends[1]), 2);
    #endif
        out.atomic_min(bins, x[thread_id]);
        out.atomic_max(bins + 1, x[thread_id]);
    """
    pumice.register(tally, slang=body, threads=lambda x, *_: x.numel(), initial=0)
    check(lambda x: tally(x, 6, "twice", [0, 5]), torch.randint(-9, 9, (500,), dtype=torch.int32))


def test_stray_accesses_are_harmless():
    body = "out[thread_id - 300] = 2 * input[thread_id - 300] + (input[1 << 30] > 100 ? 1 : 0);"
    pumice.register(doubled, slang=body, threads=5000)
    check(lambda x: (doubled(x[:0]), doubled(x[0]), doubled(doubled(x)) + x), torch.randn(9))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [None, [{0: Dim("n", max=6000)}]], ids=["static", "dynamic"])
def test_tensors_larger_than_a_binding(sizes):
    body = "out[thread_id] = input[thread_id]; out[thread_id] += input[thread_id];"
    pumice.register(doubled, slang=body)
    check(lambda x: doubled(x) + 1, torch.randn(5000), dynamic_shapes=sizes, targets=shrunken(buffer_range=1 << 13))


@pytest.mark.slow
def test_between_products_in_half_precision():
    pumice.register(axpy, slang=AXPY)
    first, second = nn.Conv2d(8, 16, 3), nn.Linear(4, 8)
    check(lambda x: second(axpy(first(x), None)), torch.randn(1, 8, 6, 6), precision="fp16")


def test_a_loop_that_a_software_driver_cuts_short_is_reported():
    body = "float sum = 0; for (int i = 0; i < x.size(1); i++) sum += x[0, i]; out0[0] = sum; out1[0] = i64(0);"
    pumice.register(row_facts, slang=body)
    program = check(row_facts, -torch.ones(1, 9), dynamic_shapes=[{1: Dim("n")}])
    if program.plan.target.software:
        with pytest.raises(pumice.InputError, match="software Vulkan driver"):
            program(-torch.ones(1, 70_000))


@pytest.mark.slow
def test_a_new_registration_is_never_met_by_an_old_compilation(monkeypatch):
    monkeypatch.setenv("PUMICE_CHECK_PASSES", "0")
    x, factor = torch.ones(4), [0]
    compiled, optimized = torch.compile(as_module(doubled), backend=backend), pumice.optimize(Optimized().eval())
    ways = [
        {"decomposition": lambda x: x * factor[0]},
        {"decomposition": lambda x: x * factor[0]},
        {"slang": "out[thread_id] = 2;", "threads": 0, "initial": 2},
        {"slang": "out[thread_id] = 3;", "threads": 0, "initial": 2},
        {"slang": "out[thread_id] = 3;", "threads": lambda x: x.numel(), "initial": 2},
    ]
    for way, factor[0] in zip(ways, (0, 1, 2, 2, 3), strict=True):
        pumice.register(doubled, **way)
        with torch.no_grad():
            results = pumice.compile(as_module(doubled), (x,))(x), compiled(x), optimized(x)
        assert [result.tolist() for result in results] == [[factor[0]] * 4] * 3


class Optimized(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(4))

    def forward(self, x):
        return doubled(x @ self.weight)


@pytest.mark.slow
def test_host_ops_still_names_it(registered):
    program = check(uses_axpy, torch.randn(3, 4), torch.randn(3, 4), host_ops=["registered::axpy"])
    assert {x.op for x in program.report().host_ops} == {"registered.axpy.default"}


def line_of(text):
    lines = inspect.getsource(inspect.getmodule(line_of)).splitlines()
    return f"test_register.py.{1 + next(at for at, line in enumerate(lines) if text in line)}"


MISSPELT = """
    float twice = 2 * input[thread_id];
    out[thread_id] = twise;
"""
MISTAKES = {
    "its line": ({"slang": MISSPELT}, line_of("twise")),
    "text made at run time": ({"slang": "\n\n" + MISSPELT}, r"the text given at test_register.py:\d+.5"),
    "writing an input": ({"slang": "input[0] = 1;"}, line_of("input[0] = 1;")),
    "a workgroup too large": ({"slang": "out[0] = 1;", "workgroup": 1 << 20}, "allows only"),
    "too much memory": (
        {"slang": "big[thread_id] = 1; out[0] = big[1];", "header": "groupshared int big[99999];"},
        "shared memory",
    ),
    "a count that is none": ({"slang": "out[0] = 1;", "threads": lambda x: x.shape}, "must give an integer"),
    "a count that fails": ({"slang": "out[0] = 1;", "threads": lambda x: x.shape[7]}, line_of("shape[7]")),
    "an exception": ({"decomposition": lambda x: x @ x.new_ones(9)}, f"fails at {line_of('new_ones(9)')}"),
    "a signature": ({"decomposition": lambda x, y: x}, "missing 1 required"),
    "a shape": ({"decomposition": lambda x: x[1:]}, r"shape \(3,\).*shape \(4,\)"),
    "a dtype": ({"decomposition": lambda x: x.half()}, "float16"),
    "no result": ({"decomposition": lambda x: None}, "NoneType"),
    "itself": ({"decomposition": doubled}, "the operator itself"),
    "neither": ({}, "either"),
    "both": ({"decomposition": abs, "slang": ";"}, "either"),
    "a setting of kernels": ({"decomposition": abs, "threads": 1}, "goes with slang"),
    "a barrier in part of a group": ({"slang": "GroupMemoryBarrierWithGroupSync();"}, "groups="),
    "a whole shader": ({"slang": "[numthreads(1, 1, 1)] void main() {}"}, "only the statements"),
    "names": ({"slang": ";", "outputs": ["input"]}, "two things named input"),
    "an include": ({"slang": ";", "header": '#include "mine.slang"'}, "header="),
    "a file": ({"slang": "missing.slang"}, "Cannot read"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes(name):
    settings, message = MISTAKES[name]
    with pytest.raises(pumice.LoweringError, match=message) as caught:
        pumice.register(doubled, **settings)
        pumice.compile(as_module(doubled), (torch.ones(4),))
    assert "bug in Pumice" not in str(caught.value)
