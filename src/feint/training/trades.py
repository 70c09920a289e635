"""TRADES."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.gradient.aim import Aimed, aim_of
from feint.core.attack import Attack
from feint.core.goal import Goal
from feint.core.modes import evaluating
from feint.core.threat import Threat
from feint.training.adversarial import PGD
from feint.training.ascent import Ascent
from feint.training.batch import Batch
from feint.training.method import Inner, Stage


@dataclass(eq=False)
class TRADES(PGD):
    """Clean cross-entropy, plus `beta` times the divergence from the clean answer to the worst nearby one.

    From Zhang et al. 2019, with their `beta` for CIFAR-10. A larger one trades clean for robust accuracy. Unlike
    the paper, the attack starts anywhere in the ball: next to the sample, the divergence has no gradient
    but rounding error in low precision.
    """

    paper = "Zhang et al. 2019"
    stage = Stage.OBJECTIVE
    roles = ("attack", "objective")

    beta: float = 6.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("beta")

    def attack(self, threat: Threat, ramp: float) -> Attack:
        step_size = None if self.step_size is None else ramp * self.step_size
        return Ascent(self.steps, step_size, objective=lambda scores, goal: divergence(aim_of(goal), scores))

    def goal(self, batch: Batch) -> Goal:
        with torch.no_grad(), evaluating(batch.net):
            return Aimed(batch.classes, aim=batch.forward(batch.x).float())

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        clean = batch.clean_logits
        return functional.cross_entropy(clean, batch.y) + self.beta * divergence(clean, batch.logits).mean()


def divergence(logits: Tensor, others: Tensor) -> Tensor:
    """Each row's Kullback-Leibler divergence from the softmax of `logits` to that of `others`."""
    return functional.kl_div(others.log_softmax(1), logits.log_softmax(1), reduction="none", log_target=True).sum(1)
