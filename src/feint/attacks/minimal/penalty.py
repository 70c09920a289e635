"""What the penalty methods share: they minimise distance plus c times a loss, and search for each row's c."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from feint.attacks.box import diameter, unblocked
from feint.attacks.minimal.balls import dual_size
from feint.core.losses import margin
from feint.core.run import Run

_SETTLED = 0.01
_ALIKE = 0.5
"""The log of the ratio within which a round bears out what was expected of it."""
_FORGETTING = 0.05


def survey(run: Run) -> None:
    """Leave on the state the margin's `slope` in the threat's norm, and the `reach` that a linear model needs."""
    s, threat = run.state, run.threat
    scores, gradient = run.gradient(run.x, margin)
    gradient = unblocked(gradient, run.x, run.bounds)
    s.slope = dual_size(threat, gradient.flatten(1))
    farthest = diameter(run)
    s.reach = ((run.threshold - margin(scores, run.goal)) / s.slope).clamp(1e-6 * farthest, 0.1 * farthest)


def search_constant(
    run: Run, rounds: int, minimise: Callable[[Run], Iterator[None]], *, hinged: bool = True
) -> Iterator[None]:
    """Raise `state.c` tenfold until a round succeeds, then bisect. A row stops at a success that gains nothing.

    `minimise` is one round, and tells `note` of each iterate. If the loss is `hinged`, the share of steps on
    which it was on shows what c the boundary needs. A success then leads to twice that, and a row stops
    after one round if that bore out the linear model's c and distance.
    """
    s = run.state
    farthest = diameter(run)
    s.low, s.high = torch.zeros_like(s.c), torch.full_like(s.c, torch.inf)
    for done in range(rounds):
        s.met, s.duty, s.before = torch.zeros_like(run.live), torch.ones_like(s.c), run.found.distance
        yield from minimise(run)
        best = run.found.distance
        s.low, s.high = s.low.where(s.met, s.c), s.c.where(s.met, s.high)
        following = torch.where(s.high.isinf(), 10 * s.c, (s.low + s.high) / 2)
        settled = best > (1 - _SETTLED) * s.before
        if hinged:
            factor = (2 * s.duty).clamp_min(0.1)
            following = (factor * s.c).where(s.met, following)
        if hinged and done == 0:
            settled = (factor.log().abs() < _ALIKE) & ((best / s.reach).log().abs() < _ALIKE)
        run.finish(s.met & settled)
        # Longer steps get a row that has yet to succeed off a plateau.
        s.c, s.reach = following, best.where(best.isfinite(), (2 * s.reach).clamp_max(farthest))


def note(run: Run, scores: Tensor) -> Tensor:
    """Record which rows meet the goal with these scores, and return them."""
    s, met = run.state, margin(scores, run.goal) > run.threshold
    s.met |= met
    s.duty.lerp_((~met).to(s.duty.dtype), _FORGETTING)
    return met
