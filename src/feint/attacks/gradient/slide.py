"""Sparse L1 descent."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from feint.attacks.box import unblocked
from feint.attacks.gradient.pgd import ascend
from feint.attacks.gradient.sparse import sparse_direction
from feint.core.attack import Attack
from feint.core.losses import LOSSES
from feint.core.run import Run


@dataclass(frozen=True)
class SLIDE(Attack):
    """PGD in L1 whose step is shared among the steepest `fraction` of the entries (Tramèr and Boneh 2019).

    `fraction` is 1 - q for the paper's percentile q, and its default is Foolbox's. `step_size` is the L1
    length of a step, and defaults to the whole budget, as APGD's first does. The first start is the clean
    input, and the other `restarts` are random. Unlike the paper's, the projection takes the bounds into
    account, so that clipping wastes none of the budget.
    """

    norms = ("L1",)
    paper = "Tramèr and Boneh 2019"

    steps: int = 100
    step_size: float | None = None
    restarts: int = 1
    fraction: float = 0.01
    loss: str = "ce"

    def search(self, run: Run) -> Iterator[None]:
        count = math.ceil(self.fraction * run.x.shape[1:].numel())

        def direction(gradient: Tensor) -> Tensor:
            return sparse_direction(unblocked(gradient, run.state.point, run.bounds), count)

        for again in range(self.restarts):
            start = run.sample() if again else run.x
            yield from ascend(run, start, self.steps, self.step_size or run.eps, LOSSES[self.loss], direction)
