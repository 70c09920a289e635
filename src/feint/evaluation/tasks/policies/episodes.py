"""Episodes in lockstep, so that one batch serves them all."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feint.core.failures import record_exception
from feint.io.policies.environment import Environment

Player = Callable[[int, np.ndarray, np.ndarray], Sequence[Any]]
"""From the step, the places of the episodes that go on, and their observations, to their actions. None is a failure."""


@dataclass
class Episode:
    rewards: list[float] = field(default_factory=list)
    ended: bool = False
    """Whether the environment ended it."""
    failed: bool = False
    error: Exception | None = None
    """What the environment raised, if it did."""

    @property
    def total(self) -> float:
        """The return, or NaN."""
        total = sum(self.rewards, 0.0)
        return total if math.isfinite(total) and not self.failed else math.nan


def play(environment: Environment, seeds: Sequence[int], player: Player) -> list[Episode]:
    """An episode for each seed, each in a fresh environment that hears only of the actions."""
    episodes = [Episode() for _ in seeds]
    observations = np.empty((len(seeds), *environment.shape), environment.dtype)
    with ExitStack() as stack:
        copies = [stack.enter_context(closing(environment.make())) for _ in seeds]
        for at, (copy, seed) in enumerate(zip(copies, seeds, strict=True)):
            try:
                observations[at] = copy.reset(seed=int(seed))[0]
            except Exception as error:
                record_exception(error)
                episodes[at].failed, episodes[at].error = True, error
        live = [at for at, episode in enumerate(episodes) if not episode.failed]
        for step in range(environment.horizon):
            if not np.isfinite(observations[live]).all():
                for at in live:
                    episodes[at].failed = not np.isfinite(observations[at]).all()
                live = [at for at in live if not episodes[at].failed]
            if not live:
                break
            places, live = np.array(live), []
            for at, action in zip(places.tolist(), player(step, places, observations[places]), strict=True):
                episode = episodes[at]
                if action is None:
                    episode.failed = True
                    continue
                try:
                    observations[at], reward, terminated, truncated, _ = copies[at].step(action)
                    episode.rewards.append(float(reward))
                except Exception as error:
                    record_exception(error)
                    episode.failed, episode.error = True, error
                    continue
                if terminated or truncated:
                    episode.ended = True
                else:
                    live.append(at)
    return episodes


def at_random(environment: Environment, seeds: Sequence[int]) -> Player:
    """Uniform actions, which depend on each episode's seed alone."""
    space, horizon, generators = environment.actions, environment.horizon, [np.random.default_rng(s) for s in seeds]
    plans: list[Any]
    if environment.discrete:
        plans = [generator.integers(space.n, size=horizon).tolist() for generator in generators]
    else:
        middle, half = environment.scale()
        draws = (generator.uniform(middle - half, middle + half, (horizon, len(half))) for generator in generators)
        plans = [draw.reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype) for draw in draws]
    return lambda step, places, observations: [plans[at][step] for at in places]
