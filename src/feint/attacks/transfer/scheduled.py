"""An ensemble whose members take turns."""

from dataclasses import dataclass

from feint.attacks.transfer.recipe import Recipe, Schedule, TransferAttack
from feint.attacks.transfer.transforms import Noise
from feint.attacks.transfer.warps import Jitter
from feint.core.errors import InputError
from feint.core.run import Run

_PRESETS = {"untargeted": (2.5, (Noise(0.5), Jitter(0.05))), "targeted": (1.25, ())}
"""How many budgets the steps add up to, and the transforms."""


@dataclass(frozen=True)
class ScheduledEnsemble(TransferAttack):
    """After an entry to the NIPS 2017 competition: signed steps along the summed gradients of chosen surrogates.

    `schedule` lists the surrogates of each step, and repeats; by default every step asks all. The `untargeted` preset
    adds noise and a small affine jitter before each gradient. The `targeted` one has neither, and steps half as long.
    With no `preset`, the goal chooses. There is no momentum. The amounts are feint's own.
    """

    paper = "NIPS 2017 competition"

    steps: int = 20
    step_size: float | None = None
    schedule: Schedule | None = None
    preset: str | None = None
    loss: str = "ce"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset not in (None, *_PRESETS):
            raise InputError(f"{self.name}'s preset must be {' or '.join(_PRESETS)}, not {self.preset!r}.")

    def recipe(self, run: Run) -> Recipe:
        reach, transforms = _PRESETS[self.preset or ("targeted" if run.goal.targeted else "untargeted")]
        size = self.step_size or run.eps * reach * max(1 / self.steps, 0.04)
        return Recipe(self.steps, size, 0, transforms=transforms, fusion="sum", schedule=self.schedule, loss=self.loss)
