"""Kernel density with dropout uncertainty."""

import torch
from torch import Tensor

from feint.core.precision import to_float64
from feint.defenses.base import Seen
from feint.defenses.detectors.regression import Regression, squared_distances
from feint.defenses.fitted.layers import pooled
from feint.defenses.fitted.lesson import Lesson
from feint.defenses.settings import whole

_DROPPED = 0.5
_RIDGE = 1e-6


class KernelDensity(Regression):
    """The density of the answered class in the last hidden layer, and the variance under dropout (Feinman et al. 2017).

    The density is a Gaussian kernel's over so many stored `samples`, with the median distance between nearest
    neighbours as its bandwidth. `layer` names another layer. The paper draws 50 dropout masks afresh in every
    layer that has dropout. Here so many fixed `masks` drop half of this one layer, and a linear fit carries that to
    the logits, so it takes one pass, repeats, and works on models without dropout. Both figures enter the logistic
    regression as logarithms.
    """

    paper = "Feinman et al. 2017"

    stored: Tensor
    labels: Tensor
    bandwidth: Tensor
    readout: Tensor
    changes: Tensor

    def __init__(
        self, false_positive_rate: float = 0.05, layer: str | None = None, samples: int = 2000, masks: int = 32
    ) -> None:
        super().__init__(false_positive_rate)
        self.layer = None if layer is None else str(layer)
        self.samples, self.masks = whole(self, "samples", samples, 2), whole(self, "masks", masks, 2)

    def _choose(self, hidden: list[str]) -> list[str]:
        return hidden[-1:] if self.layer is None else [self.layer]

    def _signs(self, seen: Seen) -> Tensor:
        features, scores = self._features(seen), seen.scores.float()
        answer = scores.argmax(1, keepdim=True)
        return torch.stack([self._rarity(features, answer), self._uncertainty(features, scores, answer)], 1)

    def _features(self, seen: Seen) -> Tensor:
        return pooled(self._read(seen)[0]).float()

    def _rarity(self, features: Tensor, answer: Tensor) -> Tensor:
        alike = self.labels == answer
        alike = alike | ~alike.any(1, keepdim=True)  # a class with no stored sample is compared with all
        kernels = (-squared_distances(features, self.stored) / self.bandwidth).masked_fill(~alike, -torch.inf)
        return (alike.sum(1).log() - kernels.logsumexp(1)).clamp_min(0).log1p()

    def _uncertainty(self, features: Tensor, scores: Tensor, answer: Tensor) -> Tensor:
        draws = (scores[:, None] + (features[:, None] * self.changes) @ self.readout).log_softmax(2)
        # In logarithms, as the variance itself rounds to zero wherever the model is sure.
        peak = draws.amax(1).detach()
        variances = 2 * peak + ((draws - peak[:, None]).exp().var(1) + 1e-12).log()
        return variances.scatter(1, answer, -torch.inf).logsumexp(1)

    def _remember(self, lesson: Lesson) -> None:
        both, labels = self._measure(
            lesson[: self.samples], lambda seen: torch.cat([seen.scores, self._features(seen)], 1)
        )
        scores, stored = to_float64(both[:, : lesson.classes]), both[:, lesson.classes :].float()
        nearest = torch.cat(
            [squared_distances(part, stored).topk(2, largest=False).values[:, 1] for part in stored.split(256)]
        )
        centred = to_float64(stored - stored.mean(0))
        gram = centred.T @ centred
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
        readout = torch.linalg.solve(gram, centred.T @ (scores - scores.mean(1, keepdim=True)))
        kept = torch.rand(self.masks, stored.shape[1]) >= _DROPPED
        self._keep(
            {
                "stored": stored,
                "labels": labels,
                "bandwidth": torch.maximum(nearest.median(), 1e-3 * stored.var(0).sum()).clamp_min(1e-12),
                "readout": readout.float().to(stored.device),
                "changes": (kept / (1 - _DROPPED) - 1).to(stored),
            }
        )
