"""The basic iterative method."""

from collections.abc import Iterator
from dataclasses import dataclass

from feint.attacks.gradient.pgd import ascend
from feint.core.attack import Attack
from feint.core.losses import LOSSES
from feint.core.run import Run


@dataclass(frozen=True)
class BIM(Attack):
    """PGD from the clean input, with nothing random (Kurakin et al. 2017).

    The defaults are PGD's. The paper's steps of 1/255 suit only 8-bit images in Linf.
    """

    paper = "Kurakin et al. 2017"

    steps: int = 40
    step_size: float | None = None
    loss: str = "ce"

    def search(self, run: Run) -> Iterator[None]:
        return ascend(run, run.x, self.steps, self.step_size, LOSSES[self.loss])
