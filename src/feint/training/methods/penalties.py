"""Penalties on how fast the model's answer changes with its input."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.goal import Goal
from feint.training.batch import Batch
from feint.training.method import Budgeted, Inner, Method
from feint.training.methods.batches import noisy, slope, tracked, with_inputs


@dataclass(eq=False)
class _SlopePenalty(Method, ABC):
    """`weight` times the squared length of an input gradient.

    With `order=2` it adds the squared change in that gradient under noise of `sigma` times the range, which
    stands for the curvature (Rifai et al. 2011).
    """

    weight: float = 1.0
    order: int = 1
    sigma: float = 0.1

    def __post_init__(self) -> None:
        self.require("weight")
        self.require("order", 1, 2, whole=True)
        self.require("sigma")

    @property
    def clips(self) -> bool:  # type: ignore[override]
        return self.order == 2

    @abstractmethod
    def values(self, batch: Batch) -> Tensor:
        """What to take the gradient of, for each row."""

    def penalty(self, batch: Batch) -> Tensor:
        """The mean of the penalised quantity."""
        gradient = self._slope(batch)
        total = gradient.square().sum()
        if self.order == 2:
            near = with_inputs(batch, noisy(batch, self.sigma, "curvature"))
            total = total + (self._slope(near) - gradient).square().sum()
        return total / len(gradient)

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        with tracked(batch) as batch:
            return inner(batch) + self.weight * self.penalty(batch)

    def _slope(self, batch: Batch) -> Tensor:
        with tracked(batch) as batch:
            return slope(self.values(batch), batch)


@dataclass(eq=False)
class InputGradient(_SlopePenalty):
    """Penalise the input gradient of the cross-entropy (Ross and Doshi-Velez 2018).

    `order=2` also penalises its change under noise of `sigma` times the range.
    """

    paper = "Ross and Doshi-Velez 2018"

    def values(self, batch: Batch) -> Tensor:
        return functional.cross_entropy(batch.logits, batch.y, reduction="none")


@dataclass(eq=False)
class Jacobian(_SlopePenalty):
    """Penalise the squared Frobenius norm of the logits' Jacobian (Sokolić et al. 2017).

    One random projection a sample estimates it without bias, so the cost does not grow with the classes (Hoffman
    et al. 2019). `order=2` also penalises the Jacobian's change under noise of `sigma` times the range.
    """

    paper = "Sokolić et al. 2017"

    weight: float = 0.01

    def values(self, batch: Batch) -> Tensor:
        signs = 2 * batch.random("projection").integers(2, batch.logits.shape[1]) - 1
        return (batch.logits * signs).sum(1)


@dataclass(eq=False)
class Margin(Budgeted):
    """Push the decision boundary beyond the budget, to first order (Matyasko and Chau 2017).

    The penalty is `weight` times the hinge loss of a robust support vector machine: the lead over the nearest
    rival must exceed 1 plus eps times its gradient's dual norm. Unlike the paper, it keeps the cross-entropy, and
    takes its norm and scale from the threat.
    """

    paper = "Matyasko and Chau 2017"

    weight: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("weight")

    def penalty(self, batch: Batch) -> Tensor:
        """The mean hinge loss."""
        self.require_norm(batch, ("Linf", "L2", "L1"))
        with tracked(batch) as batch:
            gain = Goal(batch.classes).gain(batch.logits)
            gradient = slope(gain, batch)
        steps = [threat.radius * threat.steepest(gradient.detach()) for threat in self.budget(batch).members]
        reach = torch.stack([(gradient * step).flatten(1).sum(1) for step in steps]).amax(0)
        return (1 + gain + reach).relu().mean()

    def loss(self, batch: Batch, inner: Inner) -> Tensor:
        with tracked(batch) as batch:
            return inner(batch) + self.weight * self.penalty(batch)
