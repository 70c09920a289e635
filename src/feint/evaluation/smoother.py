"""Certificates by randomized smoothing, for each sample of a shard."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from feint.core.errors import InputError
from feint.core.model import Cost, Model
from feint.core.norms import L2, Linf
from feint.core.progress import Progress
from feint.core.result import Rows, Shard
from feint.core.threat import Threat
from feint.evaluation.solver import Batch, ShardSolver, Tuning
from feint.proofs.smoothing import Ballot, Smoothing, varies

_ROUNDING = 10
"""A twin may cast the votes if its scores are within this many times the rounding of the model's own."""


def stretch(threat: Threat, entries: int) -> float:
    """The L2 radius that holds a ball of radius 1 in this threat's norm."""
    if type(threat) not in (L2, Linf):
        raise InputError(f"Smoothing certifies a budget in L2 or Linf, such as L2 0.5, and not {threat}.")
    return 1.0 if isinstance(threat, L2) else math.sqrt(entries)


class Smoother(ShardSolver):
    """No attack runs on the smoothed classifier, so a sample counts as robust only if it is certified."""

    def __init__(
        self, model: Model, threats: Sequence[Threat], smoothing: Smoothing, x: Tensor, seed: int, tuning: Tuning | None
    ) -> None:
        super().__init__(model, threats, x, seed, tuning)
        self.notes = []  # those of the views are about attacks
        self._smoothing, self._stretch = smoothing, stretch(threats[-1], x[0].numel())
        self._budgets = [threat.eps for threat in threats if threat.eps is not None]
        views = self._views
        with model.borrowed(seed):
            self._random = views.random or varies(views.exact.scores, x.to(model.device), smoothing.sigma)
            twin = views.labelling
        # No final check stands behind a vote. The twin of a 16-bit model computes in 32 bits, so it is another model.
        alike = twin.tolerance <= _ROUNDING * views.plain.tolerance and (model.dtype or x.dtype).itemsize >= 4
        self._voter = twin if alike and not self._random else views.exact

    def _decide(self, batch: Batch, progress: Progress) -> Shard:
        model, smoothing, count = self._model, self._smoothing, len(batch.x)
        ballot = Ballot(
            self._voter, batch.x, batch.keys, smoothing.sigma, progress, random=self._random, original=self._views.exact
        )
        wanted = [eps * self._stretch for eps in self._budgets]
        top, radius = smoothing.certify(ballot.votes, count, batch.labels, wanted)
        labels = top if batch.labels is None else batch.labels
        if batch.labels is None:
            radius[top >= model.classes] = 0  # all unknown labels share that column, so its votes are for no one class
        answer = np.select([ballot.failed, radius > 0], [-1, top], abstention(model))
        right = (answer == labels) & (answer != abstention(model))
        radius = np.where(right, radius / self._stretch, -np.inf)
        held = radius[:, None] > np.array(self._budgets or [0])
        status = np.select([answer < 0, ~right, held[:, -1]], ["error", "misclassified", "certified"], "unbroken")
        rows = Rows(
            index=batch.index,
            label=labels,
            target=np.full(count, -1),
            prediction=answer,
            adversarial_prediction=answer,
            status=status,
            clean=right.astype(float),
            robust=held.astype(float),
            distance=np.where(status == "misclassified", 0, np.inf),
            margin=np.full(count, np.nan),
            method=np.where(held[:, -1], "smoothing", ""),
            forward=ballot.draws,
            backward=np.zeros(count, int),
            proved=radius,
        )
        return Shard(rows, batch.x.cpu(), Cost())


def abstention(model: Model) -> int:
    """The answer with which the smoothed classifier declines an input."""
    return model.columns if model.reject is None else model.reject
