"""The SPSA attack."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from feint.attacks.moments import adam_moments, reset_moments
from feint.attacks.movable import movable
from feint.attacks.scores.estimates import ascend, step_length
from feint.core.attack import Attack
from feint.core.losses import LOSSES
from feint.core.run import Run


@dataclass(frozen=True)
class SPSA(Attack):
    """Adam on gradients that are estimated from opposite probes of random signs (Uesato et al. 2018).

    `smoothing` is the paper's delta, as a share of the input's range. `probes` counts both sides of a pair, so
    the defaults are 100 steps on a batch of 128. The paper's `step_size`, 0.01 at a budget of 8/255, suits no
    other budget, so by default it is a quarter of the budget.
    """

    access = "scores"
    paper = "Uesato et al. 2018"

    queries: int = 25_701
    probes: int = 256
    step_size: float | None = None
    smoothing: float = 0.01
    loss: str = "margin"

    def search(self, run: Run) -> Iterator[None]:
        reset_moments(run)
        size = self.step_size or step_length(run, self.queries, self.probes)
        rate = size / run.threat.diameter(int(movable(run).count_nonzero()), (0, 1))

        def adam(gradient: Tensor, step: int) -> Tensor:
            mean, deviation = adam_moments(run, gradient, step)
            return (mean / deviation).mul_(rate)

        return ascend(run, self.queries, self.probes, LOSSES[self.loss], "signs", self.smoothing, adam)
