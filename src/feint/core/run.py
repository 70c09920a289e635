"""The engine: it carries an attack's queries to the model and keeps the best input of each row."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from feint.core.attack import Attack
from feint.core.goal import Goal
from feint.core.layers import watching
from feint.core.losses import Loss
from feint.core.oracle import Oracle
from feint.core.random import Random
from feint.core.rows import assign
from feint.core.threat import Threat

_POOL_ENTRIES = 1 << 20  # an iterate of 4 MB, so that a pool's state stays in cache
_STEPS_PER_DROP = 8


@dataclass
class Found:
    """The best that a search saw for each row."""

    x: Tensor
    gain: Tensor
    """The goal's gain at `x`: minus infinity before any query, and infinity where the model gave NaN.

    A minimal attack has a gain only once it succeeds within the budget. From labels alone it is 1 or -1.
    """
    distance: Tensor
    """For a minimal attack, the distance of `x` once it meets the goal."""
    forward: Tensor
    backward: Tensor
    parameters: Tensor
    """Under a transformation, what `x` was rendered from: the attack's `state.parameters` at the time."""

    @classmethod
    def nothing(cls, x: Tensor, parameters: int = 0) -> Found:
        worst = x.new_full((len(x),), torch.inf)
        counts = torch.zeros(len(x), dtype=torch.long, device=x.device)
        return cls(x.clone(), -worst, worst, counts, counts.clone(), x.new_zeros(len(x), parameters))

    def __getitem__(self, rows: Tensor) -> Found:
        return Found(*(getattr(self, column.name).index_select(0, rows) for column in fields(self)))

    def __setitem__(self, rows: Tensor, other: Found) -> None:
        for column in fields(self):
            getattr(self, column.name).index_copy_(0, rows, getattr(other, column.name))


