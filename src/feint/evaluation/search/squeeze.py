"""The gradient attack that `evaluate` uses where there is no budget."""

from torch import Tensor

from feint.attacks.minimal.balls import into_ball
from feint.core.norms import L0, L1
from feint.core.rows import spread, unit
from feint.core.run import Run
from feint.evaluation.search.climb import Climb

_SHRINK = 0.995
_BOLDNESS = 0.05
"""The share by which a success shrinks the radius further, for each unit of step size."""


class Squeeze(Climb):
    """`Climb` within a radius just short of the nearest example known: `state.known`, or a later find."""

    minimal = True

    def _set_out(self, run: Run, x: Tensor) -> Tensor:
        change = x - run.x
        if self.recipe.noise and not isinstance(run.threat, L0):
            noise = run.threat.noise(run.random, run.x.shape[1:])
            change.addcmul_(noise, spread(_radius(run), noise), value=self.recipe.noise)
        return into_ball(run, change, _radius(run))

    def _advance(self, run: Run, direction: Tensor, size: float) -> Tensor:
        nearer = run.found.distance < run.state.known
        run.state.known = (run.found.distance * (1 - _BOLDNESS * size)).where(nearer, run.state.known)
        radius, span = _radius(run), run.bounds[1] - run.bounds[0]
        if isinstance(run.threat, L0):
            return into_ball(run, unit(direction).mul_(1e4 * span), radius)
        if isinstance(run.threat, L1):
            direction, length = unit(direction), 2 * (radius * span).sqrt()
        else:
            direction, length = run.threat.steepest(direction), radius
        return into_ball(run, (run.state.x - run.x).addcmul_(direction, spread(length, direction), value=size), radius)


def _radius(run: Run) -> Tensor:
    radius = _SHRINK * run.state.known
    return radius.floor_().clamp_min_(1) if isinstance(run.threat, L0) else radius
