"""One step's samples, as they pass from method to method."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from feint.core.attack import Attack
from feint.core.goal import Goal
from feint.core.random import Random, derive
from feint.core.threat import Bounds, Threat
from feint.core.union import Union
from feint.training.learner import Learner


@dataclass(frozen=True, eq=False)
class Batch:
    """Change one with `dataclasses.replace`, which also forgets the logits."""

    learner: Learner
    x: Tensor
    y: Tensor
    """Class numbers, or a row of probabilities for each sample."""
    keys: np.ndarray
    """A key for each row, new at every step."""
    threat: Threat
    """The budget of the run, before any warm-up."""
    share: float = 1.0
    """How much of the run is done."""
    ramp: float = 1.0
    """How much of the budget the warm-up has reached."""
    adversarial: Tensor | None = None
    """An example for each row, once a method has attacked."""
    weights: Mapping[str, Tensor] | None = None
    """Tensors that stand in for the module's own, by their names in it."""
    index: np.ndarray | None = None
    """Each row's position in the user's data, the same in every epoch."""
    boxes: Tensor | None = None
    """Each row's object, as left, top, right and bottom in pixels."""

    @property
    def net(self) -> nn.Module:
        return self.learner.net

    @property
    def bounds(self) -> Bounds:
        return self.learner.model.bounds

    @property
    def classes(self) -> Tensor:
        """Each row's class: the likeliest, if `y` is probabilities."""
        return self.y if self.y.ndim == 1 else self.y.argmax(1)

    @property
    def inputs(self) -> Tensor:
        """What to train on: the examples if there are any, or else the samples."""
        return self.x if self.adversarial is None else self.adversarial

    @cached_property
    def logits(self) -> Tensor:
        """The logits of `inputs`, computed once."""
        return self.forward(self.inputs)

    @cached_property
    def clean_logits(self) -> Tensor:
        """The logits of `x`, computed once."""
        return self.logits if self.adversarial is None else self.forward(self.x)

    def forward(self, x: Tensor) -> Tensor:
        """The logits of any inputs, with gradients."""
        return self.learner(x, weights=self.weights)

    def random(self, purpose: str) -> Random:
        """A stream for each row."""
        return Random(derive(self.keys, purpose), self.x.device, self.x.dtype)

    def attack(self, attack: Attack, threat: Threat, goal: Goal | None = None) -> Tensor:
        """An example for every row, fooled or not. `replace(batch, learner=...)` attacks another model."""
        if not threat.eps:
            return self.x
        goal = Goal(self.classes) if goal is None else goal
        return self.learner.search(attack, threat, self.x, goal, derive(self.keys, threat.norm)).x


def select(batch: Batch, rows: np.ndarray) -> Batch:
    """These rows of the batch, which may repeat."""
    at = torch.from_numpy(rows).to(batch.x.device)
    return replace(
        batch,
        x=batch.x[at],
        y=batch.y[at],
        keys=batch.keys[rows],
        adversarial=None if batch.adversarial is None else batch.adversarial[at],
        index=None if batch.index is None else batch.index[rows],
        boxes=None if batch.boxes is None else batch.boxes[rows],
    )


def scaled(threat: Threat, factor: float) -> Threat:
    """`threat` with `factor` times the budget."""
    members = [replace(member, eps=factor * member.radius) for member in threat.members]
    return Union(*members) if isinstance(threat, Union) and factor else members[0]
