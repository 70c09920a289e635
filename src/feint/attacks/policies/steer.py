"""A search that is short enough to run at every step of many episodes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.scores import Square
from feint.core.attack import Attack
from feint.core.losses import margin
from feint.core.rows import spread
from feint.core.run import Run

FEW_ENTRIES = 5
"""Up to here, every corner of the ball is tried."""
DIFFERENCED_ENTRIES = 64
"""Up to here, differences of scores can stand in for gradients."""
_DRAWN = 2


@dataclass(frozen=True)
class Steer(Attack):
    """The actor of Sun et al. 2022, who get a policy to do what a director wants of it.

    Theirs takes one signed step. This takes `steps` of halving length, and then tries corners of the ball, which
    need no gradient. With no `gradients`, the steps follow `differences` of scores or are left out, and `queries` of
    Square come last on all but the smallest observations.
    """

    norms = ("Linf", "L2", "L1")
    paper = "Sun et al. 2022"

    steps: int = 2
    queries: int = 30
    gradients: bool = True
    differences: bool = False
    corners: bool = True

    def search(self, run: Run) -> Iterator[None]:
        state, few = run.state, self.corners and run.x[0].numel() <= FEW_ENTRIES
        state.point = run.x
        for step in range(self.steps * (self.gradients or self.differences)):
            gradient = run.gradient(state.point, margin)[1] if self.gradients else _differences(run, 0.5 ** (step + 1))
            state.point = run.threat.advance(state.point, gradient, 0.5**step, run.region, run.bounds)
            yield
        if self.corners:
            state.point = _best(run, _corners(run) if few else _some_corners(run))
        run.score(state.point)
        yield
        if not (self.gradients or few):
            state.start = state.point
            yield from Square(queries=self.queries).search(run)


def _differences(run: Run, share: float) -> Tensor:
    """What a step each way along each entry gains. The steps are long, so that they see over a tree's plateaus."""
    point, length = run.state.point, max(share * run.eps, run.threat.levels is not None)
    axes = length * torch.eye(point[0].numel()).to(point).view(1, -1, *point.shape[1:])
    probes = (point[:, None] + torch.cat([axes, -axes], 1)).clamp(run.region.low[:, None], run.region.high[:, None])
    up, down = run.measure(probes, margin, probe=True).chunk(2, 1)
    return (up - down).nan_to_num(0, 0, 0).reshape_as(point)


def _best(run: Run, directions: Tensor) -> Tensor:
    """Of the point in hand and the ends of these directions, which are shaped (rows, count, ...)."""
    flat = run.threat.confine(directions.flatten(0, 1), 0)
    changes = (flat * spread(run.eps / run.threat.size(flat).clamp_min(1), flat)).view_as(directions)
    points = (run.x[:, None] + changes).clamp(run.region.low[:, None], run.region.high[:, None])
    points = torch.cat([run.state.point[:, None], points], 1)
    best = run.measure(points, margin, probe=True).nan_to_num(torch.inf).argmax(1)
    return run.project(points[torch.arange(len(run), device=best.device), best])


def _some_corners(run: Run) -> Tensor:
    """All entries up, all down, and a few at random."""
    level = torch.ones_like(run.x[:, None])
    return torch.cat([level, -level, run.random.probes("signs", _DRAWN, *run.x.shape[1:])], 1)


def _corners(run: Run) -> Tensor:
    """Every choice of signs and, for the norms whose balls reach further that way, every single entry."""
    entries = run.x[0].numel()
    corners = run.x.new_tensor(list(itertools.product((-1, 1), repeat=entries)))
    if run.threat.norm != "Linf":
        axes = torch.eye(entries).to(corners)
        corners = torch.cat([corners, axes, -axes])
    return corners.view(1, -1, *run.x.shape[1:]).repeat(len(run), 1, *(1,) * (run.x.ndim - 1))
