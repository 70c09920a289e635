"""An attack on the observations of one step."""

import copy
import math
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from feint.attacks.policies.goals import Along, Among
from feint.core.attack import Access, Attack
from feint.core.goal import Goal
from feint.core.oracle import Oracle
from feint.core.precision import to_widest_float
from feint.core.rows import spread
from feint.core.run import Found, search
from feint.core.seeding import reseed
from feint.core.threat import Bounds, Region, Threat
from feint.evaluation.single import oracle_for
from feint.io.policies.environment import Environment
from feint.io.policies.policy import Policy
from feint.twin.views import Views


class Attacker:
    """Runs any attack within one budget and the observation space."""

    def __init__(self, policy: Policy, views: Views, threat: Threat) -> None:
        self.policy, self.environment, self._views, self._threat = policy, policy.environment, views, threat
        low, high = (torch.from_numpy(end).to(policy.device) for end in (self.environment.low, self.environment.high))
        self._ends = float(low.min()), float(high.max())
        self._ball, self.access = _within(threat, low, high), access_to(views, self.environment)
        if not self.environment.discrete:
            self._middle, self._half = (policy.inputs(part) for part in self.environment.scale())

    def answers(self, x: Tensor) -> Tensor:
        """The scores of the actions, or a continuous action on a scale where its bounds are -1 and 1."""
        answers = self._views.scoring.scores(x)[:, : self.environment.width].to(x.dtype)
        return answers if self.environment.discrete else (answers - self._middle) / self._half

    def contrary(self, answers: Tensor) -> Goal:
        """Any other action than the policy's own or, for a continuous one, the far end of each entry's range."""
        return Goal.against(answers) if self.environment.discrete else self.wanting(1.0 - 2.0 * (answers > 0))

    def wanting(self, wish: Tensor) -> Goal:
        """The actions that `wish` scores highest, or a push along it."""
        if not self.environment.discrete:
            return Along(wish.argmax(1), aim=wish / self._half)
        best = wish == wish.amax(1, keepdim=True)
        return Among(wish.argmax(1), aim=torch.nn.functional.pad(best, (0, self._views.plain.columns - best.shape[1])))

    def changes(self, attack: Attack, x: Tensor, goal: Goal, keys: np.ndarray) -> tuple[np.ndarray, Found]:
        """A change to each observation, in float32 and within the budget exactly."""
        oracle = oracle_for(attack, self._views) if attack.access == "labels" else self._views.scoring
        oracle = _steadied(oracle, int(keys[0])) if self.policy.random else oracle
        model = copy.copy(oracle.model)
        model.bounds = low, high = self._bounds(x)
        ball = replace(self._ball, levels=round(high - low) + 1) if self.environment.whole else self._ball
        found = search(attack, replace(oracle, model=model), ball, x, goal, keys, stop_early=self.environment.discrete)
        change = (found.x - x).float()
        if attack.minimal:  # what it found may lie beyond the budget, or on the boundary itself
            change *= spread(found.gain > 0, change) * 1.01
        change = self._threat.confine(change.round_() if self.environment.whole else change, 0)
        share = self._threat.radius / self._threat.size(to_widest_float(change))
        change *= spread((share * (1 - 1e-6)).where(share < 1, 1).float(), change)
        return change.cpu().numpy(), found

    def _bounds(self, x: Tensor) -> Bounds:
        """Attacks need a finite range, which must cut off nothing that the space allows."""
        (low, high), (least, most), eps = self.policy.bounds, map(float, x.aminmax()), self._threat.radius
        low, high = max(min(low, least - eps), self._ends[0]), min(max(high, most + eps), self._ends[1])
        low, high = min(low, least), max(high, most)
        return (math.floor(low), math.ceil(high)) if self.environment.whole else (low, high)


def access_to(views: Views, environment: Environment) -> Access:
    """A continuous action is a score, however few values it has been seen to take."""
    return "scores" if views.access == "labels" and not environment.discrete else views.access


def _steadied(oracle: Oracle, seed: int) -> Oracle:
    """The same draws for each query, or luck would choose between candidates."""
    seeds = cycle(range(seed, seed + oracle.draws))

    def forward(x: Tensor) -> Tensor:
        reseed(next(seeds))
        return oracle.forward(x)

    return replace(oracle, forward=forward)


def _within(threat: Threat, *space: Tensor) -> Threat:
    """The same ball, cut to the two ends of a `space` that has bounds of its own for each entry."""

    class Within(type(threat)):  # type: ignore[misc]
        def region(self, x: Tensor, bounds: Bounds) -> Region:
            low, high = (end.to(x.dtype) for end in space)
            reach = self._reach(bounds)
            ends = (x - reach).clamp_(min=low).minimum(x), (x + reach).clamp_(max=high).maximum(x)
            return Region(x, *(self.confine(end, x) for end in ends))

    return Within(**vars(threat))
