"""The fast gradient sign method."""

from collections.abc import Iterator
from dataclasses import dataclass

from feint.attacks.gradient.pgd import ascend
from feint.core.attack import Attack
from feint.core.losses import LOSSES
from feint.core.run import Run


@dataclass(frozen=True)
class FGSM(Attack):
    """One step of the whole budget from the clean input (Goodfellow et al. 2015).

    The paper has only Linf; in L2 the step follows the gradient itself. It is a baseline, and far too
    weak to show that a model is robust.
    """

    low_precision = False
    paper = "Goodfellow et al. 2015"

    loss: str = "ce"

    def search(self, run: Run) -> Iterator[None]:
        return ascend(run, run.x, 1, run.eps, LOSSES[self.loss])
