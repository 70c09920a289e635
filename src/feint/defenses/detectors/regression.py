"""Detectors that compare activations with stored clean ones, and weigh what they find by logistic regression."""

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.fitting import Fit, Step
from feint.core.precision import to_float64
from feint.defenses.base import Seen
from feint.defenses.detectors.base import Calibrated
from feint.defenses.fitted.lesson import Lesson
from feint.twin.sealed import sealed

_SAMPLES = 512
_EPOCHS, _RATE, _RIDGE = 150, 0.2, 1e-3


class Regression(Calibrated):
    """The score is a logistic regression's logit, which unlike its probability never saturates."""

    weights: Tensor

    def score(self, seen: Seen) -> Tensor:
        return sealed(seen.scores, lambda _: self._signs(seen) @ self.weights[1:] + self.weights[0])

    def _signs(self, seen: Seen) -> Tensor:
        """A few numbers for each row."""
        raise NotImplementedError

    def _remember(self, lesson: Lesson) -> None:
        """Store the clean samples to compare with."""
        raise NotImplementedError

    def _train(self, lesson: Lesson) -> None:
        count = min(len(lesson) // 2, _SAMPLES)
        self._remember(lesson[count:].during(0, 0.4))
        # No sample may be among the stored ones, which it would match exactly.
        clean, _ = self._measure(lesson[:count].during(0.4, 0.5), self._signs)
        adversarial = self._measure_attacked(lesson[:count].during(0.5, 1), self._signs)
        self._keep({"weights": regress(clean, adversarial)})


def regress(clean: Tensor, adversarial: Tensor) -> Tensor:
    """The bias and weights that tell the two apart, with each counting as much as the other."""
    both = torch.cat([clean, adversarial])
    mean, spread = both.mean(0), both.std(0).clamp_min(1e-6)
    weights = both.new_zeros(both.shape[1] + 1, requires_grad=True)

    def loss(step: Step) -> Tensor:
        low, high = ((signs - mean) / spread @ weights[1:] + weights[0] for signs in (clean, adversarial))
        return functional.softplus(low).mean() + functional.softplus(-high).mean() + _RIDGE * weights[1:].square().sum()

    Fit([weights], 1, epochs=_EPOCHS, batch=1, rate=_RATE).run(loss, lambda stage, share: None)
    slopes = weights.detach()[1:] / spread
    return torch.cat([weights.detach()[:1] - slopes @ mean, slopes])


def squared_distances(rows: Tensor, stored: Tensor) -> Tensor:
    """From each row to each stored one. In double precision, as they are small differences of large sums."""
    device, rows, stored = rows.device, to_float64(rows), to_float64(stored)
    return (rows.square().sum(1, True) - 2 * rows @ stored.T + stored.square().sum(1)).clamp_min(0).float().to(device)
