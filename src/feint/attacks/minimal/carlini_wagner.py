"""The Carlini-Wagner attacks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.minimal.balls import highest
from feint.attacks.minimal.clock import cosine
from feint.attacks.minimal.penalty import note, search_constant, survey
from feint.attacks.moments import adam_moments, reset_moments
from feint.core.attack import Attack
from feint.core.losses import margin
from feint.core.norms import L0, L2
from feint.core.rows import assign, spread
from feint.core.run import Run

_FLOOR = 1e-24
"""Far below Adam's usual one, since outside L2 nothing scales the gradient."""
_PACE = 8
"""In L2, the length of the first step, times the root of `steps`, over the distance expected."""
_BOX_PACE = 0.5
"""In Linf and L0, the first step of an attempt, over the farthest that an entry may move."""
_LINF_CUT = 0.1
_L0_CUT = 0.3
_FINEST_CUT = 2e-3
_GROWTH = 1.1


@dataclass(frozen=True)
class CarliniWagner(Attack):
    """Adam on a hinge on the margin, with the change held small (Carlini and Wagner 2017).

    Only examples that are `confidence` past the boundary, in scores, count. In every norm, iterates are clipped
    to the bounds, since the paper's tanh all but freezes entries that start on one. Adam's `step_size` falls
    along a cosine, and by default is set from each row's distance. With the deviations below, hundreds of steps
    do the work of the paper's 10,000.

    L2 minimises squared distance plus c times the hinge. `steps` is per round of the search for c, and `rounds`
    is from the authors' code.

    - c starts at twice the value that a linear model would need, so the scale of the scores does not matter.
    - After a success, c becomes twice what that round showed to be needed, and the next starts from the best example.
    - A row stops once a round succeeds and gains under 1%, or the first one ends where a linear model would.

    Linf and L0 make attempts of up to `steps`. Each success cuts the allowed set: the limit on every entry by a
    tenth, or the entries whose change adds least to the margin. A row has `steps` times `rounds` in all.

    - The set is enforced by clipping, so there is no c. In Linf that is the paper's penalty for a small c.
    - The Linf limit starts at the distance that a linear model would need, and grows until the first success.
    - The paper stops at the first failure. Here a row goes back to its best example and cuts a third as much.
    """

    norms = ("L2", "Linf", "L0", "Pixels")
    minimal = True
    paper = "Carlini and Wagner 2017"

    steps: int = 200
    step_size: float | None = None
    rounds: int = 9
    confidence: float = 0.0

    def search(self, run: Run) -> Iterator[None]:
        s = run.state
        run.threshold += self.confidence
        survey(run)
        yield
        if isinstance(run.threat, L2):
            s.c = 4 * s.reach / s.slope
            yield from search_constant(run, self.rounds, self._minimise)
        else:
            yield from self._squeeze(run)

    def _minimise(self, run: Run) -> Iterator[None]:
        s = run.state
        s.point = run.found.x.clone()
        reset_moments(run)
        pace = _PACE / math.sqrt(run.x.shape[1:].numel() * self.steps)
        for step in range(self.steps):
            scores, gradient = run.gradient(s.point, margin)
            ascent = (run.x - s.point).addcmul_(gradient, spread(s.c * ~note(run, scores), gradient), value=0.5)
            self._adam(run, ascent, pace * s.reach, step, s.c.new_tensor(step)).clamp_(*run.bounds)
            yield

    def _squeeze(self, run: Run) -> Iterator[None]:
        s, sparse, (low, high) = run.state, isinstance(run.threat, L0), run.bounds
        s.point = run.x.clone()
        reset_moments(run)
        s.low, s.high = torch.full_like(run.x, low), torch.full_like(run.x, high)
        s.cut, s.age = torch.full_like(s.reach, _L0_CUT if sparse else _LINF_CUT), torch.zeros_like(s.reach)
        if sparse:
            s.reach, s.worth = torch.full_like(s.reach, high - low), torch.zeros_like(run.x)
        for step in range(self.steps * self.rounds):
            before = run.found.distance
            _, gradient = run.gradient(s.point, margin)
            best = run.found.distance
            won, lost = best < before, (s.age + 1 >= self.steps) & (best == before)
            s.age = (s.age + 1).masked_fill_(won | lost, 0)
            lost &= best.isfinite()
            finest = (s.cut * best < 2) if sparse else (s.cut < 3 * _FINEST_CUT)
            run.finish(lost & finest | (best <= _least(run)))
            s.cut = s.cut.where(~lost, s.cut / 3)
            assign(s.point, lost, run.found.x)
            self._adam(run, gradient, _BOX_PACE * s.reach, step, s.age)
            if sparse:
                assign(s.worth, won, s.mean)
                _freeze(run, ((won | lost) & run.live).nonzero()[:, 0])
            else:
                _narrow(run)
            s.point.clamp_(s.low, s.high)
            yield

    def _adam(self, run: Run, ascent: Tensor, rate: Tensor, step: int, age: Tensor) -> Tensor:
        """Move `state.point` in place. `age` is how far along the cosine it is. `ascent` is overwritten."""
        mean, scale = adam_moments(run, ascent, step + 1, _FLOOR)
        rate = rate if self.step_size is None else torch.full_like(rate, self.step_size)
        rate = rate * cosine(age / self.steps, 1, 0)
        return run.state.point.addcmul_(torch.div(mean, scale, out=scale), spread(rate, mean))


def _least(run: Run) -> float:
    """The least by which one distance can differ from another."""
    if isinstance(run.threat, L0):
        return 1
    return 0 if run.threat.levels is None else (run.bounds[1] - run.bounds[0]) / (run.threat.levels - 1)


def _narrow(run: Run) -> None:
    """Limit every entry to just under the best distance, or widen the limit if there is none."""
    s, best, (low, high) = run.state, run.found.distance, run.bounds
    wider = (s.reach * _GROWTH).clamp_(_least(run), high - low)
    s.reach = (best - (s.cut * best).clamp_min(_least(run))).where(best.isfinite(), wider)
    torch.sub(run.x, spread(s.reach, run.x), out=s.low).clamp_(min=low)
    torch.add(run.x, spread(s.reach, run.x), out=s.high).clamp_(max=high)


def _freeze(run: Run, rows: Tensor) -> None:
    """In these rows, free only the units that add most to the margin of the best example."""
    s, threat = run.state, run.threat
    assert isinstance(threat, L0)
    if len(rows) == 0:
        return
    x, best = run.x[rows], run.found.distance[rows]
    change = threat.units(run.found.x[rows] - x)
    worth = (change * threat.units(s.worth[rows])).sum(1).masked_fill_(change.abs().amax(1) == 0, -torch.inf)
    count = best - (s.cut[rows] * best).floor().clamp_min(1)
    free = threat.merge_units(highest(worth, count)[:, None].expand_as(change), x.shape)
    s.low[rows], s.high[rows] = (x.lerp(x.new_tensor(bound), free) for bound in run.bounds)
