"""FGSM after a random step."""

from collections.abc import Iterator
from dataclasses import dataclass

from feint.attacks.gradient.pgd import ascend
from feint.core.attack import Attack
from feint.core.losses import LOSSES
from feint.core.run import Run


@dataclass(frozen=True)
class RFGSM(Attack):
    """A random step of `fraction` of the budget, then one gradient step with the rest (Tramèr et al. 2018).

    The random step leaves the sharp curvature next to the sample, which misleads FGSM on models that were
    trained against it. Half the budget is the paper's choice. The paper has only Linf. It is a baseline, and
    far too weak to show that a model is robust.
    """

    low_precision = False
    paper = "Tramèr et al. 2018"

    fraction: float = 0.5
    loss: str = "ce"

    def search(self, run: Run) -> Iterator[None]:
        direction = run.threat.steepest(run.random.normal(*run.x.shape[1:]))
        start = run.project(run.x.add(direction, alpha=self.fraction * run.eps))
        return ascend(run, start, 1, (1 - self.fraction) * run.eps, LOSSES[self.loss])
