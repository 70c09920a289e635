"""From an order to a task for a policy, with every refusal before the long work."""

import hashlib
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from feint import io
from feint.attacks import FITTED
from feint.attacks.gradient import APGD, BIM, FGSM, PGD, RFGSM, SLIDE
from feint.attacks.methods import check_fit
from feint.attacks.scores import NES, SPSA, Square
from feint.attacks.transfer import TransferAttack
from feint.core import budgets
from feint.core.attack import Attack
from feint.core.errors import InputError, brief
from feint.core.norms import L1, L2, Linf
from feint.core.seeding import seeded
from feint.core.settings import Subject
from feint.core.threat import Bounds
from feint.evaluation.tasks.base import Order
from feint.evaluation.tasks.policies.attacker import access_to
from feint.evaluation.tasks.policies.episodes import at_random, play
from feint.evaluation.tasks.policies.task import PolicyTask
from feint.io.card import card_of
from feint.io.policies.environment import Environment, load_environment
from feint.io.policies.policy import bind_policy

_EPISODES, _MOST_EPISODES = 20, 1 << 20
_MOST_IN_SHARD, _SHARD_ENTRIES = 128, 1 << 26
_SEEN = 64
_FAR = 1 << 16
"""A bound from here on is taken for none, such as the largest integer. In float32 it would swamp a change."""
_CONTINUOUS = (FGSM, RFGSM, BIM, PGD, APGD, SLIDE, Square, NES, SPSA)
"""The attacks that know of the goal only through their loss."""
_RANDOM = (
    "The policy draws its actions at random. The draws are seeded by episode and step, and the search may keep an "
    "unlucky run. Return logits or a distribution to test its likeliest action."
)
_BLIND = (
    "The policy gives no gradients, so it was attacked by queries. Those are weaker, so the return may be too high."
)


