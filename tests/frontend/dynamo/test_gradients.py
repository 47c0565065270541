"""A gradient is eager's or an error, and the forward pass works either way."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import pumice
from pumice.frontend.dynamo import backend
from pumice.frontend.dynamo.saved import Saved
from tests.support import assert_matches


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def written_after_a_break(x, w):
    whole = x * w
    part = whole[:2]
    torch._dynamo.graph_break()
    part.mul_(2)
    return whole + 1


def hooked(h):
    (view := h.view(-1)).register_hook(lambda gradient: gradient * 5)
    return view


def without_gradients(h, w, x):
    with torch.no_grad():
        w.sub_(x)
        return h[1], h * 2


# A model, and what the loss sums, given the compiled model, a plain tensor, and one that needs a gradient.
RIGHT = {
    "a result that needs none": (lambda x, w: (x * w, x + 1), lambda f, x, w: [f(x, w)[1] * w]),
    "a view of an argument": (lambda h: h[1:].t(), lambda f, x, w: [f(w * 2) ** 2]),
    "detached views": (lambda h: (h.detach()[1], h.data), lambda f, x, w: f(w * 2)),
    "a write to an argument's view": (lambda h: h[1], lambda f, x, w: [f(h := x.clone()).mul_(w[0]), h]),
    "a write to a result's view": (lambda x: (y := x * 2, y[0]), lambda f, x, w: [(r := f(x))[1].mul_(w[0]), r[0]]),
    "a detached write": (lambda x: (y := x * 2, y.detach()), lambda f, x, w: [(r := f(x))[1].mul_(w), r[0]]),
    "no_grad": (without_gradients, lambda f, x, w: [*f(w + 1, w, x), w * w]),
    "a result": (lambda x, w: x * w, lambda f, x, w: [f(x, w)]),
    "chunks": (lambda x, w: (x * w).chunk(2), lambda f, x, w: f(x, w)[1:]),
    "the second source": (lambda v, w: (v * 2, v * w), lambda f, x, w: [f(x.requires_grad_(), w)[1]]),
    "a changed argument": (lambda x, w: x.mul_(w).shape, lambda f, x, w: [f(x[1], w[0]) and x]),
    "one with a history": (lambda h: h.mul_(3).shape, lambda f, x, w: [f(h := w * 2) and h]),
    "a view with its own backward": (lambda h: Reversal.apply(h)[1:], lambda f, x, w: [f(w * 2)]),
    "enable_grad": (torch.enable_grad()(lambda x, w: x * w), lambda f, x, w: [torch.no_grad()(f)(x, w)]),
    "a later write to a result": (lambda w: (w * 2).T.bfloat16(), lambda f, x, w: [f(w).mul_(3)]),
    "a later write to an argument": (lambda h: h + 1, lambda f, x, w: [f(h := w * 2), h.mul_(3)]),
    "arguments that share memory": (lambda a, b: a * b, lambda f, x, w: [f((h := w * 2)[1:], h[:-1])]),
}
REFUSED = {
    "an overlap after a graph break": (written_after_a_break, lambda f, x, w: [f(x, w)]),
    "an overlap": (
        lambda a, b, w: (a.mul_(w), b + 1)[1],
        lambda f, x, w: [f(x.clone(), x.clone(), w).detach(), f(x[:], x[:], w)],
    ),
    "no derivative": (lambda x, w: torch.igamma(w.abs(), x.abs()), lambda f, x, w: [f(x, w)]),
}


def loss_of(function, use):
    """`w` also counts by itself, so that a gradient which leaves out the model would pass for one."""
    torch.manual_seed(0)
    x, w = torch.randn(4, 3), torch.randn(4, 3, requires_grad=True)
    return sum(part.sum() for part in (*use(function, x, w), w)), w


@pytest.mark.parametrize("name", RIGHT)
def test_right(name):
    function, use = RIGHT[name]
    got, want = loss_of(torch.compile(function, backend=backend), use), loss_of(function, use)
    assert_matches((got[0], torch.autograd.grad(*got)), (want[0], torch.autograd.grad(*want)))


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    function, use = REFUSED[name]
    loss, w = loss_of(torch.compile(function, backend=backend), use)
    assert_matches(loss, loss_of(function, use)[0])
    with pytest.raises(pumice.PumiceError, match="No gradient can pass|could not trace the model's backward"):
        torch.autograd.grad(loss, w)


def test_a_hook_is_never_left_out():
    loss, w = loss_of(torch.compile(hooked, backend=backend), lambda f, x, w: [f(w * 2)])
    assert torch.autograd.grad(loss, w)[0].unique().tolist() == [11]


def test_a_tangent_is_never_left_out():
    with forward_ad.dual_level():
        try:
            y = torch.compile(lambda x: x * 2, backend=backend)(forward_ad.make_dual(torch.ones(3), torch.ones(3)))
        except pumice.PumiceError:
            return
        assert_matches(
            forward_ad.unpack_dual(y).tangent, torch.full((3,), 2.0)
        )  # Where Dynamo leaves it to eager mode.


def test_nothing_is_saved_for_a_backward_pass(programs):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 3))
    assert torch.compile(model, backend=backend)(torch.ones(3)).requires_grad
    (method,) = programs[0]().plan.methods
    assert (len(method.inputs), len(method.outputs)) == (1, 1)


@pytest.mark.parametrize("calls", [1, 2])
def test_a_second_derivative_is_an_error(calls):
    function, w = torch.compile(lambda w: (w * 2).exp().sum(), backend=backend), torch.ones(3, requires_grad=True)
    for _ in range(calls - 1):
        function(w).backward()
    with pytest.raises(pumice.PumiceError, match="no second derivative"):
        torch.autograd.grad(function(w), w, create_graph=True)


def train(model, batches, **settings):
    """The losses and the weights must follow those of a copy in eager mode."""
    outcomes, eager = [], copy.deepcopy(model)
    for own, run in ((model, torch.compile(model, backend=backend, **settings)), (eager, eager)):
        optimizer, losses = torch.optim.SGD(own.parameters(), 0.1, momentum=0.9), []
        for x in batches:
            optimizer.zero_grad()
            losses.append(run(x).sin().mean())
            losses[-1].backward()
            optimizer.step()
        outcomes.append((losses, own.state_dict()))
    assert_matches(*outcomes)


def test_frozen_weights_and_saved_tensors_stay_on_the_device(programs):
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 7).requires_grad_(False), nn.Tanh())
    kinds = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kinds.append(type(x)) or x.detach(), lambda x: x):
        train(model, torch.randn(4, 2, 3))
    assert Saved in kinds
    inference, *training = (made() for made in programs)
    assert inference is None and len(training) == 2
    for program in training:
        (method,) = program.plan.methods
        assert not {(7, 5), (5, 7)} & {tuple(method.values[at].shape) for at in (*method.inputs, *method.outputs)}


@pytest.mark.slow
def test_a_convolutional_net_at_any_size(programs):
    layers = nn.Conv2d(2, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 3, 1)
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bilinear"))
    train(model, [torch.randn(shape) for shape in ((3, 2, 12, 14), (5, 2, 17, 9))], dynamic=True)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.project, self.norm = nn.Embedding(11, 16), nn.Linear(16, 48), nn.LayerNorm(16)

    def attend(self, x):
        heads = self.project(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, is_causal=True)

    def forward(self, tokens):
        return checkpoint(self.attend, self.table(tokens), use_reentrant=False)


@pytest.mark.slow
def test_attention_at_any_length_with_a_checkpoint():
    train(Attending(), [torch.randint(11, (2, length)) for length in (5, 37)], dynamic=True)


@pytest.mark.slow
def test_dropout_is_the_same_in_both_passes():
    """Each result is linear in `v`, so its gradient's product with `v` gives the result again."""

    def model(q, v):
        return F.dropout(F.scaled_dot_product_attention(q, q, v, dropout_p=0.3), 0.4).sum()

    q, v = torch.randn(2, 9, 8), torch.randn(2, 9, 8, requires_grad=True)
    results = [torch.compile(model, backend=backend)(q, v) for _ in range(2)]
    assert results[0] != results[1]
    for y in results:
        assert_matches((torch.autograd.grad(y, v)[0] * v).sum(), y, atol=1e-4)


