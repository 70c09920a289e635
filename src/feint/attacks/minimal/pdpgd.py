"""The primal-dual proximal gradient attack."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.box import clipped, unblocked
from feint.attacks.minimal.balls import dual_size, set_out, unit_sums
from feint.attacks.minimal.clock import tick, urge, wind
from feint.attacks.moments import adam_moments, reset_moments
from feint.core.attack import Attack
from feint.core.losses import margin
from feint.core.norms import L0, L1, L2, Linf
from feint.core.rows import length, spread
from feint.core.run import Run

_PACES = {"Linf": 5, "L2": 12, "L1": 15, "L0": 80, "Pixels": 80}
"""The first step, times the root of `steps`, over how far a changed entry is expected to move."""
_LAST_PACE = 0.01
_DUAL_PACE = 15
_LAST_DUAL_PACE = 0.1
_FIRST_PRICE = 0.35
_SMOOTH = 0.5
_SHARP = 4
"""The loss is a softplus of this many times the margin, over the margin that a row's distance spans."""
_GROWTH = 1.1
_LEAST_PRICE = 1e-4
_NEWTON_STEPS = 3


@dataclass(frozen=True)
class PDPGD(Attack):
    """Proximal Adam on the loss plus a price on the norm, which a dual step adapts (Matyasko and Chau 2021).

    `steps` and the decay of the primal and dual steps are the paper's. It sets out from `run.state.start`
    where the caller gives one. Deviations:

    - Gradients leave out entries that a bound holds back and are scaled to a dual norm of 1, and by default
      `step_size` follows each row's distance, so that one setting suits every model and norm.
    - The proximal step is solved in Adam's metric directly, and not by an inner loop of gradient steps.
    - The dual step is longer in a short run, and grows while the outcome stays the same.
    - A row whose distance has stopped falling runs through its schedule `haste` times as fast.
    """

    norms = ("Linf", "L2", "L1", "L0", "Pixels")
    minimal = True
    paper = "Matyasko and Chau 2021"

    steps: int = 500
    step_size: float | None = None
    haste: int = 2

    def search(self, run: Run) -> Iterator[None]:
        s, threat, span = run.state, run.threat, run.bounds[1] - run.bounds[0]
        yield from set_out(run)
        reset_moments(run)
        wind(run)
        s.price = s.dual = torch.full_like(s.time, math.log(_FIRST_PRICE))
        for step in range(1, self.steps):
            scores, gradient = run.gradient(s.point, margin)
            gap = (run.threshold - run.goal.gain(scores)).to(gradient.dtype).nan_to_num_()
            time, best = tick(run, self.steps - 1, self.haste), run.found.distance
            gradient = unblocked(gradient, s.point, run.bounds)
            slope = dual_size(threat, gradient.flatten(1))
            if step == 1:
                s.size = s.reach = (gap.abs() / slope).clamp_min_(1e-6 * span)
            s.reach = best.where(best.isfinite(), s.reach * _GROWTH)

            dual_pace = min(_DUAL_PACE / self.steps, 0.3) * _LAST_DUAL_PACE**time
            s.dual = s.dual.addcmul(urge(run, gap < 0), dual_pace).clamp_(math.log(_LEAST_PRICE), 0)
            s.price = s.price.lerp(s.dual, _SMOOTH)

            gradient *= spread((_SHARP * gap / (slope * s.reach)).sigmoid() / slope, gradient)
            mean, scale = adam_moments(run, gradient, step)
            rate = self._first_rate(run) * _LAST_PACE**time
            change = (s.point - run.x).addcmul_(mean / scale, spread(rate, mean))
            s.point = _proximal(run, change, scale, rate * s.price.exp()).add_(run.x).clamp_(*run.bounds)
            yield
        run.score(s.point)

    def _first_rate(self, run: Run) -> Tensor:
        """`step_size`, or a multiple of how far a changed entry is expected to move."""
        threat, reach, span = run.threat, run.state.reach, run.bounds[1] - run.bounds[0]
        if self.step_size is not None:
            return torch.full_like(reach, self.step_size)
        if isinstance(threat, L0):
            reach = torch.full_like(reach, span)
        elif isinstance(threat, L2):
            reach = reach / math.sqrt(run.x.shape[1:].numel())
        return reach.clamp_max(span) * (_PACES[threat.norm] / math.sqrt(self.steps))


def _proximal(run: Run, change: Tensor, scale: Tensor, price: Tensor) -> Tensor:
    """What minimises `price` times the norm, plus half the squared distance from `change` weighted by `scale`."""
    s, threat = run.state, run.threat
    if isinstance(threat, L0):
        inside = clipped(run, change)
        worth = unit_sums(threat.units(change.mul_(2).sub_(inside).mul_(inside).mul_(scale)))
        kept = worth.sub_(spread(2 * price * (run.bounds[1] - run.bounds[0]), worth)).sign_().clamp_min_(0)
        return threat.merge_units(threat.units(inside).mul_(kept), change.shape)
    if isinstance(threat, L1):
        cut = torch.div(spread(price, scale), scale, out=scale)
        return change.abs().sub_(cut).clamp_min_(0).copysign_(change)
    if isinstance(threat, Linf):
        change = clipped(run, change)
        size, scale = change.abs().flatten(1), scale.flatten(1)
        level = s.size.minimum(0.99 * size.amax(1))
        for _ in range(_NEWTON_STEPS):  # from the level of the step before
            over = (size - level[:, None]).clamp_min_(0).mul_(scale)
            excess = over.sum(1) - price
            level = (level + (excess / over.sign_().mul_(scale).sum(1)).nan_to_num_(0, 0, 0)).clamp_min_(0)
        s.size = level
        return change.clamp_(spread(-level, change), spread(level, change))
    # The exact answer needs its own length, for which that of the step before stands in.
    change = clipped(run, change).mul_(scale)
    shrunk = change / (scale + spread(price / s.size, scale))
    s.size = length(shrunk).clamp_min_(1e-12)
    return shrunk
