"""Whether the registered `reward_threshold` of an environment applies to the user's instance."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

from feint.io.extras import require
from feint.io.fingerprint import fingerprint

_IGNORED_ATTRIBUTES = {"env", "spec", "_cached_spec", "render_mode", "_ezpickle_args", "_ezpickle_kwargs"}


def iterate_layers(env: Any) -> Iterator[Any]:
    """The wrappers of `env` from the outermost, and then the base environment."""
    gym = require("gymnasium", "policies")
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def find_reward_threshold(make: Callable[[], Any], name: str, step_limit: int | None) -> float | None:
    """The threshold registered for `name`, or None unless `make()` has the registered rewards and episode length."""
    gym = require("gymnasium", "policies")
    spec = gym.registry.get(name)
    if spec is None or spec.reward_threshold is None or spec.max_episode_steps != step_limit:
        return None
    try:
        with closing(make()) as env, closing(gym.make(name, disable_env_checker=True)) as registered:
            is_unchanged = _fingerprint_rewards(env, gym) == _fingerprint_rewards(registered, gym)
    except (
        Exception
    ):  # the registered constructor may need arguments; a failure of `make` is reported when it is played
        return None
    return spec.reward_threshold if is_unchanged else None


def _fingerprint_rewards(env: Any, gym: Any) -> str:
    """A digest of the class and attributes of each layer that can affect rewards, after a seeded reset."""
    env.reset(seed=0)
    layers = [layer for layer in iterate_layers(env) if not _preserves_rewards(layer, gym)]
    attributes = [sorted(vars(layer).keys() - _IGNORED_ATTRIBUTES) for layer in layers]
    return fingerprint(
        [
            (type(layer).__module__, type(layer), {name: vars(layer)[name] for name in names})
            for layer, names in zip(layers, attributes, strict=True)
        ]
    )


def _preserves_rewards(layer: Any, gym: Any) -> bool:
    """Whether `layer.step` is one of Gymnasium's that call the inner `step` once and return its reward."""
    wrappers = gym.wrappers
    known_types = (
        gym.Wrapper,
        gym.ObservationWrapper,
        gym.ActionWrapper,
        wrappers.TimeLimit,
        wrappers.OrderEnforcing,
        wrappers.PassiveEnvChecker,
        wrappers.RecordEpisodeStatistics,
        wrappers.FrameStackObservation,
    )
    return "step" not in vars(layer) and any(type(layer).step is known.step for known in known_types)