def opened(order: Order) -> PolicyTask:
    _check_order(order)
    count = order.limit or _EPISODES
    seeds = (int(order.seed) * _MOST_EPISODES % 2**31 + np.arange(count, dtype=np.int64)) % 2**31
    with seeded(seed=order.seed):
        environment = load_environment(order.data)
        seen, digest = _survey(environment, int(seeds[0]))
    bounds = _bounds(environment, seen)
    _check_budgets(order, environment, bounds)
    loaded = io.load_model(
        order.model,
        weights=order.weights,
        output_key=order.output_key,
        bounds=bounds,
        mean=order.mean,
        std=order.std,
        device=order.device,
    )
    # A policy for single observations must not take a batch for one, so the batch has a length that no axis has.
    rows = next(rows for rows in range(7, _SEEN) if rows not in (*environment.shape, environment.width))
    policy = bind_policy(loaded, environment, seen[:rows], order.device)
    target = _target(order.target)
    mark = environment.threshold if target is None else target
    task = PolicyTask(
        subject=Subject(
            order.name,
            2,
            True,
            sample_names=[f"seed {seed}" for seed in seeds],
            kind="policies",
            details={"environment": environment.name, "mark": mark},
        ),
        index=np.arange(count),
        shard_size=min(_MOST_IN_SHARD, max(1, _SHARD_ENTRIES // (environment.horizon * environment.low.size))),
        device=policy.device,
        bounds=bounds,
        target=target,
        given_target=target,
        notes=[*card_of(loaded).notes, *[_RANDOM] * policy.random],
        cost=policy.cost,
        policy=policy,
        seeds=seeds,
        seen=seen,
        digest=digest,
        mark=mark,
        widest=replace(order.threats[-1], mask=None),  # type: ignore[call-arg]
        attack=order.attack,
        effort=order.effort,
    )
    with policy.borrowed():
        views = task.views
    task.notes += views.notes[: len(views.notes) - views.random]
    if order.attack is not None:
        _check_attack(order.attack, environment)
        check_fit(order.attack, order.threats[0], access_to(views, environment))
    elif views.access != "gradients":
        task.notes.append(_BLIND)
    return task


def _check_order(order: Order) -> None:
    threat = order.threats[-1]
    if type(threat) not in (Linf, L2, L1) or threat.eps is None or threat.levels is not None:
        raise InputError(
            f"A policy is attacked within a budget in Linf, L2 or L1, with no grid, and not under {threat}.\n"
            "Give one in the units of the observations, such as Linf(0.1) or --eps 0.1."
        )
    if order.bounds is not None:
        raise InputError("The observation space gives the bounds. Leave them out, and scale with mean and std.")
    if order.label or order.text:
        raise InputError("An environment has no columns. Leave out the label and the text.")
    if (order.limit or 0) > _MOST_EPISODES:
        raise InputError(f"The limit is the number of episodes, and at most {_MOST_EPISODES:,}.")


def _check_budgets(order: Order, environment: Environment, bounds: Bounds) -> None:
    for threat in order.threats:
        threat.check(environment.shape)
        if environment.whole and 0 < threat.radius < 1:
            raise InputError(
                f"The observations are whole numbers from {bounds[0]:g} to {bounds[1]:g}, so {threat} changes nothing. "
                f"Give the budget on that scale, such as {max(round(threat.radius * (bounds[1] - bounds[0])), 1)}."
            )
        if len(environment.shape) > 1 and np.isfinite(np.stack([environment.low, environment.high])).all():
            budgets.refuse_grey_levels(threat, environment.low.size, bounds)


def _check_attack(attack: Attack, environment: Environment) -> None:
    if isinstance(attack, (TransferAttack, *FITTED.values())) or attack.past_success:
        raise InputError(f"{attack.name} is for classifiers. On a policy, try FGSM, PGD or Square.")
    plain = getattr(attack, "loss", "") != "dlr" and not getattr(attack, "rivals", None)
    if not environment.discrete and not (plain and type(attack) in _CONTINUOUS):
        names = ", ".join(method.__name__ for method in _CONTINUOUS)
        raise InputError(
            f"{attack.name}, so set, needs classes, and these actions are continuous.\n"
            f"Use one of {names}, with no rivals and not the loss dlr."
        )


def _target(given: Any) -> float | None:
    try:
        if given is None or math.isfinite(float(given)):
            return None if given is None else float(given)
    except TypeError, ValueError:
        pass
    raise InputError(f"For a policy, the target is the return that an episode must reach, not {given!r:.60}.")


def _survey(environment: Environment, seed: int) -> tuple[torch.Tensor, str]:
    """Some observations of random play, and its digest. It is played twice, and must come out the same."""
    digests, seen = [hashlib.sha256(), hashlib.sha256()], list[np.ndarray]()
    chance, stride = at_random(environment, [seed, seed]), 1

    def player(step: int, live: np.ndarray, observations: np.ndarray) -> Any:
        nonlocal stride
        for at, observation in zip(live, observations, strict=True):
            digests[at].update(observation.tobytes())
        if step % stride == 0:
            seen.append(observations[0].copy())
        if len(seen) == 2 * _SEEN:
            seen[:], stride = seen[::2], 2 * stride
        return chance(step, live, observations)

    first, second = play(environment, [seed, seed], player)
    if math.isnan(first.total):
        cause = brief(first.error) if first.error else "an observation or a reward is not finite"
        raise InputError(f"{environment.name} fails under random actions ({cause}). Try it with gymnasium's check_env.")
    if digests[0].digest() != digests[1].digest() or first.rewards != second.rewards:
        raise InputError(
            f"{environment.name} does not repeat under a seed, so no episode can be replayed.\n"
            "Call super().reset(seed=seed) in its reset, and draw only from self.np_random."
        )
    digests[0].update(repr((first.rewards, environment.actions)).encode() + environment.low.tobytes())
    digests[0].update(environment.high.tobytes())
    # Shuffled, since only the first few are studied.
    order = np.resize(np.random.default_rng(0).permutation(len(seen)), max(len(seen), _SEEN))
    return torch.from_numpy(np.stack(seen)[order]).float(), digests[0].hexdigest()


def _bounds(environment: Environment, seen: torch.Tensor) -> Bounds:
    """The range of all entries. Where that has no end, a typical one, which scales some attacks and limits none."""
    low, high = float(environment.low.min()), float(environment.high.max())
    reach = 2 * max([1.0, float(seen.abs().max()), *(abs(end) for end in (low, high) if abs(end) < _FAR)])
    return max(low, -reach), min(high, reach)
