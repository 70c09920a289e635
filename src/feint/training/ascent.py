"""The attack inside most training methods."""

from collections.abc import Iterator
from dataclasses import dataclass

from feint.core.attack import Attack
from feint.core.losses import Loss, cross_entropy
from feint.core.run import Run

_LEAST_PATH = 2.5  # budgets, as in Madry et al. 2018: enough to cross the ball from any start


@dataclass(frozen=True)
class Ascent(Attack):
    """PGD that ends on its last iterate, as the training papers do, and so spares the pass that would score it.

    It starts from noise of `noise` times the budget. `objective` is the loss to raise. With no `step_size`, the
    steps shrink evenly from the whole budget towards zero, which finds more than as many steps of one length.
    """

    norms = ("Linf", "L2", "L1")

    steps: int = 10
    step_size: float | None = None
    noise: float = 1.0
    objective: Loss = cross_entropy

    def shares(self, eps: float) -> list[float]:
        """The length of each step, as a share of the budget."""
        if self.step_size is not None:
            return [self.step_size / eps] * self.steps
        first = max(1, 2 * _LEAST_PATH / (self.steps + 1))
        return [first * (1 - step / self.steps) for step in range(self.steps)]

    def search(self, run: Run) -> Iterator[None]:
        state = run.state
        state.point = run.x.lerp(run.sample(), self.noise) if self.noise else run.x
        for step, share in enumerate(self.shares(run.eps)):
            # No iterate but the last is wanted, so the engine looks only at the first, to see that the model works.
            _, gradient = run.gradient(state.point, self.objective, probe=step > 0)
            run.found.x = state.point = run.threat.advance(state.point, gradient, share, run.region, run.bounds)
            yield
