"""A first-order estimate of the margin that an attack can reach for each target class (as in MALT, Melamed 2024)."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from feint.core.attack import Attack
from feint.core.run import Run
from feint.twin.soft import Softness


@dataclass(frozen=True)
class Linearization(Attack):
    """One forward pass on the clean input, and one backward pass for each of `classes`. It is exact on a linear model.

    `classes` and `estimates` are shaped (samples, candidates), and are indexed by `state.lane`.
    """

    softness: Softness
    classes: Tensor
    estimates: Tensor

    def search(self, run: Run) -> Iterator[None]:
        classes = self.classes[run.state.lane]
        self.softness.value = 1
        scores, gradients = run.gradients(
            run.x, lambda scores, rows: run.goal[rows].leads(scores).gather(1, classes[rows]), classes.shape[1]
        )
        self.softness.value = 0
        estimates = run.goal.leads(scores).gather(1, classes).to(self.estimates)
        for column, gradient in enumerate(gradients.unbind(1)):
            change = run.threat.advance(run.x, gradient, 1, run.region, run.bounds) - run.x
            estimates[:, column] += change.mul_(gradient).flatten(1).sum(1)
        self.estimates[run.state.lane] = estimates
        yield
