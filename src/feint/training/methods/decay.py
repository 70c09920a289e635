"""Weight decay."""

from dataclasses import dataclass

from torch import Tensor

from feint.training.batch import Batch
from feint.training.method import Inner, Method


@dataclass(eq=False)
class WeightDecay(Method):
    """Add `weight` times half the sum of the squared weights, biases and norms apart (Galloway et al. 2018).

    The default is ten times the usual one, since the paper's point is a strong penalty. It is part of the loss,
    and so comes on top of any decay in the optimiser.
    """

    paper = "Galloway et al. 2018"

    weight: float = 0.005

    def __post_init__(self) -> None:
        self.require("weight")

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        squares = sum(w.square().sum() for w in batch.net.parameters() if w.ndim > 1 and w.requires_grad)
        return inner(batch) + self.weight / 2 * squares
