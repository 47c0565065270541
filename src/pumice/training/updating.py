"""What follows the gradients: scaling, accumulating, clipping and the optimizer. It is traced with the model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pumice.errors import LoweringError
from pumice.frontend.constants import deferred
from pumice.training.learner import Learner, moment_name, number_name
from pumice.training.optimizers import shared_factors, update

SCALE, _STREAK, _GATHERED = "trainer.loss_scale", "trainer.good_steps", "trainer.gathered_batches"

_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000  # As in torch.amp.GradScaler.
LEAST_SCALE, _GREATEST_SCALE = 2.0**-8, 2.0**32
_CLIP_EPSILON = 1e-6  # As in clip_grad_norm_.


@dataclass(frozen=True)
class Regime:
    """See `pumice.trainer` for what each means."""

    max_grad_norm: float | None
    accumulate: int
    recompute: bool | None
    scales_loss: bool

    def __post_init__(self) -> None:
        limit = self.max_grad_norm
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int | float) or not limit > 0):
            raise LoweringError(f"max_grad_norm={limit!r} is not a positive number. None leaves gradients as they are.")
        if type(self.accumulate) is not int or self.accumulate < 1:
            raise LoweringError(f"accumulate={self.accumulate!r} is not a whole number of batches, of 1 or more.")
        if self.recompute not in (None, False, True):
            raise LoweringError(f"recompute={self.recompute!r} is not known. Use one of None, False, True.")

    def initial(self, learner: Learner) -> dict[str, Tensor]:
        """The state that it needs of its own."""
        state = {SCALE: torch.tensor(_FIRST_SCALE), _STREAK: torch.tensor(-1)} if self.scales_loss else {}
        if self.accumulate > 1:
            state[_GATHERED] = torch.tensor(0)
            for name in learner.trained:
                like = learner.initial[name]
                state[_sum_name(name)] = deferred.zeros(like.shape, torch.promote_types(like.dtype, torch.float32))
        return state


def _sum_name(parameter: str) -> str:
    return f"trainer.gradient.{parameter}"


def stepped(
    learner: Learner,
    regime: Regime,
    before: Mapping[str, Tensor],
    changed: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor],
    loss: Tensor,
) -> tuple[dict[str, Tensor], Tensor]:
    """The new state, and the gradients' norm. If that is not finite, all stays as it was `before`, but for the scale.

    The forward pass has `changed` some tensors. Each new value reads only old ones that come later in the result, or
    its own, so that none has to be copied before it is overwritten.
    """
    gain = 1 / before[SCALE].to(learner.precision) if regime.scales_loss else torch.ones((), dtype=learner.precision)
    if regime.accumulate > 1:
        share, gain = gain / regime.accumulate, torch.ones_like(gain)
        gradients = {name: torch.addcmul(before[_sum_name(name)], x, share) for name, x in gradients.items()}
    norms = torch.stack([torch.linalg.vector_norm(x, dtype=learner.precision) for x in gradients.values()])
    norm = torch.where(loss.isfinite(), torch.linalg.vector_norm(norms) * gain, math.nan)
    sound = taken = norm.isfinite()
    if regime.accumulate > 1:
        taken = sound & (before[_GATHERED] + 1 >= regime.accumulate)
    if regime.max_grad_norm is not None:
        gain = gain * (regime.max_grad_norm / (norm + _CLIP_EPSILON)).clamp(max=1.0)

    kept = {name: torch.where(sound, x, before[name]) for name, x in changed.items()}
    after = _optimized(learner, {**before, **kept}, gradients, gain, taken)
    after |= {name: x for name, x in kept.items() if name not in after}
    if regime.accumulate > 1:
        for name, total in gradients.items():
            after[_sum_name(name)] = torch.where(taken, 0.0, torch.where(sound, total, before[_sum_name(name)]))
        after[_GATHERED] = torch.where(taken, 0, before[_GATHERED] + sound)
    if regime.scales_loss:
        after |= _rescaled(before[SCALE], before[_STREAK], sound, loss.isfinite())
    return after, norm


def _optimized(
    learner: Learner, state: Mapping[str, Tensor], gradients: Mapping[str, Tensor], gain: Tensor, taken: Tensor
) -> dict[str, Tensor]:
    after, unchanged = dict[str, Tensor](), dict[str, Tensor]()
    for cohort in (x for x in learner.cohorts if not gradients.keys().isdisjoint(x.members)):
        rule, count = cohort.rule, state[cohort.count]
        numbers = {name: state[number_name(name)][cohort.group] for name in rule.NUMBERS}
        factors = shared_factors(rule, numbers, (count + 1).to(gain.dtype), gain, taken)
        for name in (x for x in cohort.members if x in gradients):
            names = [name, *(moment_name(name, moment) for moment in rule.moments)]
            parameter, *moments = (state[x] for x in names)
            new = dict(zip(names, update(rule, parameter, gradients[name], moments, factors), strict=True))
            after |= {x: new[x] for x in (name, *reversed(names[1:]))}
        after[cohort.count] = count + taken
        unchanged |= {number_name(name): state[number_name(name)] for name in rule.NUMBERS}
    return after | unchanged  # The numbers are state because the host changes them.


def _rescaled(scale: Tensor, streak: Tensor, sound: Tensor, has_loss: Tensor) -> dict[str, Tensor]:
    """Without a finite loss, the scale is not at fault. Until a step is good it is a guess, and falls fast."""
    grows = sound & (streak + 1 >= _GROWTH_INTERVAL)
    factor = torch.where(grows, 2.0, torch.where(sound | ~has_loss, 1.0, torch.where(streak < 0, 1 / 16, 1 / 2)))
    return {
        SCALE: (scale * factor).clamp(LEAST_SCALE, _GREATEST_SCALE),
        _STREAK: torch.where(sound, torch.where(grows, 0, streak + 1), streak.clamp(max=0)),
    }
