"""The elastic-net attack."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from feint.attacks.minimal.penalty import note, search_constant, survey
from feint.core.attack import Attack
from feint.core.losses import margin
from feint.core.rows import spread
from feint.core.run import Run

_PACE = 6.0
"""How far the penalty pulls an entry back in the first step, times the root of `steps`, over its expected change."""
_MOMENTUM = 0.8
_START = 2.0
"""The first c, over the least that would move an entry on a linear model."""
_MOST = 3.5
"""The strongest push on an entry, over the penalty's pull."""


@dataclass(frozen=True)
class EAD(Attack):
    """FISTA on squared distance, `beta` times the L1 distance, and c times a hinge (Chen et al. 2018).

    It keeps the example that is nearest in L1, the paper's L1 rule. `steps` is per round of the search for c,
    which is Carlini-Wagner's, as are `rounds` and `confidence`. Deviations:

    - `beta` is far above the paper's 0.001 to 0.01, where the squared distance dominates and L1 suffers. It is
      for inputs in [0, 1], and is scaled to other bounds.
    - `step_size` falls to zero in each round. By default it is set from `beta` and each row's distance.
    - The push on each entry is clipped, so that a spike in the gradient does not scatter the change.
    - Momentum is capped, and the point that it leads to is the one checked, so a step takes one pass.
    """

    norms = ("L1",)
    minimal = True
    paper = "Chen et al. 2018"

    steps: int = 200
    step_size: float | None = None
    rounds: int = 9
    beta: float = 10.0
    confidence: float = 0.0

    def search(self, run: Run) -> Iterator[None]:
        s = run.state
        run.threshold += self.confidence
        survey(run)
        s.c = _START * self._pull(run) / s.slope
        yield
        yield from search_constant(run, self.rounds, self._minimise)

    def _beta(self, run: Run) -> float:
        return self.beta * (run.bounds[1] - run.bounds[0])

    def _pull(self, run: Run) -> torch.Tensor:
        """The slope of the penalty at the largest change that an entry is expected to have."""
        return self._beta(run) + 2 * _entry(run)

    def _minimise(self, run: Run) -> Iterator[None]:
        s = run.state
        s.point, s.change = run.found.x.clone(), run.found.x - run.x
        if self.step_size is None:
            s.rate = _PACE / math.sqrt(self.steps) * _entry(run) / self._pull(run)
        else:
            s.rate = torch.full_like(s.c, self.step_size)
        for step in range(self.steps):
            scores, gradient = run.gradient(s.point, margin)
            rate = spread(s.rate, gradient) * math.cos(math.pi / 2 * step / self.steps) ** 4
            push = rate * spread(s.c * ~note(run, scores), rate)
            most = _MOST * rate * spread(self._pull(run), rate)
            change = s.point.sub_(run.x).mul_(1 - 2 * rate).add_(gradient.mul_(push).clamp_(-most, most))
            shrink = self._beta(run) * rate
            change -= torch.clamp(change, -shrink, shrink, out=gradient)
            ahead = s.change.lerp_(change, 1 + min(step / (step + 3), _MOMENTUM))
            s.point, s.change = ahead.add_(run.x).clamp_(*run.bounds), change
            yield


def _entry(run: Run) -> torch.Tensor:
    return run.state.reach.clamp_max(run.bounds[1] - run.bounds[0])
