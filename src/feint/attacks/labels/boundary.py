"""The Boundary attack."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.labels.walk import accept, approach, round_off, rounding_cost, set_out
from feint.core.attack import Attack
from feint.core.rows import length, spread
from feint.core.run import Run

_BISECTIONS = 10
_TRIAL_EVERY, _ROUND_EVERY = 4, 100
_SIDEWAYS_RATE, _INWARD_RATE = 0.35, 0.2
"""The shares of each kind of step that should succeed."""
_FIRST_STEP, _ADAPTATION = 0.01, 0.2


@dataclass(frozen=True)
class Boundary(Attack):
    """A random walk along the decision boundary: sideways on a sphere, then inwards (Brendel et al. 2018).

    Both steps start at the paper's 1% of the distance. A row sets out from noise
    that meets the goal or from `run.state.start`, whichever leads nearer.

    Unlike the paper's, the two lengths adapt after every query and not after dozens, and only every fourth
    query tries the sideways step alone.
    """

    access = "labels"
    norms = ("L2",)
    minimal = True
    needs_start = True
    paper = "Brendel et al. 2018"

    queries: int = 10_000

    def search(self, run: Run) -> Iterator[None]:
        s, on_grid = run.state, run.threat.levels is not None
        yield from set_out(run, self.queries)
        approach(run, _BISECTIONS)
        s.sideways = run.x.new_full((len(run),), _FIRST_STEP)
        s.inward = s.sideways.clone()
        for step in range(self.queries):
            if on_grid:
                round_off(run, (s.left <= rounding_cost(run)) | (step % _ROUND_EVERY == 0))
            trial = step % _TRIAL_EVERY == 0
            failed = accept(run, _proposal(run, 0 if trial else s.inward), run.live, probe=on_grid)
            rate = _SIDEWAYS_RATE if trial else _INWARD_RATE
            factor = torch.where(failed, math.exp(-_ADAPTATION * rate), math.exp(_ADAPTATION * (1 - rate)))
            if trial:
                s.sideways.mul_(factor).clamp_(1e-4, 1)
                run.finish(s.left == 0)
            s.inward.mul_(factor).clamp_(1e-6, 0.5)
            yield


def _proposal(run: Run, inward: Tensor | float) -> Tensor:
    """A random step, back to the sphere that it left, and then `inward`."""
    change = run.state.point - run.x
    noise, distance = run.random.probes("normal", 1, *change.shape[1:])[:, 0], length(change)
    change.addcmul_(noise, spread(run.state.sideways * distance, change), value=change.shape[1:].numel() ** -0.5)
    shrink = (1 - inward) * distance / length(change).clamp_min_(1e-30)
    return torch.addcmul(run.x, change, spread(shrink, change), out=change).clamp_(*run.bounds)
