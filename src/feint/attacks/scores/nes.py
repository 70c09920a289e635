"""The NES attacks, for all scores, for the top few, and for labels alone."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.labels.walk import PROBE_RADIUS, probe_scale, walk
from feint.attacks.scores.estimates import ascend, estimate, step_length
from feint.core.attack import Attack
from feint.core.goal import Goal
from feint.core.losses import LOSSES, cross_entropy
from feint.core.rows import spread, unit
from feint.core.run import Run

_MOMENTUM = 0.9
_PLATEAU, _LEAST_SHARE = 5, 0.02


@dataclass(frozen=True)
class NES(Attack):
    """Projected ascent on gradients that are estimated from opposite Gaussian probes (Ilyas et al. 2018).

    `probes` and `smoothing`, the probes' deviation as a share of the input's range, are the paper's. As in the
    authors' code there is momentum, and the step halves when five steps gain nothing. By default it starts at
    a quarter of the budget.
    """

    access = "scores"
    paper = "Ilyas et al. 2018"

    queries: int = 10_000
    probes: int = 50
    step_size: float | None = None
    smoothing: float = 0.001
    loss: str = "ce"

    def search(self, run: Run) -> Iterator[None]:
        s, first = run.state, self.step_size or step_length(run, self.queries, self.probes)
        s.velocity, s.size = torch.zeros_like(run.x), run.x.new_full((len(run),), first)
        s.before = torch.full_like(s.size, -torch.inf)

        def move(gradient: Tensor, step: int) -> Tensor:
            if step % _PLATEAU == 1:
                s.size = s.size.where(s.value > s.before, s.size / 2).clamp_min_(_LEAST_SHARE * first)
                s.before = s.value
            s.velocity.lerp_(unit(gradient), 1 - _MOMENTUM)
            return run.threat.steepest(s.velocity) * spread(s.size, gradient)

        return ascend(run, self.queries, self.probes, LOSSES[self.loss], "normal", self.smoothing, move)


@dataclass(frozen=True)
class _Partial(Attack):
    """Start where the goal is met, and shrink the ball while steps along the estimate keep it so."""

    minimal = True
    needs_start = True
    paper = "Ilyas et al. 2018"

    queries: int = 10_000
    probes: int = 50

    @abstractmethod
    def _value(self, scores: Tensor, goal: Goal) -> Tensor:
        """What to raise, from no more than the model reveals."""

    def search(self, run: Run) -> Iterator[None]:
        def normal(run: Run, probes: Tensor) -> Tensor:
            return estimate(run, self._value, "normal", probe_scale(run, PROBE_RADIUS), probes // 2)

        return walk(run, self.queries, lambda step: max(self.probes, 2), normal)


@dataclass(frozen=True)
class NESTopK(_Partial):
    """NES on the probabilities of the `top` likeliest classes alone (Ilyas et al. 2018, partial information).

    Unlike the paper's, the iterate always meets the goal, the ball shrinks by bisection and not by a fixed
    amount, and a class that is not shown counts with an even share of the probability that is left.
    """

    access = "scores"

    top: int = 1

    def _value(self, scores: Tensor, goal: Goal) -> Tensor:
        hidden = scores.shape[1] - self.top
        if hidden > 0:
            shown, classes = scores.topk(self.top)
            rest = scores.scatter(1, classes, -torch.inf).logsumexp(1, keepdim=True) - math.log(hidden)
            scores = rest.expand_as(scores).scatter(1, classes, shown)
        return cross_entropy(scores, goal)


@dataclass(frozen=True)
class NESLabelOnly(_Partial):
    """NES on how often noise around an input meets the goal (Ilyas et al. 2018, label only).

    Unlike the paper's, each probe is its own single draw of that noise, where the paper averages 50 more around
    it, and the ball shrinks by bisection.
    """

    access = "labels"

    def _value(self, scores: Tensor, goal: Goal) -> Tensor:
        return goal.met(scores).float()
