"""What is known about each sample while the search goes on, and the way to send attacks at them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from feint.attacks.gradient.aim import Aimed
from feint.core.attack import Attack
from feint.core.ledger import DRAWS, Ledger
from feint.core.oracle import Oracle
from feint.core.precision import to_widest_float
from feint.core.random import derive
from feint.core.run import Found, search
from feint.core.threat import Threat
from feint.evaluation.boundary import past_boundary
from feint.evaluation.search.climb import Climb, Recipe
from feint.evaluation.search.lanes import Lanes, best_lanes
from feint.evaluation.search.leads import clean_leads, record_leads, temperature_of
from feint.twin import Views


class Board:
    """One shard at one budget."""

    def __init__(
        self, views: Views, ledger: Ledger, level: int, threat: Threat, keys: np.ndarray, tell: Callable[[str], None]
    ) -> None:
        self.views, self.ledger, self.threat = views, ledger, threat
        self._level, self._keys, self._tell = level, derive(keys, level, threat.norm), tell
        self._lanes, self._draw_count = Lanes(self._keys), 0
        self.misled = False
        """Whether these views have called a break what the model does not. From then on no lane stops early."""
        self.x = ledger.wide
        self.goal = ledger.goal
        # A larger budget's survivors have had their search, and what holds there holds here.
        self._in_play = ledger.open(level) & (level == len(ledger.threats) - 1 or ledger.yielded(level + 1))

        views.soften_for(threat)
        rows = self.survivors()
        self.clean_leads = clean_leads(views, ledger, rows)
        """The gain on the clean input for each way to meet the goal: each class, unless there is a target."""
        self.ways = self.goal.ways(self.clean_leads.shape[1])
        self.leads = self.clean_leads.clone()
        """The same, at best, anywhere that a gradient search has been."""
        self.gain = self.leads.amax(1)
        self.best = self.x.clone()
        self._temperature = temperature_of(self.clean_leads[rows])

    def survivors(self) -> Tensor:
        return (self._in_play & self.ledger.open(self._level)).nonzero()[:, 0]

    def travel(self, rows: Tensor) -> Tensor:
        """How far the search has moved each row's margin, steadied by the median: the unit of nearness."""
        moved = (self.gain[rows] - self.clean_leads[rows].amax(1)).nan_to_num(0, 0, 0)
        return ((moved + moved.median()) / 2).clamp_min(1e-30)

    def nearest(self, count: int) -> Tensor:
        """The survivors that are closest to breaking, closest first."""
        rows = self.survivors()
        return rows[(self.gain[rows].abs() / self.travel(rows)).argsort(stable=True)[:count]] if len(rows) else rows

    def sample_survivors(self, count: int) -> Tensor:
        """Return up to `count` unbroken rows, drawn at random and independently of earlier draws."""
        rows = self.survivors()
        rows = rows[~self.fallen(rows)]
        self._draw_count += 1
        keys = derive(self._keys[rows.cpu().numpy()], "sample", self._draw_count)
        return rows[torch.from_numpy(keys.argsort()[:count])]

    @property
    def held(self) -> Tensor:
        """For each row, the share of draws on which its best example fails."""
        return self.ledger.held[:, self._level]

    @property
    def examples(self) -> Tensor:
        """On a random model, each row's best example, or else its clean input."""
        return self.ledger.examples(self._level).to(self.x)

    def fallen(self, rows: Tensor) -> Tensor:
        """A mask of those of `rows` that are broken: on a random model, more often than not."""
        return self.held[rows] <= 0.5

    def is_settled(self, rows: Tensor) -> Tensor:
        """A mask of those of `rows` that are not robust: they are broken, or the model failed on them."""
        return self.fallen(rows) | self.ledger.error[rows]

    def climber(self, recipe: Recipe) -> Climb:
        views = self.views
        if views.random:
            recipe = replace(recipe, momentum=max(recipe.momentum, 0.5))
        return Climb(recipe, views.softness, self._temperature, partial(record_leads, self.leads))

    def climb(self, method: str, recipe: Recipe, lanes: Tensor, rivals: Tensor | None = None) -> Tensor:
        """Run a gradient recipe, aimed at `rivals` if given. Return the best gain of each lane."""
        oracle = self.views.precise if recipe.precise else self.views.fast
        start = self.best if recipe.warm else None
        return self.launch(
            method, self.climber(recipe), oracle, lanes, rivals=None if self.goal.targeted else rivals, start=start
        )

    def withstand(self, attack: Attack, oracle: Oracle, threat: Threat, rows: Tensor) -> Tensor:
        """A mask of the rows that hold against `attack` under another threat. Nothing is recorded."""
        keys = derive(self._keys[rows.cpu().numpy()], "aside")
        return search(attack, oracle, threat, self.x[rows], self.goal[rows], keys).gain <= 0

    def blind(self, views: Views, recipe: Recipe, rows: Tensor) -> Tensor:
        """The best points of a gradient recipe on another model, past its first success there."""
        views.soften_for(self.threat)
        x, goal = self.x[rows], replace(self.goal[rows], reject=views.model.reject)
        temperature = temperature_of(goal.leads(views.plain.scores(x)).nan_to_num(0, neginf=-torch.inf))
        attack = Climb(recipe, views.softness, temperature, lambda rows, leads: None)
        keys = derive(self._keys[rows.cpu().numpy()], "blind")
        found = search(attack, views.fast, self.threat, x, goal, keys, stop_early=False)
        self.ledger.charge(rows, found)
        return found.x

    def launch(
        self,
        method: str,
        attack: Attack,
        oracle: Oracle,
        lanes: Tensor,
        *,
        rivals: Tensor | None = None,
        start: Tensor | None = None,
    ) -> Tensor:
        """Run `attack` on the rows `lanes`, from their rows of `start` if given. Return the best gain of each lane."""
        gains = self.gain.new_full((len(lanes),), -torch.inf)
        if len(lanes) == 0:
            return gains
        method += f" in {self.threat.norm}" * (self.threat is not self.ledger.threats[self._level])
        self._tell(method)
        for part, keys in self._lanes.split(lanes, self.x, oracle):
            pending = torch.ones_like(part, dtype=torch.bool)
            for asked in (oracle, self.views.plain):
                pending &= self.ledger.open(self._level)[lanes[part]]
                if not pending.any():
                    break
                at, rows = part[pending], lanes[part[pending]]
                goal = self.goal[rows] if rivals is None else Aimed.at(self.goal[rows], rivals[at])
                state = {"lane": rows} | ({} if start is None else {"start": start[rows]})
                found = search(
                    attack,
                    asked,
                    self.threat,
                    self.x[rows],
                    goal,
                    keys[pending.cpu().numpy()],
                    state=state,
                    stop_early=not self.misled,
                )
                self._absorb(method, rows, found, asked.tolerance, attack.minimal)
                gains[at] = found.gain.to(gains)
                # A failure on a twin may be the twin's own, so those lanes run again without it.
                pending = pending.masked_scatter(pending, found.gain.isposinf())
            self.ledger.fail(lanes[part[pending]], self._level)
        return gains

    def remeasure(self) -> None:
        """Rate a random model's examples afresh. The best of many was lucky, and would keep a better one out."""
        rows = self._in_play.nonzero()[:, 0]
        goal, x = self.goal[rows], self.examples[rows]
        wins = torch.stack([goal.met(self.ledger.exact.scores(x)) for _ in range(DRAWS)])
        self.held[rows] = 1 - to_widest_float(wins).mean(0)

    def conclude(self) -> None:
        """Give the user's own model the last word on the best point of each survivor too."""
        rows = self.survivors()
        self.ledger.submit(rows, self.best[rows], "close calls", self._level)

    def _absorb(self, method: str, rows: Tensor, found: Found, tolerance: float, minimal: bool) -> None:
        """Keep each sample's best lane, and put it through the final check if it may have crossed."""
        self.ledger.charge(rows, found)
        if minimal and self.views.access == "labels":
            # Such an attack's best input lies outside the budget until it succeeds; nearness is distance.
            near = found.distance.isfinite() & (found.gain == -torch.inf)
            self.best[rows[near]] = found.x[near]
            self.gain[rows[near]] = (self.threat.radius / found.distance[near] - 1).to(self.gain)
        lanes = best_lanes(rows, found.gain)
        lanes = lanes[found.gain[lanes] > -torch.inf]
        rows, gain = rows[lanes], found.gain[lanes].to(self.gain)
        better = (gain > self.gain[rows]) & gain.isfinite()
        self.gain[rows[better]], self.best[rows[better]] = gain[better], found.x[lanes[better]]
        hopeful = (gain >= -tolerance) | self.views.random
        rows, x = rows[hopeful], found.x[lanes[hopeful]]
        self.ledger.submit(
            rows, past_boundary(self.ledger, self.threat, rows, x) if minimal else x, method, self._level
        )
        if not minimal:
            refused = (gain[hopeful] > tolerance) & gain[hopeful].isfinite() & ~self.fallen(rows)
            self.misled |= self.views.mislead(self.goal[rows[refused]], x[refused])
