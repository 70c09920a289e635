"""The search on one shard of images, at one budget."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feint.attacks import DAG, Houdini
from feint.attacks.scenes.goals import SceneGoal, Targets, summed
from feint.core.attack import Attack
from feint.core.oracle import Oracle
from feint.core.random import derive
from feint.core.result import Check
from feint.core.run import search
from feint.core.threat import Threat
from feint.evaluation.tasks.ledger import TaskLedger
from feint.evaluation.tasks.scenes.climb import Climb
from feint.evaluation.tasks.scenes.ways import Ways


class _Effort(NamedTuple):
    steps: int
    restarts: int
    rivals: tuple[Attack, ...]
    """Published attacks that run as they would alone, so that the evaluation is never the weaker."""
    polishes: int


_EFFORTS = {
    "quick": _Effort(12, 0, (), 1),
    "standard": _Effort(40, 0, (DAG(), Houdini()), 4),
    "thorough": _Effort(150, 3, (DAG(), Houdini()), 8),
}
_POOL = 4
"""The batches that are searched together, so that those which are left refill one."""
_GAIN = 0.01
"""A fall in an image's score that is worth another round."""


@dataclass
class Search:
    ledger: TaskLedger
    threat: Threat
    """The ledger's, on the grid of the examples."""
    ways: Ways
    goal: Callable[[Iterable[int]], SceneGoal]
    tell: Callable[[str, float], None]

    def single(self, attack: Attack) -> list[Check]:
        self._run(attack, self.ledger.open(), (0, 1))
        return self._check_gradients()

    def evaluate(self, level: str) -> list[Check]:
        effort, ledger = _EFFORTS[level], self.ledger
        restarts = [Climb(effort.steps, size=2, warmth=1, noise=1, warm=False)] * effort.restarts
        attacks = [Climb(effort.steps, size=1, warmth=3), *effort.rivals, *restarts]
        ends = np.linspace(0, 1, len(attacks) + 2)
        for stage, attack in enumerate(attacks):
            self._run(attack, ledger.open(), ends[stage : stage + 2], stage=stage * isinstance(attack, Climb))
        places = polished = ledger.open()
        for number, share in enumerate(np.linspace(ends[-2], 1, effort.polishes, endpoint=False)):
            before = self._margins()
            polish = Climb(effort.steps // 2, size=0.6, warmth=0.3, noise=0.1)
            self._run(polish, places, (share, share), stage=len(attacks) + number, precise=True)
            places = np.intersect1d(np.flatnonzero(before - self._margins() > _GAIN), ledger.open())
        meaning = "The search was still gaining when it ended, so the true figure is lower. Raise the effort."
        return [Check("More steps gain nothing", len(polished), len(places), meaning), *self._check_gradients()]

    def _margins(self) -> np.ndarray:
        return np.array([verdict.margin for verdict in self.ledger.best])

    def _check_gradients(self) -> list[Check]:
        """Images that no step could harm may have given the search nothing to follow."""
        ledger, flat = self.ledger, 0
        untouched = [at for at in ledger.open() if ledger.clean[at].right <= ledger.best[at].right]
        for at in untouched:
            x, goal = ledger.x[at][None].to(self.ways.model.device), self.goal([ledger.rows[at]])
            oracle = self.ways.oracles(x.shape[1:])[-1]
            _, gradient = oracle.gradient(x, lambda scores, _, goal=goal: summed(_lead)(scores, goal))  # type: ignore[misc]
            flat += not gradient.nan_to_num(0).any()
            ledger.charge([at], 1, 1)
        meaning = "The model's scores there are saturated, or it reports nothing, so the true figure may be lower."
        return [Check("Images that kept their score have a gradient", len(untouched), flat, meaning)]

    def _run(
        self, attack: Attack, places: np.ndarray, span: Iterable[float], stage: int = 0, precise: bool = False
    ) -> None:
        """Attack these images, those of one size together."""
        (first, last), done = span, 0
        sizes = defaultdict[torch.Size, list[int]](list)
        for at in places.tolist():
            sizes[self.ledger.x[at].shape].append(at)
        for shape, group in sizes.items():
            oracles = self.ways.oracles(shape)
            oracles = oracles[-2:] if precise or not attack.low_precision else oracles
            for part in np.split(
                np.array(group), range(_POOL * oracles[0].batch, len(group), _POOL * oracles[0].batch)
            ):
                self.tell(attack.name, first + (last - first) * done / len(places))
                done += len(part)
                for oracle in oracles:
                    if len(part):
                        part = self._ask(attack, oracle, part, stage, oracle is oracles[-1])

    def _ask(self, attack: Attack, oracle: Oracle, places: np.ndarray, stage: int, faithful: bool) -> np.ndarray:
        """Search through one oracle, and return the places on which it failed, or claimed more than is true."""
        ledger, model = self.ledger, self.ways.model

        def stacked(images: list[Tensor]) -> Tensor:
            return torch.stack([images[at] for at in places]).to(model.device)

        x, goal = stacked(ledger.x), self.goal(ledger.rows[places].tolist())
        state = {"start": stacked(ledger.examples)} if isinstance(attack, Climb) else None
        keys = derive(ledger.keys[places], stage)
        found = search(attack, oracle, self.threat, x, goal, keys, state=state)
        gain = found.gain.cpu().numpy()
        ledger.charge(places, found.forward.cpu().numpy(), found.backward.cpu().numpy())
        # Where the search met NaN, the user's own model has the last word on that input as well.
        ledger.submit(places, list(self.threat.settle(found.x, x, model.bounds)), attack.name)
        if faithful:
            ledger.fail(places[np.isposinf(gain)])
        return np.intersect1d(places[gain > 0], ledger.open())


def _lead(targets: Targets) -> Tensor:
    return targets.lead * targets.weights
