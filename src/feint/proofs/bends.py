"""The rules for activations: rising functions of one entry, each held between two lines."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_BISECTIONS = 16
STRAIGHT = 17
"""The least threshold from which a model's softplus may be a straight line."""


class Lines(NamedTuple):
    """On an interval, `lower * z + floor <= f(z) <= upper * z + ceiling`."""

    lower: Tensor
    floor: Tensor
    upper: Tensor
    ceiling: Tensor


class Bend(ABC):
    @abstractmethod
    def __call__(self, z: Tensor) -> Tensor: ...

    @abstractmethod
    def lines(self, low: Tensor, high: Tensor, parallel: bool = False) -> Lines:
        """The lines that enclose the least area, or two with the slope of the chord."""

    def unstable(self, low: Tensor, high: Tensor) -> Tensor:
        """A mask of the intervals on which it is not a straight line."""
        return torch.ones_like(low, dtype=torch.bool)

    def error(self, values: Tensor) -> Tensor | float:
        """How far rounding may move these values of it, in units of the precision."""
        return 4 * (values.abs() + 1)


class Relu(Bend):
    def __call__(self, z: Tensor) -> Tensor:
        return z.relu()

    def lines(self, low: Tensor, high: Tensor, parallel: bool = False) -> Lines:
        below, above = low.clamp_max(0), high.relu()
        # Adding a trifle to a stable neuron's width would bend its slope, which must be exactly 0 or 1.
        upper = above / (above - below).clamp_min(1e-30)
        lower = upper if parallel else upper.detach().round()
        return Lines(lower, torch.zeros_like(low), upper, -below * upper)

    def unstable(self, low: Tensor, high: Tensor) -> Tensor:
        return ~((low >= 0) | (high <= 0))  # so that NaN is never stable

    def error(self, values: Tensor) -> float:
        return 0


class Curve(Bend):
    """A smooth activation. Any slope gives a sound line, since its offset is the extreme of `f(z) - slope * z`."""

    steepest: float = 1

    @abstractmethod
    def touches(self, slope: Tensor) -> list[Tensor]:
        """All the points where the curve has this slope, or a corner."""

    def lines(self, low: Tensor, high: Tensor, parallel: bool = False) -> Lines:
        with torch.no_grad():
            if parallel:
                lower = upper = ((self(high) - self(low)) / (high - low).clamp_min(1e-30)).clamp(0, self.steepest)
            else:
                lower, upper = self._best_slope(low, high, 1), self._best_slope(low, high, -1)
        floor, ceiling = self._gaps(lower, low, high)[1].amin(0), self._gaps(upper, low, high)[1].amax(0)
        return Lines(lower, floor, upper, ceiling)

    def _gaps(self, slope: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        inner = [point.nan_to_num().clamp(low, high) for point in self.touches(slope)]
        points = torch.stack([low, high, *inner])
        return points, self(points) - slope * points

    def _best_slope(self, low: Tensor, high: Tensor, side: int) -> Tensor:
        """The line is nearest to the curve in the middle when the point that it rests on changes sides there."""
        slope, step = torch.full_like(low, self.steepest / 2), self.steepest / 4
        for _ in range(_BISECTIONS):
            points, gaps = self._gaps(slope, low, high)
            rest = points.gather(0, (side * gaps).min(0, keepdim=True).indices)[0]
            slope, step = slope + side * step * (low + high - 2 * rest).sign(), step / 2
        return slope


class Sigmoid(Curve):
    steepest = 0.25

    def __call__(self, z: Tensor) -> Tensor:
        return z.sigmoid()

    def touches(self, slope: Tensor) -> list[Tensor]:
        point = 2 * (0.25 / slope).sqrt().clamp_min(1).acosh()
        return [-point, point]


class Tanh(Curve):
    def __call__(self, z: Tensor) -> Tensor:
        return z.tanh()

    def touches(self, slope: Tensor) -> list[Tensor]:
        point = slope.rsqrt().clamp_min(1).acosh()
        return [-point, point]


class Softplus(Curve):
    def __call__(self, z: Tensor) -> Tensor:
        return F.softplus(z, threshold=40)

    def touches(self, slope: Tensor) -> list[Tensor]:
        return [slope.logit()]

    def error(self, values: Tensor) -> Tensor | float:
        return super().error(values) + math.exp(-STRAIGHT) / torch.finfo(values.dtype).eps


@dataclass
class Elu(Curve):
    alpha: float

    def __post_init__(self) -> None:
        self.steepest = max(1, self.alpha)

    def __call__(self, z: Tensor) -> Tensor:
        return F.elu(z, self.alpha)

    def touches(self, slope: Tensor) -> list[Tensor]:
        return [torch.zeros_like(slope), (slope / self.alpha).log().clamp_max(0)]
