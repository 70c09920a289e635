"""The user's policy: its actions as they would get them, and its outputs as scores for an attack."""

import copy
import random
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, distributions

from feint.core.errors import InputError
from feint.core.failures import record_exception
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.core.outputs import READINGS, OutputKey
from feint.core.seeding import reseed
from feint.io.layout import looks_channels_last, precede
from feint.io.policies.environment import Environment
from feint.twin.leaky import Leaky

_KEYS = ("action", "actions", "logits", "q_values", "probs", "mean", "loc")
_SELECT_OUTPUT = "Select one with feint.Model(policy, output_key=...)."
_CLOSE = 1000
"""In units of rounding, the lead of the best action below which the size of a batch may decide."""


@dataclass(eq=False)
class Policy(Model):
    """Its scores are those of the actions or, for a continuous action, its entries and then their negatives."""

    environment: Environment = field(kw_only=True, repr=False)
    batched: bool = field(default=True, kw_only=True)
    """Whether `net` takes several observations, and not one with no batch axis."""
    _leaky: bool = field(default=False, init=False, repr=False)

    def to_search(self, x: Tensor) -> Self:
        """What attacks ask: itself or, if it squashes a continuous action, a copy that does not quite saturate."""
        if self.environment.discrete:
            return self
        with self._leak(x) as leak, torch.no_grad():
            Oracle.exact(self).scores(x)
        searched = copy.copy(self)
        searched._leaky = leak.used
        return searched

    def ask(self, x: Tensor) -> Tensor:
        if self.environment.discrete:
            return self._answer(x)
        with self._leak(x) if self._leaky else nullcontext():
            output = self._answer(x)
        output = output.reshape(len(x), -1)
        output = output if output.is_floating_point() else output.float()
        return torch.cat([output, -output], 1)

    def inputs(self, observations: np.ndarray) -> Tensor:
        return torch.from_numpy(observations).to(self.device, torch.promote_types(self.dtype, torch.float32))  # type: ignore[arg-type]

    def act(self, observations: np.ndarray, keys: np.ndarray | None) -> list[Any]:
        """An action for each observation, or None where the policy fails.

        With `keys`, which seed a random policy, each is what it would be for that observation alone. A batch rounds
        otherwise, and an environment can grow the last digit of an action into another episode.
        """
        x, space = self.inputs(observations), self.environment.actions
        if keys is not None and (self.random or self.output == "labels" or not self.environment.discrete):
            scores = self._alone(x, keys)
        else:
            scores = Oracle.exact(self).scores(x)
            if keys is not None and len(close := self._close_calls(scores)):
                scores[close] = self._alone(x[close], keys[close.cpu().numpy()])
        values = scores.cpu().numpy()
        if self.environment.discrete:
            actions = values.argmax(1).tolist()
            sound = np.isfinite(values.max(1)) & (np.array(actions) < space.n)
        else:
            values = values[:, : self.environment.width]
            sound = np.isfinite(values).all(1)
            actions = np.nan_to_num(values).reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype)
        return [action if ok else None for action, ok in zip(actions, sound, strict=True)]

    def _leak(self, x: Tensor) -> Leaky:
        return Leaky(self.environment.width * (len(x) if self.batched else 1))

    def _close_calls(self, scores: Tensor) -> Tensor:
        first, second = scores.topk(2).values.unbind(1)
        # On a GPU, convolutions default to TF32, which is far coarser.
        step = max(torch.finfo(self.dtype or scores.dtype).eps, 1e-4 * scores.is_cuda)
        return (first - second <= _CLOSE * step * (first.abs() + 1)).nonzero()[:, 0]

    def _alone(self, x: Tensor, keys: np.ndarray) -> Tensor:
        self.cost.forward += len(x)
        rows = self.normalise(x).to(self.dtype, copy=True).split(1)
        outputs: dict[int, Tensor] = {}
        with torch.no_grad():
            for at, row in enumerate(rows):
                if self.random:
                    reseed(int(keys[at]))
                try:
                    outputs[at] = self._answer(row)
                except Exception as error:  # its scores stay NaN
                    record_exception(error)
        width = self.columns if self.environment.discrete else self.environment.width
        scores = x.new_full((len(x), width), torch.nan)
        if outputs:
            answers = torch.stack([*outputs.values()]).reshape(len(outputs), -1)
            answers = self.as_scores(answers) if self.environment.discrete else answers
            scores[list(outputs)] = answers.to(scores)
        return scores

    def _answer(self, x: Tensor) -> Tensor:
        given = x.detach().cpu().numpy() if self._numpy else x
        if self.batched:
            return self._decide(given)
        return torch.stack([self._decide(one) for one in given])

    def _decide(self, inputs: Any) -> Tensor:
        return _decision(_select_part(self.net(inputs), self.output_key), self.environment)


