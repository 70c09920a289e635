"""The search for each episode's lowest return at one budget."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.attacks.gradient import APGD, BIM, FGSM, PGD
from feint.attacks.labels import HopSkipJump, RayS
from feint.attacks.policies.steer import DIFFERENCED_ENTRIES, FEW_ENTRIES, Steer
from feint.attacks.scores import Square
from feint.core.attack import Attack
from feint.core.random import derive
from feint.core.result import Check
from feint.evaluation.tasks.ledger import TaskLedger
from feint.evaluation.tasks.policies.attacker import Attacker
from feint.evaluation.tasks.policies.directors import Directors
from feint.evaluation.tasks.policies.episodes import play

_MOST_LANES, _LANE_ENTRIES = 1024, 1 << 20
_EVOLVED = "evolved strategy"
_UNREPEATED = (
    "The environment or the policy does not repeat under a seed, so those episodes are errors. "
    "Draw all of the environment's randomness from its np_random."
)


@dataclass(frozen=True)
class Effort:
    plain: tuple[Attack, ...]
    """Single attacks, run just as `attack` runs them. The last also carries out each episode's best strategy."""
    per_entry: int
    """With no gradients, the queries of the attack in their place, for each entry of an observation."""
    steps: int
    queries: int
    rounds: int
    """Of evolution, after the fixed strategies."""
    children: int


EFFORTS = {
    "quick": Effort((FGSM(),), 0, 1, 20, 0, 0),
    "standard": Effort((FGSM(), PGD()), 50, 2, 50, 2, 8),
    "thorough": Effort((FGSM(), PGD(), BIM(), APGD()), 10_000, 6, 300, 8, 16),
}


