"""The one loop that fits parameters: a classifier's, a generator's, a denoiser's or a detector's."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feint.core.adam import AdamW
from feint.core.errors import InputError
from feint.core.progress import Progress
from feint.core.random import derive
from feint.core.seeding import reseed, seeded

_WARM_UP = 0.1


@dataclass(frozen=True)
class Step:
    """One batch of a fit."""

    rows: np.ndarray
    """Which samples it takes, from 0 up."""
    keys: np.ndarray
    """A key for each row, for `Random` and `search`. It is new in every epoch."""
    share: float
    """The share of the fit that is done after this step."""


class Fit:
    """AdamW over shuffled batches, at a rate that rises to `rate` and then falls to zero.

    A step depends on the seed and its number alone, so a fit that is restored ends as an unbroken one.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        samples: int,
        *,
        epochs: int,
        batch: int,
        rate: float,
        decay: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.samples, self.epochs, self.rate, self.seed = samples, epochs, rate, seed
        self.steps = math.ceil(samples / batch)
        """How many make an epoch."""
        self.done = 0
        """How many epochs are finished."""
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._groups = {1.0: self._parameters}
        """The parameters, by a multiple of the rate that leaves their decay as it is."""
        self._optimizer, self._decay = AdamW(), decay

    def run(self, loss: Callable[[Step], Tensor], progress: Progress, stage: str = "Fitting") -> float:
        """Run the epochs that are left, and return the mean loss of the last."""
        mean = math.nan
        while self.done < self.epochs:
            mean = self.epoch(loss, progress, stage)
        return mean

    def epoch(self, loss: Callable[[Step], Tensor], progress: Progress, stage: str = "Fitting") -> float:
        """Run one epoch, and return its mean loss. No tensor but the parameters gets a `.grad`."""
        order, total = np.random.default_rng([self.seed, self.done]).permutation(self.samples), 0.0
        with seeded(), torch.inference_mode(False), torch.enable_grad():
            for number, rows in enumerate(np.array_split(order, self.steps), self.done * self.steps):
                step = Step(rows, derive(rows, self.seed, self.done), (number + 1) / (self.epochs * self.steps))
                reseed(int(step.keys[0]))
                total += self._backward(loss(step))
                self._descend((number + 0.5) / (self.epochs * self.steps))
                progress(stage, step.share)
        self.done += 1
        return total / self.steps

    def _backward(self, value: Tensor) -> float:
        """Give the parameters their gradients, and return the loss."""
        if not math.isfinite(reading := float(value.detach())):
            raise InputError(f"The loss became {reading} in epoch {self.done + 1}. Try a lower learning rate.")
        value.backward(inputs=self._parameters)
        return reading

    def _descend(self, share: float) -> None:
        level = min(share / _WARM_UP, (1 - share) / (1 - _WARM_UP))
        for boost, group in self._groups.items():
            self._optimizer.step(group, self.rate * boost * level, self._decay / boost)
