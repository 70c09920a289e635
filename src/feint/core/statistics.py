"""Intervals and tests for shares of samples."""

import math
from statistics import NormalDist

import numpy as np


def wilson(share: float, count: int, confidence: float = 0.95) -> tuple[float, float]:
    """Wilson's score interval for the mean of `count` values in [0, 1].

    Zeros and ones vary most, so it also covers a random model's rates.
    """
    weight = NormalDist().inv_cdf((1 + confidence) / 2) ** 2 / count
    centre = (share + weight / 2) / (1 + weight)
    half = math.sqrt(weight * (share * (1 - share) + weight / 4)) / (1 + weight)
    return max(0.0, min(centre - half, share)), min(1.0, max(centre + half, share))


def mcnemar(lost: int, gained: int) -> float:
    """McNemar's exact test: the two-sided chance of so uneven a split, if neither side is favoured."""
    count = lost + gained
    term = tail = 1
    for taken in range(min(lost, gained)):
        term = term * (count - taken) // (taken + 1)
        tail += term
    return min(1.0, 2 * tail / 2**count)


def mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval for the mean of two or more values."""
    from scipy.special import stdtrit  # slow to import

    half = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - half), float(values.mean() + half)
