"""What guards a model, wherever the user has put it: in `defend`, in a module around that, or among the layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.defenses.base import Defense
from feint.defenses.meetings import Meeting, meetings
from feint.defenses.stack import Defended


@dataclass(frozen=True)
class Survey:
    defenses: list[Defense]
    """All that a pass goes through."""
    front: Defended | None
    """The stack that gets the model's inputs as they are, if there is one."""

    @classmethod
    def of(cls, model: Model, x: Tensor) -> Self:
        """For a bound model and a few of its inputs."""
        met = _pass(model, x := x[:1].to(model.device))[1]
        stacks = [model.net] if isinstance(model.net, Defended) else []
        stacks += [m.module for m in reversed(met) if isinstance(m.module, Defended) and torch.equal(m.x, x.to(m.x))]
        modules = [*stacks, *(meeting.module for meeting in met)]
        defenses = (part for module in modules for part in module.modules() if isinstance(part, Defense))
        return cls(list(dict.fromkeys(defenses)), stacks[0] if stacks else None)

    @contextmanager
    def straight_through(self) -> Iterator[None]:
        """While open, gradients pass every defense that keeps the input's shape as if it changed nothing."""
        try:
            for defense in self.defenses:
                defense.straight = True
            yield
        finally:
            for defense in self.defenses:
                vars(defense).pop("straight", None)  # any trace of it would enter a stored run's fingerprint


def rejects(meeting: Meeting) -> bool:
    """Whether this was a call of a defended model with a column to reject with."""
    stack = meeting.module
    return isinstance(stack, Defended) and stack.reject_column is not None and meeting.output.ndim == 2


def inner_rejection(model: Model, x: Tensor) -> int | None:
    """The answer with which a bound model rejects, if it hands on those of a defended model inside it."""
    scores, met = _pass(model, x.to(model.device))
    for stack, _, output in filter(rejects, met):
        assert isinstance(stack, Defended) and stack.reject_column is not None
        if len(output) == len(x) and (model.output == "labels" or output.shape == scores.shape):
            answers = output.argmax(1).clamp_max(model.classes).to(scores.device)
            if (answers == scores.argmax(1)).float().mean() > 0.5:
                return stack.reject_column % output.shape[1]
    return None


def _pass(model: Model, x: Tensor) -> tuple[Tensor, list[Meeting]]:
    with model.borrowed(), meetings() as met:
        return Oracle.exact(model).scores(x), met
