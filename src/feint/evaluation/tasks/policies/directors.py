"""Strategies: what to want of the policy at each step.

An action that is wrong at random costs little, since the next one mends it. So, as in Sun et al. 2022, a director says
which way to push. Theirs is trained by reinforcement learning; here it is a matrix, found by evolution from fixed ones.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from feint.core.random import Random
from feint.core.rows import unit
from feint.io.policies.environment import Environment

_MOST_FEATURES, _MOST_ACTIONS, _MOST_CORNERS = 16, 18, 8
_SPREADS = (0.3, 0.6, 1.0, 3.0)
"""The lengths of mutations, for a director of length 1."""


class Directors:
    """A director is shaped (actions, features). Its wish is its product with the features of a step.

    They are the policy's answer, its choice, the wish of the step before, 1, and the state.
    """

    def __init__(self, environment: Environment, seen: Tensor) -> None:
        self._discrete, self._width = environment.discrete, environment.width
        flat = seen.flatten(1)
        self._mean = flat.mean(0)
        if flat.shape[1] > _MOST_FEATURES:
            # The directions in which the observations vary most stand for the state.
            axes = torch.linalg.svd(flat - self._mean, full_matrices=False).Vh[:_MOST_FEATURES].T
        else:
            axes = torch.eye(flat.shape[1]).to(flat)
        self._axes = axes / ((flat - self._mean) @ axes).square().mean(0).sqrt().clamp_min(1e-6)

    def wishes(self, directors: Tensor, x: Tensor, answers: Tensor, before: Tensor) -> Tensor:
        answers = answers.nan_to_num(0, 1e6, -1e6)
        if self._discrete:
            choice = one_hot(answers.argmax(1), self._width).to(x.dtype)
            answers = normalize(answers - answers.mean(1, keepdim=True))
        else:
            choice, answers = answers.sign(), answers.clamp(-1, 1)
        state = (x.flatten(1) - self._mean) @ self._axes
        features = torch.cat([answers, choice, before, torch.ones_like(answers[:, :1]), state], 1)
        return normalize((directors * features[:, None]).sum(2))

    def fixed(self) -> tuple[list[str], Tensor]:
        """The named strategies."""
        width, states = self._width, self._axes.shape[1]
        same, ramp = torch.eye(width), torch.linspace(-1, 1, width) if self._discrete else torch.ones(width)
        names, directors = list[str](), list[Tensor]()

        def add(name: str, *blocks: tuple[int, Tensor]) -> None:
            director = torch.zeros(width, 3 * width + 1 + states)
            for column, block in blocks:
                block = block.reshape(width, -1)
                director[:, column : column + block.shape[1]] = block
            names.append(name)
            directors.append(director)

        add("another action" if self._discrete else "opposite action", (width, -same))
        add("persistent push", (width, -0.01 * same), (2 * width, same))
        if not self._discrete:
            add("overshoot", (width, same))
        elif width > 2:
            add("least-preferred action", (0, -same))
        for sign in (1, -1):
            for action in same[:_MOST_ACTIONS] if sign > 0 or width > 2 or not self._discrete else ():
                add("constant push", (3 * width, sign * action))
            for corner in _corners(width) if width > 1 and not self._discrete else ():
                add("constant push", (3 * width, sign * corner))
            for state in range(states):
                add("push with the state", (3 * width + 1 + state, sign * ramp))
        return names, unit(torch.stack(directors)).to(self._axes)

    def children(self, parents: Tensor, keys: np.ndarray, count: int) -> Tensor:
        """`count` mutations of each, shaped (parents, count, ...)."""
        noise = Random(keys, parents.device, parents.dtype).normal(count, *parents.shape[1:])
        lengths = parents.new_tensor(np.resize(_SPREADS, count)).view(-1, 1, 1)
        children = parents[:, None] + lengths * unit(noise.flatten(0, 1)).view_as(noise)
        return unit(children.flatten(0, 1)).view_as(children)


def _corners(width: int) -> Tensor:
    """Patterns of signs, but for their opposites: all of them for a few entries, else some that are unlike."""
    count = min(1 << (width - 1), _MOST_CORNERS)
    # Each entry reads other bits of the pattern's number, as in a Hadamard matrix. Single bits come first.
    reads = (0, 1, 2, 4, 7, 3, 5, 6)
    signs = [[(-1.0) ** (number & reads[entry % 8]).bit_count() for entry in range(width)] for number in range(count)]
    return torch.tensor(signs)
