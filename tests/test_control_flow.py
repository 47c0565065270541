"""Branches and loops. `check` repeats each program's calls in C, from its file."""

import _thread
import contextlib
import copy
import json
import os
import re
import signal
import subprocess
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import pumice
from pumice.frontend.dynamo import backend
from pumice.plan.dtypes import DType
from pumice.plan.model import If, While
from pumice.plan.target import Limits, Target
from tests import twin
from tests.plan.test_container import assign, rewrite
from tests.runner import conftest as native
from tests.support import as_module, assert_matches, check

executable, run = native.executable, native.run
ROWS = [{0: Dim("n", max=4096)}]
CHANGES_IN_PLACE = pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch cannot trace that")
slow = pytest.mark.slow


def zero():
    return torch.zeros((), dtype=torch.int64)


def doubling(x):
    count, y = while_loop(lambda _, y: y.sum() < 100, lambda count, y: (count + 1, 2 * y), (zero(), x.abs()))
    return count, y.sqrt()


def uneven(x):
    return torch.cond(x.sum() > 0, lambda x: x[:2].sin(), lambda x: x.cos(), (x,)) * 2


def nested(x):
    def collatz(count, n):
        return count + 1, torch.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,))

    def steps(row):
        return while_loop(lambda _, n: n > 1, collatz, (zero(), (row.abs().sum() * 4).long()))[0]

    return map_rows(steps, x)


def running(x):
    def step(carried, row):
        a, b = carried
        return (b.clone(), (a @ torch.eye(3).flip(0) + row).tanh()), (a > b, row.sum())

    return scan(step, (torch.zeros(3), torch.ones(3)), x)


def rotating(x):
    turns = torch.polar(torch.ones_like(x), x)
    return torch.view_as_real(scan(lambda z, turn: (z * turn, z + 1), torch.ones(3, dtype=torch.complex64), turns)[1])


def by_size(x):
    return torch.cond(x.shape[0] > 4, lambda x: x[torch.arange(5)].sum(0), lambda x: x[0] * 2, (x,))


def many_carried(x):
    def step(count, a, b, c, d, nothing):
        return count + 1, a + b + c + d + x, b * c, c - a, d.flip(0) + a, nothing + 1

    return while_loop(lambda count, *_: count < x.sum(), step, (zero(), x / 2, x / 3, x / 4, x / 5, x[:0].clone()))


def counted(x):
    number, y = torch.cond(x.sum() > 0, lambda x: (2, x.sin()), lambda x: (3, x.cos()), (x,))
    return y * number


def integers(x):
    def step(n, y):
        torch._check(n >= 0)
        torch._check(n < 4)
        return n + 1, y + x[n] * n + torch.cond(n % 2 == 0, lambda y: y * n, lambda y: y - 1, (y,))

    count, y = while_loop(lambda n, _: n < 4, step, (0, x[0].clone()))
    return y * count


def shrinking(x):
    """Each turn has a size of its own, and so has the test."""

    def step(y):
        return (y - y[y > 0.1].mean() / 2,)

    return while_loop(lambda y: y[y > 0.1].sum() > 0.5, step, (x.clone(),))[0]


def case(name, function, *marks, **options):
    return pytest.param(function, options, id=name, marks=marks)


CASES = [
    case("a loop that data ends, or never starts", doubling),
    case("branches of two shapes", uneven, dynamic_shapes=ROWS),
    case("a branch in a loop in a loop", nested, slow),
    case("a scan of any length", running, dynamic_shapes=ROWS),
    case("a branch on a size, which guards an index", by_size, slow, dynamic_shapes=ROWS),
    case("a complex scan", rotating, slow),
    case("more carried than can be bound", many_carried, slow, targets=["android"], rtol=1e-3),
    case("branches that give an integer", counted, slow),
    case("a loop that carries an integer", integers, slow),
    case("sizes from data in a loop", shrinking, slow),
]


@pytest.mark.parametrize(("function", "options"), CASES)
def test_it_runs_on_the_device(function, options):
    x, varies = torch.rand(4, 3), "dynamic_shapes" in options
    others = [-torch.rand(6 if varies else 4, 3) / 3, torch.randn(300, 3) if varies else x * 0 + 0.1]
    others += [30 + x] if function is doubling else []
    program = check(function, x, more_inputs=[(other,) for other in others], **options)
    assert any(isinstance(stage, If | While) for stage in program.plan.methods[0].stages)
    assert program.report().state_bytes == 0


def solve(a, b):
    """Conjugate gradients, until the residual is small."""

    def step(count, x, residual, direction):
        image, before = a @ direction, residual @ residual
        length = before / (direction @ image)
        residual = residual - length * image
        return count + 1, x + length * direction, residual, residual + (residual @ residual) / before * direction

    start = zero(), torch.zeros_like(b), b.clone(), b.clone()
    count, x, *_ = while_loop(lambda _, x, residual, direction: residual.norm() > 1e-3, step, start)
    return x, count