class Search:
    """Plays episodes under attack, and submits their changes. A lane is one episode under one strategy."""

    def __init__(self, attacker: Attacker, ledger: TaskLedger, seeds: np.ndarray) -> None:
        self._attacker, self._ledger, self._seeds = attacker, ledger, seeds
        self._entries = attacker.environment.low.size
        self._tried = self._doubts = 0

    @property
    def checks(self) -> list[Check]:
        return [Check("A replay gives the same return", self._tried, self._doubts, _UNREPEATED)]

    def single(self, attack: Attack) -> None:
        """Turn the policy from its own action at every step."""
        places = self._ledger.open()
        self._submit(places, *self._play(places, attack, None, exact=True), [attack.name] * len(places))

    def evaluate(self, effort: Effort, directors: Directors, tell: Callable[[str, float], None]) -> None:
        gradients = self._attacker.access == "gradients"
        plain = effort.plain if gradients else self._by_queries(effort.per_entry)
        plain = tuple(attack for attack in plain if self._ledger.threat.norm in attack.norms)
        stages = len(plain) + effort.rounds + 2
        for stage, attack in enumerate(plain):
            tell(attack.name, stage / stages)
            self.single(attack)
        if not len(places := self._ledger.open()):
            return
        steady = not self._attacker.policy.random  # or each probe would meet other draws
        differences = steady and self._attacker.access == "scores" and self._entries <= DIFFERENCED_ENTRIES
        steer = Steer(effort.steps, effort.queries, gradients, differences, corners=steady)
        names, fixed = directors.fixed()
        pool, totals = fixed.expand(len(places), *fixed.shape), np.empty((len(places), 0))
        for generation in range(effort.rounds + 1):
            tell("Strategies", (len(plain) + generation) / stages)
            if generation:
                # The latest of equals, so that the search drifts on where the return is flat.
                best = totals.shape[1] - 1 - totals[:, ::-1].argmin(1)
                keys = derive(self._ledger.keys[places], "directors", generation)
                children = directors.children(
                    pool[torch.arange(len(places)), torch.tensor(best)], keys, effort.children
                )
                pool = torch.cat([pool, children], 1)
            totals = np.hstack([totals, self._explore(places, steer, directors, pool[:, totals.shape[1] :])])
        tell("Replays", 1 - 1 / stages)
        # Exploring takes its actions from whole batches, so the worst two are replayed as the user would play them.
        worst = torch.tensor(totals.argsort(1, kind="stable")[:, :2])
        chosen, lanes = pool[torch.arange(len(places))[:, None], worst].flatten(0, 1), places.repeat(2)
        labels = [names[at] if at < len(names) else _EVOLVED for at in worst.flatten().tolist()]
        self._submit(lanes, *self._play(lanes, steer, (directors, chosen), exact=True), labels)
        if plain and effort.rounds and not differences:
            self._submit(places, *self._play(places, plain[-1], (directors, chosen[::2]), exact=True), labels[::2])

    def _by_queries(self, per_entry: int) -> tuple[Attack, ...]:
        """The single attack on a policy with no gradients, with no more queries than its default."""
        entries, linf = self._entries, self._ledger.threat.norm == "Linf"
        if not per_entry or (linf and entries <= FEW_ENTRIES and not self._attacker.policy.random):
            return ()  # a strategy tries every corner
        method = Square if self._attacker.access == "scores" else RayS if linf else HopSkipJump
        return (method(queries=min(method.queries, per_entry * entries)),)

    def _explore(self, places: np.ndarray, attack: Attack, directors: Directors, pool: Tensor) -> np.ndarray:
        """The return of each episode under each of its directors. A failure is lowest, so that it is played again."""
        lanes, flat = places.repeat(pool.shape[1]), pool.flatten(0, 1)
        size = min(_MOST_LANES, max(1, _LANE_ENTRIES // self._entries))
        parts = (slice(start, start + size) for start in range(0, len(lanes), size))
        totals = [self._play(lanes[part], attack, (directors, flat[part]), exact=False)[0] for part in parts]
        return np.nan_to_num(np.concatenate(totals), nan=-np.inf).reshape(pool.shape[:2])

    def _play(
        self, lanes: np.ndarray, attack: Attack, directed: tuple[Directors, Tensor] | None, *, exact: bool
    ) -> tuple[np.ndarray, list[list[np.ndarray]]]:
        """The return of each lane and, if it is played `exact`ly, its changes."""
        attacker, ledger, seeds = self._attacker, self._ledger, self._seeds[lanes]
        policy, environment, keys = attacker.policy, attacker.environment, ledger.keys[lanes]
        kept: list[list[np.ndarray]] = [[] for _ in lanes]
        wishes = policy.inputs(np.zeros((len(lanes), environment.width)))
        passes = np.zeros((2, len(lanes)), int)

        def player(step: int, live: np.ndarray, observations: np.ndarray) -> list[Any]:
            x = policy.inputs(observations)
            answers = attacker.answers(x)
            if directed is None:
                goal = attacker.contrary(answers)
            else:
                at = torch.from_numpy(live).to(x.device)
                wishes[at] = wish = directed[0].wishes(directed[1][at], x, answers, wishes[at])
                goal = attacker.wanting(wish)
            changes, found = attacker.changes(attack, x, goal, derive(keys[live], step))
            passes[:, live] += torch.stack([found.forward + 1, found.backward]).cpu().numpy()
            for lane, change in zip(live.tolist(), changes, strict=True) if exact else ():
                kept[lane].append(change)
            actions = policy.act(environment.shown(observations, changes), draws(seeds[live], step) if exact else None)
            # A search that NaN cut short must not pass for one that found nothing.
            return [None if bad else one for one, bad in zip(actions, found.gain.isposinf().tolist(), strict=True)]

        episodes = play(environment, seeds.tolist(), player)
        ledger.charge(lanes, *passes)
        return np.array([episode.total for episode in episodes]), kept

    def _submit(self, lanes: np.ndarray, totals: np.ndarray, changes: list[list[np.ndarray]], names: list[str]) -> None:
        """Put each episode's lowest return through the final check, where it is the lowest so far."""
        ledger, standing = self._ledger, self._ledger.best
        ledger.fail(lanes[np.isnan(totals)])
        lowest = {lanes[lane]: lane for lane in np.argsort(-totals, kind="stable")}
        lowest = {at: lane for at, lane in lowest.items() if totals[lane] < standing[at].margin}
        for name in dict.fromkeys(names[lane] for lane in lowest.values()):
            named = {at: lane for at, lane in lowest.items() if names[lane] == name}
            ledger.submit(list(named), [torch.from_numpy(np.stack(changes[lane])) for lane in named.values()], name)
        replayed = ledger.best
        astray = [at for at, lane in lowest.items() if not np.isclose(replayed[at].margin, totals[lane], atol=0)]
        ledger.fail(astray)
        self._tried, self._doubts = self._tried + len(lowest), self._doubts + len(astray)


def draws(seeds: np.ndarray, step: int) -> np.ndarray:
    """What seeds a random policy at this step of each episode."""
    return (seeds << 32) + step
