"""The attacks on rounding."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.gradient.aim import aim_of, take_aim, wanted_classes
from feint.core.attack import Attack
from feint.core.goal import Goal
from feint.core.rows import unit
from feint.core.run import Run

_POWERS = {"L1": 1, "L2": 2}
_PAST_EDGE = 1e-3  # of a level
_FIRST_SWAPS, _WAIT = 0.15, 3  # a share of the values that can change level, and steps
_HALVINGS, _LOG_RANGE = 14, 16.0


@dataclass(frozen=True)
class LevelFlips(Attack):
    """Move values just over the edge of a level, those first that gain most for the budget they use.

    A gradient step in L1 or L2 spreads the budget over values that it moves too little for the model to see, and
    moves the others further than it needs to.
    """

    norms = tuple(_POWERS)

    bits: int
    steps: int = 16
    rivals: int = 3

    def search(self, run: Run) -> Iterator[None]:
        s = run.state
        s.rivals = wanted_classes(run.score(run.x), run.goal, self.rivals)
        for rank in range(s.rivals.shape[1]):
            take_aim(run, s.rivals[:, rank])
            s.point, s.slope = run.x, torch.zeros_like(run.x)
            for step in range(self.steps):
                s.slope.lerp_(unit(run.gradient(s.point, _lead)[1]), 2 / (step + 2))
                s.point = run.project(run.x + self._flips(run))
                yield
            run.score(s.point)
            yield

    def _flips(self, run: Run) -> Tensor:
        """The best change by the slope: each further level is bought while its gain covers one price a row."""
        (low, high), power, top = run.bounds, _POWERS[run.threat.norm], 2**self.bits - 1
        spacing, slope = (high - low) / top, run.state.slope.flatten(1)
        place, way = (run.x.flatten(1) - low) / spacing, slope.sign()
        edge = (place.round() - place).mul_(way).add_(0.5 + _PAST_EDGE)
        room = (top / 2 - place.round()).mul_(way).add_(top / 2)
        worth, first = slope.abs().masked_fill_(room < 1, 0), edge**power
        worth /= worth.amax(1, True).clamp_min(1e-30)

        def moves(log_price: Tensor) -> Tensor:
            purse = worth * log_price.exp()
            further = (purse / 2 - edge + 0.5).floor_().clamp_min_(0).minimum(room - 1) if power == 2 else 0
            return (edge + further).mul_(purse > first)

        least, width = place.new_full((len(place), 1), -_LOG_RANGE), 2 * _LOG_RANGE
        for _ in range(_HALVINGS):
            more = least + (width := width / 2)
            least = more.where(moves(more).pow_(power).sum(1, True) < (run.eps / spacing) ** power, least)
        return moves(least).mul_(way).mul_(spacing).view_as(run.x)


@dataclass(frozen=True)
class LevelSwaps(Attack):
    """In Linf, move ever fewer values between the two ends of their range: those that the gradient favours most.

    A value that has just moved must wait (tabu search, Glover 1989), so it leaves the summits where steps would
    circle. It does nothing where the budget spans several levels, as rounding then hides little.
    """

    norms = ("Linf",)

    bits: int
    steps: int = 40
    rivals: int = 2

    def search(self, run: Run) -> Iterator[None]:
        s, low = run.state, run.bounds[0]
        if run.eps > (spacing := (run.bounds[1] - low) / (2**self.bits - 1)):
            return
        bottom, top = (((end.flatten(1) - low) / spacing).round() for end in (run.region.low, run.region.high))
        s.span, s.rivals = top - bottom, wanted_classes(run.score(run.x), run.goal, self.rivals)
        for rank in range(s.rivals.shape[1]):
            take_aim(run, s.rivals[:, rank])
            s.up, s.wait = run.gradient(run.x, _lead)[1].flatten(1) > 0, torch.zeros_like(s.span)
            for step in range(self.steps):
                slope = run.gradient(run.region.high.where(s.up.view_as(run.x), run.region.low), _lead)[1].flatten(1)
                gains = (slope.where(~s.up, -slope) * s.span).masked_fill_((s.span == 0) | (s.wait > step), -torch.inf)
                counts = (_FIRST_SWAPS * (s.span > 0).sum(1, True)).clamp_min(1) ** max(1 - 2 * step / self.steps, 0)
                least = gains.topk(int(counts.max())).values.gather(1, counts.long() - 1)
                swapped = (gains >= least) & (gains.isfinite() & (counts < 2) | (gains > 0))
                s.up, s.wait = s.up ^ swapped, s.wait.masked_fill(swapped, step + _WAIT)
                yield


def _lead(scores: Tensor, goal: Goal) -> Tensor:
    if goal.targeted:
        return goal.gain(scores)
    return goal.leads(scores).gather(1, aim_of(goal)[:, None])
