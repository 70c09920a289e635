"""MagNet."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from feint.core.fitting import Step
from feint.core.precision import to_widest_float
from feint.defenses.base import Seen
from feint.defenses.detectors.base import Calibrated
from feint.defenses.fitted.lesson import Lesson
from feint.defenses.purifiers.denoisers import Denoiser
from feint.defenses.settings import whole
from feint.twin.unmasked import through

_NOISE, _TEMPERATURES = 0.1, (10, 40)
_SAMPLES, _RATE, _MEASURED = 30_000, 5e-3, 2000
_SHARPNESS = 8


class MagNet(Calibrated):
    """Reject what an autoencoder changes much, and classify its reconstruction of the rest (Meng and Chen 2017).

    The autoencoder learns from clean inputs with the paper's noise of 0.1. There are four detectors, as in the
    paper: the L1 and L2 error of the reconstruction, and the Jensen-Shannon divergence that it causes at
    temperatures of 10 and 40. Each gets an equal share of the false positives, and the score is the highest.
    One autoencoder, `width` channels wide, serves them all, and none is drawn at random.
    """

    paper = "Meng and Chen 2017"

    typical: Tensor
    limits: Tensor

    def __init__(self, false_positive_rate: float = 0.05, width: int = 16) -> None:
        super().__init__(false_positive_rate)
        self.width = whole(self, "width", width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.reformer(x)

    def score(self, seen: Seen) -> Tensor:
        each = (self._signs(seen) - self.typical) / self.limits
        # Followed one at a time, the detectors would undo each other's steps.
        return through(each.amax(1), (_SHARPNESS * each).logsumexp(1) / _SHARPNESS)

    def _signs(self, seen: Seen) -> Tensor:
        error, before = (seen.passed - seen.x).flatten(1).float(), seen.model(seen.x)
        divergences = [divergence(before / heat, seen.scores / heat) for heat in _TEMPERATURES]
        return (torch.stack([error.abs().mean(1), error.square().mean(1), *divergences], 1) + 1e-12).log()

    def _build(self) -> None:
        self.reformer = Denoiser(self.facts["shape"], self.width, skips=False, depth=1)

    def _train(self, lesson: Lesson) -> None:
        def loss(x: Tensor, y: Tensor, step: Step) -> Tensor:
            return functional.mse_loss(self.reformer.unbounded((x + _NOISE * torch.randn_like(x)).clamp(0, 1)), x)

        self._build()
        parameters = self.reformer.to(lesson.model.device).parameters()
        lesson.during(0, 0.9).train(parameters, loss, samples=_SAMPLES, rate=_RATE, stage="Fitting")
        signs, _ = self._measure(lesson[:_MEASURED].during(0.9, 1), self._signs)
        typical, limits = signs.median(0).values, signs.quantile(1 - self.false_positive_rate / signs.shape[1], 0)
        self._keep({"typical": typical, "limits": (limits - typical).clamp_min(1e-3)})


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """The Jensen-Shannon divergence between the softmaxes of two rows of scores."""
    both = to_widest_float(torch.stack([first, second])).log_softmax(2)
    middle = both.logsumexp(0) - math.log(2)
    return (both.exp() * (both - middle)).sum(2).mean(0).clamp_min(0).float()
