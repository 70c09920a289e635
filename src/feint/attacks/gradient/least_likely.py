"""The iterative least-likely class method."""

from collections.abc import Iterator
from dataclasses import dataclass

from feint.attacks.gradient.aim import at_aim, take_aim, wanted_classes
from feint.attacks.gradient.pgd import ascend
from feint.core.attack import Attack
from feint.core.losses import LOSSES, margin
from feint.core.run import Run


@dataclass(frozen=True)
class LeastLikely(Attack):
    """BIM towards the class that scores lowest on the clean input (Kurakin et al. 2017).

    A sample stops once it reaches that class. If it never does, any wrong class on the way is a success, as
    in the paper. A target takes the place of the least likely class. The defaults are BIM's.
    """

    paper = "Kurakin et al. 2017"

    steps: int = 40
    step_size: float | None = None
    loss: str = "ce"

    def search(self, run: Run) -> Iterator[None]:
        take_aim(run, wanted_classes(-run.score(run.x), run.goal, 1)[:, 0])
        run.merit = at_aim(margin)
        return ascend(run, run.x, self.steps, self.step_size, at_aim(LOSSES[self.loss]))
