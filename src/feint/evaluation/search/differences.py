"""Steepest ascent for models that give scores and no gradient."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.attack import Attack
from feint.core.rows import assign, unit
from feint.core.run import Run

_RIVALS, _PURSUED = 9, 3
_STEP_SIZES = (64, 4, 1, 0.25, 0.06)
_L2_PROBE = 4 / 255  # of the input's range: whole grey levels, so that rounding to them loses nothing


@dataclass(frozen=True)
class Differences(Attack):
    """Measure what moving each entry does to every class, then try steps for the most promising classes.

    In Linf an entry moves to the far side of the ball, which sees across any rounding in the model. A step
    costs one query for each entry of the input.
    """

    access = "scores"

    steps: int = 8

    def search(self, run: Run) -> Iterator[None]:
        s = run.state
        s.point = run.project(vars(s).pop("start", run.x))
        s.scores = run.score(s.point)
        for step in range(self.steps):
            leads, start = run.goal.leads(s.scores), s.point.clone()
            leads, rivals = leads.topk(min(_RIVALS, run.goal.ways(leads.shape[1])))
            slopes = _slopes(run, rivals, leads)
            promises = [((_moved(run, start, d, _STEP_SIZES[0]) - start) * d).flatten(1).sum(1) for d in slopes]
            pursued = (leads + torch.stack(promises, 1)).topk(min(_PURSUED, len(slopes))).indices
            for rival in pursued.T:
                slope = slopes[rival, torch.arange(len(run), device=rival.device)]
                for size in _STEP_SIZES:
                    candidate = _moved(run, start, slope, size)
                    scores = run.score(candidate)
                    better = run.live & (run.goal.gain(scores) > run.goal.gain(s.scores))
                    assign(s.point, better, candidate)
                    assign(s.scores, better, scores)
            gain = run.goal.gain(s.scores)
            run.finish((gain - leads[:, 0]) * (self.steps - step) < -gain)  # at this pace it cannot arrive
            yield


def _moved(run: Run, start: Tensor, slope: Tensor, size: float) -> Tensor:
    """A step along `slope` whose typical entry is `size` times that of a step across the ball."""
    if run.threat.norm == "Linf":
        return run.project(start.add(unit(slope), alpha=size * run.eps * start[0].numel() ** 0.5))
    return run.threat.advance(start, slope, size, run.region, run.bounds)


def _slopes(run: Run, rivals: Tensor, leads: Tensor) -> Tensor:
    """The slope of each rival's lead, shaped (rivals, rows, ...)."""
    point, region = run.state.point, run.region
    up, down = region.high - point, region.low - point
    lean = (up + down).add_(run.random.signs(*point.shape[1:]), alpha=0.01 * run.eps)
    moves = up.where(lean > 0, down).flatten(1)
    if run.threat.norm == "L2":
        longest = _L2_PROBE * (run.bounds[1] - run.bounds[0])
        moves = moves.clamp_(-longest, longest)
    changes = []
    for entries in torch.arange(moves.shape[1], device=point.device).split(run.width):
        probes = point.flatten(1)[:, None].repeat(1, len(entries), 1)
        probes[:, torch.arange(len(entries), device=point.device), entries] += moves[:, entries]
        scores = run.score(probes.unflatten(2, point.shape[1:]), probe=True)
        owners = torch.arange(len(run), device=point.device).repeat_interleave(len(entries))
        moved = run.goal[owners].leads(scores.flatten(0, 1)).gather(1, rivals[owners])
        changes.append(moved.unflatten(0, scores.shape[:2]) - leads[:, None])
    slopes = (torch.cat(changes, 1) / moves[..., None]).to(point.dtype).nan_to_num_(0, 0, 0)
    return slopes.permute(2, 0, 1).unflatten(2, point.shape[1:])
