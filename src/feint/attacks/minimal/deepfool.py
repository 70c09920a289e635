"""DeepFool."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from feint.attacks.box import diameter, unblocked
from feint.attacks.minimal.balls import dual_size
from feint.core.attack import Attack
from feint.core.rows import spread
from feint.core.run import Run

_LONGEST = 0.15
"""The longest first step, over the diameter of the input space. The limit grows with each step."""
_GROWTH = 1.15
_NUDGE = 1e-4
"""What the authors' code adds to every step, so that one from the boundary itself goes somewhere."""


@dataclass(frozen=True)
class DeepFool(Attack):
    """Step to the nearest boundary of the linearised model until one is crossed (Moosavi-Dezfooli et al. 2016).

    Each step is lengthened by `overshoot`. The first compares the boundaries with the `candidates` likeliest
    other classes, so the cost does not depend on how many there are. The defaults are from the authors' code.
    Deviations:

    - Later steps take one gradient, for the class that seems nearest by the last known slopes.
    - Entries that a bound holds stay out of the step, which would otherwise fall short.
    - A row whose margin does not rise takes ever longer steps, and a flat spot cannot fling it far.
    - With a target, a step goes to the farthest of the boundaries that remain to be crossed.
    """

    minimal = True
    paper = "Moosavi-Dezfooli et al. 2016"

    steps: int = 50
    candidates: int = 9
    overshoot: float = 0.02

    def search(self, run: Run) -> Iterator[None]:
        s = run.state
        s.point, s.gain = run.x.clone(), run.x.new_full((len(run),), -torch.inf)
        s.slopes = torch.ones_like(run.score(run.x), dtype=run.x.dtype)
        s.nudge = torch.full_like(s.gain, _NUDGE * (run.bounds[1] - run.bounds[0]))
        guarded = run.goal.reject is not None and not run.goal.targeted
        for step in range(self.steps):
            count = 1 if step else min(self.candidates, s.slopes.shape[1] - 1 - guarded)
            scores, normals = run.gradients(s.point, partial(_gains, run, count), count)
            run.finish(run.found.distance.isfinite())
            everyone = torch.arange(len(run), device=scores.device)
            gains, rivals = _gains(run, count, scores, everyone), _rivals(run, count, scores, everyone)

            free = (unblocked(normal, s.point, run.bounds).flatten(1) for normal in normals.unbind(1))
            slopes = torch.stack([dual_size(run.threat, normal) for normal in free], 1)
            if step == 0:
                s.slopes *= slopes.mean(1, keepdim=True)
            s.slopes.scatter_(1, rivals, slopes)
            distances = ((run.threshold - gains) / slopes).nan_to_num_(0)
            chosen = run.goal.towards(distances).argmax(1)

            gain = run.goal.gain(scores)
            s.nudge, s.gain = s.nudge.where(gain > s.gain, 2 * s.nudge), gain
            longest = _LONGEST * _GROWTH ** min(step, 13) * diameter(run)
            stride = ((1 + self.overshoot) * distances[everyone, chosen] + s.nudge).clamp_(0, longest)
            direction = run.threat.steepest(unblocked(normals[everyone, chosen], s.point, run.bounds))
            s.point.addcmul_(direction, spread(stride, direction)).clamp_(*run.bounds)
            yield
        run.score(s.point)


def _rivals(run: Run, count: int, scores: Tensor, rows: Tensor) -> Tensor:
    """The `count` other classes whose boundaries seem to matter most."""
    own, others = run.goal[rows].split(scores.detach())
    return ((others - own[:, None]) / run.state.slopes[rows]).topk(count, 1).indices


def _gains(run: Run, count: int, scores: Tensor, rows: Tensor) -> Tensor:
    """The goal's gain against each of those classes."""
    goal = run.goal[rows]
    return goal.towards(goal.split(scores)[0][:, None] - scores.gather(1, _rivals(run, count, scores, rows)))
