"""Gradient ascent in a ball that shrinks after a success and grows after a failure: FMN and DDN."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.box import clipped, diameter, unblocked
from feint.attacks.checks import check_share
from feint.attacks.minimal.balls import dual_size, into_ball, set_out
from feint.attacks.minimal.clock import cosine, tick, urge, wind
from feint.core.attack import Attack
from feint.core.losses import LOSSES, cross_entropy
from feint.core.norms import L0, L1, Linf
from feint.core.rows import length, spread, unit
from feint.core.run import Run

_LAST_GAMMA = 1e-3
_LAST_PACE = 0.01
_MOMENTUM = 0.6
_WIDE_SHARE = 0.12
"""The share of the steps that follow cross-entropy whatever the loss."""
_L2_PACE = 1.5
_COUNTED_PACE = 4
_MOST_GROWTH = 0.5
_FIRST_LEAPS = {"Linf": 0.02, "L2": 0.02, "L1": 0.001, "L0": 0.001, "Pixels": 0.001}
"""How far a small ball may grow at once, over the diameter. Where the model is flat, its estimate is far too long."""


@dataclass(frozen=True)
class _AdaptiveBall(Attack):
    minimal = True

    steps: int = 100
    step_size: float | None = None
    gamma: float = 0.05
    loss: str = "margin"
    haste: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_share(self, "gamma")

    @abstractmethod
    def _project(self, run: Run, change: Tensor) -> Tensor:
        """The next iterate, for the radius on `state.radius`."""

    def search(self, run: Run) -> Iterator[None]:
        s, threat = run.state, run.threat
        yield from set_out(run)
        s.radius = threat.size(s.point - run.x)
        s.mean = torch.zeros_like(s.point)
        wind(run)
        # A count falls in whole steps, so a pause says less about whether it has settled.
        haste = math.ceil(self.haste / 3) if isinstance(threat, L0) else self.haste
        for step in range(self.steps - 1):
            loss = cross_entropy if step < _WIDE_SHARE * self.steps else LOSSES[self.loss]
            scores, gradient = run.gradient(s.point, loss)
            gradient, time = unblocked(gradient, s.point, run.bounds), tick(run, self.steps - 1, haste)
            gap = (run.threshold - run.goal.gain(scores)).to(gradient.dtype)
            _resize(run, gap, gradient, cosine(time, self.gamma, _LAST_GAMMA))
            if not isinstance(threat, Linf):
                gradient = s.mean.lerp_(unit(gradient), 1 - _MOMENTUM)
            s.point = self._project(run, self._ascend(run, gradient, cosine(time, 1, _LAST_PACE)))
            yield
        run.score(s.point)

    def _ascend(self, run: Run, gradient: Tensor, pace: Tensor) -> Tensor:
        """The change after a step along `gradient`: by default, on the scale of the change itself."""
        threat, radius, span = run.threat, run.state.radius, run.bounds[1] - run.bounds[0]
        change, stride = run.state.point - run.x, _L2_PACE * radius
        if self.step_size is not None:
            stride = torch.full_like(radius, self.step_size)
        elif isinstance(threat, Linf):
            return change.addcmul_(gradient.sign(), spread(radius * pace, change))
        elif isinstance(threat, L0):
            stride = _COUNTED_PACE * span * radius.sqrt()
        elif isinstance(threat, L1):
            stride = (radius * radius.clamp_max(span)).sqrt()
        return change.addcmul_(gradient, spread(stride * pace / length(gradient).clamp_min(1e-20), change))


def _resize(run: Run, gap: Tensor, gradient: Tensor, gamma: Tensor) -> None:
    """Shrink or grow each ball by the share `gamma`; until its first success, towards the linearised boundary."""
    s, threat, best, met = run.state, run.threat, run.found.distance, gap < 0
    farthest, counted = diameter(run), isinstance(threat, L0)
    radius = s.radius * (1 - (gamma * urge(run, met)).clamp_(-_MOST_GROWTH, _MOST_GROWTH))
    if best.isinf().any():
        slope = dual_size(threat, gradient.flatten(1)) * (run.bounds[1] - run.bounds[0] if counted else 1)
        longest = (_MOST_GROWTH * s.radius).clamp_min(_FIRST_LEAPS[threat.norm] * farthest)
        radius += (gap / slope).nan_to_num_().minimum(longest) * best.isinf()
    if counted:
        radius = radius.floor().clamp_min(1).where(met, radius.floor().maximum(s.radius + 1))
    s.radius = radius.minimum(best).where(met, radius).clamp_(max=farthest)


@dataclass(frozen=True)
class FMN(_AdaptiveBall):
    """The fast minimum-norm attack: projected ascent in a ball that adapts by `gamma` (Pintor et al. 2021).

    `gamma`, the loss and the cosine schedules are the paper's. It sets out from the boundary on the way to
    `run.state.start` where the caller gives one. These deviations remove the paper's tuning for each model:

    - By default the first step is in proportion to the ball, and in Linf it follows the gradient's signs.
      A `step_size` is the paper's: the first step's length in L2.
    - Steps leave out entries that a bound holds back, and outside Linf they have momentum.
    - The first steps follow cross-entropy, since the margin commits to the class in second place.
    - The radius changes faster while the outcome stays the same.
    - A row whose distance has stopped falling runs through its schedule `haste` times as fast, and so may
      take fewer than `steps`. In L0 it is a third of that, rounded up. With `haste=1` every row takes them all.
    """

    norms = ("Linf", "L2", "L1", "L0", "Pixels")
    paper = "Pintor et al. 2021"

    def _project(self, run: Run, change: Tensor) -> Tensor:
        return into_ball(run, change, run.state.radius)


@dataclass(frozen=True)
class DDN(_AdaptiveBall):
    """Decoupled direction and norm: ascent on cross-entropy, on a sphere that adapts by `gamma` (Rony et al. 2019).

    `steps`, `gamma` and the loss are the paper's. It shares `FMN`'s deviations, and also its first radius
    and its decay of `gamma`, where the paper starts at 1 and keeps `gamma` fixed. The paper's rounding to 8
    bits is the threat's `levels`.
    """

    norms = ("L2",)
    paper = "Rony et al. 2019"

    loss: str = "ce"

    def _project(self, run: Run, change: Tensor) -> Tensor:
        change = clipped(run, change)
        scale = run.state.radius / length(change).clamp_min(1e-20)
        return run.x.addcmul(change, spread(scale, change)).clamp_(*run.bounds)
