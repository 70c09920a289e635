"""What an attack is after, row by row."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Goal:
    """Make the model leave each row's class, or (`targeted`) answer with it."""

    classes: Tensor
    targeted: bool = False
    reject: int | None = field(default=None, kw_only=True)
    """The column with which the model declines to answer, if it can. That answer is never a win."""

    @classmethod
    def against(cls, scores: Tensor, reject: int | None = None) -> Goal:
        """The goal of changing the class that `scores` favour."""
        return cls(_without(scores, reject).argmax(1), reject=reject)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, classes=self.classes[rows])

    def met(self, scores: Tensor) -> Tensor:
        """Whether each row's prediction, with ties settled as `argmax` does, is what the attack wants."""
        return self.won(scores.argmax(1, keepdim=True))[:, 0]

    def won(self, answers: Tensor) -> Tensor:
        """Whether each of `answers`, which broadcast against (rows, 1), is what the attack wants for its row."""
        wanted = (answers == self.classes[:, None]) == self.targeted
        return wanted if self.reject is None else wanted & (answers != self.reject)

    def split(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The score of each row's class, and all the scores with that one at minus infinity.

        Rejection takes the defender's side: it is one more rival to a target, and otherwise it stands in for the
        row's class wherever it scores higher.
        """
        column = self.classes[:, None]
        own, others = scores.gather(1, column)[:, 0], scores.scatter(1, column, -torch.inf)
        if self.reject is None or self.targeted:
            return own, others
        return own.maximum(scores[:, self.reject]), _without(others, self.reject)

    def apart(self, scores: Tensor) -> tuple[Goal, Tensor, Tensor]:
        """The two halves of fooling a model that can reject.

        They are the goal and the scores as if it could not, and how far each row is from being rejected.
        """
        assert self.reject is not None
        classes = _without(scores, self.reject)
        return replace(self, reject=None), classes, classes.amax(1) - scores[:, self.reject]

    def ways(self, columns: int) -> int:
        """How many of the `leads` can be met, with scores of this width."""
        return 1 if self.targeted else max(columns - 1 - (self.reject is not None), 1)

    def towards(self, lead: Tensor) -> Tensor:
        """Turn the lead of each row's class over the rest into a value that the attack should raise."""
        return lead if self.targeted else -lead

    def gain(self, scores: Tensor) -> Tensor:
        """How far past the decision boundary each row is, in scores: positive once the goal is met."""
        own, others = self.split(scores)
        return self.towards(own - others.amax(1))

    def leads(self, scores: Tensor) -> Tensor:
        """A gain for each way to meet the goal, shaped (rows, ways): one for each class, or one if targeted."""
        own, others = self.split(scores)
        return self.gain(scores)[:, None] if self.targeted else others - own[:, None]


def predictions(scores: Tensor) -> Tensor:
    """The top class along the last axis, or -1 for no answer.

    Minus infinity is a fair log-probability. NaN or infinity at the top is not.
    """
    return scores.argmax(-1).where(scores.amax(-1).isfinite(), -1)


def _without(scores: Tensor, column: int | None) -> Tensor:
    if column is None:
        return scores
    return scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) == column, -torch.inf)
