"""Losses: one value a row, which attacks raise."""

from collections.abc import Callable

import torch
from torch import Tensor

from feint.core.goal import Goal

Loss = Callable[[Tensor, Goal], Tensor]


def margin(scores: Tensor, goal: Goal) -> Tensor:
    """The gap between the row's class and its closest rival (Carlini and Wagner 2017)."""
    return goal.gain(scores)


def cross_entropy(scores: Tensor, goal: Goal) -> Tensor:
    """Cross-entropy as log-odds: the same order and gradient direction, but it never rounds to zero."""
    own, others = goal.split(scores)
    if goal.reject is not None and not goal.targeted:
        # Summed, so that classifier and detector both have a say in every step.
        own = scores.gather(1, goal.classes[:, None])[:, 0].logaddexp(scores[:, goal.reject])
    return goal.towards(own - others.logsumexp(1))


def dlr(scores: Tensor, goal: Goal) -> Tensor:
    """The margin over the gap from first to third score (Croce and Hein 2020).

    A target in third place would make that a constant, so there the gap ends midway to the fourth score.
    With too few classes for the gap, it is the margin.
    """
    return goal.gain(scores) / dlr_scale(scores, 4 if goal.targeted else 3, goal.reject)


def dlr_scale(scores: Tensor, ranks: int, reject: int | None = None) -> Tensor | float:
    """The gap from the first class to the mean of those from the third to `ranks`; 1 if there are too few."""
    if reject is not None:
        scores = torch.cat([scores[:, :reject], scores[:, reject + 1 :]], 1)
    if scores.shape[1] < ranks:
        return 1.0
    top = scores.topk(ranks, dim=1).values
    return top[:, 0] - top[:, 2:].mean(1) + 1e-12


LOSSES: dict[str, Loss] = {"ce": cross_entropy, "dlr": dlr, "margin": margin}
