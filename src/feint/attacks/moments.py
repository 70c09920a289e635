"""Adam's running averages (Kingma and Ba 2015), kept on a run's state."""

import torch
from torch import Tensor

from feint.core.run import Run

_BETAS = (0.9, 0.999)


def reset_moments(run: Run) -> None:
    run.state.mean, run.state.square = torch.zeros_like(run.x), torch.zeros_like(run.x)


def adam_moments(run: Run, slope: Tensor, step: int, floor: float = 1e-16) -> tuple[Tensor, Tensor]:
    """The mean slope after `step` steps, and its root mean square, which overwrites `slope`.

    `floor` is added to the mean square: it is the square of Adam's epsilon.
    """
    s = run.state
    first, second = ((1 - beta) / (1 - beta**step) for beta in _BETAS)  # these weights leave no bias to correct
    s.mean.lerp_(slope, first)
    s.square.lerp_(slope.square_(), second)
    return s.mean, torch.add(s.square, floor, out=slope).sqrt_()
