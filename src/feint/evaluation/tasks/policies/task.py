"""The goal for a policy, and the final check: a replay."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feint.core.attack import Attack
from feint.core.errors import InputError
from feint.core.kinds.policies import TOLERANCE
from feint.core.once import once
from feint.core.precision import to_float64
from feint.core.result import Check, Result
from feint.core.threat import Threat
from feint.evaluation.tasks.base import Task, Verdict
from feint.evaluation.tasks.ledger import TaskLedger
from feint.evaluation.tasks.policies.attacker import Attacker
from feint.evaluation.tasks.policies.directors import Directors
from feint.evaluation.tasks.policies.episodes import Episode, at_random, play
from feint.evaluation.tasks.policies.search import EFFORTS, Search, draws
from feint.io.fingerprint import fingerprint, fingerprint_model
from feint.io.policies.policy import Policy
from feint.io.prepare import describe_steps, list_normalization_steps
from feint.twin.views import Views

_TRACE = 32


@dataclass(kw_only=True)
class PolicyTask(Task):
    """A sample is the change to each observation, shaped (steps, ...). It has no steps for a clean episode."""

    policy: Policy
    seeds: np.ndarray
    seen: Tensor
    """Some observations of random play."""
    digest: str
    """That of an episode of random play, which stands for the environment."""
    mark: float | None
    """The return that passes, if it is the same for all episodes."""
    widest: Threat
    attack: Attack | None
    effort: str
    _marks: dict[int, float] = field(default_factory=dict)

    partial = True
    bottomless = True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "views"}

    @property
    def model(self) -> Policy:
        return self.policy

    @cached_property
    @once
    def views(self) -> Views:
        return Views(self.policy.to_search(self.policy.inputs(self.seen.numpy())), self.seen, self.widest)

    def read(self, rows: np.ndarray) -> list[Tensor]:
        return [torch.zeros(0, *self.policy.environment.shape) for _ in rows]

    def borrowed(self, seed: int) -> AbstractContextManager[object]:
        return self.policy.borrowed(seed)

    def judge(self, rows: np.ndarray, inputs: list[Tensor]) -> list[Verdict]:
        episodes = self._replay(rows, inputs)
        if not all(episode.ended or episode.failed for episode in episodes):
            raise InputError(
                "The environment has no time limit, and an episode has not ended after "
                f"{self.policy.environment.horizon:,} steps, so its return is undefined.\n"
                "Set the length with gymnasium.wrappers.TimeLimit(env, max_episode_steps=...)."
            )
        if self.mark is None and any(row not in self._marks for row in rows):
            self._set_marks(rows, self._replay(rows, self.read(rows)) if any(map(len, inputs)) else episodes)
        return [_verdict(episode, self._mark(row)) for row, episode in zip(rows, episodes, strict=True)]

    def distance(self, threat: Threat, example: Tensor, clean: Tensor) -> float:
        if example.shape[1:] != clean.shape[1:] or not threat.confine(example, 0).equal(example):
            return math.inf
        return max((float(threat.size(to_float64(part)).max()) for part in example.split(64) if len(part)), default=0.0)

    def search(self, ledger: TaskLedger, tell: Callable[[str, float], None]) -> list[Check]:
        search = Search(Attacker(self.policy, self.views, ledger.threat), ledger, self.seeds[ledger.rows])
        if self.attack is not None:
            tell(self.attack.name, 0)
            search.single(self.attack)
        else:
            directors = Directors(self.policy.environment, self.policy.inputs(self.seen.numpy()))
            search.evaluate(EFFORTS[self.effort], directors, tell)
        return search.checks

    def describe_output(self) -> str:
        if self.policy.environment.discrete:
            return self.policy.describe_output()
        return "The policy's output is read as the action, clipped to the action space."

    def describe_preprocessing(self) -> str:
        return describe_steps(list_normalization_steps(self.policy))

    def fingerprints(self) -> dict[str, str]:
        data = fingerprint((self.digest, self.seeds, self.policy.environment.horizon))
        return {"model": fingerprint_model(self.policy, self.seen), "data": data}

    def truth(self, row: int) -> Any:
        mark = self._mark(row)
        return {"seed": int(self.seeds[row]), "mark": mark if math.isfinite(mark) else None}

    def export(self, folder: Path, result: Result, examples: Iterable[Tensor]) -> None:
        for seed, changes in zip(self.seeds, examples, strict=True):
            np.save(folder / f"seed-{seed}.npy", changes.numpy())

    def _mark(self, row: int) -> float:
        return self._marks[row] if self.mark is None else self.mark

    def _set_marks(self, rows: np.ndarray, clean: list[Episode]) -> None:
        """A policy that does no better than chance has nothing to lose, and must not pass for that."""
        environment, seeds = self.policy.environment, self.seeds[rows].tolist()
        own = np.array([episode.total for episode in clean])
        chance = np.array([episode.total for episode in play(environment, seeds, at_random(environment, seeds))])
        marks = np.fmax(own - TOLERANCE * np.fmin(np.abs(own), own - chance), np.nextafter(chance, np.inf))
        self._marks |= zip(rows.tolist(), marks.tolist(), strict=True)

    def _replay(self, rows: np.ndarray, inputs: list[Tensor]) -> list[Episode]:
        environment, seeds, stored = self.policy.environment, self.seeds[rows], [x.numpy() for x in inputs]
        none, longest = np.zeros(environment.shape, np.float32), max(map(len, stored))

        def player(step: int, live: np.ndarray, observations: np.ndarray) -> list[Any]:
            if step < longest:
                changes = np.array([stored[at][step] if step < len(stored[at]) else none for at in live])
                observations = environment.shown(observations, changes)
            return self.policy.act(observations, draws(seeds[live], step))

        return play(environment, seeds.tolist(), player)


def _verdict(episode: Episode, mark: float) -> Verdict:
    if math.isnan(total := episode.total):
        return Verdict(math.nan, False)
    steps = len(episode.rewards)
    trace = np.cumsum([0, *episode.rewards])[np.linspace(0, steps, min(steps, _TRACE) + 1).round().astype(int)]
    said = {"return": total, "steps": steps, "trace": [float(f"{value:.4g}") for value in trace]}
    return Verdict(float(total >= mark), total < mark, total, said)
