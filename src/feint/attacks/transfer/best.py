"""The recipe that transferred best when the pieces were measured."""

from dataclasses import dataclass

from feint.attacks.transfer.recipe import Recipe, TransferAttack
from feint.attacks.transfer.transforms import Noise, Translate
from feint.attacks.transfer.warps import Jitter
from feint.core.run import Run

_LARGE_SIDE = 64


@dataclass(frozen=True)
class Transfer(TransferAttack):
    """Momentum with long steps, noise, a strong affine jitter, a slight blur and a soft backward pass.

    A step takes one gradient on each surrogate, and all count equally. `step_size` defaults to eps / 4. Small images
    get less jitter and blur, since their models are seldom trained to bear much, and other inputs get neither.
    """

    paper = "feint's own"

    steps: int = 50
    step_size: float | None = None
    softness: float = 0.3
    loss: str = "ce"

    def recipe(self, run: Run) -> Recipe:
        blur, jitter = (1.0, 0.2) if min(run.x.shape[-2:]) >= _LARGE_SIDE else (0.5, 0.12)
        return Recipe(
            self.steps,
            self.step_size or run.eps * max(1 / 4, 1 / self.steps),
            transforms=[Translate(blur), Noise(0.75), Jitter(jitter)],
            softness=self.softness,
            fusion="balanced",
            loss=self.loss,
        )
