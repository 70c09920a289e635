"""The Houdini loss."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.gradient.pgd import ascend
from feint.attacks.scenes.goals import NORMS, Targets, summed
from feint.core.attack import Attack
from feint.core.run import Run


@dataclass(frozen=True)
class Houdini(Attack):
    """Ascent on the Houdini loss, for detectors and segmenters (Cissé et al. 2017).

    The loss is the chance that a standard normal draw exceeds the true class's lead, times what the task's own
    measure would lose. So effort goes to the pixels or boxes that are near the boundary and matter to mIoU or mAP.

    Unlike the paper's, a lead is measured against the mean lead of the targets that are still right: on raw logits
    a confident model has no gradient. The task loss is linearised, to one number a target. The steps are
    projected, with PGD's `steps` and `step_size`, and it returns the best iterate. The paper has no detectors.
    """

    norms = NORMS
    paper = "Cissé et al. 2017"

    steps: int = 40
    step_size: float | None = None

    def search(self, run: Run) -> Iterator[None]:
        return ascend(run, run.x, self.steps, self.step_size, summed(houdini))


def houdini(targets: Targets) -> Tensor:
    return torch.special.ndtr(-targets.lead / targets.scale) * targets.worth
