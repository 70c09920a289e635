"""Mixup."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from feint.training.batch import Batch
from feint.training.method import Method, Stage
from feint.training.methods.batches import chance


@dataclass(eq=False)
class Mixup(Method):
    """Blend each sample and its label with another of the batch, by a draw from Beta(alpha, alpha) (Zhang et al. 2018).

    `alpha` is the paper's for CIFAR-10. A row keeps the larger share, and an attack goes against its class.
    """

    paper = "Zhang et al. 2018"
    stage = Stage.DATA

    alpha: float = 1.0

    def __post_init__(self) -> None:
        self.require("alpha", 1e-3)

    def transform(self, batch: Batch) -> Batch:
        x, y, generator = batch.x, batch.y, chance(batch)
        share = 0.5 - abs(generator.beta(self.alpha, self.alpha) - 0.5)
        others = torch.from_numpy(generator.permutation(len(x))).to(x.device)
        if y.ndim == 1:
            y = functional.one_hot(y, batch.learner.model.columns).to(x.dtype)
        return replace(batch, x=x.lerp(x[others], share), y=y.lerp(y[others], share))
