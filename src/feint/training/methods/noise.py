"""Training with Gaussian noise."""

from dataclasses import dataclass, replace

from torch import Tensor

from feint.training.batch import Batch
from feint.training.method import Inner, Method, Stage
from feint.training.methods.batches import noisy
from feint.training.trades import divergence


@dataclass(eq=False)
class GaussianNoise(Method):
    """Add noise to each sample, and clip it to the bounds (Ford et al. 2019).

    As in the paper, each sample's standard deviation is uniform from 0 to `sigma`, here as a share of the range.
    """

    paper = "Ford et al. 2019"
    stage = Stage.DATA
    clips = True

    sigma: float = 0.4

    def __post_init__(self) -> None:
        self.require("sigma")

    def transform(self, batch: Batch) -> Batch:
        return replace(batch, x=noisy(batch, self.sigma * batch.random("deviation").fractions(), "noise"))


@dataclass(eq=False)
class Stability(Method):
    """Add `weight` times the divergence from a sample's answer to that for a noisy copy (Zheng et al. 2016).

    `sigma` is a share of the range. The paper fine-tunes one layer against JPEG and cropping, with 0.04 and a
    weight of 0.01; the defaults here are larger, for a whole network against noise.
    """

    paper = "Zheng et al. 2016"
    clips = True

    sigma: float = 0.2
    weight: float = 1.0

    def __post_init__(self) -> None:
        self.require("sigma")
        self.require("weight")

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        shaken = batch.forward(noisy(batch, self.sigma, "stability"))
        return inner(batch) + self.weight * divergence(batch.logits, shaken).mean()
