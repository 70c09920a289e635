"""Searching one member of a threat by way of a simpler one, and nothing else."""

import numpy as np
import torch
from torch import Tensor

from feint.core.ledger import Ledger
from feint.core.threat import Threat
from feint.core.threats import BlindSpot, Flow, Patch
from feint.evaluation.composite.reach import Reach


class _Inner(Ledger):
    """Its rows were right outside. Where the model rejects their new centre, there is still a goal to meet."""

    def open(self, level: int = -1) -> Tensor:
        self._lost.zero_()
        return super().open(level)


class Nested:
    """A `ledger` on some rows, for the member's ball or its patch square on. Its examples are only candidates."""

    def __init__(self, outer: Ledger, member: Threat, rows: Tensor) -> None:
        self._outer, self._member, self._rows, self._bounds = outer, member, rows, outer.exact.model.bounds
        x, ball = outer.x[rows], member
        if isinstance(member, BlindSpot):
            x, ball = member.centre(x, self._bounds), member.ball
        elif isinstance(member, Flow):
            ball = Reach(self._bounds[1] - self._bounds[0], member)
        elif isinstance(member, Patch):
            ball = member.square_on
        self.ledger = _Inner(outer.exact, [ball], x, *outer.classes(rows), random=outer.random)

    def hand_in(self) -> bool:
        """Put the examples through the outer ledger's check, and return whether every break passed it."""
        inner, outer, member, rows = self.ledger, self._outer, self._member, self._rows
        for method in np.unique(inner.method).tolist():
            chosen = torch.from_numpy(inner.method == method).to(rows.device) & outer.open()[rows]
            if chosen.any() and (method or isinstance(member, BlindSpot)):
                name = method + f" in {member.norm}" * (member is not outer.threats[0]) if method else "scale and shift"
                outer.submit_under(member, rows[chosen], self._candidates(chosen), name)
        outer.fail(rows[inner.error])
        outer.forward[rows] += inner.forward
        outer.backward[rows] += inner.backward
        outer.margin[rows] = outer.margin[rows].fmin(inner.margin)
        return not bool(((inner.held[:, -1] == 0) & outer.open()[rows] & (outer.held[rows, -1] > 0.5)).any())

    def _candidates(self, chosen: Tensor) -> Tensor:
        examples, (ball,) = self.ledger.adversarial[chosen].to(self.ledger.wide), self.ledger.threats
        if isinstance(ball, Patch):
            corners, values = torch.from_numpy(self.ledger.parameters[0]).to(examples)[chosen].tensor_split([2], 1)
            return torch.cat([corners, torch.zeros_like(corners), values], 1)
        if isinstance(ball, Reach):
            return ball.parameters(examples, self.ledger.x[chosen], self._bounds)
        return examples.flatten(1) if isinstance(self._member, BlindSpot) else examples
