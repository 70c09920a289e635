"""One attack on every sample: the job behind `feint.attack`."""

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from feint.attacks.methods import check_fit
from feint.core.attack import Attack
from feint.core.layers import watching
from feint.core.ledger import Ledger
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.core.progress import Progress
from feint.core.result import Check, Shard
from feint.core.run import Found, search
from feint.core.threat import Threat
from feint.evaluation.boundary import lengthened, margin_of_chance, past_boundary
from feint.evaluation.closing import close_in
from feint.evaluation.gradient_checks import check_gradients
from feint.evaluation.solver import Solver, Tuning
from feint.twin.views import Views

_RANDOM_NUDGES = (0, 0.03, 0.1, 0.2, 0.5, 1, 3, 10)
"""The shares by which a change is lengthened on a random model. The ledger keeps whichever does best."""
_NO_START = (
    "{} found no input that meets its goal for some samples, in noise or among the other samples, so it "
    "could not attack them. That they are unbroken says nothing about the model."
)


class SingleAttack(Solver):
    """Runs `attack` once and puts what it finds through the final check."""

    def __init__(
        self, model: Model, threat: Threat, attack: Attack, x: Tensor, seed: int, tuning: Tuning | None = None
    ) -> None:
        with watching(model.net, attack.watched):
            super().__init__(model, [threat], x, seed, tuning)
        self._threat, self._attack = threat.digital, attack
        check_fit(attack, self._threat, self._views.access)
        self._misled = False

    def solve(
        self, x: Tensor, labels: np.ndarray | None, targets: np.ndarray | None, index: np.ndarray, progress: Progress
    ) -> Shard:
        self._given = self._attack.starts(index, x)
        self._is_checked = np.isin(index, () if self.checked_index is None else self.checked_index)
        return super().solve(x, labels, targets, index, progress)

    def copy_with_levels(self, levels: int) -> Self:
        solver = super().copy_with_levels(levels)
        solver._threat = replace(self._threat, levels=levels)
        return solver

    def _starts(self, ledger: Ledger) -> Tensor:
        return ledger.nearest_rivals() if self._given is None else self._given.to(ledger.wide)

    def _search(self, ledger: Ledger, keys: np.ndarray, progress: Progress) -> list[Check]:
        self._misled = False
        if self._threat.eps != 0:
            self._attack_rows(self._views, ledger, keys, progress)
        if self._misled:
            check_fit(self._attack, self._threat, self._wary().access)
            self._attack_rows(self._wary(), ledger, keys, progress)
        if self._attack.access != "gradients" or self._attack.past_success or not self._threat.eps:
            return []
        is_unbroken = ledger.open() & (ledger.held[:, -1] > 0.5)
        rows = (is_unbroken & torch.from_numpy(self._is_checked).to(is_unbroken)).nonzero()[:, 0]
        return check_gradients(self._wary() if self._misled else self._views, ledger, self._threat, rows, keys)

    def _attack_rows(self, views: Views, ledger: Ledger, keys: np.ndarray, progress: Progress) -> None:
        attack = self._attack
        rows = (~ledger.error if attack.past_success else ledger.open()).nonzero()[:, 0]
        total, finished = len(rows), 0

        def report(count: int) -> None:
            nonlocal finished
            finished = min(finished + count, total)
            progress(attack.name, finished / total)

        def run(oracle: Oracle, rows: Tensor) -> Found:
            return search(
                attack,
                oracle,
                self._threat,
                ledger.wide[rows],
                ledger.goal[rows],
                keys[rows.cpu().numpy()],
                state={"start": self._starts(ledger)[rows]} if attack.needs_start else None,
                stop_early=not ledger.random,
                progress=report,
            )

        # On a small job, going back over the close calls would cost more than low precision saves.
        coarse = attack.low_precision and not (views.light and total <= views.plain.batch)
        if total == 0:
            return
        if attack.minimal and attack.access != "labels" and ledger.random:
            # Aim beyond the reach of chance, or the nearest success is only a lucky draw.
            oracle = oracle_for(attack, views)
            self._conclude(ledger, rows, run(replace(oracle, tolerance=margin_of_chance(oracle, ledger)), rows))
            return
        if attack.access == "gradients" and attack.minimal:
            close_in(ledger, views, self._threat, rows, attack, run, partial(self._conclude, ledger))
            return
        if attack.access == "gradients" and coarse and views.coarse is not None:
            # Whatever the twin cannot settle gets the whole attack again, so that it costs no strength.
            found = run(views.coarse, rows)
            ledger.charge(rows, found)
            sound = found.gain.isfinite()
            ledger.submit(rows[sound], found.x[sound], attack.name)
            rows = rows[(found.gain >= -views.coarse.tolerance) & ledger.open()[rows]]
        if len(rows):
            self._conclude(ledger, rows, run(oracle_for(attack, views), rows))

    def _conclude(self, ledger: Ledger, rows: Tensor, found: Found) -> None:
        attack = self._attack
        ledger.charge(rows, found)
        if not attack.minimal:
            # Failures go in too: the user's own model has the last word on them as well.
            ledger.submit(rows, found.x, attack.name)
        elif ledger.random:
            # A budget is there to be spent: the longest change leaves chance the least room.
            for nudge in sorted(_RANDOM_NUDGES, reverse=self._threat.eps is not None):
                left = ledger.open()[rows]
                ledger.submit(
                    rows[left],
                    lengthened(ledger, self._threat, rows[left], found.x[left], nudge),
                    attack.name,
                )
        else:
            met = found.gain > 0
            ledger.submit(rows[met], past_boundary(ledger, self._threat, rows[met], found.x[met]), attack.name)
        refused = ledger.open()[rows].nonzero()[:, 0]
        self._misled |= attack.access != "labels" and self._views.misled(ledger.goal[rows[refused]], found[refused])
        # A search that NaN cut short must not pass for one that found nothing.
        ledger.fail(rows[found.gain.isposinf()])
        note = _NO_START.format(attack.name)
        if attack.minimal and attack.needs_start and found.distance.isinf().any() and note not in self.notes:
            self.notes.append(note)


def oracle_for(attack: Attack, views: Views) -> Oracle:
    """The quickest way to ask at the model's own precision."""
    if attack.access == "labels":
        return views.labelling
    return views.scoring if attack.access == "scores" else views.precise
