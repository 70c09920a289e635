"""A Gymnasium environment as people name it, and what an attacker may do to its observations."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from feint.core.errors import InputError
from feint.io.extras import fetching, require
from feint.io.models.imports import find_scope
from feint.io.models.script import import_script
from feint.io.paths import at_home
from feint.io.policies.cloning import EnvironmentCloner
from feint.io.policies.threshold import find_reward_threshold, iterate_layers

DEFAULT_HORIZON = 1000
_ENDLESS = 1e30
"""Some environments write the largest float for no bound."""


@dataclass(frozen=True)
class Environment:
    make: Callable[[], Any]
    """A fresh copy."""
    name: str
    low: np.ndarray
    """The bounds of each entry of an observation, in float64."""
    high: np.ndarray
    dtype: np.dtype
    actions: Any
    """A `Discrete` or a `Box`."""
    limit: int | None
    """Its own time limit."""
    threshold: float | None
    """The return at which it counts as solved."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def horizon(self) -> int:
        return self.limit or DEFAULT_HORIZON

    @property
    def whole(self) -> bool:
        """Whether observations are whole numbers, as pixels are."""
        return self.dtype.kind != "f"

    @property
    def discrete(self) -> bool:
        return hasattr(self.actions, "n")

    @property
    def width(self) -> int:
        """The number of actions, or of entries in a continuous one."""
        return int(self.actions.n) if self.discrete else self.actions.low.size

    def scale(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of each entry of a continuous action, and half its range: 0 and 1 where it has no bounds."""
        low, high = (end.astype(float).ravel() for end in (self.actions.low, self.actions.high))
        bounded = (low > -_ENDLESS) & (low < high) & (high < _ENDLESS)
        low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        return (low + high) / 2, (high - low) / 2

    def shown(self, observations: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """What the policy sees: within the space, of its type, and no entry moved by more than its change."""
        true = observations.astype(float)
        wanted = (true + changes).clip(np.minimum(self.low, true), np.maximum(self.high, true))
        if self.whole:
            return (true + np.trunc(wanted - true)).astype(self.dtype)
        rounded = wanted.astype(self.dtype)
        return np.where(np.abs(rounded - true) > np.abs(changes), np.nextafter(rounded, observations), rounded)


def load_environment(source: Any) -> Environment:
    """From `gym:ID`, `file.py:name`, an environment, or a function that makes one. The user's own is only copied."""
    gym = require("gymnasium", "policies")
    spec = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    what = spec or "the environment"
    make: Any
    if spec is not None and spec.startswith("gym:"):
        make, remedy = partial(gym.make, spec[4:], disable_env_checker=True), "Check its id, as in gym:CartPole-v1."
    else:
        make, remedy = source if spec is None else _from_script(spec), "It must be made with no arguments."
    with fetching(what, remedy):
        env = make() if callable(make) else make
        other = make() if callable(make) else env
    if not isinstance(env, gym.Env):
        raise InputError(f"The data is a {type(env).__name__}. Give one gymnasium.Env, or a function that makes one.")
    if env.unwrapped is other.unwrapped:
        with fetching(f"a copy of {what}", "Give a function that makes a new one each time."):
            make = EnvironmentCloner(env)
            make().close()
    else:
        env.close()
        other.close()
    space, actions = env.observation_space, env.action_space
    if not isinstance(space, gym.spaces.Box) or not space.shape or space.dtype.kind == "b":
        raise InputError(
            f"A norm ball needs observations that are a Box of numbers with an axis, and these are {space!s:.60}.\n"
            "Wrap the environment, as gymnasium.wrappers.FlattenObservation does."
        )
    if not (isinstance(actions, gym.spaces.Box) or (isinstance(actions, gym.spaces.Discrete) and actions.start == 0)):
        raise InputError(f"Actions must be a Box, or Discrete from 0, and not {actions!s:.60}. Add an ActionWrapper.")
    low, high = (np.where(np.abs(end) < _ENDLESS, end, np.copysign(np.inf, end)) for end in _ends(space))
    name, wrappers = env.spec.id if env.spec else type(env.unwrapped).__name__, list(iterate_layers(env))
    # A spec has the time limit only if the environment is registered.
    limit = min((int(w._max_episode_steps) for w in wrappers if isinstance(w, gym.wrappers.TimeLimit)), default=None)
    threshold = find_reward_threshold(make, name, limit)
    return Environment(make, name, low, high, space.dtype, copy.deepcopy(actions), limit, threshold)


def _ends(space: Any) -> tuple[np.ndarray, np.ndarray]:
    return space.low.astype(float), space.high.astype(float)


def _from_script(spec: str) -> Any:
    if spec.endswith(".py"):
        raise InputError(f"Say which environment or function in {spec} is the data, as in {spec}:name.")
    file, _, name = spec.rpartition(":")
    if not at_home(file).is_file():
        raise InputError(f"There is no file {file}. Check the path of the environment.")
    with fetching(file, "It must be possible to import it."):
        script = import_script(at_home(file))
    if not hasattr(script, name):
        raise InputError(f"{file} defines no {name!r}. Name an environment, or a function that makes one.")
    source = getattr(script, name)
    return partial(_call_in_scope, source) if callable(source) else source


def _call_in_scope(factory: Callable[[], Any]) -> Any:
    """Gymnasium imports a string `entry_point` itself, and that may name a sibling module of the script."""
    with find_scope(factory).activate():
        return factory()
