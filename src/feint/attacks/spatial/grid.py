"""Searches over rotations and translations."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from feint.attacks.checks import check_counts
from feint.attacks.spatial.rendering import try_all
from feint.core.attack import Access, Attack
from feint.core.goal import Goal
from feint.core.losses import margin
from feint.core.rows import spread
from feint.core.run import Run
from feint.core.threats import Rotation

_LANES = 8
_WIDEST, _NARROWEST = 0.25, 0.01
"""The spread of the refinement's first and last proposals, as shares of the limits."""


@dataclass(frozen=True)
class SpatialGrid(Attack):
    """Every one of `angles` turns with `shifts` moves along each axis (Engstrom et al. 2019).

    The defaults are the paper's. Unlike it, the grid is tried in a scattered order that favours its edges, and a
    sample leaves at its first success.
    """

    access: ClassVar[Access] = "labels"
    norms = ("Rotation",)
    paper = "Engstrom et al. 2019"

    angles: int = 31
    shifts: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(self, "angles", "shifts")

    def search(self, run: Run) -> Iterator[None]:
        for points in self._points(run).split(_LANES):
            try_all(run, points.expand(len(run), -1, -1), _verdict)
            yield

    def _points(self, run: Run) -> Tensor:
        assert isinstance(run.threat, Rotation)
        turns, moves = (
            torch.linspace(-1, 1, count) if limit and count > 1 else torch.zeros(1)
            for count, limit in ((self.angles, run.threat.degrees), (self.shifts, run.threat.shift))
        )
        points = torch.cartesian_prod(turns, moves, moves)
        lots = torch.rand(len(points), generator=torch.Generator().manual_seed(0))
        return points[(lots / (0.1 + points.square().sum(1)) ** 3).argsort(stable=True)].to(run.x)


@dataclass(frozen=True)
class SpatialSearch(SpatialGrid):
    """The grid of `SpatialGrid`, then `queries` more between its points.

    Half of those are uniform, as in the paper's worst-of-k. The rest are feint's own: they climb from eight of the
    best points so far, by random moves that shrink.
    """

    access = "scores"

    queries: int = 512

    def search(self, run: Run) -> Iterator[None]:
        s, steps = run.state, -(-self.queries // (2 * _LANES))
        s.lanes, s.gains = run.x.new_zeros(len(run), _LANES, 3), run.x.new_full((len(run), _LANES), -torch.inf)
        if (start := vars(s).pop("start", None)) is not None:
            _offer(run, start[:, None])
        else:
            for points in self._points(run).split(_LANES):
                _offer(run, points.expand(len(run), -1, -1))
                yield
        for _ in range(steps):
            # A little beyond the limits, so that the faces and edges get their share.
            _offer(run, _allowed(run, 2.4 * run.random.fractions(_LANES, 3) - 1.2))
            yield
        for step in range(steps):
            width = _WIDEST * (_NARROWEST / _WIDEST) ** (step / steps)
            _offer(run, _allowed(run, s.lanes.add(run.random.normal(_LANES, 3), alpha=width)))
            yield


def _offer(run: Run, points: Tensor) -> None:
    """Each lane keeps the best that it was offered, so that they do not all crowd on one summit."""
    gains = try_all(run, points, margin)
    lanes, best = run.state.lanes[:, : points.shape[1]], run.state.gains[:, : points.shape[1]]
    lanes.copy_(points.where(spread(gains >= best, points), lanes))
    best.copy_(best.fmax(gains))


def _allowed(run: Run, points: Tensor) -> Tensor:
    assert isinstance(run.threat, Rotation)
    return points.clamp_(-1, 1).mul_(points.new_tensor([run.threat.degrees, run.threat.shift, run.threat.shift]).sign())


def _verdict(scores: Tensor, goal: Goal) -> Tensor:
    return torch.where(goal.met(scores), 1.0, -1.0).masked_fill_(scores.amax(1).isnan(), torch.nan)
