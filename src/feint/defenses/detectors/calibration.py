"""A threshold for a stated false-positive rate, and what the detector then achieves."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from feint.core.statistics import wilson
from feint.core.text import percent

_POINTS = 400


@dataclass(frozen=True)
class Calibration:
    """A detector's figures on held-out samples, against an attacker who ignores it."""

    wanted_rate: float
    threshold: float
    false_positive_rate: float
    """The share that it rejects of `clean` samples, none of which had a part in the threshold."""
    detection_rate: float
    """The share that it rejects of `adversarial` examples, all of which fool the undefended model."""
    auc: float
    roc: list[list[float]]
    """Pairs of false-positive rate and detection rate, from (0, 0) to (1, 1)."""
    clean: int
    adversarial: int
    threat: str

    @classmethod
    def of(cls, rate: float, setting: np.ndarray, clean: np.ndarray, adversarial: np.ndarray, threat: str) -> Self:
        """From the scores of the clean samples that set the threshold, of other clean ones, and of examples."""
        # By exchangeability a new clean sample exceeds the k-th highest of n with a chance of k / (n + 1).
        threshold = float(np.sort(setting)[-math.floor(rate * (len(setting) + 1) + 1e-9)])
        curve = roc(clean, adversarial)
        kept = np.unique(np.linspace(0, len(curve) - 1, _POINTS).round().astype(int))
        false_positives, detected = (float((scores > threshold).mean()) for scores in (clean, adversarial))
        area = auc(clean, adversarial)
        return cls(
            rate, threshold, false_positives, detected, area, curve[kept].tolist(), len(clean), len(adversarial), threat
        )

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval for the false-positive rate."""
        return wilson(self.false_positive_rate, self.clean)

    def lines(self) -> list[tuple[str, str, str]]:
        """The figures for people: a name, a value and a detail for each."""
        low, high = (percent(end, self.clean) for end in self.interval)
        return [
            (
                "False positives",
                percent(self.false_positive_rate, self.clean),
                f"{low} to {high}, on {self.clean:,} held-out samples; set for {100 * self.wanted_rate:g}%",
            ),
            (
                "Detected",
                percent(self.detection_rate, self.adversarial),
                f"of {self.adversarial:,} PGD examples at {self.threat} that ignore the detector",
            ),
            ("AUC", f"{self.auc:.3f}", "against that attacker; evaluate attacks it knowingly"),
        ]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return "\n".join(f"{name:<17}{value}  {detail}" for name, value, detail in self.lines())


def roc(clean: np.ndarray, adversarial: np.ndarray) -> np.ndarray:
    """The two rates at every threshold, from the highest down."""
    cuts = np.unique(np.concatenate([clean, adversarial]))[::-1]
    rates = [1 - np.searchsorted(np.sort(scores), cuts) / len(scores) for scores in (clean, adversarial)]
    return np.concatenate([np.zeros((1, 2)), np.stack(rates, 1)])


def auc(clean: np.ndarray, adversarial: np.ndarray) -> float:
    """The chance that an example scores above a clean sample, with ties as halves."""
    false, true = roc(clean, adversarial).T
    return float((np.diff(false) * (true[1:] + true[:-1])).sum() / 2)
