"""Goals that carry something more for a loss to aim at."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from feint.core.goal import Goal
from feint.core.losses import Loss, dlr_scale
from feint.core.run import Run


@dataclass(frozen=True)
class Aimed(Goal):
    """The same goal, with an `aim` for each row. The engine slices it as it does the classes."""

    aim: Tensor = field(kw_only=True)

    @classmethod
    def at(cls, goal: Goal, aim: Tensor) -> Self:
        return cls(goal.classes, goal.targeted, reject=goal.reject, aim=aim)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, classes=self.classes[rows], aim=self.aim[rows])


def take_aim(run: Run, aim: Tensor) -> None:
    """Hand `aim` to the losses of `run`. What counts as a success stays the same."""
    run.goal = Aimed.at(run.goal, aim)


def aim_of(goal: Goal) -> Tensor:
    assert isinstance(goal, Aimed)
    return goal.aim


def wanted_classes(scores: Tensor, goal: Goal, count: int) -> Tensor:
    """Up to `count` classes a row that would meet the goal, highest score first: just the target, if it has one."""
    if goal.targeted:
        return goal.classes[:, None]
    _, others = goal.split(scores.nan_to_num())
    return others.topk(min(count, goal.ways(scores.shape[1])), dim=1).indices


def at_aim(loss: Loss) -> Loss:
    """`loss` with the class that each row aims at as its target."""
    return lambda scores, goal: loss(scores, Goal(aim_of(goal), targeted=True, reject=goal.reject))


def targeted_dlr(scores: Tensor, goal: Goal) -> Tensor:
    """The lead of the class aimed at over the row's own, on DLR's scale (Croce and Hein 2020, equation 7)."""
    own, other = scores.gather(1, torch.stack([goal.classes, aim_of(goal)], 1)).unbind(1)
    if goal.reject is not None:
        own = own.maximum(scores[:, goal.reject])
    return (other - own) / dlr_scale(scores, 4, goal.reject)
