"""Dense adversary generation."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from feint.attacks.gradient.pgd import ascend
from feint.attacks.scenes.goals import NORMS, Targets, summed
from feint.core.attack import Attack
from feint.core.run import Run


@dataclass(frozen=True)
class DAG(Attack):
    """Dense adversary generation, for detectors and segmenters (Xie et al. 2017; Lu et al. 2017).

    Each step takes the pixels or boxes that still have their true class, and raises a wrong class's logit over
    that one. It stops when there are none. A detector that gives one score a box has that score lowered, along with
    those of the boxes that it suppressed, as Lu et al. lower all the boxes on an object.

    The paper has no budget, and takes up to 200 small steps along the gradient itself. Here steps are the threat's
    steepest, projected, with PGD's `steps` and `step_size`. The wrong class is the nearest, and not one drawn at
    random. Each class in an image weighs the same, or the background would take the whole budget. Boxes count from
    an IoU of 0.3 with an object, not 0.1. It returns the best iterate.
    """

    norms = NORMS
    paper = "Xie et al. 2017"

    steps: int = 40
    step_size: float | None = None

    def search(self, run: Run) -> Iterator[None]:
        return ascend(run, run.x, self.steps, self.step_size, summed(_active_leads))


def _active_leads(targets: Targets) -> Tensor:
    return -targets.lead * targets.right * targets.weights
