"""What a fit works with: batches of the data, and the gradient of the frozen model."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.fitted.scope import Scope
from feint.attacks.gradient import PGD
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.fitting import Fit, Step
from feint.core.goal import Goal
from feint.core.losses import Loss, cross_entropy
from feint.core.oracle import Oracle
from feint.core.progress import Progress
from feint.core.random import Random, derive
from feint.core.run import search
from feint.core.threat import Composite
from feint.io.values import chunks
from feint.twin import Views

_HELD_ENTRIES = 1 << 25  # up to 128 MB of samples are read once, and not in every epoch
_MEASURED_ROWS = 32
_LEAD = 6.0
_HOPE = 0.3
_SOFTNESS = 1.0
_AMPLE = 500
_TRAVEL = 10.0


def worth(odds: Tensor, samples: int) -> Tensor:
    """Each row's share of a step, from the log-odds that its goal is met: most goes to rows near the boundary.

    The aim is to fool many rows, so neither those that are well past it nor the hopeless ones should lead. This is
    the slope of the generalised cross-entropy of Zhang and Sabuncu 2018. With few `samples` the shares are more even:
    a fit can tip each of them over by itself, and only what moves them all carries over to others.
    """
    weights = (_HOPE * functional.logsigmoid(odds) + functional.logsigmoid(-odds)) * min(samples / _AMPLE, 1)
    return weights.nan_to_num(-torch.inf).softmax(0).nan_to_num()


@dataclass(frozen=True)
class Pace:
    """A method's settings for the loop. With no `epochs`, it shows about `rows` samples, each at most `most` times."""

    epochs: int | None
    batch: int | None
    rate: float | None
    """With none, the shorter the fit, the longer its steps."""
    rows: int
    most: int

    def fit(self, parameters: Iterable[Tensor], samples: int, seed: int) -> Fit:
        epochs = self.epochs or min(math.ceil(self.rows / samples), self.most)
        batch = self.batch or min(max(samples // 8, 8), 32)
        rate = self.rate or min(_TRAVEL / math.sqrt(epochs * math.ceil(samples / batch)), 1)
        return Fit(parameters, samples, epochs=epochs, batch=batch, rate=rate, seed=seed)


@dataclass(frozen=True)
class Batch:
    x: Tensor
    rows: np.ndarray
    random: Random
    share: float
    """How much of the fit is done."""


class Lesson:
    """One fit, towards the scope's target or away from the labels. Use it while the model is `borrowed`."""

    def __init__(self, views: Views, data: Data, scope: Scope, seed: int, progress: Progress) -> None:
        self.data, self.device = data, views.model.device
        self._views, self._scope, self._seed, self._progress = views, scope, seed, progress
        self._entries = data.read(data.index[:1]).numel()
        self._held = self._load(data.index) if len(data) * self._entries <= _HELD_ENTRIES else None
        self._pushed, self._slopes = False, torch.zeros((), device=self.device)

    def read(self, rows: np.ndarray) -> Tensor:
        return self._load(self.data.index[rows]) if self._held is None else self._held[torch.from_numpy(rows)]

    def run(self, parameters: Iterable[Tensor], pace: Pace, loss: Callable[[Batch], Tensor]) -> None:
        def batched(step: Step) -> Tensor:
            return loss(Batch(self.read(step.rows), step.rows, Random(step.keys, self.device), step.share))

        pace.fit(parameters, len(self.data), self._seed).run(batched, self._progress)
        if self._pushed and not self._slopes:
            raise InputError("The model gave no gradient during the fit. Fit on another model, or use feint.evaluate.")

    def goal(self, batch: Batch) -> Goal:
        return self._goal[torch.from_numpy(batch.rows)]

    def answers(self, x: Tensor) -> Tensor:
        """The model's own scores."""
        return self._oracle.scores(x)

    def scores(self, x: Tensor) -> Tensor:
        """The same on the scale that losses get them."""
        return self.answers(x) / self._temperature

    def scale_by(self, scores: Tensor) -> None:
        """Make these the typical scores, in place of those on the data."""
        self._temperature = _temperature(scores)

    def push(
        self, x: Tensor, batch: Batch, loss: Loss = cross_entropy, goal: Goal | None = None, *, even: bool = False
    ) -> Tensor:
        """A term for the fit to lower, whose gradient raises `loss` at `x`: by each row's `worth`, unless `even`.

        The model's part of the gradient comes from an oracle, so it is batched, fast, and leaves no `.grad`.
        """
        aim, temperature, softness = goal or self.goal(batch), self._temperature, self._views.softness
        softness.value = self._softness * (1 - batch.share)
        scores, slope = self._oracle.gradient(x.detach(), lambda scores, rows: loss(scores / temperature, aim[rows]))
        softness.value = 0
        slope = slope.nan_to_num_(0, 0, 0)
        self._pushed, self._slopes = True, self._slopes.maximum(slope.abs().max())
        terms = (x * slope).flatten(1).sum(1)
        return -terms.mean() if even else -(terms * worth(loss(scores / temperature, aim), len(self.data))).sum()

    @cached_property
    def _temperature(self) -> float:
        return _temperature(self.answers(self.read(self._spread(_MEASURED_ROWS))))

    @cached_property
    def _softness(self) -> float:
        """Soft slopes see past the dead units of a robust model, and blur a deep plain one. A short attack decides.

        Under a patch's large changes they say little about any model.
        """
        threat, views = self._scope.threat.digital, self._views
        if isinstance(threat, Composite) or not threat.eps:
            return 0.0
        views.soften_for(threat)
        rows = self._spread(min(_MEASURED_ROWS, self._oracle.batch))
        x, keys, gains = self.read(rows), derive(rows, self._seed), []
        goal = Goal.against(self.answers(x), views.model.reject)
        for views.softness.value in (_SOFTNESS, 0.0):
            found = search(PGD(2, threat.eps), self._oracle, threat, x, goal, keys, stop_early=False)
            gains.append(found.gain.nan_to_num(0, 0, 0).mean())
        return _SOFTNESS if gains[0] > gains[1] else 0.0

    @cached_property
    def _oracle(self) -> Oracle:
        return replace(self._views.fast, draws=1)  # the batches average over a random model's draws

    @cached_property
    def _goal(self) -> Goal:
        count, reject = len(self.data), self._views.model.reject
        if self._scope.target is not None:
            classes = torch.full((count,), self._scope.target)
        elif self.data.labels is not None:
            classes = torch.tensor(self.data.labels)
        else:
            parts = chunks(np.arange(count), self._entries)
            classes = torch.cat([Goal.against(self.answers(self.read(rows)), reject).classes for rows in parts])
        return Goal(classes.to(self.device), self._scope.target is not None, reject=reject)

    def _spread(self, count: int) -> np.ndarray:
        return np.unique(np.linspace(0, len(self.data) - 1, count).astype(np.int64))

    def _load(self, positions: np.ndarray) -> Tensor:
        return self.data.read(positions).to(self.device, torch.float32)


def _temperature(scores: Tensor) -> float:
    """What gives the first class a mean lead of `_LEAD`, so that the size of a model's logits does not matter."""
    top = scores.topk(2, 1).values
    lead = float((top[:, 0] - top[:, 1]).nan_to_num(torch.nan, torch.nan).nanmean())
    return lead / _LEAD if lead > 0 else 1.0
