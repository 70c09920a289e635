"""Adversarial logit pairing."""

from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn import functional

from feint.training.adversarial import PGD
from feint.training.batch import Batch
from feint.training.method import Inner, Stage


@dataclass(eq=False)
class LogitPairing(PGD):
    """Train on samples and on their examples, and pull the two sets of logits together (Kannan et al. 2018).

    The penalty is `weight` times the mean squared difference, with the paper's weight for ImageNet. The examples
    are PGD's, unless another method of a combination has attacked.
    """

    paper = "Kannan et al. 2018"
    stage = Stage.PENALTY
    roles = ()

    weight: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("weight")

    def transform(self, batch: Batch) -> Batch:
        return super().transform(batch) if batch.adversarial is None else batch

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        clean = replace(batch, adversarial=None)
        return (inner(clean) + inner(batch)) / 2 + self.weight * functional.mse_loss(batch.logits, clean.logits)