class Run:
    """The live rows of one search, and an attack's only way to the model.

    Every query takes one input for each live row. `where` restricts it to some rows; the others cost
    nothing, and their answers mean nothing. A `probe` may lie outside the threat set and is never an
    example. At a yield the engine may drop finished rows, and slices every tensor on `state` to match.
    """

    def __init__(
        self,
        oracle: Oracle,
        threat: Threat,
        x: Tensor,
        goal: Goal,
        keys: np.ndarray,
        *,
        minimal: bool = False,
        labels_only: bool = False,
        stop_early: bool = True,
    ) -> None:
        self.threat, self.goal, self.bounds = threat, goal, oracle.model.bounds
        self.region = threat.region(x, self.bounds)
        self.random = Random(keys, x.device, x.dtype)
        self.state = SimpleNamespace()
        self.found = Found.nothing(x, threat.freedom(x.shape[1:]))
        self.live = torch.ones(len(x), dtype=torch.bool, device=x.device)
        """False for rows that are finished and wait to be dropped."""
        self.threshold = 0.0 if labels_only else oracle.tolerance
        """The gain above which an input counts as a success. An attack may raise it."""
        self.merit: Loss | None = None
        """For an attack that wants more than a success: it ranks the successes, and a row stops once it is positive."""
        self._merits = torch.full_like(self.found.gain, -torch.inf)
        self._oracle, self._minimal, self._labels_only = oracle, minimal, labels_only
        self._stop_early = stop_early and oracle.draws == 1

    def __len__(self) -> int:
        return self.live.shape[0]

    @property
    def x(self) -> Tensor:
        """The clean inputs."""
        return self.region.origin

    @property
    def eps(self) -> float:
        return self.threat.radius

    @property
    def column_count(self) -> int:
        """The width of the scores."""
        return self._oracle.columns

    @property
    def width(self) -> int:
        """How many probes to a row fill a batch of the model."""
        return max(1, self._oracle.batch // len(self))

    def project(self, x: Tensor) -> Tensor:
        """An allowed input near `x`."""
        return self.threat.project(x, self.region, self.bounds)

    def sample(self) -> Tensor:
        """A random allowed input for each row."""
        return self.project(self.threat.sample(self.random, self.region, self.bounds).add_(self.x))

    def gradient(self, x: Tensor, loss: Loss, *, probe: bool = False) -> tuple[Tensor, Tensor]:
        """The scores at `x`, and the gradient of `loss` there, with zero for entries that are not finite."""
        x, rows = self._rounded(x, probe), self._charge(None, self.found.forward, self.found.backward)
        goal = self.goal if rows is None else self.goal[rows]
        answers = self._oracle.gradient(_gather(x, rows), lambda scores, part: loss(scores, goal[part]))
        scores, gradient = (_scatter(answer, rows, len(x)) for answer in answers)
        if not probe:
            self._observe(x, scores, self.live)
        return scores, self.threat.confine(gradient.nan_to_num_(0, 0, 0), 0)

    def gradients(
        self, x: Tensor, losses: Callable[[Tensor, Tensor], Tensor], count: int, *, probe: bool = False
    ) -> tuple[Tensor, Tensor]:
        """As `gradient`, for `count` losses on one forward pass: the gradients are shaped (rows, count, ...).

        `losses` takes the scores of some rows and the indices of those rows, and gives a column for each loss.
        """
        x, rows = self._rounded(x, probe), self._charge(None, self.found.forward, *[self.found.backward] * count)
        at = torch.arange(len(x), device=x.device) if rows is None else rows
        answers = self._oracle.gradients(_gather(x, rows), lambda scores, part: losses(scores, at[part]), count)
        scores, gradients = (_scatter(answer, rows, len(x)) for answer in answers)
        if not probe:
            self._observe(x, scores, self.live)
        return scores, self.threat.confine(gradients.nan_to_num_(0, 0, 0), 0)

    def score(self, x: Tensor, *, where: Tensor | None = None, probe: bool = False) -> Tensor:
        """The scores at `x`. Probes may come several to a row, shaped (rows, probes, ...), and `where` too."""
        if x.ndim > self.x.ndim:
            assert probe
            asked = self._asked(x, where)
            self.found.forward.add_(asked.sum(1), alpha=self._oracle.draws)
            at = None if asked.all() else asked.flatten().nonzero()[:, 0]
            scores = self._oracle.scores(_gather(self.threat.confine(x, self.x[:, None]).flatten(0, 1), at))
            return _scatter(scores, at, asked.numel()).unflatten(0, asked.shape)
        x, rows = self._rounded(x, probe), self._charge(where, self.found.forward)
        scores = _scatter(self._oracle.scores(_gather(x, rows)), rows, len(x))
        if not probe:
            self._observe(x, scores, self._asked(x, where))
        return scores

    def decide(self, x: Tensor, *, where: Tensor | None = None, probe: bool = False) -> Tensor:
        """Whether `x`, shaped as for `score`, meets the goal: false where it was not asked, or gave NaN."""
        return self._asked(x, where) & self.measure(x, _met, where=where, probe=probe)

    def measure(self, x: Tensor, loss: Loss, *, where: Tensor | None = None, probe: bool = False) -> Tensor:
        """The loss at `x`, which is shaped as for `score`."""
        scores = self.score(x, where=where, probe=probe)
        if scores.ndim == 2:
            return loss(scores, self.goal)
        owners = torch.arange(len(self), device=x.device).repeat_interleave(scores.shape[1])
        return loss(scores.flatten(0, 1), self.goal[owners]).view(scores.shape[:2])

    def watching(self, layer: str | None) -> AbstractContextManager[list[Tensor]]:
        """While open, a list that holds the output of this layer of the user's module from the latest pass."""
        return watching(self._oracle.model.net, layer)

    def finish(self, rows: Tensor) -> None:
        """Give up on the rows of this mask: they have converged, or spent their queries."""
        self.live = self.live & ~rows

    def keep(self, rows: Tensor) -> None:
        """Drop all but these rows."""
        self.region, self.goal, self.found = self.region[rows], self.goal[rows], self.found[rows]
        self.live, self._merits = self.live[rows], self._merits[rows]
        self.random.keys = self.random.keys[rows.cpu().numpy()]
        for name, value in vars(self.state).items():
            if isinstance(value, Tensor):
                setattr(self.state, name, value.index_select(0, rows))

    def _asked(self, x: Tensor, where: Tensor | None) -> Tensor:
        live = self.live if x.ndim == self.x.ndim else self.live[:, None].expand(x.shape[:2])
        return live if where is None else live & where

    def _rounded(self, x: Tensor, probe: bool) -> Tensor:
        x = self.threat.confine(x, self.x)
        return x if probe else self.threat.on_grid(x, self.x, self.bounds)

    def _charge(self, where: Tensor | None, *counts: Tensor) -> Tensor | None:
        """Count a pass for the rows that go to the model, and return them: None for all."""
        # Picking out the live rows would make a GPU wait for the host, so there the finished ones ride along.
        asked = self.live if self.x.is_cpu else torch.ones_like(self.live)
        if where is not None:
            asked = self.live & where
        for count in counts:
            count.add_(asked, alpha=self._oracle.draws)
        return None if (where is None and not self.x.is_cpu) or asked.all() else asked.nonzero()[:, 0]

    def _observe(self, x: Tensor, scores: Tensor, asked: Tensor) -> None:
        if self._labels_only:
            gain = torch.where(self.goal.met(scores), 1.0, -1.0).to(x.dtype)
            gain.masked_fill_(scores.amax(1).isnan(), torch.inf)
        else:
            gain = self.goal.gain(scores).to(x.dtype).nan_to_num_(torch.inf)
        better = asked & (gain > (self.threshold if self._minimal else self.found.gain))
        if self.merit is not None:
            merit = self.merit(scores, self.goal).to(x.dtype).where(gain > self.threshold, -torch.inf)
            ranked = (gain.minimum(self.found.gain) > self.threshold) & gain.isfinite()
            better = (asked & (merit > self._merits)).where(ranked, better)
            self._merits = merit.where(better, self._merits)
        # Most queries change nothing. Looking would make a GPU wait for the host.
        if x.is_cpu and not better.any():
            return
        found, failed = self.found, gain.isposinf()
        if self._minimal:
            distance = self._distance(x)
            within = distance <= self.eps
            decisive = within & math.isfinite(self.eps)
            # NaN beyond the budget says nothing about the sample. With no budget, a nearer example overrides it.
            better &= (decisive | within & (distance < found.distance)).where(failed, distance < found.distance)
            done = better & decisive
            found.distance = distance.to(x.dtype).where(better, found.distance)
            gain = gain.where(within, -torch.inf)
        else:
            done = better & (gain > self.threshold if self.merit is None else (self._merits > 0) | failed)
        found.gain = gain.where(better, found.gain)
        assign(found.x, better, x)
        if found.parameters.shape[1]:
            assign(found.parameters, better, self.state.parameters)
        self.finish(done if self._stop_early else done & failed)

    def _distance(self, x: Tensor) -> Tensor:
        if self.threat.levels is None:
            return self.threat.size(x - self.x)
        return self.threat.distance(x, self.x, self.bounds)  # whole steps can land exactly on the budget


def _met(scores: Tensor, goal: Goal) -> Tensor:
    return goal.met(scores) & ~scores.amax(1).isnan()


def _gather(values: Tensor, rows: Tensor | None) -> Tensor:
    return values if rows is None else values.index_select(0, rows)


def _scatter(values: Tensor, rows: Tensor | None, count: int) -> Tensor:
    return values if rows is None else values.new_zeros(count, *values.shape[1:]).index_copy_(0, rows, values)


def search(
    attack: Attack,
    oracle: Oracle,
    threat: Threat,
    x: Tensor,
    goal: Goal,
    keys: np.ndarray,
    *,
    state: dict[str, Tensor] | None = None,
    stop_early: bool = True,
    progress: Callable[[int], None] = lambda rows: None,
) -> Found:
    """Run `attack` on every row, a pool at a time. `state` is what it finds on `run.state` at the start.

    `progress` hears of each number of rows finished. What is found has yet to pass the final check.
    """
    found = Found.nothing(x, threat.freedom(x.shape[1:]))
    manner = {"minimal": attack.minimal, "labels_only": attack.access == "labels", "stop_early": stop_early}
    pool = max(1, _POOL_ENTRIES // x.shape[1:].numel() // oracle.batch) * oracle.batch
    for start in range(0, len(x), pool):
        part = slice(start, start + pool)
        run = Run(oracle, threat, x[part], goal[part], keys[part], **manner)
        vars(run.state).update({name: value[part].clone() for name, value in (state or {}).items()})
        rows = torch.arange(start, start + len(run), device=x.device)
        for step, _ in enumerate(attack.search(run), 1):
            run.random.advance()
            due = step % _STEPS_PER_DROP == 0
            if not (x.is_cpu or due):
                continue
            live = int(run.live.sum())
            if live == 0:
                break
            # Slicing copies all the state, so wait until it pays.
            if live <= 0.875 * len(run) or (due and live < len(run)):
                done, kept = (~run.live).nonzero()[:, 0], run.live.nonzero()[:, 0]
                found[rows[done]] = run.found[done]
                run.keep(kept)
                rows = rows[kept]
                progress(len(done))
        found[rows] = run.found
        progress(len(rows))
    return found
