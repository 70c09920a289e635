"""Feature squeezing."""

import math

import torch
from torch import Tensor

from feint.core.precision import to_widest_float
from feint.defenses.base import Defense, Seen
from feint.defenses.detectors.base import Calibrated
from feint.defenses.detectors.calibration import auc
from feint.defenses.filters import BitDepth, Median
from feint.defenses.fitted.lesson import Lesson

_DEPTHS = (1, 2, 3, 4, 5)
_SAMPLES = 256


class FeatureSqueezing(Calibrated):
    """The largest change in the probabilities when the input is squeezed (Xu et al. 2018).

    The squeezers are a depth of so many `bits` and, on images, the paper's `median` of 2 by 2. By default the depth
    is the one from 1 to 5 that detects best. The score is the log-odds of half the paper's L1 distance, which
    ranks inputs in the same order but does not saturate. The paper's non-local means for colour images is left out.
    """

    paper = "Xu et al. 2018"

    def __init__(self, false_positive_rate: float = 0.05, bits: int | None = None, median: int = 2) -> None:
        super().__init__(false_positive_rate)
        self.bits, self.median = None if bits is None else BitDepth(bits).bits, Median(median).size

    def score(self, seen: Seen) -> Tensor:
        return torch.stack([_change(seen, squeezer) for squeezer in self.squeezers]).amax(0)

    def _build(self) -> None:
        filters = [Median(self.median)] if len(self.facts["shape"]) == 3 else []
        self.squeezers = (BitDepth(self.facts["bits"]), *filters)

    def _train(self, lesson: Lesson) -> None:
        def quality(bits: int) -> float:
            self.facts["bits"] = bits
            self._build()
            part = lesson[:_SAMPLES].during((bits - 1) / len(_DEPTHS), bits / len(_DEPTHS))
            return auc(
                self._measure(part, self.score)[0].cpu().numpy(), self._measure_attacked(part, self.score).cpu().numpy()
            )

        self.facts["bits"] = self.bits or max(_DEPTHS, key=quality)
        self._build()


def _change(seen: Seen, squeezer: Defense) -> Tensor:
    return log_odds_apart(seen.scores, seen.model(squeezer(seen.x)))


def log_odds_apart(first: Tensor, second: Tensor) -> Tensor:
    """The log-odds of the total variation between the softmaxes of two rows of scores."""
    first, second = to_widest_float(first).log_softmax(1), to_widest_float(second).log_softmax(1)
    high, low = first.maximum(second), first.minimum(second)
    apart = (high + (1e-300 - (low - high).expm1()).log()).logsumexp(1)
    return (apart - low.logsumexp(1) - math.log(2)).float()
