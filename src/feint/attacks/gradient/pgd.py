"""Projected gradient descent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from feint.core.attack import Attack
from feint.core.losses import LOSSES, Loss
from feint.core.run import Run


def ascend(
    run: Run,
    start: Tensor,
    steps: int,
    step_size: float | None,
    loss: Loss,
    direction: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[None]:
    """Projected steps from `start`: the threat's, or along `direction(gradient)`. The last iterate is scored too."""
    if step_size is None:
        step_size = run.eps * max(2.5 / steps, 0.1)
    state = run.state
    state.point = start
    for _ in range(steps):
        _, gradient = run.gradient(state.point, loss)
        if direction is None:
            state.point = run.threat.advance(state.point, gradient, step_size / run.eps, run.region, run.bounds)
        else:
            state.point = run.project(state.point.add(direction(gradient), alpha=step_size))
        yield
    run.score(state.point)
    yield


@dataclass(frozen=True)
class PGD(Attack):
    """Projected gradient descent from random starts (Madry et al. 2018).

    `steps` is the paper's figure for MNIST. `step_size` defaults to its 2.5 eps / steps, but at least
    eps / 10. `restarts` counts every start, the first included. Unlike the paper, it returns the best
    iterate and not the last.

    In L1 the steepest step moves one entry, which is slow to spend a budget (Tramèr and Boneh 2019). So there
    a step follows the gradient itself and the projection picks the entries; `step_size` scales it to use
    about that much of the budget.
    """

    norms = ("Linf", "L2", "L1")
    paper = "Madry et al. 2018"

    steps: int = 40
    step_size: float | None = None
    restarts: int = 1
    loss: str = "ce"

    def search(self, run: Run) -> Iterator[None]:
        for _ in range(self.restarts):
            yield from ascend(run, run.sample(), self.steps, self.step_size, LOSSES[self.loss])
