"""Training a model that randomized smoothing will certify."""

from dataclasses import dataclass

from feint.training.batch import Batch
from feint.training.method import Method
from feint.training.methods.batches import with_inputs


@dataclass(eq=False)
class Smoothing(Method):
    """Train on the noise that smoothing will add (Cohen et al. 2019): of one `sigma`, and not clipped.

    `sigma` is in the units of the inputs, as that of `feint.certify` is. An attack's examples get the noise too.
    """

    paper = "Cohen et al. 2019"

    sigma: float = 0.25

    def __post_init__(self) -> None:
        self.require("sigma")

    def transform(self, batch: Batch) -> Batch:
        noise = batch.random("smoothing").normal(*batch.x.shape[1:])
        return with_inputs(batch, batch.inputs.add(noise, alpha=self.sigma))

    def settled(self, share: float) -> bool:
        """Validation adds no noise, so it cannot tell which epoch smooths best. The last is kept."""
        return share >= 1
