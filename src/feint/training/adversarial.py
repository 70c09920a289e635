"""Training on examples in place of the samples, or beside them."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.goal import Goal
from feint.core.threat import Threat
from feint.training.ascent import Ascent
from feint.training.batch import Batch, select
from feint.training.method import Budgeted, Method, Stage


@dataclass(eq=False)
class Plain(Method):
    """Cross-entropy on the samples as they are. It gives no robustness."""

    paper = "the baseline"


@dataclass(eq=False)
class PGD(Budgeted):
    """Train on PGD's examples (Madry et al. 2018).

    The paper's steps are of one length, which `step_size` sets; it shrinks with the budget during a warm-up. By
    default they fall from eps towards zero, so that few of them suffice.
    """

    paper = "Madry et al. 2018"
    stage = Stage.ATTACK
    roles: ClassVar[tuple[str, ...]] = ("attack",)

    steps: int = 7
    step_size: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("steps", 1, whole=True)
        if self.step_size is not None:
            self.require("step_size", 1e-12)

    def attack(self, threat: Threat, ramp: float) -> Attack:
        """The attack for this step's `threat`, which is `ramp` times the full one. Override it to use any other."""
        return Ascent(self.steps, None if self.step_size is None else ramp * self.step_size)

    def goal(self, batch: Batch) -> Goal:
        return Goal(batch.classes)

    def examples(self, batch: Batch) -> Tensor:
        whole = self.threat or batch.threat
        if len(whole.members) > 1:
            raise InputError(f"{self.name} trains against one threat. For {whole}, choose severalthreats.")
        self.require_norm(batch, self.attack(whole, 1).norms)
        if not (threat := self.budget(batch)).eps:
            return batch.x
        return batch.attack(self.attack(threat, batch.ramp), threat, self.goal(batch))

    def transform(self, batch: Batch) -> Batch:
        return replace(batch, adversarial=self.examples(batch))


@dataclass(eq=False)
class MPGD(PGD):
    """Batches that mix PGD's examples, for a `fraction` of the rows, with clean samples (Kannan et al. 2018)."""

    paper = "Kannan et al. 2018"

    fraction: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("fraction", 0, 1)

    def examples(self, batch: Batch) -> Tensor:
        count = round(self.fraction * len(batch.x))
        if count == 0:
            return batch.x
        rows = batch.keys.argsort()[:count]
        return batch.x.index_copy(0, torch.from_numpy(rows).to(batch.x.device), super().examples(select(batch, rows)))


@dataclass(eq=False)
class FGSM(MPGD):
    """Train on one step of the whole budget from the clean input (Goodfellow et al. 2015; Kurakin et al. 2017).

    Kurakin's batches are half clean, which is `fraction=0.5`. Models learn to fool the single step, and then
    lose their robustness within an epoch; `feint.train` keeps the best epoch from before.
    """

    paper = "Kurakin et al. 2017"

    steps: int = 1
    fraction: float = 1.0

    def attack(self, threat: Threat, ramp: float) -> Attack:
        return Ascent(self.steps, threat.radius if self.step_size is None else ramp * self.step_size, noise=0)


@dataclass(eq=False)
class Fast(PGD):
    """One step of 1.25 times the budget from a random start (Wong et al. 2020)."""

    paper = "Wong et al. 2020"

    steps: int = 1

    def attack(self, threat: Threat, ramp: float) -> Attack:
        return Ascent(self.steps, 1.25 * threat.radius if self.step_size is None else ramp * self.step_size)
