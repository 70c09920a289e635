"""What is to be proved of a network's outputs, and the search for a counterexample."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from feint.core.limits import get_limits
from feint.proofs.graph import Graph
from feint.proofs.region import Box

_GUESSED, _MOST_GUESSES = 1 << 23, 8192
_STARTS, _STEPS = 64, 30


@dataclass(frozen=True)
class Claim:
    """Holds where each clause has a row with `matrix @ output + offset > 0`.

    The matrix is shaped (clauses, rows, outputs). A classifier has a clause of one row for each wrong class.
    """

    matrix: Tensor
    offset: Tensor

    def __len__(self) -> int:
        return len(self.matrix)

    def __getitem__(self, clauses: Tensor | slice) -> Self:
        return type(self)(self.matrix[clauses], self.offset[clauses])

    def slack(self, outputs: Tensor) -> Tensor:
        """By how much each clause holds, shaped (..., clauses)."""
        return ((outputs @ self.matrix.flatten(0, 1).T).unflatten(-1, self.offset.shape) + self.offset).amax(-1)


class Refuted(Exception):
    """A counterexample has been confirmed."""


class OutOfTime(Exception):
    pass


def check_deadline(deadline: float) -> None:
    """Raise `OutOfTime` once `time.monotonic` has passed `deadline`."""
    if time.monotonic() > deadline:
        raise OutOfTime


@dataclass(frozen=True)
class Task:
    """One claim about one region, with the caller's clock and its own check of counterexamples."""

    graph: Graph
    region: Box
    claim: Claim
    confirm: Callable[[Tensor], bool] = lambda x: False
    """Whether a flat input is a counterexample on the real model."""
    deadline: float = torch.inf
    """By `time.monotonic`."""
    seed: int = 0

    def poll(self) -> None:
        get_limits().check_timeout()
        check_deadline(self.deadline)

    def test(self, x: Tensor, slack: Tensor) -> None:
        """Raise `Refuted` if the input with the least slack is a counterexample."""
        least, at = slack.nan_to_num(torch.inf).min(0)
        if least <= 0 and self.confirm(self.region.project(x[at][None])[0]):
            raise Refuted

    def attack(self, seed: int) -> None:
        """Descent from the best of many random inputs. A third of their entries lie on a face of the box."""
        entries = max(self.graph.entries, self.claim.offset.numel())
        region, count = self.region, max(_STARTS, min(_GUESSED // entries, _MOST_GUESSES))
        shares = torch.rand(count, region.low.shape[1], generator=torch.Generator().manual_seed(self.seed + seed))
        x = region.project(region.low.lerp(region.high, shares.to(region.low) * 1.5 - 0.25))
        self.descend(x[self.claim.slack(self.graph(x)).amin(1).argsort()[:_STARTS]], _STEPS)

    def descend(self, x: Tensor, steps: int, share: float = 0.25) -> None:
        """Projected descent on the slack from each of `x`, in steps that shrink from `share` of the region."""
        x, velocity = self.region.project(x), torch.zeros_like(x)
        for step in range(steps + 1):
            self.poll()
            with torch.enable_grad():
                slack = self.claim.slack(self.graph(x.requires_grad_())).amin(1)
                total = slack.sum()
            self.test(x.detach(), slack.detach())
            if step < steps:
                (gradient,) = torch.autograd.grad(total, x)
                velocity = velocity.lerp(gradient.nan_to_num(0, 0, 0), 0.5)
                size = 2 * share * 0.02 ** (step / steps)
                x = self.region.project(x.detach() + size * self.region.lowest(velocity[None])[0])


def positive(bound: Tensor) -> Tensor:
    """Where a lower bound proves anything. Overflow and NaN never do."""
    return (bound > 0) & bound.isfinite()
