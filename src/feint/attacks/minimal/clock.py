"""A schedule that each row runs through at its own speed."""

import math

import torch
from torch import Tensor

from feint.core.run import Run

_PATIENCE = 0.03
_GAIN = 0.01
"""A row has stalled when `_PATIENCE` of its steps have not taken this share off its best distance."""
_STREAK = 3
"""More successes in a row than this mean that a row is still on its way in, and has not stalled."""
_URGE = 0.5
_MOST_URGE = 6


def wind(run: Run) -> None:
    """Start each row's schedule."""
    s = run.state
    s.time, s.idle, s.streak = run.x.new_zeros(3, len(run))
    s.record = run.found.distance


def tick(run: Run, steps: int, haste: int) -> Tensor:
    """Move on by one of `steps`, and return the share of its schedule that each row had behind it.

    A row whose best distance has stopped falling has no more use for long steps, so its time runs `haste`
    times as fast. It is finished when its time is up.
    """
    s, best = run.state, run.found.distance
    gained = (best < (1 - _GAIN) * s.record) | best.isinf() | (s.streak > _STREAK)
    s.record, s.idle = best.where(gained, s.record), (s.idle + 1).masked_fill_(gained, 0)
    now, s.time = s.time, s.time + (1 + (haste - 1) * (s.idle > max(_PATIENCE * steps, 2))) / steps
    run.finish(now >= 1)
    return now.clamp_max(1)


def urge(run: Run, met: Tensor) -> Tensor:
    """1 after a success and -1 after a failure, and more the longer a row has had the same outcome."""
    s, sign = run.state, met.to(run.x.dtype) * 2 - 1
    s.streak = (s.streak * sign).clamp_min_(0).add_(1).mul_(sign)
    return ((s.streak.abs() - 2).clamp_min_(0) * _URGE + 1).clamp_(max=_MOST_URGE) * sign


def cosine(time: Tensor, first: float, last: float) -> Tensor:
    """The value at `time` of a schedule that falls from `first` to `last` along half a cosine."""
    return torch.cos(math.pi * time).add_(1).mul_((first - last) / 2).add_(last)