class Transducer(nn.Module):
    """Greedy decoding. A blank or a third token moves on to the next frame. Others are kept, and feed the predictor."""

    BLANK, MOST = 0, 24

    def __init__(self):
        super().__init__()
        self.encoder, self.joint = nn.Linear(5, 16), nn.Linear(16, 4)
        self.embedding, self.predictor = nn.Embedding(4, 16), nn.GRUCell(16, 16)
        self.joint.bias.data[self.BLANK] += 0.3

    def forward(self, audio):
        frames = self.encoder(audio)

        def keep(token, frame, count, tokens, here, hidden):
            tokens = tokens.index_put((count[None],), token)
            return frame.clone(), count + 1, tokens, here + 1, self.predictor(self.embedding(token), hidden)

        def skip(token, frame, count, tokens, here, hidden):
            return frame + 1, count.clone(), tokens.clone(), torch.zeros_like(here), hidden.clone()

        def step(frame, count, tokens, here, hidden):
            token = self.joint((frames[frame[None]] * 3 + hidden * 3).tanh()).argmax(1)
            emits = (token[0] != self.BLANK) & (here < 2)
            return torch.cond(emits, keep, skip, (token, frame, count, tokens, here, hidden))

        def goes_on(frame, count, *_):
            return (frame < frames.shape[0]) & (count < self.MOST)

        start = zero(), zero(), torch.zeros(self.MOST, dtype=torch.int64), zero(), torch.zeros(1, 16)
        return while_loop(goes_on, step, start)[:3]


def systems():
    return [(torch.eye(8) + spread * (a := torch.randn(8, 8)) @ a.T, torch.randn(8)) for spread in (0.1, 0.001, 0)]


@pytest.mark.parametrize(
    ("make", "calls", "options"),
    [
        (lambda: solve, systems, {"atol": 1e-4}),
        (Transducer, lambda: [(torch.randn(n, 5),) for n in (9, 14, 3)], {"dynamic_shapes": ROWS}),
    ],
    ids=["a solver", "a transducer"],
)
def test_it_runs_in_python_from_a_file_and_in_the_runner(make, calls, options, run):
    model, calls = make(), calls()
    program = check(model, *calls[0], more_inputs=calls[1:], **options)
    results = [program(*call) for call in calls]
    assert len({int(result[1]) for result in results}) > 1  # The data decides how long it goes on.
    run.agrees_with(program, *[[x.numpy() for x in call] for call in calls])
    loaded = pumice.load(run.model)
    assert_matches([loaded(*call) for call in calls], results, 0, 0)


