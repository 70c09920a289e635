"""The Sparse-RS attack."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.movable import movable_units
from feint.core.attack import Attack
from feint.core.losses import LOSSES
from feint.core.norms import L0
from feint.core.random import Random
from feint.core.run import Run

_STAGES = (0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
_DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)
"""What `fraction` is divided by, up to each of those shares of the queries and after the last."""
_LEAST_CHANCE = 0.05


@dataclass(frozen=True)
class SparseRS(Attack):
    """Random search over which entries or pixels to send to the bounds, for one query a step (Croce et al. 2022).

    A step moves some of the changes elsewhere: at first half of `fraction` of them, and then ever fewer, on
    the authors' schedule. It sets out from `run.state.start` where the caller gives one.

    Unlike the paper's, a value goes more often to the farther bound, so that few queries paint black on
    black, and a change may stay in place and take a new colour.
    """

    access = "scores"
    norms = ("L0", "Pixels")
    paper = "Croce et al. 2022"

    queries: int = 10_000
    fraction: float = 0.3
    loss: str = "margin"

    def search(self, run: Run) -> Iterator[None]:
        s, loss, threat = run.state, LOSSES[self.loss], run.threat
        assert isinstance(threat, L0)
        free = movable_units(run)
        channels, units = threat.units(run.x).shape[1], len(free)
        budget = min(round(run.eps), units)

        def read(x: Tensor, at: Tensor) -> Tensor:
            return threat.units(x).gather(2, at[:, None].expand(-1, channels, -1))

        def judge(at: Tensor, colours: Tensor) -> Tensor:
            x = threat.units(run.x).scatter(2, at[:, None].expand_as(colours), colours)
            return run.measure(threat.merge_units(x, run.x.shape), loss)

        start, rank = vars(s).pop("start", None), run.random.fractions(units)
        if start is not None:
            start = run.project(start)
            rank += (threat.units(start) != threat.units(run.x)).any(1)[:, free]
        order = free[rank.argsort(dim=1, descending=True, stable=True)]
        s.at, s.spare = order[:, :budget].clone(), order[:, budget:].clone()
        s.colours = _corners(run, read(run.x, s.at)) if start is None else read(start, s.at)
        s.value = judge(s.at, s.colours)
        yield
        for query in range(1, self.queries if budget else 0):
            share = self.fraction / _DIVISORS[bisect_left(_STAGES, query / self.queries)]
            count = max(min(int(share * budget), units - budget), 1)
            slots = _distinct(run.random, budget, count)
            old = new = s.at.gather(1, slots)
            if units > budget:
                picks = _distinct(run.random, units - budget, count)
                waiting, moves = s.spare.gather(1, picks), run.random.integers(units, count) >= budget
                new = waiting.where(moves, old)
            at = s.at.scatter(1, slots, new)
            colours = s.colours.scatter(2, slots[:, None].expand(-1, channels, -1), _corners(run, read(run.x, new)))
            value = judge(at, colours)
            # Level moves cross plateaus, where a few changes alone do not reach the scores.
            kept = (value >= s.value)[:, None]
            s.value, s.at = value.where(kept[:, 0], s.value), at.where(kept, s.at)
            s.colours = colours.where(kept[:, None], s.colours)
            if units > budget:
                s.spare.scatter_(1, picks, old.where(kept & moves, waiting))
            yield


def _corners(run: Run, clean: Tensor) -> Tensor:
    """One of the bounds for each of these values: more often the farther."""
    low, high = run.bounds
    down = ((clean - low) / (high - low)).clamp_(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
    return torch.full_like(clean, high).masked_fill_(run.random.fractions(*clean.shape[1:]) < down, low)


def _distinct(random: Random, high: int, count: int) -> Tensor:
    """For each row, `count` different numbers below `high`: one from each of as many arcs of a turned circle."""
    turn = random.integers(high, 1)
    if count == 1:
        return turn
    arc = high // count
    return (turn + random.integers(arc, count) + arc * torch.arange(count, device=turn.device)) % high
