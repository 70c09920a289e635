"""The gradient attack that the evaluation of a detector or a segmenter is built from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from feint.attacks.scenes.goals import Miss, Targets, summed
from feint.core.attack import Attack
from feint.core.rows import unit
from feint.core.run import Run

_LAST_SIZE, _LAST_WARMTH = 0.1, 0.03
_OVERLAP, _RANK = 0.5, 1.0
"""What a box's IoU and its rank count for, beside the lead of its class."""


@dataclass(frozen=True)
class Climb(Attack):
    """Ascent with momentum, in ever shorter steps, on a smooth count of what is still right.

    `size` is the first step and `noise` the radius of a random move before it, as shares of the budget. As `warmth`
    falls, the count heeds only the pixels near the boundary. If `warm`, it sets out from `state.start`.
    """

    steps: int
    size: float
    warmth: float
    noise: float = 0.0
    warm: bool = True

    @property
    def name(self) -> str:
        return "climb"

    def search(self, run: Run) -> Iterator[None]:
        s = run.state
        start = vars(s).pop("start")
        s.point = start if self.warm else run.x
        if self.noise:
            s.point = run.project(run.threat.sample(run.random, run.region, run.bounds, self.noise).add_(s.point))
        # A few boxes give a rougher gradient than many pixels do, so theirs is averaged over more steps.
        first, momentum = (self.size / 2, 0.8) if isinstance(run.goal, Miss) else (self.size, 0.3)
        for step in range(self.steps):
            left = 1 - step / max(self.steps - 1, 1)
            size = _LAST_SIZE + (first - _LAST_SIZE) * math.sin(left * math.pi / 2) ** 2
            warmth = _LAST_WARMTH * (self.warmth / _LAST_WARMTH) ** left
            _, gradient = run.gradient(s.point, summed(partial(_lost, warmth=warmth)))
            s.velocity = unit(gradient).add_(s.velocity, alpha=momentum) if step else unit(gradient)
            s.point = run.threat.advance(s.point, s.velocity, size, run.region, run.bounds)
            yield
        run.score(s.point)
        yield


def _lost(targets: Targets, warmth: float) -> Tensor:
    lead = targets.lead / targets.scale
    if targets.overlap is None or targets.rank is None:
        return torch.sigmoid(lead / -warmth) * targets.worth
    # A box stops counting if it takes another class, slips off its object, or sinks among the false ones.
    standing = lead + _OVERLAP * targets.overlap + _RANK * targets.rank / targets.scale
    near = torch.sigmoid(20 * (targets.overlap.detach() - 0.4))
    return -standing * near * torch.sigmoid(4 * lead.detach()).maximum(targets.right) * targets.worth