class Counting(nn.Module):
    """It never ends if it is given a negative number."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, end):
        self.calls.add_(1)
        return while_loop(lambda n, _: n != end, lambda n, y: (n + 1, y + 1), (zero(), self.calls.clone()))[1]


@pytest.fixture(scope="module")
def counting():
    return pumice.compile(Counting().eval(), (torch.tensor(3),), fallback="error")


@contextlib.contextmanager
def again_and_again(stop):
    """From another thread, so that it does not matter when the loop begins."""
    ended = threading.Event()

    def work():
        while not ended.wait(0.3) and stop():
            pass

    (thread := threading.Thread(target=work)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


STOPPED = r"in the loop .*while_loop.* usable, and its state is as it was"


def test_ctrl_c_stops_a_loop_and_keeps_the_state(counting):
    assert counting(torch.tensor(3)) == 4
    with pytest.raises(KeyboardInterrupt, match=STOPPED), again_and_again(_thread.interrupt_main):
        counting(torch.tensor(-1))
    assert counting(torch.tensor(3)) == 5


def test_c_stops_a_loop_and_keeps_the_state(counting, executable):
    with contextlib.closing(twin.Twin(counting)) as program:
        assert program.run([np.array(3)], [DType.I64]) == [4]
        with pytest.raises(twin.Refused, match=STOPPED) as refusal, again_and_again(lambda: not program.interrupt()):
            program.run([np.array(-1)], [DType.I64])
        assert refusal.value.status == twin.INTERRUPTED
        assert program.run([np.array(3)], [DType.I64]) == [5]


@slow
def test_ctrl_c_stops_the_runner(counting, run):
    counting.save(run.model)
    for name, end in (("short", 3), ("endless", -1)):
        np.save(run.folder / name, np.array(end))
    words = "short.npy", "-o", "first", "--then", "endless.npy", "--then", "short.npy", "-o", "last", "--keep-going"
    command, environment = [run.executable, run.model, *words], os.environ | run.environment
    with subprocess.Popen(command, cwd=run.folder, env=environment, stderr=subprocess.PIPE, text=True) as process:

        def signalled():
            if not (run.folder / "first").exists():
                return True
            time.sleep(1)
            return process.send_signal(signal.SIGINT)

        with again_and_again(signalled):
            run.printed = process.communicate()[1]
    assert process.returncode == twin.INTERRUPTED and re.search(STOPPED, run.printed)
    assert run.outputs("last") == [5]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("more", 0, "does not say its end"),
        ("more", 99, "no value 99|out of range"),
        ("body", [], "does not say its end"),
        ("turns", "unknown", "'unknown'"),
    ],
)
def test_a_damaged_loop_is_refused(counting, run, field, value, message):
    def change(header):
        plan = json.loads(header["__metadata__"]["plan.0"])
        assign(plan, ("methods", 0, "stages", 1, field), value)
        header["__metadata__"]["plan.0"] = json.dumps(plan)

    counting.save(run.model)
    rewrite(run.model, change)
    with pytest.raises(pumice.FileFormatError, match=message):
        pumice.load(run.model)
    assert re.search(message, run(np.array(3), status=native.FILE_ERROR).printed)


@slow
@pytest.mark.parametrize("shapes", [None, [{0: Dim("n", max=16)}]], ids=["static", "dynamic"])
def test_a_scan_over_more_than_a_binding(shapes):
    small = Target("small", limits=Limits(buffer_range=1 << 16), software=True)

    def smooth(x):
        return scan(lambda last, row: (last / 2 + row, last + 1), torch.zeros(4096), x)

    check(smooth, torch.rand(11, 4096), dynamic_shapes=shapes, targets=[small])


class Tallying(nn.Module):
    """A branch in a loop changes one buffer, and the loop another. An index past the table fails on the way."""

    def __init__(self):
        super().__init__()
        self.register_buffer("odd", torch.zeros(4))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, at):
        def tally(index):
            self.odd.index_add_(0, index, torch.ones(1))
            return self.odd.sum()

        def step(n, total):
            self.seen.add_(1)
            index = at[n[None]]
            return n + 1, total + torch.cond(index[0] % 2 == 1, tally, lambda _: self.seen * 10, (index,))

        return while_loop(lambda n, _: n < at.shape[0], step, (zero(), torch.zeros(())))[1]


@CHANGES_IN_PLACE
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)], ids=["export", "torch.compile"])
def test_bodies_change_state_unless_the_call_fails(compiled):
    model, at = Tallying().eval(), torch.tensor([1, 2, 3])
    eager = copy.deepcopy(model)
    if compiled:
        program = torch.compile(model, backend=backend, fullgraph=True, options={"fallback": "error"})
    else:
        program = pumice.compile(model, (at,), fallback="error")
    with torch.no_grad():
        assert_matches(program(at), eager(at))
        with pytest.raises(pumice.InputError, match=r"index 9.*state is as it was"):
            program(torch.tensor([1, 2, 9]))
        assert_matches(program(at.flip(0)), eager(at.flip(0)))


@pytest.mark.parametrize("function", [uneven, *(pytest.param(x, marks=slow) for x in (running, by_size, integers))])
def test_under_torch_compile(function):
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True, options={"fallback": "error"})
    for x in (torch.rand(4, 3), -torch.rand(6, 3)):
        assert_matches(compiled(x), function(x))


@slow
def test_each_turn_of_each_call_draws_anew():
    x = torch.zeros(5, 3)
    program = pumice.compile(lambda x: map_rows(lambda row: row + torch.rand(3), x), (x,), fallback="error")
    assert len(torch.cat([program(x), program(x)]).unique()) == 30


@slow
def test_weights_in_a_branch_are_quantized_and_its_result_needs_no_further_segment():
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(256, 256), nn.Linear(256, 256)

        def forward(self, x):
            return torch.cond(x.sum() > 0, self.a, self.b, (x,))

    x = torch.rand(2, 256)
    program = check(Either(), x, more_inputs=[(-x,)], quantize="int8", atol=2e-2)
    assert program.report().weight_bytes < 3 * 256 * 256
    assert isinstance(program.plan.methods[0].stages[-1], If)


@torch.library.custom_op("pumice_tests::add_into", mutates_args=("total",))
def add_into(total: torch.Tensor, x: torch.Tensor, scale: float) -> None:
    total.add_(x, alpha=scale)


@pytest.mark.filterwarnings("ignore:.*runs on the host")
def test_a_custom_operator_that_mutates_runs_on_the_host_and_is_not_saved(tmp_path):
    def mutating(x):
        total = x.cos()
        add_into(total[1:], x[:-1], 0.5)
        add_into(x, total, 2.0)
        return total.sin()

    x = torch.rand(4, 3)
    program = check(mutating, x, more_inputs=[(-x / 9,)], fallback="host")
    with pytest.raises(pumice.FileFormatError, match="runs on the host"):
        program.save(tmp_path / "model.pumice")
    with pytest.raises(pumice.LoweringError, match=r"pumice_tests.add_into.*custom operator"):
        pumice.compile(as_module(mutating), (x,), fallback="error")


@slow
def test_a_host_operator_runs_only_in_the_branch_taken():
    def factor(square):
        return torch.linalg.cholesky(square).contiguous()

    def guarded(x):
        square = torch.where(x.sum() > 0, x @ x.T + torch.eye(4), 0)
        return torch.cond(x.sum() > 0, factor, torch.clone, (square,)).sum(0)

    x = torch.rand(4, 3)
    program = check(guarded, x, more_inputs=[(-x,)], host_ops=["aten.linalg_cholesky_ex"])
    assert [x.op for x in program.report().host_ops] == ["aten.linalg_cholesky_ex.default"]
