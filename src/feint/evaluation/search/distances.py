"""The search with no budget: how near is each sample's nearest example?"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from feint.attacks import FMN, Attack, HopSkipJump, RayS
from feint.attacks.gradient.aim import Aimed
from feint.core.ledger import Ledger
from feint.core.norms import L0
from feint.core.oracle import Oracle
from feint.core.result import Check
from feint.core.run import search
from feint.core.threat import Threat
from feint.evaluation.boundary import margin_of_chance, past_boundary
from feint.evaluation.search.climb import Recipe
from feint.evaluation.search.efforts import Effort
from feint.evaluation.search.lanes import Lanes, best_lanes
from feint.evaluation.search.leads import clean_leads, record_leads, temperature_of
from feint.evaluation.search.squeeze import Squeeze
from feint.twin import Views

_OPENING_STEPS, _POLISH_STEPS = 30, 40
_RUN_STEPS, _CLOSING_QUERIES = 24, 1000
_RUNS = ((1.0, 0, False), (4.0, 0, False), (1.0, 1, True), (0.4, 0, False), (2.0, 2, False), (1.0, 0, True))
"""A softness, the rank of the target class, and whether the loss is normalized."""
_CLEAR_GAIN = 0.05
_RUNGS, _RUNG = 60, 0.92


class DistanceSearch:
    """Find any example, then search inside its distance as `evaluate` does inside a budget, and polish."""

    def __init__(
        self, views: Views, ledger: Ledger, rows: Tensor, keys: np.ndarray, tell: Callable[[str], None]
    ) -> None:
        self.views, self.ledger, self._threat = views, ledger, ledger.threats[0]
        self._lanes, self._tell = Lanes(keys), tell
        self.rows = rows
        self.misled = False
        """Whether these views have called a break what the model does not."""
        self._best, self._distance = ledger.wide.clone(), torch.full_like(ledger.wide.flatten(1)[:, 0], torch.inf)
        self._widest = self._threat.diameter(ledger.x[0].numel(), views.model.bounds) / 2
        """The radius to search in where no example is known."""
        self._clean_leads = clean_leads(views, ledger, self.rows)
        self._leads, self._temperature = self._clean_leads.clone(), temperature_of(self._clean_leads[self.rows])
        self._chance = margin_of_chance(views.precise, ledger) if views.random else 0

    def run(self, effort: Effort, extra: Callable[[DistanceSearch], None] | None = None) -> list[Check]:
        """`extra` gets its turn before the last polish."""
        if len(self.rows) == 0:
            return []
        last = self._with_gradients(effort) if self.views.access == "gradients" else self._with_queries(effort)
        if extra is not None:
            extra(self)
        before = self._distance.clone()
        last()
        gained = int((self._distance < (1 - _CLEAR_GAIN) * before).sum())
        missing = int(self._distance[self.rows].isinf().sum())
        more = "A longer search still found clearly nearer examples, so a higher effort may lower the curve."
        none = "No example was found at any distance, so those samples look robust at every budget."
        return [
            Check("More steps gain nothing", len(self.rows), gained, more),
            Check("An unbounded budget breaks everything", len(self.rows), missing, none),
        ]

    def _with_gradients(self, effort: Effort) -> Callable[[], object]:
        views, ledger, rows = self.views, self.ledger, self.rows
        self.launch("FMN", FMN(_OPENING_STEPS), views.fast, rows)
        self.launch("FMN", FMN(_OPENING_STEPS, loss="dlr"), views.fast, rows)
        lost = rows[self._distance[rows].isinf()]
        self.launch("FMN", FMN(_OPENING_STEPS), views.precise, lost, start=ledger.nearest_rivals())
        for softness, normalized in ((3.0, False), (1.0, True)):
            self.views.soften_for(self.typical_threat())
            self._squeeze("cross-entropy", Recipe(_RUN_STEPS, softness, noise=0, normalized=normalized), rows)

        self.views.soften_for(self.typical_threat())
        rivals = self._clean_leads[rows].topk(min(effort.rivals, ledger.goal.ways(self._leads.shape[1]))).indices
        self._leads.fill_(-torch.inf)
        sweep = Recipe(effort.sweep_steps + 2, 1, last_step_size=0.4, noise=0)
        self._squeeze("targeted", sweep, rows.repeat(rivals.shape[1]), rivals.T.flatten())
        ranked = self._leads[rows].topk(rivals.shape[1]).indices
        for softness, rank, normalized in _RUNS[: 2 + effort.rounds // 3] * effort.patience:
            recipe = Recipe(_RUN_STEPS * effort.stretch, softness, normalized=normalized)
            self._squeeze("restarts", recipe, rows, ranked[:, rank % ranked.shape[1]])

        def polish(steps: int) -> None:
            self._squeeze("close calls", Recipe(steps, 0.3, 0.7, 0.01, noise=0, warm=True, precise=True), rows)
            self.launch("close calls", FMN(steps * effort.stretch, gamma=0.02), views.precise, rows, start=self._best)

        polish(_POLISH_STEPS)
        return lambda: polish(2 * _POLISH_STEPS)

    def _with_queries(self, effort: Effort) -> Callable[[], object]:
        oracle, rows = self.views.precise, self.rows
        queries, rivals = 2 * effort.queries // oracle.draws, self.ledger.nearest_rivals()
        if self._threat.norm in RayS.norms:
            self.launch("RayS", RayS(queries), oracle, rows, start=rivals)
        self.launch("HopSkipJump", HopSkipJump(queries), oracle, rows, start=rivals)
        return lambda: self.launch("HopSkipJump", HopSkipJump(queries // 2), oracle, rows, start=self._best)

    def typical_threat(self) -> Threat:
        """The threat with the median distance so far as its budget."""
        typical = self._distance[self.rows].median().clamp_max(self._widest)
        return replace(self._threat, eps=float(typical.ceil() if isinstance(self._threat, L0) else typical))

    def close_in(self, method: str, start: Tensor) -> None:
        """Search for near examples from inputs that may meet the goal at any distance."""
        start = start.clamp(*self.views.model.bounds)
        attack = FMN(_POLISH_STEPS) if self.views.access == "gradients" else HopSkipJump(_CLOSING_QUERIES)
        self.launch(method, attack, self.views.precise, self.rows, start=start)

    def step_down(self, attack: Attack, start: Tensor | None) -> None:
        """Run an attack that needs a budget at ever smaller ones, until it has failed once on each sample."""
        rows, eps = self.rows, float(self._distance[self.rows].max().clamp_max(self._widest))
        for _ in range(_RUNGS):
            eps = math.floor(eps * _RUNG) if isinstance(self._threat, L0) else eps * _RUNG
            if len(rows) == 0 or eps == 0:
                break
            lanes, threat = rows[self._distance[rows] > eps], replace(self._threat, eps=eps)
            self.launch(attack.name, attack, self.views.precise, lanes, start=start, within=threat)
            rows = rows[self._distance[rows] <= eps * 1.001]

    def _squeeze(self, method: str, recipe: Recipe, lanes: Tensor, rivals: Tensor | None = None) -> None:
        views = self.views
        attack = Squeeze(recipe, views.softness, self._temperature, partial(record_leads, self._leads))
        oracle, start = views.precise if recipe.precise else views.fast, self._best if recipe.warm else None
        self.launch(method, attack, oracle, lanes, None if self.ledger.goal.targeted else rivals, start)

    def launch(
        self,
        method: str,
        attack: Attack,
        oracle: Oracle,
        lanes: Tensor,
        rivals: Tensor | None = None,
        start: Tensor | None = None,
        within: Threat | None = None,
    ) -> None:
        """Run a minimal attack, or another `within` a budget, and submit what is nearer than before."""
        self._tell(method)
        ledger = self.ledger
        oracle = replace(oracle, tolerance=max(oracle.tolerance, self._chance))
        for part, keys in self._lanes.split(lanes, ledger.x, oracle):
            rows = lanes[part]
            goal = ledger.goal[rows] if rivals is None else Aimed.at(ledger.goal[rows], rivals[part])
            state = {"lane": rows, "known": self._distance[rows].clamp_max(self._widest)}
            state |= {} if start is None else {"start": start[rows]}
            found = search(attack, oracle, within or self._threat, ledger.wide[rows], goal, keys, state=state)
            if within is not None:
                found.distance = within.size(found.x - ledger.wide[rows]).where(found.gain > 0, torch.inf)
            ledger.charge(rows, found)
            nearer = best_lanes(rows, -found.distance)
            nearer = nearer[found.distance[nearer] < self._distance[rows[nearer]]]
            rows, x = rows[nearer], found.x[nearer]
            ledger.submit(rows, past_boundary(ledger, self._threat, rows, x), method)
            # Only what the user's own model confirms may stand in the way of a later example.
            confirmed = ledger.distance[rows] <= 1.05 * found.distance[nearer]
            self.misled |= self.views.mislead(ledger.goal[rows[~confirmed]], x[~confirmed])
            self._best[rows[confirmed]], self._distance[rows[confirmed]] = (
                x[confirmed],
                found.distance[nearer][confirmed],
            )
