"""Creeping past a detector."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.gradient.aim import Aimed
from feint.core.norms import Linf
from feint.core.rows import accumulate, choose, length, spread, unit
from feint.core.run import Run
from feint.evaluation.search.climb import Climb
from feint.evaluation.search.squeeze import Squeeze

_FIRST_WEIGHT = 1.6  # times the temperature, so that the scale of the logits does not matter
_ADAPTATION, _RANGE = 0.15, 1000.0
_PROBES, _NUDGE = 16, 1 / 255  # pairs a step, and their reach as a share of the bounds
_LEAST_SHARE, _LEAST_LEEWAY = 0.2, 0.01


@dataclass(frozen=True)
class Evasion(Climb):
    """Ascent on a rival's lead less a weighted alarm (Carlini and Wagner 2017).

    A detector that learnt from attacks knows the marks of long steps, signs and random starts, and this leaves none.
    In place of the paper's binary search, each row's weight rises while it fools the classifier and falls while it
    does not. Where the alarm has no gradient, as when it comes from NumPy, random probes measure its slope. That
    is rough, so there each entry moves only as freely as its `leeway` says: see `leeway_of`.
    """

    leeway: Tensor

    def _direction(self, run: Run, temperature: float, size: float, step: int) -> tuple[Tensor, Tensor]:
        s = run.state

        def loss(scores: Tensor, rows: Tensor) -> Tensor:
            lead, slack = _halves(run, scores, rows)
            return (lead + _FIRST_WEIGHT * self.temperature * s.weight[rows] * slack)[:, None]

        if step == 0:
            s.weight = run.x.new_ones(len(run))
            s.opaque = length(run.gradient(s.x, lambda scores, goal: goal.apart(scores)[2])[1]) == 0
        scores, gradients = run.gradients(s.x, loss, 1)
        lead, direction = _halves(run, scores, slice(None))[0], gradients[:, 0]
        if s.opaque.any():
            hiding = unit(_measured(run, s.opaque, self.leeway)) * spread(s.weight.clamp_min(_LEAST_SHARE), direction)
            direction = choose(s.opaque, unit(direction * self.leeway) + hiding, direction)
        s.weight.mul_(torch.where(lead > 0, 1 + _ADAPTATION, 1 - _ADAPTATION)).clamp_(1 / _RANGE, _RANGE)
        return scores, direction

    def _advance(self, run: Run, direction: Tensor, size: float) -> Tensor:
        if self.minimal or not isinstance(run.threat, Linf):
            return super()._advance(run, direction, size)
        # In proportion to the gradient, and as long as a step of signs would be.
        return run.project(run.state.x.add(unit(direction), alpha=size * run.eps * math.sqrt(run.x[0].numel())))


class NearEvasion(Evasion, Squeeze):
    """The same where there is no budget."""


def leeway_of(x: Tensor) -> Tensor:
    """How much each entry varies among these samples, from 1 down. A detector notices a change where none does."""
    spreads = x.std(0, correction=0)
    return (spreads / spreads.max()).nan_to_num_(1).clamp_min_(_LEAST_LEEWAY)


def _halves(run: Run, scores: Tensor, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
    """The rival's lead, and how far each row is from being rejected."""
    goal, classes, slack = run.goal[rows].apart(scores)
    leads = goal.leads(classes)
    return leads.gather(1, goal.aim[:, None])[:, 0] if isinstance(goal, Aimed) else leads.amax(1), slack


def _measured(run: Run, rows: Tensor, leeway: Tensor) -> Tensor:
    """The direction away from rejection for the rows of this mask, from pairs of probes (Spall 1992)."""
    (low, high), x, slope = run.bounds, run.state.x, torch.zeros_like(run.x)
    for _ in range(_PROBES // 4):
        noise, asked = run.random.signs(4, *x.shape[1:]) * leeway, rows[:, None].expand(-1, 4)
        ends = (x[:, None].add(noise, alpha=way * _NUDGE * (high - low)).clamp_(low, high) for way in (1, -1))
        up, down = (run.goal.apart(run.score(end, where=asked, probe=True).flatten(0, 1))[2] for end in ends)
        accumulate(slope, noise, (up - down).view(asked.shape).nan_to_num(0, 0, 0))
    return slope
