"""Training objectives, most of which are known to distort the loss surface. None uses feint's code."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, normalize

Objective = Callable[[nn.Module, Tensor, Tensor], Tensor]
EPS = 8 / 255


def perturb(x: Tensor, loss: Callable[[Tensor], Tensor], steps: int, eps: float = EPS, noise: float = 1) -> Tensor:
    """Return `x` after `steps` of PGD on `loss`, from a uniform start within `noise` times `eps`."""
    perturbed = (x + noise * eps * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(loss(perturbed.requires_grad_()), perturbed)
        perturbed = (perturbed.detach() + 1.25 * eps / steps * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return perturbed


def compute_adversarial_loss(
    model: nn.Module, x: Tensor, y: Tensor, steps: int = 1, smoothing: float = 0, **options: float
) -> Tensor:
    """Adversarial training: by default, with one step from a random start (Wong et al. 2020)."""
    perturbed = perturb(x, lambda x: cross_entropy(model(x), y), steps, **options)
    return cross_entropy(model(perturbed), y, label_smoothing=smoothing)


compute_overfitting_loss = partial(compute_adversarial_loss, eps=0.2, noise=0)
"""FGSM with a large budget and no random start, which overfits catastrophically (Wong et al. 2020)."""


def compute_smoothing_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Label smoothing with Gaussian noise (Shafahi et al. 2019)."""
    return cross_entropy(model(x + 0.1 * torch.randn_like(x)), y, label_smoothing=0.8)


def compute_squeezing_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Logit squeezing with Gaussian noise (Shafahi et al. 2019)."""
    logits = model(x + 0.1 * torch.randn_like(x))
    return cross_entropy(logits, y) + 0.5 * logits.square().sum(1).mean()


def compute_scattering_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Feature scattering (Zhang and Wang 2019): one step on the transport cost between two batches' logits."""
    clean = normalize(model(x).detach())

    def compute_transport_cost(perturbed: Tensor) -> Tensor:
        cost = 1 - clean @ normalize(model(perturbed)).T
        plan = (-cost.detach().float() / 0.05).softmax(1)
        for _ in range(3):
            plan = normalize(normalize(plan, 1, dim=0), 1, dim=1)
        return (plan * cost).sum()

    return cross_entropy(model(perturb(x, compute_transport_cost, 1)), y, label_smoothing=0.5)


def compute_interpolation_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Adversarial interpolation (Zhang and Xu 2020): one step towards another sample's logits."""
    other = normalize(model(x).detach().flip(0))
    perturbed = perturb(x, lambda x: (normalize(model(x)) * other).sum(), 1)
    return cross_entropy(model(perturbed), y, label_smoothing=0.5)


def compute_trades_loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """TRADES (Zhang et al. 2019)."""

    def compute_divergence(perturbed: Tensor, clean: Tensor) -> Tensor:
        return kl_div(model(perturbed).log_softmax(1), clean.log_softmax(1), reduction="batchmean", log_target=True)

    clean = model(x)
    perturbed = perturb(x, partial(compute_divergence, clean=clean.detach()), 1)
    return cross_entropy(clean, y) + 6 * compute_divergence(perturbed, clean)
