"""A gradient is eager's or an error, and the forward pass works either way."""

import pytest
import torch
from torch.autograd import forward_ad

import pumice
from pumice.frontend.dynamo import backend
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
}
REFUSED = {
    "a result": (lambda x, w: x * w, lambda f, x, w: [f(x, w)]),
    "chunks": (lambda x, w: (x * w).chunk(2), lambda f, x, w: f(x, w)[1:]),
    "the second source": (lambda v, w: (v * 2, v * w), lambda f, x, w: [f(x.requires_grad_(), w)[1]]),
    "a changed argument": (lambda x, w: x.mul_(w).shape, lambda f, x, w: [f(x[1], w[0]) and x]),
    "one with a history": (lambda h: h.mul_(3).shape, lambda f, x, w: [f(h := w * 2) and h]),
    "an overlap": (
        lambda a, b, w: (a.mul_(w), b + 1)[1],
        lambda f, x, w: [f(x.clone(), x.clone(), w).detach(), f(x[:], x[:], w)],
    ),
    "a graph break": (written_after_a_break, lambda f, x, w: [f(x, w)]),
    "a view with its own backward": (lambda h: Reversal.apply(h)[1:], lambda f, x, w: [f(w * 2)]),
    "enable_grad": (torch.enable_grad()(lambda x, w: x * w), lambda f, x, w: [torch.no_grad()(f)(x, w)]),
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
    with pytest.raises(pumice.PumiceError, match="inference only"):
        torch.autograd.grad(loss, w)


def test_a_hook_is_never_left_out():
    loss, w = loss_of(torch.compile(hooked, backend=backend), lambda f, x, w: [f(w * 2)])
    try:
        (gradient,) = torch.autograd.grad(loss, w)  # Where Dynamo leaves the hook to eager mode.
    except pumice.PumiceError:
        return
    assert gradient.unique().tolist() == [11]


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