def bind_policy(loaded: Model, environment: Environment, x: Tensor, device: str | torch.device | None) -> Policy:
    """The policy, ready for observations like `x`, in the first way of calling it that gives actions."""
    ways = [(loaded.net, True), (loaded.net, False)]
    if looks_channels_last(environment.shape):
        ways.insert(1, (precede(_channels_first, loaded.net), True))
    errors = []
    for net, batched in ways:
        policy = Policy(
            net,
            bounds=loaded.bounds,
            mean=loaded.mean,
            std=loaded.std,
            output_key=loaded.output_key,
            environment=environment,
            batched=batched,
        )
        try:
            policy = policy.bind(x, environment.width, device)
            _check_width(policy)
        except InputError as error:
            errors.append(error)
            continue
        policy.random = _is_random(policy, x.to(policy.device))
        return policy
    raise errors[0]


def _channels_first(x: Any) -> Any:
    return x.movedim(-1, 1) if isinstance(x, Tensor) else np.moveaxis(x, -1, 1)


def _check_width(policy: Policy) -> None:
    environment = policy.environment
    gives = policy.classes if environment.discrete else policy.classes // 2
    if gives != environment.width:
        takes = f"has {environment.width} actions" if environment.discrete else f"takes {environment.width}"
        raise InputError(
            f"The policy gives {gives} values for an observation, and {environment.name} {takes}. "
            "Give the environment that it was trained in."
        )


def _is_random(policy: Policy, x: Tensor) -> bool:
    """Whether it draws from the global generators. One that cannot be made to repeat is refused."""

    def answers(seed: int, x: Tensor) -> tuple[Tensor, bool]:
        with policy.borrowed(seed):
            before = _generators()
            return Oracle.exact(policy).scores(x).nan_to_num(), _generators() != before

    # Other observations come in between, or a policy that remembers only the last would seem to repeat.
    (first, drew), _, (again, _), (other, _) = map(answers, (0, 0, 0, 1), (x, x.roll(1, 0), x, x), strict=True)
    if not first.equal(again):
        raise InputError(
            "The policy answers the same observations differently under the same seed, so no episode can be replayed.\n"
            "It must keep no state between calls: stack frames in the environment, and return logits or a distribution."
        )
    return drew or not first.equal(other)


def _generators() -> list[Any]:
    return [
        torch.get_rng_state().tolist(),
        *map(np.ndarray.tolist, map(np.array, np.random.get_state())),
        random.getstate(),
    ]


def _select_part(output: Any, key: OutputKey | None) -> Any:
    """The part of a tuple or a dict at `key`. Unlike a classifier's output, it may be a distribution."""
    if key is None or key in READINGS:
        return output
    try:
        return output[key] if isinstance(output, Mapping) else tuple.__getitem__(output, int(key))
    except LookupError, TypeError, ValueError:
        raise InputError(f"output_key={key!r} names no part of the policy's output. Give an index or a key.") from None


def _decision(output: Any, environment: Environment) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if isinstance(output, distributions.Distribution):
        return _likeliest(output)
    if isinstance(output, Mapping):
        keys = [key for key in _KEYS if key in output][:1]
        keys = keys or [key for key, part in output.items() if _is_choice(part, environment)]
        if len(keys) != 1:
            raise InputError(
                f"The policy returns a dict of {list(output)}, and its action is not identifiable. {_SELECT_OUTPUT}"
            )
        return _decision(output[keys[0]], environment)
    if isinstance(output, tuple):
        # An actor-critic may put its value first.
        indices = [index for index, part in enumerate(output) if _is_choice(part, environment)]
        if len(indices) > 1:
            raise InputError(
                f"The policy returns a tuple in which each of the parts {indices} could be its action. {_SELECT_OUTPUT}"
            )
        return _decision(output[indices[0] if indices else 0], environment)
    return torch.as_tensor(np.array(output))


def _is_choice(part: Any, environment: Environment) -> bool:
    if isinstance(part, Tensor):
        return part.shape[-1:] == (environment.width,) or not part.is_floating_point()
    return isinstance(part, distributions.Distribution)


def _likeliest(distribution: Any) -> Tensor:
    """The logits of a choice, or else the mean, taken before any transform such as tanh."""
    if isinstance(distribution, distributions.Categorical | distributions.OneHotCategorical):
        return distribution.logits
    if not isinstance(distribution, distributions.Independent | distributions.TransformedDistribution):
        return distribution.mean
    value = _likeliest(distribution.base_dist)
    for transform in getattr(distribution, "transforms", ()):
        value = transform(value)
    return value
