"""Adversarial weight perturbation."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feint.training.batch import Batch
from feint.training.method import Inner, Method, Stage
from feint.training.methods.batches import differentiating


@dataclass(eq=False)
class AWP(Method):
    """Take the loss at the worst weights near the present ones (Wu et al. 2020).

    One step moves each layer by `gamma` times its norm, with the paper's figure for TRADES. It grows with the
    warm-up of the budget. Biases and norms stay, and the module's own weights are never touched.
    """

    paper = "Wu et al. 2020"
    stage = Stage.WEIGHTS
    partner = "pgd"

    gamma: float = 0.005

    def __post_init__(self) -> None:
        self.require("gamma", 0, 1)

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        weights: dict[str, Tensor]
        weights = {name: w for name, w in batch.net.named_parameters() if w.ndim > 1 and w.requires_grad}
        if not weights:
            return inner(batch)
        # On a copy of the batch, since taking the gradient spends the logits that it keeps.
        with differentiating(replace(batch)) as trial:
            gradients = torch.autograd.grad(inner(trial), list(weights.values()), materialize_grads=True)
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            size = self.gamma * batch.ramp * weight.detach().norm()
            weights[name] = weight + gradient / gradient.norm().clamp_min(1e-20) * size
        return inner(replace(batch, weights=weights))
