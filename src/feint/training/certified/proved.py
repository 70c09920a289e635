"""What the methods that train on a certificate have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.threat import Threat
from feint.proofs.classifier import graph_of
from feint.training.batch import Batch, scaled
from feint.training.method import Budgeted, Course, Inner, Stage

_LATE = 0.8


@dataclass(eq=False)
class Proved(Budgeted, ABC):
    """Cross-entropy on the worst logits that a proof allows, at `inflation` times the budget.

    A margin beyond the budget carries over to new samples. The share of the ordinary loss falls from 1 to `ordinary`
    over the warm-up: without it, a model learns to give one answer, which is the easiest thing to prove.
    """

    stage = Stage.OBJECTIVE
    roles: ClassVar[tuple[str, ...]] = ("objective",)
    certifies = True

    inflation: float = 1.0
    ordinary: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("inflation", 1e-6)
        self.require("ordinary", 0, 1)

    @abstractmethod
    def check(self, threat: Threat) -> None:
        """Refuse a threat that its proofs do not cover."""

    @abstractmethod
    def leads(self, batch: Batch, threat: Threat) -> Tensor:
        """Lower bounds on the lead of each row's class over each class."""

    def start(self, course: Course) -> None:
        """Training is wasted on a model that the proofs will refuse afterwards."""
        self.check(self.threat or course.threat)
        with course.learner.model.borrowed():
            graph_of(course.learner.model, course.sample(3).x)

    def settled(self, share: float) -> bool:
        """Certified accuracy rises until the end, so an earlier epoch would win only by the luck of the split."""
        return share >= _LATE

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        self.check(self.threat or batch.threat)
        share = 1 - batch.ramp * (1 - self.ordinary)
        # First, since a pass in training mode may change a buffer that the gradient of the bounds needs.
        ordinary = inner(batch) if share else None
        with torch.autocast(batch.x.device.type, enabled=False):
            leads = self.leads(batch, scaled(self.budget(batch), self.inflation))
            worst = functional.cross_entropy(-leads, batch.y)
        return worst if ordinary is None else worst.lerp(ordinary.to(worst), share)
