"""What a defense learns from: a classifier, its data and attacks on it, all in [0, 1]."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from feint.attacks import PGD
from feint.core.data import Data
from feint.core.errors import InputError
from feint.core.fitting import Fit, Step
from feint.core.goal import Goal
from feint.core.model import Model
from feint.core.oracle import Oracle
from feint.core.progress import Progress
from feint.core.random import derive
from feint.core.run import search
from feint.core.threat import Threat
from feint.defenses.binding import Guarded, defend
from feint.twin import Views
from feint.twin.tape import Forward

_MOST_EPOCHS = 40
_PASS_ENTRIES, _PASS_ROWS = 1 << 21, 128
_STEPS = (1, 3, 7)
_LEAST_SHARE = 0.2


@dataclass
class Lesson:
    """Use it while the model is `borrowed`."""

    model: Model
    data: Data
    rows: np.ndarray
    """The samples that it may use, counted from 0 up in `data`."""
    threat: Threat | None
    epochs: int | None
    seed: int
    progress: Progress
    layers: Sequence[str] = ()
    """The layers that attacks must be able to watch."""
    _twins: list[Oracle] = field(default_factory=list)
    """At most one, which the parts of a lesson share."""

    def __post_init__(self) -> None:
        self.classifier = (self.model.net if isinstance(self.model, Guarded) else defend(self.model)).classifier
        self.shape = tuple(self.data.read(self.data.index[:1]).shape[1:])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> Lesson:
        """Some of the samples, which are in a random order."""
        return replace(self, rows=self.rows[part])

    @property
    def classes(self) -> int:
        return self.model.columns - (self.model.reject is not None)

    def during(self, start: float, end: float) -> Lesson:
        """The same, for work that takes up this stretch of the progress."""
        return replace(self, progress=lambda stage, share: self.progress(stage, start + share * (end - start)))

    def read(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Inputs and labels. Where the data has none, the classifier's own answers stand in."""
        rows, (low, high) = self.rows[rows], self.model.bounds
        x = (self.data.read(self.data.index[rows]).to(self.model.device, torch.float32) - low) / (high - low)
        if self.data.labels is not None:
            return x, torch.from_numpy(self.data.labels[rows]).to(x.device)
        with torch.no_grad():
            return x, self.classifier(x).argmax(1)

    def batches(self, stage: str) -> Iterator[tuple[Tensor, Tensor, np.ndarray]]:
        """Every sample once: inputs, labels and keys for attacks."""
        size = min(max(_PASS_ENTRIES // math.prod(self.shape), 1), _PASS_ROWS)
        for start in range(0, len(self), size):
            rows = np.arange(start, min(start + size, len(self)))
            yield *self.read(rows), derive(self.rows[rows], self.seed, stage)
            self.progress(stage, (rows[-1] + 1) / len(self))

    def train(
        self,
        parameters: Iterable[Tensor],
        loss: Callable[[Tensor, Tensor, Step], Tensor],
        *,
        samples: int,
        rate: float,
        stage: str,
        batch: int = 32,
    ) -> None:
        """Lower `loss(inputs, labels, step)`, for the user's epochs or for enough to see so many `samples`."""
        epochs = self.epochs or min(math.ceil(samples / len(self)), _MOST_EPOCHS)
        seed = int(derive(np.zeros(1), self.seed, stage)[0])
        fit = Fit(parameters, len(self), epochs=epochs, batch=batch, rate=rate, seed=seed)
        fit.run(lambda step: loss(*self.read(step.rows), step), self.progress, stage)

    def attack(
        self,
        x: Tensor,
        y: Tensor,
        keys: np.ndarray,
        steps: int,
        share: float = 1,
        *,
        through: Callable[[Tensor, Forward], Tensor] | None = None,
    ) -> Tensor:
        """PGD's best examples with this share of the budget.

        `through(x, classifier)` gives the scores to attack in place of the classifier's. If it adds a column,
        that is the one that rejects.
        """
        assert self.threat is not None
        twin, (low, high) = self._twin(x), self.model.bounds

        def classifier(x: Tensor) -> Tensor:
            return twin.forward(x if (low, high) == (0, 1) else x * (high - low) + low)[:, : self.classes]

        forward = classifier if through is None else lambda x: through(x, classifier)
        with torch.no_grad():
            columns = self.classes if through is None else forward(x[:1]).shape[1]
        unit = copy.copy(self.model)
        unit.bounds = (0.0, 1.0)
        oracle = replace(twin, model=unit, forward=forward, columns=columns)
        threat = replace(self.threat, eps=self.threat.radius * share / (high - low), levels=None)
        goal = Goal(y, reject=self.classes if columns > self.classes else None)
        return search(PGD(steps), oracle, threat, x, goal, keys, stop_early=False).x

    def varied_attack(
        self, x: Tensor, y: Tensor, keys: np.ndarray, *, through: Callable[[Tensor, Forward], Tensor] | None = None
    ) -> Tensor:
        """`attack` with steps and a budget that the keys draw, so that a defense does not learn just one kind."""
        draws = np.random.default_rng(int(keys[0]))
        share = min(draws.uniform(_LEAST_SHARE, 1.5), 1)
        return self.attack(x, y, keys, int(draws.choice(_STEPS)), share, through=through)

    def _twin(self, x: Tensor) -> Oracle:
        if not self._twins:
            assert self.threat is not None
            low, high = self.model.bounds
            # A twin that is tuned under the hooks leaves those layers whole.
            with self.classifier.watching(self.layers):
                views = Views(self.model, x * (high - low) + low, self.threat)
                if views.access != "gradients":
                    raise InputError("This defense learns from gradient attacks, and the model gives no gradients.")
                self._twins.append(views.fast)
        return self._twins[0]
