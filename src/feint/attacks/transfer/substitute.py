"""A surrogate that is learned from a model's labels alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from feint.attacks.transfer.limits import check_limits
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.fitting import Fit, Step
from feint.core.goal import predictions
from feint.core.model import Model
from feint.core.nets import Encoder
from feint.core.oracle import Oracle
from feint.core.process_lock import lock_process_state
from feint.core.progress import Progress, listening
from feint.core.seeding import seeded
from feint.core.threat import Bounds
from feint.io.prepare import prepare

_BATCH, _RATE, _LEAST_STEPS, _WIDTH = 32, 3e-3, 100, 8
_MOST_ENTRIES = 1 << 30


class Learned(Encoder):
    """A substitute's network. `queries` is how many labels it was learned from, and `seeds` how many were of data."""

    def __init__(self, shape: Sequence[int], classes: int, bounds: Bounds, queries: int, seeds: int) -> None:
        super().__init__(shape, classes, bounds=bounds, width=_WIDTH)
        self.queries, self.seeds = queries, seeds


@dataclass(frozen=True)
class Substitute:
    """Substitute training with Jacobian augmentation (Papernot et al. 2017). Give it among the `surrogates`.

    It asks for the labels of `seeds` samples and fits a small network to them. Then, until it has spent `queries`,
    it moves every input by `step_size` of the inputs' range along the sign of that network's gradient, asks again and
    refits. The last round takes a random part of the inputs. The defaults are the paper's for MNIST, but a round has
    5 epochs of AdamW and not 10 of SGD, and the step is reversed after every round and not every third.
    """

    queries: int = 4800
    seeds: int = 150
    step_size: float = 0.1
    epochs: int = 5

    def __post_init__(self) -> None:
        check_limits(self, {"queries": (2, 1e7), "seeds": (1, 1e7), "step_size": (0, 1), "epochs": (1, 1e4)})

    @lock_process_state()
    def fit(self, model: Any, data: Any, *, seed: int = 0, progress: bool | Progress = False) -> Learned:
        """Learn any form of `model`, from inputs in any form of `data`. It uses no labels but the model's."""
        with listening(progress) as listener:
            return self.learn(*prepare(model, data, limit=self.seeds, seed=seed), seed, listener)

    def check(self, entries: int) -> None:
        """Refuse samples of this size, if all the queries cannot be held."""
        if self.queries * entries > _MOST_ENTRIES:
            raise InputError(
                f"A substitute keeps every query, and {self.queries:,} of this size take over 4 GB. "
                f"Give it at most {_MOST_ENTRIES // entries:,}, or use a trained model as the surrogate."
            )

    def learn(self, model: Model, data: Data, seed: int, progress: Progress) -> Learned:
        """As `fit`, for a bound model."""
        generator = np.random.default_rng(seed)
        first = data.read(np.sort(generator.permutation(data.index)[: min(self.seeds, self.queries)]))
        self.check(first[0].numel())
        with model.borrowed(seed):
            x = torch.empty(self.queries, *first.shape[1:], device=model.device)
            y = torch.empty(self.queries, dtype=torch.long, device=model.device)
            count, number = len(first), 0
            x[:count], y[:count] = first, _labels(model, first.to(model.device))
            # A model that gives labels has one more column, for all those that the data lacks.
            classes = max(model.classes, int(y[:count].max()) + 1)
            with seeded(seed=seed):
                net = Learned(x.shape[1:], classes, model.bounds, self.queries, len(first)).to(model.device)
            while True:
                self._refit(net, x[:count], y[:count], seed + number, progress)
                if count == self.queries:
                    return net.eval().requires_grad_(False)
                parents = torch.from_numpy(generator.permutation(count)[: self.queries - count]).to(model.device)
                step = (-1) ** number * self.step_size * (model.bounds[1] - model.bounds[0])
                known, number = count, number + 1
                for rows in parents.split(_BATCH):
                    moved = x[rows].add_(_slope(net, x[rows], y[rows]).sign_(), alpha=step)
                    x[count : count + len(rows)], count = moved.clamp_(*model.bounds), count + len(rows)
                answers = _labels(model, x[known:count].to(first.dtype))
                y[known:count] = answers.where(answers < classes, -1)

    def _refit(self, net: Learned, x: Tensor, y: Tensor, seed: int, progress: Progress) -> None:
        answered = (y >= 0).nonzero()[:, 0]
        if len(answered) == 0:
            raise InputError("The model fails on, or rejects, every sample that the substitute starts from.")

        def loss(step: Step) -> Tensor:
            rows = answered[step.rows]
            return functional.cross_entropy(net(x[rows]), y[rows])

        epochs = max(self.epochs, math.ceil(_LEAST_STEPS / math.ceil(len(answered) / _BATCH)))
        fit = Fit(net.parameters(), len(answered), epochs=epochs, batch=_BATCH, rate=_RATE, seed=seed)
        fit.run(loss, progress, f"Substitute, {len(x):,} queries")


def _labels(model: Model, x: Tensor) -> Tensor:
    """The model's answers, and nothing else of its output: -1 where it fails or rejects."""
    scores = Oracle.exact(model).scores(x)
    labels = predictions(scores)
    return labels if model.reject is None else labels.where(labels != model.reject, -1)


def _slope(net: Learned, x: Tensor, y: Tensor) -> Tensor:
    """The gradient of the score of each row's label."""
    return torch.autograd.grad(net(x.requires_grad_()).gather(1, y.clamp_min(0)[:, None]).sum(), x)[0]
