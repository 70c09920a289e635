"""The fast adaptive boundary attack."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.attacks.box import diameter
from feint.attacks.minimal.balls import dual_size, set_out
from feint.attacks.minimal.planes import to_plane
from feint.core.attack import Attack
from feint.core.rows import spread
from feint.core.run import Run

_MOST_BIAS = 0.1
_OVERSHOOT = 1.05
_RETREAT = 0.9
_PLANES = 9
_PATIENCE, _URGE = 20, 0.1
"""After so many steps with no success, a row aims further past the boundary, by this share of its gap a step."""


@dataclass(frozen=True)
class FAB(Attack):
    """Steps to the linearised boundary, biased towards the clean input (Croce and Hein 2020).

    The constants are the paper's, and `steps` is AutoAttack's. The first step compares the boundaries
    with the nine classes that score highest on the clean input. Later ones take gradients only for the
    `candidates` of those that seem nearest by their last known slopes: 9 is the paper's rule for ten classes.

    With `rivals` it follows one boundary at a time, for that many classes in turn with `restarts` for each:
    `FAB(rivals=9)` is AutoAttack's FAB-T. `restarts` counts every start. The first is the clean input, or is
    found from `run.state.start` where the caller gives one.

    With a target, which the paper does not cover, the boundary is that between the target and the best other
    class. The final search, between the best example and the clean input, is a bisection. A row that has had no
    success after 20 steps takes ever longer ones: where boundaries meet, or on a grid, it might never cross.
    """

    norms = ("Linf", "L2", "L1")
    minimal = True
    low_precision = False  # its last steps are finer than bfloat16 resolves, and it has no later ones to recover in
    paper = "Croce and Hein 2020"

    steps: int = 100
    restarts: int = 1
    rivals: int | None = None
    candidates: int = 2

    def search(self, run: Run) -> Iterator[None]:
        s = run.state
        leads = run.goal.leads(run.score(run.x))
        s.rivals = leads.topk(min(self.rivals or _PLANES, run.goal.ways(leads.shape[1]))).indices
        for rank in range(s.rivals.shape[1] if self.rivals else 1):
            s.ways = s.rivals[:, rank, None] if self.rivals else s.rivals
            yield from self._starts(run, _PATIENCE)
        s.start = run.found.x.clone()
        yield from set_out(run)

    def _starts(self, run: Run, patience: float = torch.inf) -> Iterator[None]:
        """Follow the boundaries on `state.ways`, which are columns of the goal's leads."""
        run.state.slopes = torch.ones_like(run.state.ways, dtype=run.x.dtype)
        for restart in range(self.restarts):
            if restart:
                _scatter(run)
            else:
                yield from set_out(run)
            for step in range(self.steps):
                _step(run, self.candidates if step else _PLANES, step - patience)
                yield


def _scatter(run: Run) -> None:
    """Start at random, half as far away as the best example or the budget."""
    reach = min(run.eps, diameter(run) / 4)
    noise = run.threat.noise(run.random, run.x.shape[1:])
    scale = run.found.distance.clamp_max(reach) / (2 * run.threat.size(noise).clamp_min(1e-12))
    run.state.point = run.x.addcmul(noise, spread(scale, noise)).clamp_(*run.bounds)


def _step(run: Run, count: int, overdue: float) -> None:
    s, threat = run.state, run.threat
    point, origin = s.point.flatten(1), run.x.flatten(1)
    gap, normal = _nearest_plane(run, count)
    if overdue > 0:
        gap = gap.where(run.found.distance.isfinite(), gap * (1 + _URGE * overdue))
    from_here = to_plane(threat, point, normal, gap, run.bounds)
    from_origin = to_plane(threat, origin, normal, gap + (point - origin).mul_(normal).sum(1), run.bounds)
    here, there = threat.size(from_here), threat.size(from_origin)
    bias = (here / (here + there).clamp_min(1e-20)).clamp_(max=_MOST_BIAS)[:, None]
    ahead = point.add(from_here, alpha=_OVERSHOOT).lerp_(from_origin.mul_(_OVERSHOOT).add_(origin), bias)
    ahead = ahead.clamp_(*run.bounds).view(run.x.shape)
    met = run.goal.gain(run.score(ahead)) > run.threshold
    s.point = ahead.lerp(run.x, spread(met.to(ahead.dtype) * (1 - _RETREAT), ahead)).clamp_(*run.bounds)


def _nearest_plane(run: Run, count: int) -> tuple[Tensor, Tensor]:
    """What the lead lacks at the nearest linearised boundary, and that boundary's flat normal.

    Gradients are taken for the `count` boundaries that seem nearest, by their last known slopes.
    """
    s, count = run.state, min(count, run.state.ways.shape[1])

    def nearest_gaps(scores: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        # Twice the threshold, or a step that only just arrives would not count.
        gaps = 2 * run.threshold - run.goal[rows].leads(scores).gather(1, s.ways[rows])
        at = (gaps.detach().abs() / s.slopes[rows]).topk(count, largest=False).indices
        return gaps.gather(1, at), at

    scores, normals = run.gradients(s.point, lambda *asked: -nearest_gaps(*asked)[0], count)
    rows = torch.arange(len(run), device=normals.device)
    gaps, at = nearest_gaps(scores, rows)
    gaps, normals = gaps.to(normals.dtype).nan_to_num_(0, 1e10, -1e10), normals.flatten(2)
    if s.ways.shape[1] == 1:
        return gaps[:, 0], normals[:, 0]
    slopes = dual_size(run.threat, normals)
    s.slopes.scatter_(1, at, slopes)
    nearest = (gaps.abs() / slopes).argmin(1)
    return gaps[rows, nearest], normals[rows, nearest]
