"""What a model computes from its weights alone becomes a recipe, which gives the same for any checkpoint."""

import torch
from torch import nn
from torch.nn import functional as F

from pumice.weights import evaluation
from tests.support import check

FOLDED = {
    "views": lambda w, v: w.T.reshape(2, 4, 6).transpose(0, 2)[1:, ::2].select(0, -1),
    "splits": lambda w, v: w.split([1, 5])[1].chunk(2, 1)[1].unbind(-1)[2],
    "joins": lambda w, v: torch.cat([torch.stack([v, v * 2], -1).T.half(), w, w[:0]]),
    "broadcasts": lambda w, v: (w[:, :1] * v).expand(2, 6, 8).reshape(12, 8),
    "weight norm": lambda w, v: w / w.norm(dim=1, keepdim=True) + w.sum(0),
    "a low-rank update": lambda w, v: w + w[:, :2] @ w[:2],
    "several results": lambda w, v: w.sort(1).values + w.max(1, keepdim=True).indices,
    "bits": lambda w, v: (w.T.contiguous().view(torch.int16) & 3).float(),
    "complex": lambda w, v: (torch.view_as_complex(w.reshape(6, 4, 2)).conj() * 1j).imag,
    "storage": lambda w, v: w.T.as_strided((3, 3), (2, 5), 1),
    "shapes alone": lambda w, v: torch.full_like(w, 2.5) + F.pad(v[1:], (0, 1)),
}


class Folded(nn.Module):
    def __init__(self, *functions):
        super().__init__()
        self.functions = functions
        self.w, self.v = nn.Parameter(torch.randn(6, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return [function(self.w, self.v) * x for function in self.functions]


def test_folded_weights_follow_the_checkpoint(monkeypatch):
    monkeypatch.setattr(evaluation, "PIECE", 5)
    model, other = (Folded(*FOLDED.values()).eval() for _ in range(2))
    x = torch.tensor(3.0)
    program = check(model, x)
    program.load_state_dict({name: value.t().contiguous().t() for name, value in other.state_dict().items()})
    torch.testing.assert_close(dict(zip(FOLDED, program(x), strict=True)), dict(zip(FOLDED, other(x), strict=True)))
