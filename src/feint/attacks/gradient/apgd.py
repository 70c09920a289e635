"""Auto-PGD."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from feint.attacks.box import unblocked
from feint.attacks.gradient.aim import at_aim, take_aim, targeted_dlr, wanted_classes
from feint.attacks.gradient.sparse import sparse_direction
from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.losses import LOSSES, Loss
from feint.core.rows import assign, spread
from feint.core.run import Run
from feint.core.threat import Threat

_MOMENTUM = 0.25
_RISING_SHARE = 0.75
_WIDE_RADII, _WIDE_SHARE = (3, 2), 0.3


@dataclass(frozen=True)
class APGD(Attack):
    """PGD with a step that each row adapts to its own progress (Croce and Hein 2020; in L1, 2021).

    The defaults and constants are the papers'. `restarts` counts every start, the first included. Starts
    are random points on the surface of the ball, as in the authors' code. With `rivals`, an untargeted attack
    aims in turn at that many of the classes that score highest on the clean input, with `restarts` for each,
    and any wrong class is a success: `APGD(loss="dlr", rivals=9)` is AutoAttack's APGD-T.

    In L2 an iterate is clipped to the bounds before it is scaled into the ball and not after, so that
    clipping wastes none of the budget. In L1, 30% of the steps are taken at 3 times the budget and 30% at
    twice, as in AutoAttack; unlike there, a step passes over entries that a bound holds back.
    """

    norms = ("Linf", "L2", "L1")
    paper = "Croce and Hein 2020, 2021"
    frees_steps: ClassVar[bool] = True
    """Whether a step in L1 passes over entries that a bound holds back."""

    steps: int = 100
    restarts: int = 1
    loss: str = "ce"
    rivals: int | None = None

    def search(self, run: Run) -> Iterator[None]:
        if self.rivals is None:
            yield from self._starts(run, LOSSES[self.loss])
            return
        if run.goal.targeted:
            raise InputError("APGD's rivals are for an untargeted attack. Give rivals or a target, not both.")
        run.state.rivals = wanted_classes(run.score(run.x), run.goal, self.rivals)
        for rank in range(run.state.rivals.shape[1]):
            take_aim(run, run.state.rivals[:, rank])
            yield from self._starts(run, targeted_dlr if self.loss == "dlr" else at_aim(LOSSES[self.loss]))

    def _starts(self, run: Run, loss: Loss) -> Iterator[None]:
        for _ in range(self.restarts):
            climb = partial(_climb_in_l1, free=self.frees_steps) if run.threat.norm == "L1" else _climb
            yield from climb(run, self.steps, loss)
            run.score(run.state.point)
            yield


def _set_out(run: Run, start: Tensor) -> None:
    s = run.state
    s.point, s.best_point, s.best_gradient = start, start.clone(), torch.zeros_like(start)
    s.best = start.new_full((len(run),), -torch.inf)


def _look(run: Run, loss: Loss, probe: bool = False) -> tuple[Tensor, Tensor]:
    """The loss and its gradient at the current point, which is noted if it is the best yet."""
    s = run.state
    scores, gradient = run.gradient(s.point, loss, probe=probe)
    value = loss(scores, run.goal)
    better = value > s.best
    assign(s.best_point, better, s.point)
    assign(s.best_gradient, better, gradient)
    s.best = value.where(better, s.best)
    return value, gradient


def _go_back(run: Run, rows: Tensor, gradient: Tensor) -> None:
    assign(run.state.point, rows, run.state.best_point)
    assign(gradient, rows, run.state.best_gradient)


def _climb(run: Run, steps: int, loss: Loss) -> Iterator[None]:
    """Steps with momentum, which a row halves when its loss stalls."""
    s, checkpoints = run.state, _checkpoints(steps)
    noise = run.threat.noise(run.random, run.x.shape[1:])
    start = run.x.addcmul(noise, spread(run.eps / run.threat.size(noise).clamp_min(1e-12), noise))
    _set_out(run, run.project(start))
    s.value = s.best_at_checkpoint = s.best
    s.step_size, s.rises = torch.full_like(s.value, 2 * run.eps), torch.zeros_like(s.value)
    s.halved = torch.ones_like(run.live)

    for step in range(steps):
        value, gradient = _look(run, loss)
        if step:
            s.rises += value > s.value
        s.value = value

        if step in checkpoints:
            stuck = ~s.halved & (s.best <= s.best_at_checkpoint)
            s.halved = stuck | (s.rises <= _RISING_SHARE * checkpoints[step])
            s.step_size = (s.step_size / 2).where(s.halved, s.step_size)
            _go_back(run, s.halved, gradient)
            s.best_at_checkpoint, s.rises = s.best, torch.zeros_like(s.rises)

        direction = run.threat.steepest(gradient)
        ahead = run.project(s.point.addcmul(direction, spread(s.step_size, direction)))
        if step:
            # point + (1 - momentum) (ahead - point) + momentum (point - previous), in two passes
            ahead = run.project(ahead.lerp_(s.point, 2 * _MOMENTUM / (1 + _MOMENTUM)).lerp_(s.previous, -_MOMENTUM))
        s.previous, s.point = s.point, ahead
        yield


def _checkpoints(steps: int) -> dict[int, int]:
    """The steps at which rows may halve their step size, each with the length of the stretch before it."""
    stretch, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    checkpoints, step = {}, stretch
    while step < steps:
        checkpoints[step] = stretch
        stretch = max(stretch - shrink, shortest)
        step += stretch
    return checkpoints


def _climb_in_l1(run: Run, steps: int, loss: Loss, free: bool) -> Iterator[None]:
    """Sparse climbs in ever smaller balls, each from the best point of the one before."""
    s, wide = run.state, min(math.ceil(_WIDE_SHARE * steps), steps // 3)
    s.best_point = run.x.add(run.random.normal(*run.x.shape[1:]), alpha=run.bounds[1] - run.bounds[0])
    for times in _WIDE_RADII if wide else ():
        yield from _sparse_climb(run, replace(run.threat, eps=times * run.eps), wide, loss, free)
    yield from _sparse_climb(run, run.threat, steps - wide * len(_WIDE_RADII), loss, free)


def _sparse_climb(run: Run, ball: Threat, steps: int, loss: Loss, free: bool) -> Iterator[None]:
    """Steps on two thirds as many entries as the best point changes, which shrink unless that number falls."""
    s, stretch, outside = run.state, max(int(0.04 * steps), 1), ball is not run.threat

    def project(x: Tensor) -> Tensor:
        return ball.project(x, ball.region(run.x, run.bounds) if outside else run.region, run.bounds)

    def changed() -> Tensor:
        return (s.best_point - run.x).abs_().sign_().flatten(1).sum(1)

    _set_out(run, project(s.best_point))
    s.changed, s.step_size = changed(), torch.full_like(s.best, ball.radius)
    for step in range(steps):
        _, gradient = _look(run, loss, outside)
        if step and step % stretch == 0:
            before, s.changed = s.changed, changed()
            sparser = s.changed < 0.95 * before
            s.step_size = (s.step_size / 1.5).clamp_min_(ball.radius / 10).masked_fill_(sparser, ball.radius)
            _go_back(run, sparser, gradient)
        # Fewer than `changed`: with 2 entries, rounding up would keep stepping on both and never reach a vertex.
        counts = (s.changed / 1.5).ceil_().minimum(s.changed - 1).clamp_min_(1)
        direction = sparse_direction(unblocked(gradient, s.point, run.bounds) if free else gradient, counts)
        s.point = project(s.point.addcmul(direction, spread(s.step_size, direction)))
        yield
