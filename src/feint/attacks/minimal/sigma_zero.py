"""The sigma-zero attack."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from feint.attacks.box import unblocked
from feint.attacks.minimal.balls import set_out, unit_sums
from feint.attacks.minimal.clock import cosine, tick, wind
from feint.attacks.moments import adam_moments, reset_moments
from feint.core.attack import Attack
from feint.core.losses import margin
from feint.core.norms import L0
from feint.core.rows import spread
from feint.core.run import Run

_SIGMA = 1e-3
_FIRST_CUT = 0.3
_CUT_PACE = 0.01
_LAST_PACE = 0.1


@dataclass(frozen=True)
class SigmaZero(Attack):
    """Adam on the margin plus a smooth count of changes, with small changes cut to zero (Cinà et al. 2025).

    The defaults and constants are the paper's, as shares of the range of the bounds. The cut rises after a
    success and falls after a failure. Unlike in the paper it moves faster
    in runs of under 100 steps, entries that a bound holds back get no gradient, and a row stops at a single
    change. Targets and `Pixels` are additions. It sets out from `run.state.start` where the caller gives one.
    """

    norms = ("L0", "Pixels")
    minimal = True
    paper = "Cinà et al. 2025"

    steps: int = 1000
    step_size: float | None = None

    def search(self, run: Run) -> Iterator[None]:
        s, threat, span = run.state, run.threat, run.bounds[1] - run.bounds[0]
        assert isinstance(threat, L0)
        sigma, count = _SIGMA * span**2, threat.units(run.x).shape[2]
        yield from set_out(run)
        reset_moments(run)
        wind(run)
        s.cut = run.x.new_full((len(run),), _FIRST_CUT * span)
        for step in range(1, self.steps):
            scores, gradient = run.gradient(s.point, margin)
            run.finish(run.found.distance <= 1)
            met = run.goal.gain(scores) > run.threshold
            change = threat.units(s.point - run.x)
            pull = unit_sums(change.square()).add_(sigma).square_()
            slope = threat.units(unblocked(gradient, s.point, run.bounds)).mul_(spread(~met, change))
            slope = threat.merge_units(slope.addcdiv_(change, pull, value=-2 * sigma / count), run.x.shape)
            slope /= spread(slope.abs().flatten(1).amax(1).clamp_min_(1e-20), slope)

            rate = (self.step_size or span) * cosine(tick(run, self.steps - 1, haste=1), 1, _LAST_PACE)
            mean, scale = adam_moments(run, slope, step)
            s.point.addcmul_(torch.div(mean, scale, out=scale), spread(rate, mean))
            change = threat.units(s.point.clamp_(*run.bounds).sub_(run.x))
            s.cut = s.cut.addcmul(met * 2.0 - 1, rate, value=max(_CUT_PACE, 1 / self.steps)).clamp_(0, 0.99 * span)
            kept = unit_sums(change.square()).sub_(spread(s.cut.square(), change)).sign_().clamp_min_(0)
            s.point = threat.merge_units(change.mul_(kept), run.x.shape).add_(run.x).clamp_(*run.bounds)
            yield
        run.score(s.point)