@pytest.mark.slow
def test_autocast_changing_floats_and_a_retained_graph():
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)

    def model(x, gain):
        return layer(x * gain).tanh() * gain

    compiled = torch.compile(model, backend=backend)
    for gain in (0.5, 0.5, 1.5, 2.5):
        outcomes = []
        for run in (compiled, model):
            with torch.autocast("cpu", torch.bfloat16):
                y = run(x, gain).mul_(2)
            outcomes.append([y, *(torch.autograd.grad(y.sum(), layer.weight, retain_graph=True) for _ in range(2))])
        assert_matches(*outcomes, rtol=0.05, atol=0.05)


@pytest.mark.slow
def test_a_gradient_goes_back_through_the_same_packed_weight():
    """The layer is linear, so its gradient's product with the input gives the result again."""
    layer, x = nn.Linear(256, 128, bias=False).requires_grad_(False), torch.randn(4, 256, requires_grad=True)
    y = torch.compile(lambda x: layer(x).sum(), backend=backend, options={"quantize": "int4"})(x)
    assert not torch.isclose(y, layer(x).sum(), atol=1e-2)
    assert_matches((torch.autograd.grad(y, x)[0] * x).sum(), y, atol=1e-3)


@pytest.mark.slow
def test_sizes_from_data_are_saved_for_the_backward_pass():
    def weighted_parts(x, borders):
        return sum(number * part.sum() for number, part in enumerate(x.tensor_split(borders, 1)))

    x, borders = torch.randn(3, 5, requires_grad=True), torch.tensor([1, 3])
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        got = torch.autograd.grad(torch.compile(weighted_parts, backend=backend, fullgraph=True)(x, borders), x)
    assert_matches(got, torch.autograd.grad(weighted_parts(x, borders), x))


def test_a_number_is_worked_out_after_the_item_that_it_is_made_from():
    def model(x, count):
        return x * 2, count.item() + 1

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert torch.compile(model, backend=backend, fullgraph=True)(torch.ones(2), torch.tensor(4))[1] == 5
